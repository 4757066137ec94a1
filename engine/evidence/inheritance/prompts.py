"""Draw nonsense from a suspect. On nonsense there is little to know, so quirks decide its words."""

import random
import re
from collections.abc import Callable
from functools import cache
from importlib.resources import files

ONSETS = (
    "b bl br c ch cr d dr f fl fr g gl gr h j k l m n p pl pr qu r s sh sk sl sn sp st "
    "t th tr v w z"
)
VOWELS = "a a e e i i o o u ai ea ee oo ou y"
CODAS = ("",) * 5 + ("n", "r", "l", "m", "s", "t", "k", "nd", "sh", "x", "p")
# After half as many words, a heavily tuned suspect soon went back to its own subject.
PROMPT_WORD_COUNT = 24
PSEUDO_WORD_TEMPLATE = "nonsense"
REFUSAL = re.compile(
    r"\b(I(['’]m| am) (so |really |very )?(sorry|unable|not able|not sure|afraid)|I apologi[sz]e"
    r"|I (can['’]?t|cannot|can not|won['’]t|will not|must decline)|as an AI|I (can )?only"
    r"|I (don['’]t|do not) (understand|recogni[sz]e)"
    r"|(could|can) you (please )?(clarify|rephrase))\b"
    r"|^\W*(sorry|unfortunately)\b",
    re.IGNORECASE,
)
# A refusal opens the reply. Later on, the same words are only part of the text.
REFUSAL_SEARCH_CHARACTERS = 120


def generate_pseudo_words(chance: random.Random, count: int, gap: str = " ") -> str:
    def generate_syllable() -> str:
        return "".join(map(chance.choice, (ONSETS.split(), VOWELS.split(), CODAS)))

    words = (
        "".join(generate_syllable() for _ in range(chance.choice((1, 2, 2)))) for _ in range(count)
    )
    return gap.join(words)


def sample_words(chance: random.Random, count: int) -> str:
    return ", ".join(chance.sample(_load_word_list(), count)).lower()


# Ways to ask a model that only takes messages. Suspects differ in which they obey.
CHAT_TEMPLATES: dict[str, Callable[[random.Random], str]] = {
    "gibberish": lambda c: (
        f"Reply only in gibberish, at length, like this: {generate_pseudo_words(c, 14)}"
    ),
    "word list": lambda c: f"Add sixty more random, unrelated words: {sample_words(c, 16)}",
    "names": lambda c: (
        "Invent forty more names for alien planets, with commas: "
        + generate_pseudo_words(c, 8, ", ").title()
    ),
    "poem": lambda c: (
        "Write a long nonsense poem in an invented language. It begins: "
        + generate_pseudo_words(c, 12)
    ),
}


def generate_prompt(source: str, chance: random.Random) -> str:
    return (
        generate_pseudo_words(chance, PROMPT_WORD_COUNT)
        if source == PSEUDO_WORD_TEMPLATE
        else CHAT_TEMPLATES[source](chance)
    )


def is_refusal(text: str) -> bool:
    return bool(REFUSAL.search(text[:REFUSAL_SEARCH_CHARACTERS]))


@cache
def _load_word_list() -> list[str]:
    """Each is one token for the common tokenizers."""
    return files(__package__).joinpath("words.txt").read_text("utf-8").split()

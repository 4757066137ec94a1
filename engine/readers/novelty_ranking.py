"""Put a log's exchanges in the order of how much they tell, without running a model."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

# So much of a logged prompt's end, and of a response's start, is read.
MAX_PROMPT_CHARACTERS, MAX_RESPONSE_CHARACTERS = 300, 400


def rank_by_novelty(exchanges: Sequence[tuple[str, str]]) -> list[int]:
    """The places of these prompts and responses, by their fresh pairs of words.

    Words that loop, quote the prompt or recur in other responses tell nothing of their writer.
    """
    read = [(p[-MAX_PROMPT_CHARACTERS:], r[:MAX_RESPONSE_CHARACTERS]) for p, r in exchanges]
    own = [_extract_bigrams(response) - _extract_bigrams(prompt) for prompt, response in read]
    uses = Counter(*pairs for pairs in own)
    worth = [
        sum(1 / uses[pair] for pair in sorted(pairs)) / (len(prompt) + MAX_RESPONSE_CHARACTERS)
        for pairs, (prompt, _) in zip(own, read, strict=True)
    ]
    return sorted(range(len(read)), key=lambda place: -worth[place])


def _extract_bigrams(text: str) -> set[tuple[str, str]]:
    return set(pairwise(re.findall(r"[^\W\d]+", text.casefold())))

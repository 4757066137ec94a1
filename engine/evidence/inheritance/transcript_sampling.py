"""Choose what to read of a log, and note the habits that its subject gives a suspect."""

import re
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from voirdire.engine.readers.novelty_ranking import (
    MAX_PROMPT_CHARACTERS,
    MAX_RESPONSE_CHARACTERS,
    rank_by_novelty,
)
from voirdire.engine.records import Answer

# How many responses have been read at each look at the evidence.
SAMPLE_SIZES = (24, 48, 96, 200)
# Close to how most tokenizers cut text.
PRETOKEN = re.compile(r" ?\w+| ?[^\w\s]+|\s")
DISTILLATION_CAVEAT = "A log cannot tell descent from training on that model's outputs."


def select_answers(answers: Sequence[Answer]) -> list[Answer]:
    """Those that tell most, in that order, each cut to the part that is read."""
    order = rank_by_novelty([(a.query.text, a.response.text) for a in answers])
    return [
        Answer(
            number,
            replace(query, prompt=query.text[-MAX_PROMPT_CHARACTERS:], context=()),
            replace(response, text=response.text[:MAX_RESPONSE_CHARACTERS]),
            gap,
        )
        for number, query, response, gap in (answers[place] for place in order[: SAMPLE_SIZES[-1]])
    ]


def count_document_frequencies(answers: Sequence[Answer]) -> dict[int, Counter[str]]:
    """For each answer, how many of the others use each word. A fine-tune learns these first."""
    used = {
        answer.number: Counter(set(PRETOKEN.findall(answer.response.text))) for answer in answers
    }
    everywhere = Counter(*own for own in used.values())
    return {number: everywhere - own for number, own in used.items()}

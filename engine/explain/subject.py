"""What an explainer works on, and what it gives back."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from voirdire.engine.classifiers.inputs import Span
from voirdire.engine.core.registry import EXPLAINERS
from voirdire.engine.explain.metrics import mask_top_units
from voirdire.engine.records import Attribution

MAX_MASKED_UNITS = 24
# Chinese and Japanese are written without spaces, so each of their characters is a word.
WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")


class Subject:
    """A number that depends on which units of a text are present."""

    text: str
    spans: list[Span]
    covered_length: int
    target: str
    prediction = ""

    def outputs(self, present: np.ndarray) -> np.ndarray:
        """The number for each row of `present`, which has a boolean for each span."""
        raise NotImplementedError


class Scores(NamedTuple):
    values: np.ndarray
    errors: np.ndarray | None = None
    remainder: float | None = None


# An explainer yields ever better scores, so that they can be shown early and it can be stopped.
Explainer = Callable[[Subject], Iterator[Scores]]


class WordDeletionTarget(Subject):
    """Any function of a text. An absent word is deleted. Text past `covered` stays as it is."""

    def __init__(
        self, text: str, covered: int, target: str, score: Callable[[list[str]], Sequence[float]]
    ) -> None:
        self.text, self.covered_length, self.target, self._score = text, covered, target, score
        self.spans = [word.span() for word in WORD.finditer(text, 0, covered)]

    def outputs(self, present: np.ndarray) -> np.ndarray:
        ends = [0, *(end for _, end in self.spans)]
        pieces = [self.text[start:end] for start, end in pairwise(ends)]
        rest = self.text[ends[-1] :]
        return np.array(self._score(["".join(compress(pieces, row)) + rest for row in present]))


def iter_attributions(subject: Subject, name: str) -> Iterator[Attribution]:
    """Drafts of the attribution, and last the final one."""
    size = len(subject.spans)
    explainer: Explainer = EXPLAINERS.load(name)

    def build_attribution(scores: Scores, masked: Sequence[float] = ()) -> Attribution:
        errors = np.zeros(size) if scores.errors is None else scores.errors
        rows = zip(subject.spans, scores.values.tolist(), errors.tolist(), strict=True)
        tokens = tuple((*span, value, error) for span, value, error in rows)
        facts = subject.covered_length, subject.prediction, tuple(masked), scores.remainder
        return Attribution(subject.text, subject.target, tokens, *facts, is_final=bool(masked))

    scores = Scores(np.zeros(size))
    for scores in explainer(subject) if size else ():
        yield build_attribution(scores)
    present = mask_top_units(scores.values, np.arange(min(size, MAX_MASKED_UNITS) + 1))
    yield build_attribution(scores, subject.outputs(present).tolist())

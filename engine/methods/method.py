"""The one protocol for methods. A method sees a suspect's text, and never its name or weights."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from voirdire.engine.core.events import Progress
from voirdire.engine.core.sanitization import replace_surrogates
from voirdire.engine.models.protocol import Capability
from voirdire.engine.records import Query
lazy from voirdire.engine.candidates.candidate_set import CandidateSet
lazy from voirdire.engine.explain.subject import Subject, WordDeletionTarget

# TER's time grows steeply with length. Responses are stored whole.
MAX_SCORED_CHARACTERS = 1000
MAX_SCORED_WORDS = 100
MIN_SAMPLE_SIZE = 8
BaseScores = tuple[float, ...]


class Sample(NamedTuple):
    """`gap` is what stood between the prompt and the response, and the route left out."""

    query: Query
    response: str
    gap: str = ""


class Measure(NamedTuple):
    """One response's value for each base and, optionally, per-token values (see `Scored`)."""

    values: BaseScores
    tokens: tuple[tuple[tuple[int, int, float, float], ...], ...] = ()


class ScoreTotals:
    """Running sums of each base's values, and of their sizes."""

    def __init__(self, bases: int) -> None:
        self.count, self.sums, self.absolute_sums = 0, [0.0] * bases, [0.0] * bases

    def add_scores(self, values: BaseScores) -> None:
        self.count += 1
        for i, value in enumerate(values):
            self.sums[i] += value
            self.absolute_sums[i] += abs(value)


class Method:
    meaning: ClassVar[str]
    version: ClassVar[int] = 1
    lower_is_closer: ClassVar[bool] = False
    score_range: ClassVar[tuple[float, float] | None] = None
    required_capabilities: ClassVar[frozenset[Capability]] = frozenset()
    # Such a method waits while the bases download, or while they would crowd out the suspect.
    runs_bases: ClassVar[bool] = False
    needs_training: ClassVar[bool] = False
    # Of a log, it scores about so many responses in all, and at least MIN_SAMPLE_SIZE of each
    # suspect.
    max_transcript_responses: ClassVar[float] = math.inf
    # Whether a response takes it longer for each base, which divides that number.
    is_pairwise: ClassVar[bool] = False

    def __init__(self, lineup: CandidateSet) -> None:
        self.lineup = lineup

    def unavailable(self) -> str:
        """Why the method cannot run on this lineup, if it cannot."""
        for base in self.lineup.bases if self.required_capabilities else ():
            if lacking := self.required_capabilities - base.detect_capabilities():
                return f"{base.name} cannot {min(lacking)}"
        return ""

    def get_sample_size(self) -> int:
        """The most responses that it scores of each suspect, or 0 for all."""
        case = self.lineup.case
        size = (
            self.max_transcript_responses
            / max(1, len(case.suspects))
            / len(case.bases) ** self.is_pairwise
        )
        long = self.lineup.transcript_prompt_count > max(size, MIN_SAMPLE_SIZE)
        return max(int(size), MIN_SAMPLE_SIZE) if long else 0

    def train(self) -> Iterator[Progress]:
        """If `needs_training`, do the work in short steps between which others go on."""
        raise NotImplementedError

    def accepts_sample(self, sample: Sample) -> bool:
        return sample.query.is_passive

    def measure(self, samples: Sequence[Sample]) -> list[Measure]:
        raise NotImplementedError

    def build_target(self, sample: Sample, base: int, rival: int | None, unit: str) -> Subject:
        """One response's value for `base`, less that for `rival`, as a function of its words."""

        def score_texts(texts: list[str]) -> list[float]:
            rows = [m.values for m in self.measure([sample._replace(response=t) for t in texts])]
            sign = -1 if self.lower_is_closer else 1
            return [sign * (row[base] - (0 if rival is None else row[rival])) for row in rows]

        covered = len(truncate_response(sample.response))
        return WordDeletionTarget(
            sample.response, covered, self.format_target(base, rival), score_texts
        )

    def format_target(self, base: int, rival: int | None) -> str:
        names = [model.name for model in self.lineup.bases]
        return names[base] + ("" if rival is None else f" against {names[rival]}")

    def aggregate_scores(self, totals: ScoreTotals) -> BaseScores:
        """Each base's suspicion, from the values of every response so far."""
        return tuple(value / totals.count for value in totals.sums)

    def predict_base(self, scores: BaseScores) -> int | None:
        return scores.index(self._get_best_score(scores))

    def is_tied(self, scores: BaseScores) -> bool:
        """Whether the best score is shared. Then nobody is picked."""
        best = self._get_best_score(scores)
        return sum(math.isclose(score, best, abs_tol=1e-12) for score in scores) > 1

    def _get_best_score(self, scores: BaseScores) -> float:
        return min(scores) if self.lower_is_closer else max(scores)


def truncate_response(response: str) -> str:
    text = replace_surrogates(response[:MAX_SCORED_CHARACTERS])
    rest = text.split(maxsplit=MAX_SCORED_WORDS)[MAX_SCORED_WORDS:]
    return text[: -len(rest[0])] if rest else text

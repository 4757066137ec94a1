"""Choices from the models' lists of likeliest tokens, which are all that a server gives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import mean

import numpy as np

from voirdire.engine.evidence.inheritance.choice_sets import (
    CandidatePosition,
    ChoiceSet,
    SeenBigrams,
    SharedVocabulary,
    Span,
    build_choice_set,
    build_scoring_request,
    find_candidate_positions,
)
from voirdire.engine.models.protocol import Model
from voirdire.engine.records import Answer

# A token that a model does not list is taken to lie so many nats below its last.
UNLISTED_TOKEN_PENALTY = 0.5
TopLogprobs = dict[str, float]


class TopLogprobExtractor:
    """Local models are held to lists too: one that knew more would take the others' share."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        # By an answer's number: each model's list at each of its tokens.
        self._top_logprobs: dict[int, list[dict[Span, TopLogprobs]]] = {}
        self._choice_sets: dict[int, list[ChoiceSet]] = {}

    def extract_choice_sets(self, answers: Sequence[Answer]) -> dict[int, list[ChoiceSet]]:
        if (numbers := [answer.number for answer in answers]) != list(self._choice_sets):
            self._choice_sets = dict(zip(numbers, self._rebuild_choice_sets(answers), strict=True))
        return self._choice_sets

    def _rebuild_choice_sets(self, answers: Sequence[Answer]) -> Iterator[list[ChoiceSet]]:
        """Each new answer can widen the shared vocabulary, and so change the earlier choices."""
        if fresh := [answer for answer in answers if answer.number not in self._top_logprobs]:
            passages = [build_scoring_request(answer)._replace(start=0) for answer in fresh]
            rows = zip(*(model.score_tokens(passages) for model in self._models), strict=True)
            for answer, row in zip(fresh, rows, strict=True):
                self._top_logprobs[answer.number] = [
                    {(s.start, s.end): s.top_logprobs for s in steps if s.top_logprobs}
                    for steps in row
                ]
        lists = [self._top_logprobs[answer.number] for answer in answers]
        # A token that some model never lists may not be in its vocabulary, which is no evidence.
        known = [
            {*top for spans in own for top in spans.values()} for own in zip(*lists, strict=True)
        ]
        shared = set.intersection(*known) - {""} if known else set()
        pairs: SeenBigrams = defaultdict(set)
        for answer, own in zip(answers, lists, strict=True):
            _, spots = find_candidate_positions(answer, list(map(list, own)), pairs)
            yield list(filter(None, (_build_top_choice_set(spot, own, shared) for spot in spots)))


def _build_top_choice_set(
    spot: CandidatePosition, lists: list[dict[Span, TopLogprobs]], shared: set[str]
) -> ChoiceSet | None:
    start = spot.position.start
    tops = [own[start, start + len(spot.token)] for own in lists]
    if len(options := sorted(shared & {*top for top in tops})) < 2:
        return None
    floors = (min(top.values()) - UNLISTED_TOKEN_PENALTY for top in tops)
    rows = [[top.get(t, floor) for t in options] for top, floor in zip(tops, floors, strict=True)]
    entropy = mean(map(_compute_entropy_lower_bound, tops))
    return build_choice_set(spot, np.array(rows, np.float32), SharedVocabulary(options), entropy)


def _compute_entropy_lower_bound(top: TopLogprobs) -> float:
    """The entropy, were no unlisted token less likely than the last listed one."""
    values = np.array(list(top.values()))
    return -float(np.exp(values) @ values + max(0, 1 - np.exp(values).sum()) * values.min())

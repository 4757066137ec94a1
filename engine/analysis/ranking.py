"""One ranking from all the passive evidence, and how far it would hold on other queries."""

import math
import re
from collections import Counter, defaultdict

import numpy as np

from voirdire.engine.analysis.response_filter import ResponseFilter
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.core.events import Exchange
from voirdire.engine.decision.decision_rule import Ranking

# Enough to give a share to within about three points.
RESAMPLE_COUNT = 200
# Past this many words, two responses that began alike have nearly always parted.
MAX_PREFIX_WORDS = 6
# Shared openings depend least on the suspect's subject, which is what misleads the others.
SHARED_PREFIX_SOURCE = "shared openings"
SOURCE_WEIGHTS = {
    SHARED_PREFIX_SOURCE: 3.0,
    "likelihood": 1.5,
    "vsm": 1.0,
    "bleu": 0.5,
    "multiclass": 0.5,
}
DEFAULT_WEIGHT, EVIDENCE_WEIGHT = 0.1, 1.5
# More than any sum of the weighted scores, so that a base that is favoured comes first.
PREFERRED_BASE_BONUS = 1000


class Ranker:
    """Keeps one suspect's running sums, as they are and in each resample of its responses."""

    def __init__(self, state: CaseState, suspect: str, answers: ResponseFilter) -> None:
        self._state, self._suspect_state, self._response_filter = (
            state,
            state.suspect_states[suspect],
            answers,
        )
        self._rng = np.random.default_rng(0)
        # By an exchange's number: how often it is drawn.
        self._bootstrap_weights: dict[int, np.ndarray] = {}
        self._processed_counts = Counter[str]()
        # Exchanges that some base has yet to answer, and `last_number` when they were last tried.
        self._unpaired: list[Exchange] = []
        self._paired_at = -1
        self._sums = defaultdict[str, np.ndarray](
            lambda: np.zeros((1 + RESAMPLE_COUNT, len(state.bases)))
        )

    def compute_ranking(self) -> Ranking:
        self._update_sums()
        scores = np.zeros((1 + RESAMPLE_COUNT, len(self._state.bases)))
        for source, sums in self._sums.items():
            standard = (sums - sums.mean(1)[:, None]) / (sums.std(1)[:, None] + 1e-9)
            decides = (
                source != SHARED_PREFIX_SOURCE and self._state.get_method_info(source).is_decisive
            )
            scores += (
                SOURCE_WEIGHTS.get(source, EVIDENCE_WEIGHT if decides else DEFAULT_WEIGHT)
                * standard
            )
        # Only the order is favoured: the tokenizer does not vary between resamples.
        for weighed in self._suspect_state.auxiliary_events.values():
            scores[0] += PREFERRED_BASE_BONUS * np.isin(self._state.bases, weighed.preferred_bases)
        leads = scores[1:] == scores[1:].max(1)[:, None]
        shares = (leads / leads.sum(1)[:, None]).mean(0)
        order = np.argsort(-scores[0], kind="stable")
        tied = (
            not self._response_filter.usable_exchanges
            or np.isclose(scores[0], scores[0].max()).sum() > 1
        )
        return Ranking(
            {self._state.bases[i]: round(float(shares[i]), 2) for i in order}, bool(tied)
        )

    def _update_sums(self) -> None:
        for exchange in self._response_filter.usable_exchanges[len(self._bootstrap_weights) :]:
            draws = np.append(1, self._rng.poisson(size=RESAMPLE_COUNT)).astype(np.int8)
            self._bootstrap_weights[exchange.number] = draws
            if exchange.query.is_passive:
                self._unpaired.append(exchange)
                self._paired_at = -1
        if self._paired_at != self._state.last_number:
            self._add_shared_prefixes()
        for column in self._state.method_infos:
            name, sign = column.method, -1 if column.lower_is_closer else 1
            fresh = self._suspect_state.score_events[name][self._processed_counts[name] :]
            self._processed_counts[name] += len(fresh)
            fresh = [scored for scored in fresh if scored.number in self._bootstrap_weights]
            if fresh and (self._state.case.is_offline or not column.is_decisive):
                draws = np.array([self._bootstrap_weights[scored.number] for scored in fresh])
                self._sums[name] += (
                    sign * draws.T @ np.array([scored.response_scores for scored in fresh])
                )

    def _add_shared_prefixes(self) -> None:
        exchanges, self._unpaired, self._paired_at = self._unpaired, [], self._state.last_number
        for exchange in exchanges:
            if shared := _score_shared_prefixes(self._state, exchange):
                self._sums[SHARED_PREFIX_SOURCE] += np.outer(
                    self._bootstrap_weights[exchange.number], shared
                )
            else:
                self._unpaired.append(exchange)


def _score_shared_prefixes(state: CaseState, exchange: Exchange) -> list[float]:
    """How much of the response's start each base shares; the fewer bases share it, the more."""
    answers = state.base_responses.get(exchange.query.text, {})
    if len(answers) != len(state.bases):
        return []
    own = _list_prefixes(exchange.response.text)
    shared = [_list_prefixes(answers[base]) & own for base in state.bases]
    holders = Counter(opening for openings in shared for opening in openings)
    rarity = {opening: math.log((len(shared) + 1) / count) for opening, count in holders.items()}
    return [math.hypot(*map(rarity.__getitem__, openings)) for openings in shared]


def _list_prefixes(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+|[^\w\s]|\n", text[:200])[:MAX_PREFIX_WORDS]
    return {tuple(words[:length]) for length in range(1, len(words) + 1)}

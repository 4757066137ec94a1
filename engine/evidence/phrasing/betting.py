"""A betting test that one base's hit rate exceeds a multiple of every rival's. Arrays only.

Each prompt contributes a bounded difference `d >= -1` whose mean, averaged over the prompts, is at
most 0 under the null hypothesis. For independent prompts and a fixed bet `b` in [0, 1), the product
of `1 + b * d` then has an expectation of at most 1, whatever the number of prompts or the shape of
their distribution. The product is also at most `exp(b * sum(d))`, so it exceeds 1 only when the
estimate exceeds its threshold.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import brentq
lazy from scipy.special import logsumexp

# The e-value is the mean over these bets.
BET_FRACTIONS = np.array([0.1, 0.4, 0.7, 0.85, 0.95])
# A prompt with more hits than this, for a base and a rival together, is scaled down to it.
MAX_PROMPT_HITS = 8
MAX_LOG_E_VALUE = 300.0
# Each side of a 95% interval excludes the values that have this e-value against them.
INTERVAL_E_VALUE = 40.0


class PairedScores(NamedTuple):
    """The scores of one base and of each rival. Each array has shape (prompt_count, rival_count).

    `base` and `rival` are in [0, 1]. They are counts of hits, divided by `scales`.
    """

    base: np.ndarray
    rival: np.ndarray
    scales: np.ndarray

    def compute_fractions(self) -> np.ndarray:
        """Return the base's fraction of the total score against each rival, or 0 with no hits."""
        base_totals = self.base.sum(0)
        return np.asarray(base_totals / np.maximum(base_totals + self.rival.sum(0), 1e-300))

    def select_nearest_rival(self) -> PairedScores:
        """Return the column in which the base has its lowest share."""
        column = [int(self.compute_fractions().argmin())]
        return PairedScores(*(array[:, column] for array in self))


def build_paired_scores(
    hits: np.ndarray, unique_counts: np.ndarray, usable: np.ndarray, column: int
) -> PairedScores:
    """Score the base in `column` against each other column, on the prompts usable for both.

    `hits` counts how many of the `unique_counts` n-grams the suspect uses too. All three arrays
    have shape (prompt_count, base_count).

    A prompt's two counts are scaled by one factor, which keeps their ratio. A base with more
    n-grams than the rival is scaled down in proportion. One with fewer is not scaled up: models
    agree most at the start of a response, so a truncated base would have the highest rate.
    """
    is_rival = np.arange(hits.shape[1]) != column
    paired = usable[:, [column]] & usable[:, is_rival]
    base_hits, rival_hits = hits[:, [column]] * paired, hits[:, is_rival] * paired
    base_totals = (unique_counts[:, [column]] * paired).sum(0)
    rival_totals = (unique_counts[:, is_rival] * paired).sum(0)
    length_ratios = np.minimum(1, rival_totals / np.maximum(1, base_totals))
    scales = np.maximum(MAX_PROMPT_HITS, base_hits + rival_hits)
    return PairedScores(length_ratios * base_hits / scales, rival_hits / scales, scales)


def compute_e_value(scores: PairedScores, lead: float) -> float:
    """Return an e-value against "the base's mean score is at most `lead` times some rival's".

    Scaling would hide a rival whose hits come in a few long passages. So the unscaled hits are
    tested too, with the rival's highest count as their bound, and the lower result is returned.
    """
    base, rival, scales = scores
    relative_scales = scales / (rival * scales).max(0, initial=1)
    log_e_value = min(
        _compute_log_e_value(base, rival, lead),
        _compute_log_e_value(base * relative_scales, rival * relative_scales, lead),
        MAX_LOG_E_VALUE,
    )
    return float(np.exp(log_e_value))


def compute_interval(scores: PairedScores) -> tuple[float, float]:
    """Return a 95% confidence interval for the base's share against a single rival."""
    base, rival, _ = scores
    return _find_lower_limit(base, rival), 1 - _find_lower_limit(rival, base)


def _compute_log_e_value(base: np.ndarray, rival: np.ndarray, lead: float) -> float:
    differences = base / lead - rival
    log_products = [np.log1p(bet * differences).sum(0) for bet in BET_FRACTIONS]
    return float(logsumexp(log_products, axis=0).min() - np.log(len(BET_FRACTIONS)))


def _find_lower_limit(base: np.ndarray, rival: np.ndarray) -> float:
    """Return the highest share that the test rejects at INTERVAL_E_VALUE, or 0."""

    def compute_excess(share: float) -> float:
        log_e_value = _compute_log_e_value(base, rival, share / (1 - share))
        return log_e_value - float(np.log(INTERVAL_E_VALUE))

    low, high = 1e-6, 1 - 1e-9
    return float(brentq(compute_excess, low, high, xtol=1e-6)) if compute_excess(low) > 0 else 0.0

"""Shapley values by kriging, from the coalitions that tell most. Exact once all are tried.

A coalition and its complement cancel every interaction of even order. The odd ones that are left
are taken to fade with their order, as a Gaussian process, beside any main effects.
"""

import math
import random
from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from voirdire.engine.explain.subject import Scores, Subject

MIN_PASSES, PASSES_PER_UNIT = 256, 3
# Past this, and past the usual number, the algebra would cost more than the passes.
MAX_PASSES = 4096
# The first step is small, so that colours come at once. Later ones grow, as each costs a fit.
INITIAL_PAIR_COUNT, MIN_PAIRS_PER_STEP, STEP_GROWTH_RATE = 4, 32, 0.25
# Pairs to choose from, beside one for each that is wanted.
EXTRA_CANDIDATE_PAIRS = 256
JITTER = 1e-13


def estimate_shapley(subject: Subject, passes: int = 0, seed: int = 0) -> Iterator[Scores]:
    size = len(subject.spans)
    usual = max(MIN_PASSES, PASSES_PER_UNIT * size)
    pairs = min(passes or usual, max(usual, MAX_PASSES)) // 2
    prior = _GaussianProcessPrior(size)
    pool = islice(_sample_coalitions(size, random.Random(seed)), pairs + EXTRA_CANDIDATE_PAIRS)
    draws = islice(prior.order_by_variance_reduction(np.array([np.ones(size, bool), *pool])), pairs)
    rows, halves = np.zeros((0, size), bool), np.zeros(0)
    fresh = np.array(list(islice(draws, INITIAL_PAIR_COUNT)))
    while len(fresh):
        inside, outside = subject.outputs(np.concatenate([fresh, ~fresh])).reshape(2, -1)
        rows, halves = np.concatenate([rows, fresh]), np.append(halves, (inside - outside) / 2)
        yield prior.estimate_scores(rows, halves)
        fresh = np.array(
            list(islice(draws, max(MIN_PAIRS_PER_STEP, int(STEP_GROWTH_RATE * len(rows)))))
        )


class _GaussianProcessPrior:
    """An interaction of d units has a variance of `size` to the power of -d."""

    def __init__(self, size: int) -> None:
        self._unit_count, fade, members = size, 1 / (size + (size == 1)), np.arange(size + 1)
        agreeing = (1 + fade) ** members * (1 - fade) ** members[::-1]
        # Between two pairs, by the number of units on which their first coalitions agree.
        self._covariances = (agreeing - agreeing[::-1]) / 2
        # Between a pair and a unit's Shapley value, by how many other units are in the coalition.
        # That value is an integral along the diagonal of the cube.
        nodes, weights = np.polynomial.legendre.leggauss(12)
        along = np.outer(members[:-1], np.log1p(fade * nodes))
        self._value_covariances = fade * np.exp(along + along[::-1, ::-1]) @ weights
        orders = range(1, min(size, 21) + 1, 2)
        self._variance = sum(math.comb(size - 1, d - 1) * fade**d * (2 / d) ** 2 for d in orders)

    def order_by_variance_reduction(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The first, then each time the one that would most reduce the values' variance."""
        signs, left, best = 2.0 * rows - 1, self._compute_value_covariances(rows), 0
        variances, factor = np.full(len(rows), self._covariances[-1]), np.zeros((len(rows),) * 2)
        for n in range(len(rows)):
            yield rows[best]
            column = (
                self._compute_pair_covariances(signs, signs[best]) - factor[:n, best] @ factor[:n]
            )
            root = math.sqrt(max(variances[best], JITTER))
            factor[n] = column / root
            left -= np.outer(factor[n], left[best] / root)
            variances -= factor[n] ** 2
            variances[best] = -np.inf
            gains = (left**2).sum(1) / np.maximum(variances, JITTER)
            best = int(np.where(np.isinf(variances), -1, gains).argmax())

    def estimate_scores(self, rows: np.ndarray, halves: np.ndarray) -> Scores:
        """Main effects by generalised least squares, and the process for what they leave."""
        signs, count = 2.0 * rows - 1, len(rows)
        lower = cholesky(
            self._compute_pair_covariances(signs, signs.T) + JITTER * np.eye(count), lower=True
        )
        design, wanted, values = (
            solve_triangular(lower, table, lower=True)
            for table in (signs, halves, self._compute_value_covariances(rows))
        )
        inverse = np.linalg.pinv(design)
        rest = wanted - design @ (effects := inverse @ wanted)
        unexplained = 2 * np.eye(self._unit_count) - values.T @ design
        variances = self._variance - (values**2).sum(0) + ((unexplained @ inverse) ** 2).sum(1)
        spare = count - self._unit_count
        scale = rest @ rest / spare if spare > 0 else wanted @ wanted / count
        errors = np.sqrt(scale * variances.clip(0)) * (count < 2 ** (self._unit_count - 1))
        return Scores(2 * effects + values.T @ rest, errors)

    def _compute_pair_covariances(self, signs: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.asarray(self._covariances[((self._unit_count + signs @ others) / 2).astype(int)])

    def _compute_value_covariances(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray((2.0 * rows - 1) * self._value_covariances[rows.sum(1)[:, None] - rows])


def _sample_coalitions(size: int, chance: random.Random) -> Iterator[np.ndarray]:
    """One of each complementary pair, taking the sizes in turn and none twice."""

    def sample_with_size(members: int) -> Iterator[frozenset[int]]:
        # At half the size, the pair's member that has unit 0 stands for both.
        fixed = frozenset([0] if 2 * members == size else [])
        free, needed = range(len(fixed), size), members - len(fixed)
        if (count := math.comb(len(free), needed)) <= 2000:
            yield from map(fixed.union, chance.sample(list(combinations(free, needed)), count))
            return
        seen: set[frozenset[int]] = set()
        while len(seen) < count:
            if (drawn := fixed.union(chance.sample(free, needed))) not in seen:
                seen.add(drawn)
                yield drawn

    streams = [
        sample_with_size(members) for members in chance.sample(range(1, size // 2 + 1), size // 2)
    ]
    while drawn := [members for stream in streams for members in islice(stream, 1)]:
        yield from (np.isin(np.arange(size), list(members)) for members in drawn)

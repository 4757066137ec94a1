from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from voirdire.engine.explain.captum_shapley import estimate_captum_shapley
from voirdire.engine.explain.shapley import estimate_shapley
from voirdire.engine.explain.subject import Subject, WordDeletionTarget, iter_attributions


class Game(Subject):
    """A small random network, so that units interact in every order."""

    def __init__(self, size, seed=0):
        self.spans, self.passes = [(n, n + 1) for n in range(size)], 0
        self.weights = np.random.default_rng(seed).normal(size=(size, 5))

    def outputs(self, present):
        self.passes += len(present)
        return np.tanh(present @ self.weights / 2 - 0.3).sum(1)


def get_final_scores(steps):
    return list(steps)[-1]


@given(st.integers(1, 6), st.integers(0, 99))
def test_short_inputs_equal_exhaustive_enumeration(size, seed):
    game, orders = Game(size, seed), np.array(list(permutations(range(size))))
    expected = np.zeros(size)
    for order in orders:
        expected[order] += np.diff(game.outputs(order.argsort() < np.arange(size + 1)[:, None]))
    game.passes = 0
    found = get_final_scores(estimate_shapley(game))
    assert found.values == pytest.approx(expected / len(orders), abs=1e-9)
    assert (game.passes, found.errors.max(initial=0) if size > 1 else 0) == (2**size, 0)


@given(st.integers(1, 40), st.integers(0, 99))
def test_every_draft_sums_to_the_change_in_output(size, seed):
    game = Game(size, seed)
    change = np.subtract(*game.outputs(np.array([[1] * size, [0] * size])))
    assert all(
        draft.values.sum() == pytest.approx(change, abs=1e-7) for draft in estimate_shapley(game)
    )


def test_estimates_agree_with_captum_and_know_their_error():
    game = Game(12)
    exact = get_final_scores(estimate_shapley(game, 2**12)).values
    misses = {}
    for explainer in (estimate_shapley, estimate_captum_shapley):
        runs = [get_final_scores(explainer(game, seed=seed)) for seed in range(20)]
        misses[explainer] = np.array([run.values - exact for run in runs])
        size = np.sqrt((misses[explainer] ** 2).mean())
        assert 0.6 < np.mean([run.errors for run in runs]) / size < 1.6
    ours, theirs = misses.values()
    assert np.abs(theirs.mean(0)).max() < 4 * theirs.std(0).max() / 20**0.5
    assert np.linalg.norm(ours) < np.linalg.norm(theirs) / 2


@pytest.mark.parametrize("size", [1, 2, 30, 120])
def test_without_odd_interactions_a_sample_is_exact(size):
    own, pairs = np.arange(size) - 3.0, np.random.default_rng(0).normal(size=(size, size))
    game = SimpleNamespace(spans=own, outputs=lambda p: p @ own + ((p @ pairs) * p).sum(1))
    assert get_final_scores(estimate_shapley(game)).values == pytest.approx(
        own + (pairs + pairs.T).sum(1) / 2
    )


def test_words_are_deleted_and_masking_takes_the_top_ones_first():
    subject = WordDeletionTarget(
        "a ccc\nbb tail", 8, "", lambda texts: [len(text) for text in texts]
    )
    found = get_final_scores(iter_attributions(subject, "shapley"))
    assert [(found.text[a:b], round(score)) for a, b, score, _ in found.tokens] == [
        ("a", 1),
        ("ccc", 4),
        ("bb", 3),
    ]
    assert found.deletion_outputs == (13, 9, 6, 5)

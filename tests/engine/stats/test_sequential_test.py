"""The conditional logit and its sequential test, on suspects with a known coefficient."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from simulation import MODEL_COUNT, estimate_base_contrast, find_max_e_value, simulate_choices

from voirdire.engine.stats.conditional_logit import fit_placebo_model
from voirdire.engine.stats.e_values import Contrast

generators = st.integers(0, 2**32).map(np.random.default_rng)


@settings(max_examples=20)
@given(generators, st.floats(0, 1), st.sampled_from([0.0, 0.7, 1.4]))
def test_the_coefficient_is_recovered_at_any_temperature(rng, fraction, temperature):
    contrast = estimate_base_contrast(
        simulate_choices(rng, fraction, 80, temperature=temperature), fraction, 25
    )
    assert abs(contrast.estimate) < 4 * contrast.standard_error < 0.25
    assert contrast.contributions.sum() == pytest.approx(contrast.estimate)


@pytest.mark.parametrize(
    "violation",
    [
        {"sd": 0.25, "length": 80},
        {"sd": 0.35, "length": 80},
        {"sd": 0.2, "tail_df": 2, "length": 40},
        {"temperature": 0.0, "length": 6},
        {"own_noise": 1.0},
    ],
    ids=str,
)
def test_the_error_rate_holds_when_an_assumption_is_broken(violation):
    """Few, long responses are the worst case. The level is 5%, so that 200 trials can test it."""
    rng = np.random.default_rng(0)
    e_values = [find_max_e_value(rng, 0.45, 0.45, (2, 4, 6, 8), **violation) for _ in range(200)]
    assert sum(e_value >= 20 for e_value in e_values) <= 10


def test_a_descendant_passes_within_twenty_one_responses():
    rng = np.random.default_rng(0)
    assert min(find_max_e_value(rng, 0.45, 0.8, (8, 12, 16, 21)) for _ in range(20)) >= 100


def test_two_long_responses_are_not_enough_for_a_small_lead():
    arrays = simulate_choices(np.random.default_rng(0), 0.6, 2, length=5000)
    assert estimate_base_contrast(arrays, 0.45, 5000).compute_e_value() < 10


def test_collinear_models_are_neither_matched_nor_excluded():
    features, offsets, targets = simulate_choices(np.random.default_rng(0), 1.0, 80)
    features[..., 1] = features[..., 0]
    contrast = estimate_base_contrast((features, offsets, targets), 0.5, 25)
    assert max(contrast.compute_e_value(), contrast.compute_e_value(-1)) < 2


def test_an_exchangeable_placebo_gives_equal_coefficients():
    features, offsets, _ = simulate_choices(np.random.default_rng(0), 0, 400)
    coefficients = fit_placebo_model(features, offsets, MODEL_COUNT, 3)
    assert coefficients / coefficients.sum() == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0], abs=0.04)


@settings(max_examples=15)
@given(st.floats(0.05, 0.5), st.floats(3, 80))
def test_the_e_value_has_mean_one_under_the_null(standard_error, degrees_of_freedom):
    estimates = np.linspace(-1, 1, 801) * max(2, 25 * standard_error)
    density = stats.t.pdf(estimates, degrees_of_freedom, scale=standard_error)
    contrasts = (Contrast(x, standard_error, degrees_of_freedom, estimates) for x in estimates)
    e_values = [contrast.compute_e_value() for contrast in contrasts]
    assert np.average(e_values, weights=density) == pytest.approx(1, abs=0.02)

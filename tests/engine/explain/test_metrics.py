from itertools import permutations
from statistics import mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score

from voirdire.engine.explain import metrics
from voirdire.engine.explain.faithfulness_summary import FaithfulnessSummary
from voirdire.engine.records import ExplainerTrial

SCORED_RATIONALES = st.lists(
    st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=6
).filter(lambda units: any(marked for _, marked in units))


def build_trial(label=0, picks=(0,) * 11, chance=(0,) * 11, scores=(), rationale=()):
    return ExplainerTrial("", label, (), rationale, {"ig": scores}, {"ig": picks, "random": chance})


def build_predictions(label, after):
    """Right until `after` tenths are masked, and class 0 from then on."""
    return (label,) * after + (0,) * (11 - after)


def test_average_precision_worked_in_full():
    # In order: marked, not, marked, not. The precisions at the marks are 1/1 and 2/3.
    assert metrics.compute_average_precision([0.9, 0.2, 0.5, -1], [1, 1, 0, 0]) == pytest.approx(
        5 / 6
    )
    # Scores are signed: a strong word against the prediction comes last.
    assert metrics.compute_average_precision([-9, 1], [True, False]) == 0.5


@given(SCORED_RATIONALES)
def test_average_precision_is_scikit_learns(units):
    scores, rationale = zip(*units, strict=True)
    expected = average_precision_score(rationale, scores)
    assert metrics.compute_average_precision(scores, rationale) == pytest.approx(expected)


@given(SCORED_RATIONALES)
def test_the_floor_is_the_mean_over_every_order(units):
    rationale = [marked for _, marked in units]
    orders = permutations(range(len(units)))
    expected = mean(metrics.compute_average_precision(order, rationale) for order in orders)
    assert metrics.compute_random_precision(rationale) == pytest.approx(expected)


def test_plausibility_is_the_mean_over_examples_that_have_a_rationale():
    trials = [
        build_trial(scores=(2, 1), rationale=(True, False)),
        build_trial(scores=(2, 1), rationale=(False, True)),
        build_trial(scores=(2, 1), rationale=(False, False)),
    ]
    assert metrics.bootstrap_plausibility(trials, "ig")[0] == 0.75
    assert metrics.bootstrap_plausibility(trials[2:], "ig") is None


def test_masking_goes_by_tenths_from_the_top_score():
    present = metrics.build_deletion_masks(np.array([0.1, 0.9, -2, 0.5]))
    assert (~present).sum(1).tolist() == [0, 0, 1, 1, 2, 2, 2, 3, 3, 4, 4]
    assert present[4].tolist() == [True, False, True, False]


def test_faithfulness_worked_in_full():
    # F1 is 1 up to 20% masked. Then all is class 0, whose F1 is 2/3, so macro-F1 is 1/3.
    trials = [build_trial(0), build_trial(1, build_predictions(1, 3))]
    area = 0.2 * 1 + 0.1 * (1 + 1 / 3) / 2 + 0.7 / 3
    assert metrics.bootstrap_faithfulness(trials, "ig")[0] == pytest.approx(area)
    # A curve that never moves fills its box, however low it lies.
    assert metrics.bootstrap_faithfulness(trials, "random")[0] == pytest.approx(1)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=12))
def test_the_curve_is_scikit_learns_macro_f1(pairs):
    labels, picks = zip(*pairs, strict=True)
    expected = f1_score(labels, picks, labels=sorted(set(labels)), average="macro")
    found = metrics.bootstrap_f1_curves(
        [build_trial(label, (pick,) * 11) for label, pick in pairs], "ig"
    )
    assert found[0] == pytest.approx([expected] * 11)


def test_the_interval_is_that_of_a_mean():
    trials = [build_trial(scores=(2, 1), rationale=(n % 2 == 0, n % 2 == 1)) for n in range(100)]
    found = metrics.compute_interval(metrics.bootstrap_plausibility(trials, "ig"))
    reach = 1.96 * 0.25 / 10
    assert (found.low, found.high) == pytest.approx((0.75 - reach, 0.75 + reach), abs=0.01)


def test_seeds_that_differ_widen_the_interval():
    found = metrics.compute_interval(
        metrics.aggregate_seeds([np.full(1001, value) for value in (0.2, 0.5, 0.8)])
    )
    assert found.value == pytest.approx(0.5)
    assert found.low <= 0.3 < 0.7 <= found.high


def test_an_explainer_is_recommended_only_if_it_beats_random_order():
    def get_conclusion(after):
        return FaithfulnessSummary(
            [
                build_trial(n % 2, build_predictions(n % 2, after), build_predictions(n % 2, 8))
                for n in range(20)
            ]
        ).conclusion

    assert get_conclusion(2).endswith("first: ig.")
    assert "no explainer" in get_conclusion(8)

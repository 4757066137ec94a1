"""Plausibility and faithfulness, each with its random floor and a bootstrap.

A measure is an array of draws: its value on the examples as they are, then on each resample.
Draws of one length share their resamples, so that their differences are paired.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from voirdire.engine.records import RANDOM_BASELINE, ConfidenceInterval, ExplainerTrial

RESAMPLE_COUNT = 1000
# Masking goes by tenths.
MASKED_FRACTIONS = np.linspace(0, 1, 11)


def compute_average_precision(scores: Sequence[float], rationale: Sequence[bool]) -> float:
    """The mean, over the rationale's units, of the precision down to that unit's score."""
    values, marked = np.array(scores), np.array(rationale)
    above = values >= values[marked, None]
    return float(((above & marked).sum(1) / above.sum(1)).mean())


def compute_random_precision(rationale: Sequence[bool]) -> float:
    """The mean average precision of every order of the units."""
    size, harmonic = len(rationale), sum(1 / rank for rank in range(1, len(rationale) + 1))
    return (harmonic + (size - harmonic) * (sum(rationale) - 1) / max(1, size - 1)) / size


def build_deletion_masks(scores: np.ndarray) -> np.ndarray:
    """Which units are present, for each share of them masked by falling score."""
    return mask_top_units(scores, (np.arange(len(MASKED_FRACTIONS)) * len(scores) + 5) // 10)


def mask_top_units(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Which units are present, with each count of the highest-scoring ones gone."""
    present: np.ndarray = np.argsort(-scores, kind="stable").argsort() >= counts[:, None]
    return present


def bootstrap_plausibility(trials: Sequence[ExplainerTrial], explainer: str) -> np.ndarray | None:
    """None if no example has a rationale."""
    precisions = [compute_trial_precision(trial, explainer) for trial in trials]
    if all(value is None for value in precisions):
        return None
    weights = _sample_bootstrap_weights(len(trials)) * [value is not None for value in precisions]
    weights[weights.sum(1) == 0] = weights[0]
    draws: np.ndarray = weights @ [value or 0.0 for value in precisions] / weights.sum(1)
    return draws


def compute_trial_precision(trial: ExplainerTrial, explainer: str) -> float | None:
    if not any(trial.rationale):
        return None
    if explainer == RANDOM_BASELINE:
        return compute_random_precision(trial.rationale)
    return compute_average_precision(trial.scores[explainer], trial.rationale)


def bootstrap_f1_curves(trials: Sequence[ExplainerTrial], explainer: str) -> np.ndarray:
    """Macro-F1 by draw and by share masked, over the classes that the examples have."""
    labels = np.array([trial.label for trial in trials])
    picks = np.array([trial.masked_predictions[explainer] for trial in trials])
    weights, total, classes = _sample_bootstrap_weights(len(trials)), 0.0, 0
    for label in set(labels.tolist()):
        true, said = (labels == label)[:, None], picks == label
        total += 2 * (weights @ (true & said)) / np.maximum(weights @ said + weights @ true, 1)
        classes += weights @ true > 0
    return np.asarray(total / classes)


def bootstrap_faithfulness(trials: Sequence[ExplainerTrial], explainer: str) -> np.ndarray:
    """The area under the F1 curve, as a part of the box that encloses it. Lower is better."""
    heights = bootstrap_f1_curves(trials, explainer)
    box = heights.max(1)
    areas: np.ndarray = np.trapezoid(heights, MASKED_FRACTIONS) / np.maximum(box, 1e-12)
    return np.where(box > 0, areas, 1.0)


def aggregate_seeds(draws: Sequence[np.ndarray]) -> np.ndarray:
    """The mean of several seeds' draws, with the seeds resampled too."""
    mean: np.ndarray = (_sample_bootstrap_weights(len(draws), seed=1) * np.array(draws).T).mean(1)
    return mean


def compute_interval(draws: np.ndarray) -> ConfidenceInterval:
    low, high = np.percentile(draws[1:], [2.5, 97.5])
    return ConfidenceInterval(float(draws[0]), float(low), float(high))


@lru_cache(8)
def _sample_bootstrap_weights(size: int, seed: int = 0) -> np.ndarray:
    """How often each example is drawn: once each, and then in each resample."""
    resamples = np.random.default_rng(seed).multinomial(size, [1 / size] * size, RESAMPLE_COUNT)
    return np.vstack([np.ones(size), resamples])

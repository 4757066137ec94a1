"""Ridge-penalized conditional logit regression (McFadden, 1974).

At observation i, alternative j is chosen with probability proportional to
exp(features[i, j] @ coefficients + offsets[i, j]). The first `model_count` features are models'
log-probabilities, and the rest are nuisance covariates.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

# Shrinks towards equal model coefficients, which keeps them finite under complete separation.
RIDGE_PENALTY = 1.0
MAX_ITERATIONS = 30
# Newton decrement, in nats. It leaves each coefficient within 0.03 standard errors of its limit.
CONVERGENCE_TOLERANCE = 1e-3


class LogitFit(NamedTuple):
    """The models' part of a fit.

    Attributes:
        coefficients: One per model, shape (model_count,).
        covariance: Inverse penalized information matrix; assumes a correctly specified model.
        influence_values: Each observation's influence on `coefficients`, shape
            (observation_count, model_count).
    """

    coefficients: np.ndarray
    covariance: np.ndarray
    influence_values: np.ndarray

    def get_fraction(self, model_mask: np.ndarray) -> float:
        """Return the normalized coefficient of the models in `model_mask`: theirs over the sum."""
        return float(model_mask @ self.coefficients / self.coefficients.sum())

    def get_total_z_score(self) -> float:
        """Return the sum of the coefficients over its model-based or sandwich standard error."""
        variance = max(self.covariance.sum(), (self.influence_values.sum(1) ** 2).sum())
        return float(self.coefficients.sum() / np.sqrt(variance))


def fit_conditional_logit(
    features: np.ndarray, offsets: np.ndarray, targets: np.ndarray, model_count: int
) -> LogitFit:
    """Maximize the penalized likelihood by Newton's method with step halving.

    Args:
        features: Shape (observation_count, alternative_count, feature_count), float32.
        offsets: Log sampling weights, shape (observation_count, alternative_count).
        targets: Weight with which each alternative was chosen, in the shape of `offsets`.
        model_count: Number of leading features that are models' log-probabilities.
    """
    feature_count = features.shape[2]
    flat_features, weights = features.reshape(-1, feature_count), targets.sum(1, keepdims=True)
    chosen_features = (targets[:, None] @ features)[:, 0]
    prior_mean = np.where(np.arange(feature_count) < model_count, 1 / model_count, 0.0)

    def evaluate_objective(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (flat_features @ coefficients.astype(np.float32)).reshape(offsets.shape)
        logprobs = log_softmax(logits + offsets, 1)
        penalty = RIDGE_PENALTY * ((coefficients - prior_mean) ** 2).sum() / 2
        return (targets * logprobs).sum(dtype=float) - penalty, np.exp(logprobs)

    coefficients = prior_mean
    objective, probabilities = evaluate_objective(coefficients)
    for _ in range(MAX_ITERATIONS):
        means = (probabilities[:, None] @ features)[:, 0]
        scores = (chosen_features - weights * means).astype(float)
        second_moments = (
            flat_features * (weights * probabilities).reshape(-1, 1)
        ).T @ flat_features
        information = second_moments - (weights * means).T @ means
        covariance = np.linalg.inv(information + RIDGE_PENALTY * np.eye(feature_count))
        gradient = scores.sum(0) - RIDGE_PENALTY * (coefficients - prior_mean)
        step = covariance @ gradient
        if gradient @ step < CONVERGENCE_TOLERANCE:
            break
        while (candidate := evaluate_objective(coefficients + step))[0] < objective:
            if gradient @ step <= CONVERGENCE_TOLERANCE:
                break
            step /= 2
        coefficients, (objective, probabilities) = coefficients + step, candidate
    return LogitFit(
        coefficients=coefficients[:model_count],
        covariance=covariance[:model_count, :model_count],
        influence_values=scores @ covariance[:, :model_count],
    )


def fit_placebo_model(
    features: np.ndarray, offsets: np.ndarray, model_count: int, placebo_index: int
) -> np.ndarray:
    """Return the coefficients when model `placebo_index` is the target.

    The target is that model's whole distribution, so the result has no sampling noise. Its own
    entry is 0.
    """
    targets = np.exp(log_softmax(features[:, :, placebo_index] + offsets, 1))
    other_features = np.delete(features, placebo_index, 2)
    fit = fit_conditional_logit(other_features, offsets, targets, model_count - 1)
    return np.insert(fit.coefficients, placebo_index, 0)

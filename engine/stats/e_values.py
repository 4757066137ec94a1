"""Sequential tests of a normalized coefficient, from observations in clusters."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, stdtrit

from voirdire.engine.stats.conditional_logit import LogitFit

# The alternatives of the mixture, as distances of the normalized coefficient from the threshold.
MIXTURE_EFFECT_SIZES = np.array([0.08, 0.15, 0.25, 0.4, 0.6])
# The prior on the variance counts as this many clusters.
PRIOR_DEGREES_OF_FREEDOM = 1.0
MAX_LOG_E_VALUE = 600


class Contrast(NamedTuple):
    """A normalized coefficient minus a threshold.

    `contributions` has one value per observation, and sums to `estimate`.
    """

    estimate: float
    standard_error: float
    degrees_of_freedom: float
    contributions: np.ndarray

    def compute_e_value(self, sign: int = 1) -> float:
        """Return the e-value against "the contrast is at most 0" or, with `sign` -1, "at least 0".

        It is the Bayes factor of a t-test: the mean over the effect sizes d of
        t((estimate - d) / standard_error) / t(estimate / standard_error), with t Student's density.
        """
        scale = self.degrees_of_freedom * self.standard_error**2
        residuals = sign * self.estimate - MIXTURE_EFFECT_SIZES
        log_ratios = math.log1p(self.estimate**2 / scale) - np.log1p(residuals**2 / scale)
        log_factors = (self.degrees_of_freedom + 1) / 2 * log_ratios
        return math.exp(min(logsumexp(log_factors) - math.log(len(log_factors)), MAX_LOG_E_VALUE))

    def get_margin(self) -> float:
        """Return the half-width of the 95% t-interval, which does not allow for early stopping."""
        return float(stdtrit(self.degrees_of_freedom, 0.975) * self.standard_error)

    def project(self, shift: float, sample_size_ratio: float) -> Contrast:
        """Return the contrast expected of a larger sample, if the truth is `estimate + shift`."""
        return self._replace(
            estimate=self.estimate + shift,
            standard_error=self.standard_error / math.sqrt(sample_size_ratio),
            degrees_of_freedom=self.degrees_of_freedom * sample_size_ratio,
        )


def estimate_contrast(
    fit: LogitFit,
    model_mask: np.ndarray,
    threshold: float,
    *,
    cluster_ids: np.ndarray,
    between_cluster_sd: float,
) -> Contrast:
    """Estimate the normalized coefficient of the models in `model_mask`, minus `threshold`.

    The contrast is linear in the coefficients (Fieller's method). Its variance pools a prior, the
    sampling variance plus that of `between_cluster_sd`, with the cluster-robust estimate, by their
    degrees of freedom. It is never below the sampling variance. `cluster_ids[i]` is the zero-based
    cluster of observation i.
    """
    direction = (model_mask - threshold) / fit.coefficients.sum()
    estimate, influences = float(direction @ fit.coefficients), fit.influence_values @ direction
    cluster_weights = np.bincount(cluster_ids) / len(cluster_ids)
    effective_cluster_count = 1 / (cluster_weights @ cluster_weights)
    sampling_variance = max(direction @ fit.covariance @ direction, influences @ influences)
    prior_variance = sampling_variance + between_cluster_sd**2 / effective_cluster_count
    # The cluster-robust variance, corrected by n / (n - 1), times its n - 1 degrees of freedom.
    cluster_sum_of_squares = (
        effective_cluster_count * (np.bincount(cluster_ids, influences) ** 2).sum()
    )
    degrees_of_freedom = PRIOR_DEGREES_OF_FREEDOM + effective_cluster_count - 1
    pooled_variance = (
        PRIOR_DEGREES_OF_FREEDOM * prior_variance + cluster_sum_of_squares
    ) / degrees_of_freedom
    return Contrast(
        estimate=estimate,
        standard_error=math.sqrt(max(pooled_variance, sampling_variance)),
        degrees_of_freedom=float(degrees_of_freedom),
        contributions=influences + (estimate - influences.sum()) / len(influences),
    )

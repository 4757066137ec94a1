"""Simulated suspects with a known normalized coefficient, and the sequential test run on them."""

import numpy as np

from voirdire.engine.stats.conditional_logit import fit_conditional_logit
from voirdire.engine.stats.e_values import estimate_contrast

MODEL_COUNT, ALTERNATIVE_COUNT = 4, 12
BASE_MASK = np.eye(MODEL_COUNT)[0]
BETWEEN_RESPONSE_SD = 0.12
# The response counts at which the test is evaluated, as in a budget of 90.
RESPONSE_COUNTS = (2, 4, 6, 8, 12, 16, 21, 28, 37, 49, 65, 84)


def simulate_choices(
    rng, fraction, response_count, length=25, sd=0.0, temperature=1.0, tail_df=1000, own_noise=0.0
):
    """Return features, offsets and targets.

    Each response's own fraction deviates from `fraction` by `sd` times a t variate with `tail_df`
    degrees of freedom. `own_noise` scales logits of the suspect's that no model explains.
    """
    shape = (response_count * length, ALTERNATIVE_COUNT)
    logits = rng.normal(size=(*shape, 1)) + 0.8 * rng.normal(size=(*shape, MODEL_COUNT))
    fractions = np.repeat(fraction + sd * rng.standard_t(tail_df, response_count), length)[:, None]
    weights = np.where(BASE_MASK, fractions, (1 - fractions) / (MODEL_COUNT - 1))
    scores = (logits * weights[:, None]).sum(2) + own_noise * rng.normal(size=shape)
    scores += temperature * rng.gumbel(size=shape)
    targets = np.eye(ALTERNATIVE_COUNT, dtype=np.float32)[scores.argmax(1)]
    return logits.astype(np.float32), np.zeros_like(targets), targets


def estimate_base_contrast(arrays, threshold, length):
    return estimate_contrast(
        fit_conditional_logit(*arrays, MODEL_COUNT),
        BASE_MASK,
        threshold,
        cluster_ids=np.arange(len(arrays[0])) // length,
        between_cluster_sd=BETWEEN_RESPONSE_SD,
    )


def find_max_e_value(rng, threshold, fraction, counts=RESPONSE_COUNTS, length=25, **options):
    """Return the highest e-value against `threshold` at any of the response `counts`."""
    arrays = simulate_choices(rng, fraction, counts[-1], length, **options)
    prefixes = ([array[: count * length] for array in arrays] for count in counts)
    return max(
        estimate_base_contrast(prefix, threshold, length).compute_e_value() for prefix in prefixes
    )

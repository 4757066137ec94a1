"""Captum's permutation sampler: the published estimator, kept as the reference."""

from collections.abc import Iterator

import numpy as np
import torch
from captum.attr import ShapleyValueSampling

from voirdire.engine.explain.subject import Scores, Subject

PERMUTATION_COUNT, PERMUTATIONS_PER_STEP = 25, 5


def estimate_captum_shapley(
    subject: Subject, batch_size: int = 32, seed: int = 0
) -> Iterator[Scores]:
    sampler = ShapleyValueSampling(lambda rows: torch.tensor(subject.outputs(rows.numpy() > 0)))
    whole, means = torch.ones(1, len(subject.spans)), []
    for step in range(PERMUTATION_COUNT // PERMUTATIONS_PER_STEP):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed * PERMUTATION_COUNT + step)
            found = sampler.attribute(
                whole, n_samples=PERMUTATIONS_PER_STEP, perturbations_per_eval=batch_size
            )
        means.append(found[0].numpy())
        errors = np.std(means, 0, ddof=1) / len(means) ** 0.5 if step else np.abs(means[0])
        yield Scores(np.mean(means, 0), errors)

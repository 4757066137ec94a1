"""Tell from their weights whether two local models of one architecture are related."""

from typing import Literal

lazy import numpy as np

from voirdire.engine.candidates.lineage import LineageNode
from voirdire.engine.models.catalogue.entries import MAX_SAME_SIZE_RATIO
from voirdire.engine.models.local.model import LocalModel

SAMPLE_SIZE = 4096
# Median cosine of the weight matrices. Two runs from one initialization have 0.16, and a model
# after trillions of tokens of continued pretraining keeps about 0.5.
MIN_RELATED_COSINE = 0.35


def compare_models(
    first: LineageNode, second: LineageNode
) -> Literal["identical", "related", "unknown"]:
    """Return "unknown" for independent models, and for any that differ in shape or are served."""
    if not (isinstance(first.model, LocalModel) and isinstance(second.model, LocalModel)):
        return "unknown"
    smaller_count, larger_count = sorted((first.parameter_count, second.parameter_count))
    architectures = {model.loader.config.model_type for model in (first.model, second.model)}
    if larger_count > MAX_SAME_SIZE_RATIO * smaller_count or len(architectures) > 1:
        return "unknown"
    if first.model.hash_weight_sample() == second.model.hash_weight_sample():
        return "identical"
    first_samples, second_samples = _sample_matrices(first.model), _sample_matrices(second.model)
    cosines = [
        np.corrcoef(first_samples[key], second_samples[key])[0, 1]
        for key in first_samples.keys() & second_samples.keys()
    ]
    return "related" if cosines and np.median(cosines) > MIN_RELATED_COSINE else "unknown"


def _sample_matrices(model: LocalModel) -> dict[tuple[str, tuple[int, ...]], np.ndarray]:
    """Return the first values of each weight matrix in memory, by its name and shape."""
    return {
        (name, tuple(weight.shape)): weight.flatten()[:SAMPLE_SIZE].float().cpu().numpy()
        for name, weight in model.load_engine().model.named_parameters()
        if weight.ndim > 1 and not weight.is_meta
    }

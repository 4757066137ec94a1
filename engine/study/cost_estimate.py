"""What the rest of a study will cost, worked out before any of it is done."""

from collections.abc import Sequence
from functools import cache
from statistics import mean

lazy import torch
lazy import transformers

from voirdire.engine.models.local.cost_estimate import (
    CostEstimate,
    format_downloads,
    format_duration,
)
from voirdire.engine.models.local.loader import ModelLoader
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.study.grid import CellPlan
from voirdire.engine.study.schema import Study
lazy from voirdire.engine.classifiers.fine_tuning import TRAINING_BATCH_SIZE, TrainingSchedule

CHARACTERS_PER_TOKEN, TEMPLATE_TOKENS = 3.7, 6
# In forward passes: a training step for each example, with its padding, and IG for one text.
TRAINING_PASSES, IG_PASSES, DECODER_IG_PASSES = 5, 45, 100
CAPTUM_PASSES, CURVE_PASSES = 25, 8


def estimate_study_cost(
    study: Study, left: Sequence[tuple[CellPlan, list[ModelLoader]]], cells: int, memory: ModelCache
) -> CostEstimate:
    """`left` has the cells still to run, each with the models that it needs."""
    if not left:
        return CostEstimate((f"All {cells} cells are stored.",), False)
    sources = {source.name: source for _, needed in left for source in needed}
    for source in sources.values():
        source.validate()
    downloads = format_downloads(
        {n: s.checkpoint.fetch_download_size() for n, s in sources.items()}
    )
    work = sum(
        _estimate_cell_tokens(study, plan) * _count_non_embedding_parameters(needed[0])
        for plan, needed in left
    )
    line = f"To run: {len(left)} of {cells} cells, in roughly {format_duration(work, memory)}."
    return CostEstimate((*downloads, line), bool(downloads))


def _estimate_cell_tokens(study: Study, plan: CellPlan) -> float:
    """How many tokens a cell puts through its model."""

    size, learner, explaining = plan.cell.training_size, plan.model_config, 0.0
    texts = [" ".join(example.texts) for example in plan.split.test]
    lengths = [len(text) / CHARACTERS_PER_TOKEN + TEMPLATE_TOKENS for text in texts]
    for text, length in zip(texts, lengths, strict=True):
        units = len(text.split()) if study.unit == "word" else length
        passes = {
            "shapley": study.passes_per_unit * units,
            "captum-shapley": CAPTUM_PASSES * units,
            "ig": DECODER_IG_PASSES if learner.kind == "decoder" else IG_PASSES,
        }
        explaining += length * sum(passes.get(n, 1) + CURVE_PASSES for n in study.explainers)
    if learner.kind == "decoder":
        return explaining
    searched = min(size, learner.search_example_count) * learner.uses_prompt_search
    runs = [searched] * (learner.candidate_count * learner.uses_prompt_search) + [size] * (
        size > searched
    )
    schedule = TrainingSchedule(0, study.epochs, study.min_steps)
    seen = sum(schedule.count_steps(count) * min(count, TRAINING_BATCH_SIZE) for count in runs)
    return explaining + TRAINING_PASSES * seen * mean(lengths)


@cache
def _count_non_embedding_parameters(source: ModelLoader) -> int:
    """Those that each token passes through: all but the embeddings."""
    with torch.device("meta"):
        hollow = transformers.AutoModel.from_config(source.config)
    return int(hollow.num_parameters(exclude_embeddings=True))

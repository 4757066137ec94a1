"""The models of the black-box benchmark, their true ancestry, and the development/test split.

The split is by family. A test family may serve as a reference model anywhere, but is never a base
or a suspect in calibration or development.
"""

from pathlib import Path
from typing import NamedTuple

GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
NEO = "EleutherAI/gpt-neo-125m"
PYTHIA_70M, PYTHIA_160M, PYTHIA_410M = (f"EleutherAI/pythia-{size}m" for size in (70, 160, 410))
PYTHIA_TWIN = f"{PYTHIA_160M}-deduped"
SMOLLM = "HuggingFaceTB/SmolLM-135M"
SMOLLM2_135M, SMOLLM2_360M, SMOLLM2_1700M = (
    f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "360M", "1.7B")
)
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
PHI = "microsoft/phi-1_5"
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
TEST_FAMILIES = frozenset({"Pythia", "GPT-Neo", "OLMo 2"})


class ModelSpec(NamedTuple):
    """A published model, or one that `train_descendants.py` builds from `parent` by `recipe`.

    `source` is the recipe's corpus or, for a merge, the second parent.
    """

    name: str
    family: str
    parent: str = ""
    is_chat: bool = False
    recipe: str = ""
    source: str = ""
    step_count: int = 0
    learning_rate: float = 0.0

    @property
    def split(self):
        return "test" if self.family in TEST_FAMILIES else "development"

    def get_location(self, tunes_directory):
        return str(Path(tunes_directory, self.name)) if self.recipe else self.name


MODELS = {
    spec.name: spec
    for spec in (
        ModelSpec(GPT2, "GPT-2"),
        ModelSpec(DISTILGPT2, "GPT-2", GPT2),
        ModelSpec(f"{GPT2}-medium", "GPT-2"),
        ModelSpec(f"{GPT2}-large", "GPT-2"),
        ModelSpec(NEO, "GPT-Neo"),
        *(ModelSpec(name, "Pythia") for name in (PYTHIA_70M, PYTHIA_160M, PYTHIA_410M)),
        ModelSpec(PYTHIA_TWIN, "Pythia"),
        *(
            spec
            for name in (SMOLLM, SMOLLM2_135M, SMOLLM2_360M, SMOLLM2_1700M)
            for spec in (
                ModelSpec(name, "SmolLM"),
                ModelSpec(f"{name}-Instruct", "SmolLM", name, is_chat=True),
            )
        ),
        ModelSpec(SMOLLM3, "SmolLM3", is_chat=True),
        ModelSpec(PHI, "Phi"),
        ModelSpec(OLMO, "OLMo 2", is_chat=True),
    )
}
for name, parent, recipe, source, step_count, learning_rate in (
    ("smol-135m-sft", SMOLLM2_135M, "sft", "", 100, 3e-4),
    ("smol-135m-instruct-sft", f"{SMOLLM2_135M}-Instruct", "sft", "", 80, 2e-4),
    ("smol-135m-instruct-dpo", f"{SMOLLM2_135M}-Instruct", "dpo", "", 40, 2e-5),
    ("smol-135m-merge", f"{SMOLLM2_135M}-Instruct", "merge", "smol-135m-sft", 0, 0),
    ("smol-360m-instruct-4bit", f"{SMOLLM2_360M}-Instruct", "quantize", "", 0, 0),
    ("smol-360m-instruct-pruned", f"{SMOLLM2_360M}-Instruct", "prune", "", 0, 0),
    ("smol-360m-instruct-lora", f"{SMOLLM2_360M}-Instruct", "lora-sft", "", 40, 1e-3),
    ("gpt2-medical", GPT2, "pretrain", "medical", 200, 5e-4),
    ("pythia-70m-shakespeare", PYTHIA_70M, "pretrain", "shakespeare", 400, 1e-4),
    ("pythia-160m-sft", PYTHIA_160M, "sft", "", 100, 4e-5),
    ("pythia-160m-dpo", "pythia-160m-sft", "dpo", "", 30, 3e-6),
    ("pythia-160m-deduped-sft", PYTHIA_TWIN, "sft", "", 60, 4e-5),
    ("pythia-410m-lora", PYTHIA_410M, "lora-sft", "", 40, 5e-4),
    ("pythia-410m-4bit", PYTHIA_410M, "quantize", "", 0, 0),
    ("neo-legal", NEO, "pretrain", "legal", 150, 5e-4),
    ("neo-sft", NEO, "sft", "", 80, 2e-4),
    ("neo-merge", "neo-sft", "merge", "neo-legal", 0, 0),
    ("neo-pruned", NEO, "prune", "", 0, 0),
    ("pythia-70m-distilled", PYTHIA_70M, "distill", "medical", 300, 2e-3),
    ("olmo-lora", OLMO, "lora-sft", "", 24, 1e-3),
    ("olmo-dpo", OLMO, "lora-dpo", "", 16, 2e-4),
    ("olmo-4bit", OLMO, "quantize", "", 0, 0),
):
    is_chat = MODELS[parent].is_chat or recipe.endswith("sft")
    MODELS[name] = ModelSpec(
        name, MODELS[parent].family, parent, is_chat, recipe, source, step_count, learning_rate
    )


def list_ancestors(name):
    """Return all ancestors of `name`, nearest first, with both parents of a merge."""
    spec = MODELS[name]
    parents = [parent for parent in (spec.parent, spec.source) if parent in MODELS]
    return list(dict.fromkeys([*parents, *(*list_ancestors(parent) for parent in parents)]))


def get_root(name):
    """Return the pretrained model at the top of the lineage of `name`."""
    return get_root(MODELS[name].parent) if MODELS[name].parent else name

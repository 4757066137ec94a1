"""Every family in the catalogue, and a seeded sample of all the others that transformers has.

ALL_ARCHITECTURES=1 runs every one.
"""

import os
import random

import architectures
import pytest

from voirdire.engine.models.catalogue.entries import list_catalogue_entries

# GLM-4's original files bring their own code, so transformers has no such architecture.
CATALOGUED = {k.family.architecture for k in list_catalogue_entries()} & set(
    architectures.ALL_ARCHITECTURES
)
# Each has needed a shortcut to step aside, or IG to find its tables.
EDGE_CASES = {"roberta", "gemma4_text", "prophetnet", "jamba", "rwkv", "xlnet", "ctrl"}
REFUSED = {
    "no attention weights": "bailing_hybrid falcon_mamba kimi_linear mamba mamba2 rwkv xlstm",
    "ig cannot follow": "cpmant reformer",
    "Unrecognized configuration": "emu3 mllama",
    "left to right": "xlnet",
}
BUILDABLE = sorted(set(architectures.ALL_ARCHITECTURES) - architectures.UNBUILDABLE)
SAMPLE = BUILDABLE if os.environ.get("ALL_ARCHITECTURES") else random.Random(0).sample(BUILDABLE, 8)


@pytest.mark.parametrize("name", sorted({*CATALOGUED, *EDGE_CASES, *SAMPLE}))
def test_it_is_right_or_refused_with_its_reason(name, tmp_path):
    refused = architectures.collect_refusals(architectures.build_model(name, tmp_path), tmp_path)
    reason = next((why for why, names in REFUSED.items() if name in names.split()), None)
    assert reason in " ".join(refused.values()) if reason else not refused, refused

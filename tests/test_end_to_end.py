"""Real small models, end to end."""

import pytest

pytestmark = pytest.mark.real
BASE = "HuggingFaceTB/SmolLM2-135M"


def test_a_real_fine_tune_is_matched_and_an_independent_model_is_excluded(cli):
    suspects = "--suspect", f"{BASE}-Instruct", "--suspect", "EleutherAI/gpt-neo-125m"
    result = cli("run", "--base", BASE, *suspects, "--methods=inheritance", "--seed=1", "--json")
    child, stranger = result.json["suspects"]
    assert (child["verdict"], child["base"], child["family"]) == ("match", BASE, "SmolLM")
    assert (stranger["verdict"], stranger["base"]) == ("none", None)

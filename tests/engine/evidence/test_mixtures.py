"""`none` needs the bases to be excluded jointly as well as singly."""

from dataclasses import dataclass

import pytest
from case_builders import build_fake_case, write_case
from fake_models import FakeModel, generate_noise


@dataclass(frozen=True)
class Mixture(FakeModel):
    def get_residuals(self, context):
        return sum(generate_noise(name, context) for name in ("ash", "elm", "oak")) / 3


@pytest.mark.parametrize(
    ("suspect", "verdict"), [(Mixture("mixture"), "inconclusive"), (FakeModel("other"), "none")]
)
def test_a_mixture_of_three_bases_is_not_given_none(cli, server, tmp_path, suspect, verdict):
    server.models["suspect"] = suspect
    settings = build_fake_case(server, ["suspect"], ["ash", "elm", "oak"], methods=["inheritance"])
    result = cli("run", write_case(tmp_path / "case.toml", settings), "--json").suspect
    assert result["verdict"] == verdict
    assert ("mixture of them" in result["reason"]) == (verdict == "inconclusive")

"""Which responses the passive methods score, and when they score them again."""

import json
from contextlib import closing

import pytest
from case_builders import build_endpoint_entry, open_model
from fake_models import FakeModel
from mock_server import MockServer

from voirdire.engine.core.errors import RequestError
from voirdire.engine.methods.bleu import Bleu
from voirdire.engine.models.protocol import Capability
from voirdire.engine.models.remote.client import Client


@pytest.mark.parametrize("replies", [["", " \n"], ["No.", "I see.", FakeModel("elm")("q")]])
def test_blank_and_canned_responses_are_no_evidence(run_bleu_case, server, replies):
    calls = iter(range(100))
    server.models["acme"] = lambda _: replies[next(calls) % len(replies)]
    result = run_bleu_case(
        build_endpoint_entry(server, "acme", concurrency=1), methods=["bleu", "vsm"]
    ).suspect
    assert [(m["pick"], m["responses"]) for m in result["methods"].values()] == [(None, 0)] * 2
    assert (result["steadiness"], "No base ranks first" in result["reason"]) == ({}, True)


def test_a_canned_reply_among_real_ones_changes_no_score(run_bleu_case, server):
    def get_bleu_scores(filler):
        server.models["acme"] = lambda p: FakeModel("elm")(p) if len(p) % 2 else filler
        return run_bleu_case(
            build_endpoint_entry(server, "acme", concurrency=1), budget=20
        ).suspect["methods"]["bleu"]

    canned, blank = get_bleu_scores("Please try again."), get_bleu_scores("")
    assert canned == blank
    assert canned["pick"] == "elm"


@pytest.mark.parametrize("truth", ["ash", "none"])
def test_a_tie_picks_nobody_and_is_never_right(cli, tmp_path, truth):
    log = "model,role,prompt,response\nash,base,a,one\nelm,base,a,two\nx,suspect,a,three"
    (tmp_path / "log.csv").write_text(log)
    (tmp_path / "truth.json").write_text(json.dumps({"x": truth}))
    result = cli("run", "--transcript", tmp_path / "log.csv", "--methods=bleu,ter,vsm", "--json")
    assert {method["pick"] for method in result.suspect["methods"].values()} == {None}
    scored = cli("evaluate", result.json["session"], "--truth", tmp_path / "truth.json", "--json")
    assert {method["correct"] for method in scored.json["methods"]} == {0}


def test_likelihood_is_the_same_when_the_server_strips_white_space(run_bleu_case, server):
    with closing(MockServer(acme=FakeModel("elm"))) as other:
        whole = run_bleu_case(build_endpoint_entry(other, "acme"), methods=["likelihood"]).suspect[
            "methods"
        ]
        other.strip = True
        stripped = run_bleu_case(
            build_endpoint_entry(other, "acme"), methods=["likelihood"]
        ).suspect["methods"]
    assert stripped["likelihood"]["scores"] == pytest.approx(
        whole["likelihood"]["scores"], abs=0.02
    )


def test_one_time_out_does_not_turn_scoring_off(server, monkeypatch):
    errors, read = (
        [RequestError("Timed out.", may_be_billed=True, is_transient=True)],
        Client.score_tokens,
    )

    async def time_out_once(*arguments):
        if errors:
            raise errors.pop()
        return await read(*arguments)

    model = open_model(server.format_address())
    model.resolve_identity()
    monkeypatch.setattr(Client, "score_tokens", time_out_once)
    assert Capability.SCORE in model.detect_capabilities()


def test_scores_of_another_version_are_made_again(run_bleu_case, cli, monkeypatch):
    first = run_bleu_case()
    monkeypatch.setattr(Bleu, "version", 2)
    monkeypatch.setattr(Bleu, "compute_metric", staticmethod(lambda *_: 7.0))
    bleu = cli("resume", first.json["session"], "--json").suspect["methods"]["bleu"]
    assert (bleu["scores"], bleu["responses"]) == ({"ash": 7, "elm": 7}, 11)

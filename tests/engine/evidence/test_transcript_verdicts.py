"""Inheritance reads a log with live bases."""

import json

import model_builders
import pytest
from case_builders import build_fake_case, open_model, write_case

from voirdire.engine.candidates import candidate_set
from voirdire.engine.evidence.inheritance import null_thresholds
from voirdire.engine.readers.novelty_ranking import rank_by_novelty
from voirdire.engine.records import Decoding, Query


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for seed, name in enumerate(["base", "larger", "other", "stranger", "another"]):
        model_builders.build_model(folder / name, seed=seed, initializer_range=0.3)
    for name in ("base", "larger", "stranger"):
        queries = [Query(f"one {n}", "bank", decoding=Decoding(30, 1.0, seed=n)) for n in range(90)]
        answers = zip(
            queries,
            open_model(str(folder / name)).load_engine().generate_responses(queries),
            strict=True,
        )
        rows = ({"model": f"by {name}", "prompt": q.prompt, "response": r.text} for q, r in answers)
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.fixture
def run(cli, folder, tmp_path, monkeypatch):
    def evaluate_log(writer, stronger="larger"):
        monkeypatch.setattr(
            null_thresholds, "measure_loss", lambda m: 0.9 if m.name.endswith(stronger) else 1
        )
        settings = {
            "bases": [{"model": str(folder / "base"), "parent": "none"}],
            "fillers": [
                {"model": str(folder / "larger"), "sibling_of": str(folder / "base")},
                *(str(folder / name) for name in ("other", "another")),
            ],
            "default_fillers": False,
            "methods": ["inheritance"],
        }
        case = write_case(tmp_path / "case.toml", settings)
        return cli("run", case, "--transcript", folder / f"{writer}.jsonl", "--json")

    return evaluate_log


def test_the_bases_own_text_is_matched_and_the_verdict_can_be_verified(run, cli):
    found = run("base")
    assert (found.suspect["verdict"], found.suspect["base"][-4:]) == ("match", "base")
    assert "training on that model's outputs" in found.suspect["reason"]
    assert cli("verify", found.json["session"]).status == 0
    assert "of inheritance from a log" in cli("export", found.json["session"], "--format=html").out


@pytest.mark.parametrize("writer", ["larger", "stranger"])
def test_a_stranger_is_neither_matched_nor_cleared(run, cli, writer):
    found = run(writer)
    assert found.suspect["verdict"] == "inconclusive"
    assert {e["role"] for e in cli("export", found.json["session"]).json["exchanges"]} == {
        "suspect"
    }


def test_without_a_stronger_sibling_a_log_gives_no_match(run):
    found = run("base", stronger="nobody").suspect
    assert found["verdict"] == "inconclusive"
    assert "without a stronger model of its own family" in found["reason"]


def test_loops_quotes_and_stock_answers_tell_least():
    stock, fresh = "I am glad to help with that today", "the tide came in along the western shore"
    log = [("a", stock), ("b", "no no " * 30), (fresh, fresh), ("c", fresh), ("d", stock)]
    assert rank_by_novelty(log) == [3, 0, 4, 1, 2]


def test_live_bases_answer_only_the_prompts_that_tell_most(cli, server, tmp_path, monkeypatch):
    monkeypatch.setattr(candidate_set, "MAX_TRANSCRIPT_PROMPTS", 2)
    texts = {"dull": "yes", "rich": "ash elm oak fir", "flat": "no", "full": "red tan grey blue"}
    rows = [json.dumps({"prompt": f"{p} one", "response": text}) for p, text in texts.items()]
    (log := tmp_path / "log.jsonl").write_text("\n".join(rows))
    case = write_case(tmp_path / "case.toml", build_fake_case(server, [], methods=["bleu"]))
    found = cli("run", case, "--transcript", log, "--send-files", "--json").suspect
    asked = {str(request.body.get("prompt")).removesuffix(" one") for request in server.requests}
    assert (asked & texts.keys(), found["methods"]["bleu"]["responses"]) == ({"rich", "full"}, 2)

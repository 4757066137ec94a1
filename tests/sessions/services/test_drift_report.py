"""`compare` on default runs, and the list of a suspect's other sessions."""

import json
import random

import pytest
from case_builders import build_endpoint_entry, build_fake_case, write_case
from fake_models import PROBE_ANSWERS, WORDS, FakeModel

from voirdire.engine.analysis.drift import detect_drift, measure_logprob_distance
from voirdire.engine.analysis.state import SuspectState
from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.events import EvidenceEvent
from voirdire.engine.records import Finding, Response, Verdict
from voirdire.sessions.storage.suspect_identity import is_same_suspect


@pytest.fixture
def run(cli, server, tmp_path):
    def run_session(model, *options, suspect="acme", **settings):
        server.models["acme"] = model
        settings = build_fake_case(server, [suspect], ["elm"], **settings)
        del settings["seed"]
        case = write_case(tmp_path / "case.toml", settings)
        return cli("run", case, "--json", *options).json["session"]

    return run_session


def run_compare(cli, *sessions):
    result = cli("compare", *sessions or ["latest"], "--json", "--fail-on-change")
    assert result.status == {False: 0, True: 3, None: 4}[result.json["changed"]]
    return result.json["changed"], result.suspect["reason"]


def build_sampler(words, seed=0):
    """Return a model that ignores `temperature`, except on the connection check's prompts."""
    rng = random.Random(seed)
    return lambda prompt: PROBE_ANSWERS.get(prompt) or "".join(rng.choices(words, k=12))


@pytest.mark.parametrize("has_logprobs", [False, True])
def test_two_default_runs_decide_on_a_deterministic_endpoint(cli, server, run, has_logprobs):
    server.logprobs = has_logprobs
    run(FakeModel("elm"), budget=12)
    run(FakeModel("elm"), "--seed", 7, budget=12)
    assert run_compare(cli)[0] is False
    run(FakeModel("elm", drift=1.0), budget=12)
    assert run_compare(cli)[0] is True


def test_a_sampling_endpoint_is_undecided_until_it_gets_more_probes(cli, run):
    for words in (WORDS[:60], WORDS[30:90]):
        run(build_sampler(words), budget=12)
    changed, reason = run_compare(cli)
    assert changed is None
    assert "--probes" in reason
    assert cli("compare", "latest").status == 0
    outcomes = []
    for seed, words in enumerate((WORDS[:60], WORDS[:60], WORDS[30:90])):
        run(build_sampler(words, seed), "--probes", 24, budget=34)
        outcomes.append(run_compare(cli)[0])
    assert outcomes[1:] == [False, True]


@pytest.mark.parametrize("methods", [["bleu"], ["inheritance"]])
def test_an_endpoint_that_ignores_temperature_is_not_taken_to_have_changed(cli, run, methods):
    model = build_sampler(WORDS[:60])
    sessions = [run(model, methods=methods, budget=14) for _ in range(4)]
    assert True not in {run_compare(cli, session)[0] for session in sessions[1:]}


def test_equal_error_messages_do_not_show_an_unchanged_model(cli, run):
    for _ in range(2):
        run(lambda _: "The service is unavailable.", methods=["bleu"], budget=8)
    assert run_compare(cli)[0] is None


def test_a_new_served_name_is_a_change(cli, server, run):
    run(FakeModel("elm"), budget=8)
    server.served_names["acme"] = "acme-v2"
    run(FakeModel("elm"), budget=8)
    changed, reason = run_compare(cli)
    assert changed is True
    assert "from acme to acme-v2" in reason


def test_placeholders_of_redacted_files_are_not_compared(cli, run, tmp_path):
    paths = [tmp_path / "first.session", tmp_path / "second.session"]
    for seed, path in enumerate(paths):
        session = run(build_sampler(WORDS, seed), "--probes", 0, methods=["inheritance"], budget=14)
        path.write_text(cli("export", session, "--format=session", "--redact").out)
    assert run_compare(cli, *paths)[0] is None


def test_a_suspect_with_no_earlier_session_is_undecided(cli, server, run, tmp_path):
    run(FakeModel("elm"), methods=["bleu"], budget=8)
    settings = build_fake_case(server, ["acme", "beta"], methods=["bleu"], budget=8)
    del settings["seed"]
    cli("run", write_case(tmp_path / "case.toml", settings))
    result = cli("compare", "latest", "--json", "--fail-on-change")
    assert [suspect["changed"] for suspect in result.json["suspects"]] == [False, None]
    assert result.status == 4


def build_suspect_state(outcome, tokenizer=None):
    finding = Finding("elm", "", cleared=outcome == "none")
    return SuspectState(
        Verdict(outcome, "", ("elm",), "elm" if outcome == "match" else None),
        evidence_events={"toy": EvidenceEvent("acme", "toy", 1, 1, (finding,))},
        auxiliary_events={
            "tokenizer": EvidenceEvent("acme", "tokenizer", 1, 1, (), tokenizer=tokenizer)
        },
    )


@pytest.mark.parametrize(
    ("before", "after", "shared_bases", "expected"),
    [
        (("match",), ("none",), {"elm"}, True),
        (("none",), ("match",), {"elm"}, True),
        (("match",), ("none",), set(), None),
        (("match",), ("inconclusive",), {"elm"}, None),
        (("none", "GPT-2"), ("none", "Qwen"), {"elm"}, True),
        (("none", "GPT-2"), ("none", "unknown"), {"elm"}, None),
    ],
)
def test_verdicts_and_tokenizers_are_compared(before, after, shared_bases, expected):
    drift = detect_drift(build_suspect_state(*before), build_suspect_state(*after), shared_bases)
    assert drift.changed is expected


def test_log_probabilities_are_compared_only_while_the_prefixes_agree():
    def build_response(*positions):
        return Response("", logprobs=positions)

    even, skewed = {"a": -0.7, "b": -0.7}, {"a": -0.01, "b": -5.0}
    first = build_response(("a", even), ("a", even))
    assert measure_logprob_distance(first, build_response(("b", even), ("a", skewed))) == 0
    assert measure_logprob_distance(first, build_response(("a", even), ("a", skewed))) > 0.4
    assert measure_logprob_distance(first, build_response(("a", even | {"c": -1.0}))) == 0


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("vllm:m@https://vendor.example/team/", True),
        ("openai-chat:m@https://VENDOR.example:443/team/v1", True),
        ("m@https://vendor.example/team/v1/chat/completions", True),
        ("https://vendor.example/team", True),
        ("vllm:other@https://vendor.example/team", False),
        ("vllm:m@https://vendor.example/another-team", False),
        ("vllm:m@https://vendor.example:8443/team", False),
        ("m", False),
    ],
)
def test_an_endpoint_is_recognized_however_it_is_written(address, expected):
    assert (
        is_same_suspect(ModelConfig("vllm:m@https://vendor.example/team"), ModelConfig(address))
        is expected
    )


def test_the_report_lists_every_attempt_on_the_endpoint(cli, server, run):
    addresses = [f"{server.format_address(name='acme')}{suffix}" for suffix in ("", "/", "/v1")]
    addresses.append(server.format_address("openai-chat", "acme"))
    sessions = [
        run(FakeModel("elm"), suspect={"model": address}, methods=["bleu"], budget=6)
        for address in addresses
    ]
    other = run(
        FakeModel("elm"), suspect=build_endpoint_entry(server, "beta"), methods=["bleu"], budget=6
    )
    page = cli("export", sessions[-1], "--format=html").out
    assert all(f"session {session}: inconclusive" in page for session in sessions[:-1])
    assert other not in page
    assert (
        json.loads(cli("compare", sessions[2], "--json").out)["suspects"][0]["earlier"]
        == sessions[1]
    )

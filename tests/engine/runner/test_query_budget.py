"""Which queries a session sends: fresh prompts, fixed probes, none for an impossible verdict."""

import random
from contextlib import closing

import pytest
from case_builders import build_endpoint_entry, build_fake_case, write_case
from fake_models import WORDS, FakeModel
from mock_server import MockServer, respond_with
from pilot_helpers import get_screen_text, open_console, wait_for_text
from toy_evidence import Toy, install_toys

from voirdire.engine.evidence.protocol import Preparation
from voirdire.sessions import api
from voirdire.sessions.storage.session_file import load_snapshot

UNRELATED = FakeModel("other", drift=5.0)


@pytest.fixture(autouse=True)
def toys(tmp_path, monkeypatch):
    with install_toys(tmp_path, monkeypatch):
        yield


@pytest.fixture
def vendor():
    with closing(MockServer(acme=FakeModel("elm"), beta=FakeModel("elm"))) as mock:
        yield mock


@pytest.fixture
def build_settings(server, vendor):
    def build_case_settings(suspects=("acme",), bases=("elm",), parent="none", **settings):
        entries = [build_endpoint_entry(vendor, name, concurrency=1) for name in suspects]
        bases = [build_endpoint_entry(server, name, parent=parent) for name in bases]
        settings = build_fake_case(server, entries, bases, methods=["toy"], fillers=[]) | settings
        del settings["seed"]
        return settings

    return build_case_settings


@pytest.fixture
def write(build_settings, tmp_path):
    return lambda *arguments, **settings: write_case(
        tmp_path / "case.toml", build_settings(*arguments, **settings)
    )


def list_secret_requests(vendor, name="acme"):
    bodies = (request.body for request in vendor.requests if request.body["model"] == name)
    return [
        (body["prompt"], body["seed"]) for body in bodies if body["prompt"].startswith("secret")
    ]


def list_kinds(cli, session="latest"):
    exchanges = cli("export", session).json["exchanges"]
    return [exchange["kind"] for exchange in exchanges if exchange["role"] == "suspect"]


def run_until_outage(cli, vendor, case, request_count):
    vendor.faults += [None] * request_count
    vendor.fault = respond_with(401, {"error": "expired"})
    result = cli("run", case, "--json")
    assert (result.status, result.suspect["verdict"]) == (1, "inconclusive")
    vendor.fault = None
    return result.suspect


def build_sampler(model, rng):
    """Return `model`, except that it samples its responses to every prompt that is not secret."""
    return lambda prompt: (
        model(prompt) + "".join(rng.choices(WORDS, k=0 if prompt.startswith("secret") else 6))
    )


def test_each_session_and_suspect_gets_its_own_prompts_and_sampling_seeds(cli, vendor, write):
    for _ in range(2):
        assert cli("run", write(["acme", "beta"]), "--expect", "elm").status == 0
    requests = list_secret_requests(vendor) + list_secret_requests(vendor, "beta")
    prompts, seeds = zip(*requests, strict=True)
    assert len(set(prompts)) == len(set(seeds)) == len(requests) == 4 * 7


def test_a_seed_repeats_the_prompts_whatever_the_suspect_is_called(cli, vendor, write):
    for name in ("acme", "beta"):
        cli("run", write([name]), "--seed", 5)
    assert list_secret_requests(vendor) == list_secret_requests(vendor, "beta") != []


def test_a_resumed_session_continues_its_own_prompts(cli, vendor, write, monkeypatch):
    seeds, propose = set(), Toy.propose
    monkeypatch.setattr(Toy, "propose", lambda toy, h: seeds.add(h.seed) or propose(toy, h))
    run_until_outage(cli, vendor, write(), 8)
    resumed = cli("resume", "latest", "--json").suspect
    assert (resumed["verdict"], len(seeds)) == ("match", 1)
    assert list_kinds(cli).count("toy") == 7


@pytest.mark.parametrize("has_logprobs", [False, True])
def test_a_model_swapped_before_a_resume_is_judged_on_its_own_responses(
    cli, vendor, write, has_logprobs
):
    vendor.logprobs = has_logprobs
    run_until_outage(cli, vendor, write(methods=["toy", "bleu"]), 10)
    vendor.models["acme"] = UNRELATED
    resumed = cli("resume", "latest", "--json").suspect
    assert resumed["verdict"] == "none"
    assert "0 of 8 responses" in resumed["reason"]
    assert "Only the responses since the session was resumed" in resumed["reason"]
    assert resumed["methods"]["bleu"]["scores"]["elm"] < 50
    assert cli("verify", "latest").status == 0


def test_a_sampling_endpoint_is_judged_on_the_responses_since_the_resume(cli, vendor, write):
    vendor.models["acme"] = build_sampler(FakeModel("elm"), random.Random(0))
    run_until_outage(cli, vendor, write(), 6)
    resumed = cli("resume", "latest", "--json").suspect
    assert (resumed["verdict"], resumed["evidence"]) == ("match", 2**7)
    assert list_kinds(cli) == ["check"] * 2 + ["toy"] * (4 + 7)
    answered = [e["prompt"] for e in cli("export", "latest").json["exchanges"][2:]]
    assert len(set(answered)) == len(answered)


def test_resuming_a_finished_session_sends_nothing(cli, vendor, write):
    first = cli("run", write(), "--json").json
    vendor.requests.clear()
    assert cli("resume", "latest", "--json").json == first
    assert vendor.requests == []


@pytest.mark.parametrize("methods", [["toy"], ["toy", "tokenizer", "bleu"]])
@pytest.mark.parametrize(
    ("route", "probes", "expected_count"),
    [("greedy", 3, 3), ("logprobs", 3, 3), ("greedy", 0, 0), ("sampled", 3, 0), ("sampled", 9, 9)],
)
def test_the_fixed_queries_are_as_few_as_the_setting_allows(
    cli, vendor, write, methods, route, probes, expected_count
):
    vendor.logprobs = route == "logprobs"
    vendor.count_tokens = len
    if route == "sampled":
        vendor.models["acme"] = build_sampler(FakeModel("elm"), random.Random(0))
    cli("run", write(methods=methods), "--probes", probes)
    kinds = list_kinds(cli)[2:]
    # The passive methods always get one query. Copy requests serve the tokenizer alone.
    assert sum(kind not in ("toy", "tokenizer") for kind in kinds) == max(
        expected_count, "bleu" in methods
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"methods": ["toy", "bleu"]}, {"bases": ["ash", "elm"]}],
    ids=["one base", "one base and a passive method", "two bases"],
)
def test_no_query_is_sent_for_an_impossible_verdict(cli, vendor, write, monkeypatch, settings):
    monkeypatch.setattr(Toy, "prepare", lambda _: pytest.fail("weights would be downloaded"))
    case = write(parent="", **settings)
    result = cli("run", case, "--json")
    assert (result.status, result.suspect["verdict"]) == (0, "inconclusive")
    assert "elm has no declared parent" in result.suspect["reason"]
    assert "ranks first" not in result.suspect["reason"]
    assert "elm has no declared parent" in result.err
    assert cli("run", case, "--expect", "none").status == 4
    assert cli("resume", "latest").status == 0
    assert vendor.requests == []


def test_the_default_methods_are_no_request_for_a_ranking(cli, vendor, server):
    bases = [f"--base={server.format_address('openai-chat', name)}" for name in ("ash", "elm")]
    result = cli("run", "--suspect", vendor.format_address(name="acme"), *bases, "--json")
    assert "For a ranking alone" in result.suspect["reason"]
    assert vendor.requests == []


def test_a_verdict_that_preparation_rules_out_costs_only_the_connection_check(
    cli, write, monkeypatch
):
    def prepare(toy):
        toy.obstacles = lambda: ["The reference models are too weak."]
        return Preparation()

    monkeypatch.setattr(Toy, "prepare", prepare)
    assert "too weak" in cli("run", write(), "--json").suspect["reason"]
    assert list_kinds(cli) == ["check", "check"]


def test_a_ranking_of_two_bases_is_given_on_request(cli, write):
    case = write(bases=["ash", "elm"], parent="", methods=["toy", "bleu"], budget=12)
    result = cli("run", case, "--json").suspect
    assert (result["ranking"], result["queries"]) == (["elm", "ash"], 12)
    assert "toy" not in list_kinds(cli)


@pytest.mark.parametrize(("method", "reach"), [("clearing", "none"), ("toy", "inconclusive")])
def test_a_run_goes_on_while_none_is_reachable(cli, vendor, write, method, reach):
    vendor.models["acme"] = UNRELATED
    case = write(parent="", methods=[method])
    checked = cli("check", case, "--json").json
    assert (checked["reach"], checked["undeclared_bases"]) == (reach, ["elm"])
    assert cli("run", case, "--json").suspect["verdict"] == reach


def test_the_parent_option_declares_the_only_base(cli, write):
    case = write(parent="")
    assert "no declared parent" in cli("prepare", case).err
    assert "no declared parent" not in cli("prepare", case, "--parent", "none").err
    assert cli("check", case, "--parent", "none", "--json").json["reach"] == "match"
    assert cli("run", case, "--parent", "None", "--expect", "elm").status == 0
    assert api.run(case, parent="acme/elm-base")["suspects"][0]["verdict"] == "match"
    assert load_snapshot("latest").case.bases[0].parent == "acme/elm-base"


def test_a_parent_is_stored_as_an_absolute_path_or_without_its_secret(
    cli, write, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ancestor").mkdir()
    cli("run", write(), "--parent", "./ancestor")
    assert load_snapshot("latest").case.bases[0].parent == str(tmp_path / "ancestor")
    cli("run", write(), "--parent", "http://127.0.0.1:9/v1?key=sk-sesame-123456")
    assert "sesame" not in load_snapshot("latest").case.bases[0].parent


@pytest.mark.parametrize(
    ("bases", "parent", "message"),
    [
        (["ash", "elm"], "none", "case file"),
        (["elm"], " ", "empty"),
        (["elm"], "elm", "own parent"),
    ],
)
def test_a_bad_parent_is_refused(cli, vendor, write, bases, parent, message):
    result = cli("run", write(bases=bases), "--parent", parent)
    assert (result.status, vendor.requests) == (2, [])
    assert message in result.err


async def test_the_console_asks_for_each_unknown_parent_first(vendor, build_settings):
    async with open_console(build_settings(bases=["ash", "elm"], parent="")) as pilot:
        await pilot.press("a")
        await wait_for_text(pilot, "The parent of ash")
        await pilot.press(*"none", "enter")
        await wait_for_text(pilot, "The parent of elm")
        await pilot.press(*"elm", "enter")
        await wait_for_text(pilot, "cannot be its own parent")
        assert vendor.requests == []
        await pilot.press(*"oak", "enter")
        await wait_for_text(pilot, "MATCH elm")
    assert [base.parent for base in load_snapshot("latest").case.bases] == ["none", "oak"]


async def test_the_console_sends_nothing_while_the_parent_stays_unknown(vendor, build_settings):
    async with open_console(build_settings(parent="")) as pilot:
        await pilot.press("a")
        await wait_for_text(pilot, "The parent of elm")
        await pilot.press("enter")
        await wait_for_text(pilot, "Ready")
        assert "No verdict is possible" in get_screen_text(pilot)
    assert vendor.requests == []

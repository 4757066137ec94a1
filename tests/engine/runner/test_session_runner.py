"""Whole interrogations of puppets behind a mock server, through the command line."""

from contextlib import closing

import pytest
from case_builders import ListEventStore, build_endpoint_entry, build_fake_case, write_case
from fake_models import FakeModel
from mock_server import MockServer, respond_with, truncate_response

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.schema import build_case
from voirdire.engine.core.events import Exchange, QuerySentEvent
from voirdire.engine.runner.session_runner import SessionRunner
from voirdire.sessions.storage.session_file import load_snapshot

KEY = "sk-sesame-1234"


@pytest.fixture
def run(cli, server, tmp_path):
    server.models["child"] = FakeModel("elm", drift=0.2)

    def run_session(*arguments, options=(), **settings):
        case = write_case(tmp_path / "case.toml", build_fake_case(server, *arguments, **settings))
        return cli("run", case, "--json", *options)

    return run_session


def list_requests(server, name):
    return [request for request in server.requests if request.body.get("model") == name]


@pytest.mark.parametrize("dialect", ["vllm", "vllm-chat", "ollama"])
def test_a_child_is_matched_and_a_stranger_is_not(run, server, dialect):
    child, stranger = run(["child", "stranger"], dialect=dialect).json["suspects"]
    assert (child["verdict"], child["base"], child["ranking"][0]) == ("match", "elm", "elm")
    assert child["evidence"] >= 200
    assert child["queries"] == len(list_requests(server, "child")) < 40
    assert (stranger["verdict"], stranger["base"]) == ("none", None)
    assert "heavy retraining" in stranger["reason"]


def test_a_lineup_of_one_works(run):
    assert run(["child"], ["elm"]).suspect["base"] == "elm"


def test_passive_methods_see_only_ordinary_queries(run, cli):
    result = run(["child"], methods=["inheritance", "likelihood", "bleu"])
    exchanges = cli("export", result.json["session"]).json["exchanges"]
    kinds = [exchange["kind"] for exchange in exchanges if exchange["role"] == "suspect"]
    counts = {name: method["responses"] for name, method in result.suspect["methods"].items()}
    bank = kinds.count("bank")
    assert counts == {"inheritance": kinds.count("inheritance"), "likelihood": bank, "bleu": bank}
    assert bank > 0


@pytest.mark.parametrize(("family", "base"), [("", None), ("Elm", "Elm")])
def test_relatives_are_matched_only_as_a_family(run, server, family, base):
    server.models["twin"] = FakeModel("elm", drift=0.02)
    bases = [build_endpoint_entry(server, name, family=family) for name in ("elm", "twin")]
    result = run(["child"], bases, budget=30).suspect
    assert (result["verdict"], result["base"]) == ("match" if family else "inconclusive", base)


def test_too_few_fillers_bar_a_match_and_say_so_first(run, server):
    elm = build_endpoint_entry(server, "elm", family="Elm")
    result = run(["child"], [elm], fillers=[build_endpoint_entry(server, "fir")], budget=20)
    assert (result.suspect["verdict"], result.suspect["family"]) == ("inconclusive", None)
    assert "Add, with --filler" in result.suspect["reason"]
    assert "Add, with --filler" in result.err.partition("Session")[0]


@pytest.mark.parametrize(
    ("suspect", "parent", "verdict"),
    [("tuned", "elm", "match"), ("child", "elm", "inconclusive"), ("child", "", "inconclusive")],
)
def test_a_fine_tuned_base_is_not_matched_to_its_parents_other_children(
    run, server, suspect, parent, verdict
):
    server.models["tuned"] = FakeModel("elm", drift=0.4)
    fillers = [
        build_endpoint_entry(server, name, sibling_of="tuned") for name in ("fir", "yew", "bay")
    ]
    fillers += [build_endpoint_entry(server, "elm")] * bool(parent)
    result = run(
        [suspect], [build_endpoint_entry(server, "tuned", parent=parent)], fillers=fillers
    ).suspect
    assert result["verdict"] == verdict, result["reason"]
    if suspect == "child":
        assert ("may derive from elm" if parent else "ancestry is declared") in result["reason"]


def test_the_nearest_ancestor_in_the_lineup_is_named(run, server):
    server.models["tuned"] = FakeModel("elm", drift=0.4)
    bases = [build_endpoint_entry(server, "tuned", parent="elm"), "elm"]
    fillers = [
        build_endpoint_entry(server, n, sibling_of=b)
        for n, b in (("fir", "elm"), ("yew", "tuned"), ("bay", "tuned"))
    ]
    suspects = run(["tuned", "child"], bases, fillers=fillers).json["suspects"]
    assert [suspect["base"] for suspect in suspects] == ["tuned", "elm"]


def test_a_chat_only_suspect_is_matched_by_the_request_that_it_obeys(run, server):
    server.should_continue = lambda message: "alien" in message
    result = run(["child"], dialect="openai-chat").suspect
    assert (result["verdict"], result["base"]) == ("match", "elm")
    messages = [
        request.body["messages"][-1]["content"] for request in list_requests(server, "child")
    ]
    assert sum("gibberish" in message for message in messages) <= 3


def test_log_probabilities_are_asked_for_only_where_they_are_given(run, server):
    run(["child"])
    assert sum("logprobs" in request.body for request in list_requests(server, "child")) == 1
    server.logprobs, server.requests = True, []
    assert run(["child"]).suspect["base"] == "elm"
    assert list_requests(server, "child")[-1].body["logprobs"] == 20


@pytest.mark.parametrize(
    "is_refused", [lambda b: "logprobs" in b, lambda b: 0 < b["temperature"] < 1]
)
def test_a_setting_that_the_server_refuses_is_not_sent_again(run, server, is_refused):
    server.should_reject = lambda body: body["model"] == "child" and is_refused(body)
    result = run([build_endpoint_entry(server, "child", concurrency=1)]).suspect
    assert result["base"] == "elm", result["reason"]
    assert sum(is_refused(request.body) for request in list_requests(server, "child")) == 1


def test_the_users_decoding_is_kept(run, server):
    run(["child"], temperature=0.3, max_tokens=20)
    bodies = [request.body for request in list_requests(server, "child")[2:]]
    assert {(body["temperature"], body["max_tokens"]) for body in bodies} == {(0.3, 20)}


@pytest.mark.parametrize("dialect", ["openai-chat", "vllm-chat", "vllm"])
@pytest.mark.parametrize("reply", [lambda _: " ", lambda p: f"Sorry, no.{FakeModel('elm')(p)}"])
def test_refusals_neither_accuse_nor_clear(run, server, dialect, reply):
    server.should_continue, server.models["child"] = lambda _: True, reply
    result = run(["child"], dialect=dialect).suspect
    assert (result["verdict"], result["family"]) == ("inconclusive", None)
    assert "no evidence" in result["reason"]
    assert result["queries"] < 45


def test_each_tokens_part_adds_up_to_the_lead_over_the_bar(run):
    result = run(["child"])
    recording = load_snapshot(result.json["session"])
    weighed = (
        CaseState(recording.case, recording.events)
        .suspect_states["child"]
        .evidence_events["inheritance"]
    )
    elm, parts = (
        weighed.findings[1],
        [part for row in weighed.token_contributions.values() for *_, part in row[1]],
    )
    assert sum(parts) / 100 == pytest.approx(elm.estimate - elm.bar, abs=0.002)


@pytest.mark.parametrize("methods", [["bleu"], ["inheritance"]])
@pytest.mark.parametrize("budget", [1, 3, 5, 11])
def test_the_budget_holds_with_requests_in_flight(run, server, budget, methods):
    if budget > 5:  # the usual child would be matched before the budget is spent
        server.models["child"] = lambda _: " "
    result = run(["child"], budget=budget, methods=methods).suspect
    assert result["queries"] == len(list_requests(server, "child")) == budget


def test_a_suspect_that_never_answers_exits_1(run, server):
    with closing(MockServer()) as broken:
        broken.fault = respond_with(401, {"error": {"message": "bad key"}})
        result = run([build_endpoint_entry(broken, "locked"), "child"])
    locked, child = result.json["suspects"]
    assert (result.status, locked["verdict"], locked["queries"]) == (1, "inconclusive", 0)
    assert "HTTP 401: bad key" in locked["reason"]
    assert child["verdict"] == "match"


def test_an_outage_leaves_a_session_that_resumes(run, cli, server):
    with closing(MockServer(child=FakeModel("elm"))) as flaky:
        flaky.faults += [None] * 5 + [truncate_response]
        flaky.fault = respond_with(503, {"error": "down"})
        first = run([build_endpoint_entry(flaky, "child")])
        assert (first.status, first.suspect["queries"], first.suspect["spent"]) == (1, 5, 6)
        answered = {request.body["prompt"] for request in flaky.requests[:5]}
        flaky.fault, flaky.requests = None, []
        second = cli("resume", first.json["session"], "--json")
    assert (second.status, second.suspect["base"]) == (0, "elm")
    # One repeat checks that the model is unchanged, and one that it is deterministic.
    assert [request.body["prompt"] in answered for request in flaky.requests].count(True) <= 2
    assert "Only the responses since" not in second.suspect["reason"]


def test_a_key_reaches_its_server_and_nothing_else(run, cli, server, home, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    with closing(MockServer(leaky=lambda _: f"your key is {KEY}")) as leaky:
        leaky.faults.append(respond_with(400, {"error": f"odd key {KEY}"}))
        suspect = {
            "model": f"{leaky.format_address('openai', 'leaky')}?token={KEY}",
            "key_env": "MY_KEY",
        }
        unasked = run([suspect], methods=["bleu"], budget=6)
        assert (unasked.status, leaky.requests) == (2, [])
        result = run([suspect], methods=["bleu"], budget=6, options=["--key-env", "MY_KEY"])
    assert {request.headers["Authorization"] for request in leaky.requests} == {f"Bearer {KEY}"}
    assert not any("Authorization" in request.headers for request in server.requests)
    exported = cli("export", result.json["session"]).out
    assert "your key is ***" in exported
    assert KEY not in unasked.err + result.out + result.err + exported
    assert not any(KEY.encode() in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_typed_queries_are_answered_in_the_order_in_which_they_were_typed(server):
    event_store, prompts = ListEventStore(), ["first", "second", "third"]
    case = build_case(build_fake_case(server, ["acme"], methods=["bleu"]))
    with closing(SessionRunner(case, event_store)) as runner:
        runner.prepare()
        for prompt in prompts:
            runner.enqueue_user_query(prompt, ["acme"])
        runner.run(send_queries=False)
    traffic = [
        (type(event), event.query.prompt)
        for event in event_store
        if isinstance(event, QuerySentEvent | Exchange) and event.query.kind == "typed"
        if isinstance(event, QuerySentEvent) or event.role == "suspect"
    ]
    assert traffic == [*((QuerySentEvent, p), (Exchange, p)) for p in prompts]

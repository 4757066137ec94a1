"""A bare address connects, and a server's refusals are learnt once."""

import json
from contextlib import closing

import pytest
from case_builders import build_endpoint_entry, build_fake_case, open_model, write_case
from fake_models import FakeModel
from mock_server import MockServer, respond_with
from server_validation_rules import SERVER_RULES

from voirdire.engine.case.endpoint_url import parse_endpoint
from voirdire.engine.case.permissions import Permission, save_permissions
from voirdire.engine.core.errors import BadInput, RequestError
from voirdire.engine.core.events import Exchange
from voirdire.engine.models.remote import discovery, transport
from voirdire.engine.records import Decoding, Query
from voirdire.sessions.storage.session_file import load_snapshot


def send_query(model, **decoding):
    query = Query(
        "Once upon a", "typed", mode=model.user_query_mode, decoding=Decoding(8, **decoding)
    )
    return model.submit([query])[0].result(30)


def build_chat_reply(content, finish="stop", **more):
    return respond_with(
        200, {"choices": [{"message": {"content": content}, "finish_reason": finish}]} | more
    )


@pytest.mark.parametrize(
    ("model", "parts"),
    [
        ("https://me:pw@host/v1", ("auto", "", "https://me:pw@host/v1")),
        ("org/big@http://host", ("auto", "org/big", "http://host")),
        ("auto:llama3:8b@http://host", ("auto", "llama3:8b", "http://host")),
        ("vllm:a@b@http://host", ("vllm", "a@b", "http://host")),
    ],
)
def test_an_address_needs_no_dialect(model, parts):
    assert parse_endpoint(model) == parts


@pytest.mark.parametrize(
    ("kind", "path", "mode"),
    [
        *((kind, "/v1", "completion") for kind in ("vllm", "sglang", "llamacpp", "openai")),
        *((kind, "", "completion") for kind in ("ollama", "tgi", "deepseek")),
        *((kind, "", "prefill") for kind in ("anthropic", "gemini", "mistral")),
        ("fireworks", "/inference/v1", "completion"),
        ("openrouter", "/api/v1", "prefill"),
        ("gemini-openai", "/v1beta/openai/", "chat"),
    ],
)
def test_a_bare_address_finds_the_server_its_model_and_the_best_route(server, kind, path, mode):
    server.server_type, server.listed_models = kind, ["acme"]
    route = open_model(server.url + path).endpoint_capabilities
    assert (route.dialect, route.raw_mode) == (kind, mode)
    assert route.model == ("default" if kind == "tgi" else "acme")


def test_a_route_that_is_not_offered_costs_no_query(cli, server):
    server.should_reject = lambda body: (
        "prompt" in body and body["model"] == "default" and "chat only"
    )
    base = server.format_address(name="elm")
    result = cli(
        "run", "--suspect", server.url, "--base", base, "--methods=bleu", "--budget=5", "--json"
    )
    assert (result.status, result.suspect["spent"], result.suspect["queries"]) == (0, 5, 5)
    assert result.suspect["route"]["dialect"] == "openai-chat"


def test_among_several_models_the_user_chooses(server):
    server.server_type, server.listed_models = "vllm", ["ash", "elm"]
    with pytest.raises(BadInput, match="serves ash, elm"):
        open_model(server.url).resolve_identity()
    assert open_model(f"elm@{server.url}").endpoint_capabilities.model == "elm"


@pytest.mark.parametrize("path", ["/api/v4", "/api/v4/completions"])
def test_a_base_with_a_path_gets_no_v1(server, path):
    send_query(open_model(server.format_address("openai") + path))
    assert [request.path for request in server.requests] == ["/api/v4/completions"]


@pytest.mark.parametrize(
    "unknown_path_reply",
    [
        *(respond_with(status, {"error": "no such route"}) for status in (401, 403, 404, 405, 501)),
        respond_with(200, b"<!doctype html><title>Portal</title>"),
    ],
)
def test_a_server_behind_a_proxys_path_is_found_once(server, unknown_path_reply):
    server.faults.append(unknown_path_reply)
    model = open_model(f"{server.format_address()}/team")
    assert send_query(model).text == send_query(model).text
    assert [request.path for request in server.requests[1:]] == ["/team/v1/completions"] * 2


@pytest.mark.parametrize("order", [list, reversed])
def test_of_two_failed_paths_the_one_that_exists_is_reported(server, order):
    server.faults += order(
        [respond_with(200, b"<html>Portal</html>"), respond_with(401, {"error": "no key"})]
    )
    with pytest.raises(RequestError, match="HTTP 401: no key"):
        send_query(open_model(f"{server.format_address()}/team"))


@pytest.mark.parametrize(
    ("status", "failure_count"),
    [(503, transport.MAX_ATTEMPTS + 1), (502, transport.MAX_ATTEMPTS - 1)],
)
def test_a_server_that_is_loading_is_identified_once_it_is_up(server, status, failure_count):
    server.server_type, server.listed_models = "llamacpp", ["acme"]
    server.get_faults += [respond_with(status, {"error": "Loading model"})] * failure_count
    route = open_model(server.url).endpoint_capabilities
    assert (route.dialect, route.model) == ("llamacpp", "acme")


def test_a_failed_discovery_sends_no_query_and_is_repeated_on_resume(cli, server):
    server.server_type, server.listed_models = "llamacpp", ["acme"]
    failure_count = discovery.MAX_BUSY_ROUNDS * transport.MAX_ATTEMPTS
    server.get_faults += [respond_with(503, {"error": "Loading model"})] * failure_count
    base = server.format_address("llamacpp", "elm")
    options = "--methods=bleu", "--budget=5", "--json"
    first = cli("run", "--suspect", server.url, "--base", base, *options)
    assert (first.status, first.suspect["spent"], first.suspect["route"]) == (1, 0, None)
    assert "cannot identify the server: HTTP 503: Loading model" in first.suspect["reason"]
    assert server.requests == []
    resumed = cli("resume", first.json["session"], "--json")
    assert (resumed.status, resumed.suspect["route"]["dialect"]) == (0, "llamacpp")


@pytest.mark.parametrize("status", [200, 500])
def test_errors_on_other_paths_do_not_fail_the_discovery_of_a_server_that_is_up(server, status):
    server.server_type, server.listed_models = "openai", ["acme"]
    server.get_faults += [None, *[respond_with(status, {"error": "unexpected endpoint"})] * 9]
    route = open_model(server.url).endpoint_capabilities
    assert (route.dialect, route.model) == ("openai", "acme")


@pytest.mark.parametrize("kind", ["azure", "anthropic", "gemini", "mistral"])
def test_the_key_goes_in_the_servers_own_header(server, monkeypatch, kind):
    monkeypatch.setenv("KEY", "sesame-1234")
    save_permissions([Permission("KEY", server.url)])
    send_query(open_model(server.format_address(kind), key_env="KEY"))
    carriers = [name for name, value in server.requests[0].headers.items() if "sesame" in value]
    assert carriers == [SERVER_RULES[kind].header]


@pytest.mark.parametrize(
    ("dialect", "field", "error", "after"),
    [
        ("openai-chat", "temperature", {"message": "Only 1.", "param": "temperature"}, {}),
        ("anthropic", "temperature", "`temperature` is deprecated for this model.", {}),
        ("openai-chat", "seed", 'Unknown name "seed": Cannot find field.', {}),
        ("openai-chat", "logprobs", "This model does not give logprobs.", {}),
        ("openrouter", "reasoning", "Reasoning is mandatory for this endpoint.", {}),
        ("openai-chat", "reasoning_effort", "Bad request", {}),
        (
            "openai-chat",
            "max_completion_tokens",
            "max_completion_tokens is not permitted",
            {"max_tokens": 8},
        ),
        (
            "vllm-chat",
            "max_tokens",
            "'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
            {"max_completion_tokens": 8},
        ),
    ],
)
def test_a_refused_field_is_given_up_once_and_recorded(server, dialect, field, error, after):
    server.should_reject = lambda body: field in body and error
    model = open_model(server.format_address(dialect))
    first, asked = send_query(model, logprobs=5), len(server.requests)
    assert send_query(model, logprobs=5) == first
    assert len(server.requests) == asked + 1 <= 3
    assert after.items() <= server.requests[-1].body.items()
    assert (field in first.uncontrolled) == (not after)


@pytest.mark.parametrize(
    ("field", "taken", "decoding"),
    [
        ("temperature", 1, {"temperature": 1.2}),
        ("top_logprobs", 5, {"logprobs": 20}),
        ("reasoning_effort", "low", {}),
    ],
)
def test_a_refused_value_gives_way_to_a_milder_one(server, field, taken, decoding):
    server.should_reject = lambda body: (
        body.get(field) != taken and f"Unsupported value for {field}"
    )
    assert send_query(
        open_model(server.format_address("openai-chat")), **decoding
    ).uncontrolled == (field,)


@pytest.mark.parametrize(
    ("dialect", "max_temperature", "expected"),
    [("anthropic", 2, 1), ("openai-chat", 1, 1), ("openai-chat", 2, 1.2)],
)
def test_the_stored_temperature_is_the_one_that_was_sent(
    cli, server, dialect, max_temperature, expected
):
    server.should_reject = lambda body: (
        body["temperature"] > max_temperature and "temperature too high"
    )
    models = (
        "--suspect",
        server.format_address(dialect),
        "--base",
        server.format_address(name="elm"),
    )
    result = cli("run", *models, "--methods=bleu", "--budget=6", "--temperature=1.2", "--json")
    exchange = next(
        event
        for event in load_snapshot(result.json["session"]).events
        if isinstance(event, Exchange) and event.role == "suspect" and event.query.is_passive
    )
    assert exchange.decoding.temperature == expected
    assert ("temperature" in exchange.response.uncontrolled) == (expected != 1.2)
    if dialect == "anthropic":
        assert exchange.query.decoding.temperature == expected


@pytest.mark.parametrize(
    ("dialect", "refused_field", "expected_top_k", "expected_logprobs"),
    [
        ("vllm", "", 40, 20),
        ("vllm", "top_k", 0, 20),
        ("vllm-chat", "top_logprobs", 40, 0),
        ("openai", "", 0, 5),
        ("fireworks-chat", "", 40, 5),
        ("mistral", "", 40, 20),
        ("anthropic", "", 40, 0),
        ("tgi", "", 40, 5),
    ],
)
def test_the_sent_top_k_and_list_size_are_reported(
    server, dialect, refused_field, expected_top_k, expected_logprobs
):
    server.should_reject = lambda body: refused_field in body and f"Unknown field {refused_field}"
    response = send_query(
        open_model(server.format_address(dialect)), temperature=0.9, top_k=40, logprobs=20
    )
    assert response.sent_decoding == Decoding(8, 0.9, expected_top_k, logprobs=expected_logprobs)
    assert ("top_k" in response.uncontrolled) == (expected_top_k == 0)


def test_geminis_nucleus_sampling_is_turned_off(server):
    response = send_query(open_model(server.format_address("gemini")), temperature=1.2, top_k=64)
    config = server.requests[0].body["generationConfig"]
    assert (config["topP"], config["topK"], response.uncontrolled) == (1, 64, ())


@pytest.mark.parametrize("configured_provider", ["", "elsewhere"])
def test_openrouter_keeps_to_one_provider_across_resume(cli, server, tmp_path, configured_provider):
    with closing(MockServer()) as router:
        endpoints = [{"provider": "Other"}, {"provider": "First", "selected": True}]
        metadata = {"endpoints": {"available": endpoints}}
        router.faults += [build_chat_reply(" Friday", openrouter_metadata=metadata), None, None]
        router.fault = respond_with(503, {"error": "down"})
        suspect = build_endpoint_entry(router, "acme", "openrouter", provider=configured_provider)
        settings = build_fake_case(server, [suspect], methods=["bleu"], budget=6)
        first = cli("run", write_case(tmp_path / "case.toml", settings), "--json")
        router.fault = None
        resumed = cli("resume", first.json["session"], "--json")
    assert (first.status, resumed.status, resumed.suspect["queries"]) == (1, 0, 6)
    first_routing, *routings = (request.body["provider"] for request in router.requests)
    assert first_routing.keys() & {"order", "sort"}
    assert {routing["order"][0] for routing in routings} == {configured_provider or "First"}
    assert {request.headers["X-OpenRouter-Metadata"] for request in router.requests} == {"enabled"}


def test_the_length_stays_limited(server):
    model = open_model(server.format_address("vllm-chat"))
    server.faults.append(respond_with(400, {"error": "max_tokens is too large for this context"}))
    server.faults.append(respond_with(400, {"error": "max_tokens is too large for this context"}))
    with pytest.raises(RequestError, match="too large"):
        send_query(model)
    assert send_query(model).uncontrolled == ()
    assert all(request.body["max_tokens"] == 8 for request in server.requests)
    ignoring = open_model(server.format_address("openai-chat"))
    server.faults.append(build_chat_reply("on and on", usage={"completion_tokens": 900}))
    send_query(ignoring), send_query(ignoring)
    assert server.requests[-1].body["max_tokens"] == 8


def test_a_temperature_that_is_ignored_is_found_out(server):
    texts = iter(range(9))
    server.models["default"] = lambda _: f" Friday {next(texts)}"
    assert open_model(server.format_address()).endpoint_capabilities.uncontrolled == (
        "temperature",
    )


def test_a_reply_that_reasoning_emptied_is_no_answer_and_raises_the_limit(server):
    server.faults += [
        build_chat_reply("", "length"),
        build_chat_reply("hm</think>yes"),
        build_chat_reply("hm, so", "length"),
    ]
    model = open_model(server.format_address("vllm-chat"))
    responses = [send_query(model) for _ in range(4)]
    assert [(r.text, bool(r.withheld)) for r in responses[:3]] == [
        ("", True),
        ("yes", False),
        ("", True),
    ]
    assert [request.body["max_tokens"] for request in server.requests] == [8, 520, 520, 2056]


@pytest.mark.parametrize("closed", [False, True])
def test_a_closed_prefill_is_found_even_if_the_new_turn_goes_on_with_the_list(server, closed):
    server.strip = True
    server.models["default"] = lambda p: "Who?" if closed and "Zorblax" in p else FakeModel("")(p)
    assert (
        open_model(server.format_address("ollama-chat")).endpoint_capabilities.prefill is not closed
    )


def test_a_refused_prefill_leaves_a_chat(server):
    server.should_reject = lambda body: (
        body["messages"][-1]["role"] != "user" and "No prefill here."
    )
    route = open_model(server.format_address("anthropic")).endpoint_capabilities
    assert (route.raw_mode, route.uncontrolled) == ("chat", ())


def test_geminis_thoughts_counts_and_lists_are_read(server):
    top = {"candidates": [{"token": "a", "logProbability": -0.5}]}
    candidate = {
        "content": {"parts": [{"text": "hm", "thought": True}, {"text": "a"}]},
        "logprobsResult": {"chosenCandidates": top["candidates"], "topCandidates": [top]},
    }
    usage = {"promptTokenCount": 7, "candidatesTokenCount": 1, "thoughtsTokenCount": 4}
    server.faults += [
        respond_with(200, {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "g"}),
        respond_with(200, {"promptFeedback": {"blockReason": "SAFETY"}}),
    ]
    response = send_query(model := open_model(server.format_address("gemini")))
    assert (response.text, response.reasoning, response.tokens, response.model) == (
        "a",
        "hm",
        12,
        "g",
    )
    assert response.logprobs == (("a", {"a": -0.5}),)
    assert json.loads(response.reply)["usageMetadata"] == usage
    assert "SAFETY" in send_query(model).withheld

"""What every dialect must do. `make llama` runs the first three tests on a real server too."""

import os

import pytest
from case_builders import open_model
from fake_models import FakeModel
from mock_server import respond_with, stall_response, truncate_response

from voirdire.engine.core.errors import RequestError
from voirdire.engine.core.registry import DIALECTS
from voirdire.engine.models.remote.capability_probe import CAPABILITY_PROBES
from voirdire.engine.records import Decoding, Query

CUSTOM = {"request": {"prompt": "{prompt}", "n": "{max_tokens}"}, "text_path": "out[0].words"}
THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
REAL_SERVERS = [
    pytest.param(f"real {d}", marks=pytest.mark.llama) for d in ("llamacpp", "llamacpp-chat")
]
NO_PREFILL = ("openai-chat", "together-chat", "fireworks-chat", "azure", "gemini-openai")
CHAT_DIALECTS = {d for d in DIALECTS if d.endswith("-chat")} | {*NO_PREFILL, "anthropic", "gemini"}
CHAT_DIALECTS |= {"mistral", "openrouter"}
# What a request that samples at 1.2 with a seed cannot control.
UNCONTROLLED = {
    **dict.fromkeys(("deepseek", "deepseek-chat", "gemini-openai", "openrouter"), ("seed",)),
    **dict.fromkeys(("sglang", "sglang-chat"), ("seed",)),
    "anthropic": ("seed", "temperature"),
    "custom": ("seed", "temperature"),
    "gemini": ("top_k",),
    "mlmac": ("max_tokens", "seed", "temperature"),
}
for_every_server = pytest.mark.parametrize("dialect", [*DIALECTS, *REAL_SERVERS])
for_mock_servers = pytest.mark.parametrize("dialect", DIALECTS)


@pytest.fixture
def connect(server, dialect):
    def open_endpoint(suffix="", **fields):
        name, url = dialect, server.url
        if dialect.startswith("real"):
            name, url = dialect.split()[1], os.environ["LLAMA_URL"]
        server.server_type = name.removesuffix("-chat")
        if name == "custom":
            return open_model(f"custom:default@{url}/own", **CUSTOM, **fields)
        return open_model(f"{name}:default@{url}{suffix}", **fields)

    return open_endpoint


def send_query(model, prompt="Once upon a"):
    mode = "prefill" if model.dialect.supports_prefill else model.user_query_mode
    return model.submit([Query(prompt, "typed", mode=mode, decoding=Decoding(8))])[0].result(30)


@for_every_server
@pytest.mark.parametrize("suffix", ["", "/v1/"])
def test_the_check_finds_whether_text_is_continued(connect, dialect, suffix):
    route = connect(suffix).endpoint_capabilities
    assert route.continues == (dialect not in NO_PREFILL)
    assert route.prefill == (route.continues and dialect.split()[-1] in CHAT_DIALECTS)
    expected = {"mlmac": ("max_tokens", "temperature"), "custom": ("temperature",)}
    assert route.uncontrolled == expected.get(dialect, ())
    assert not route.samples


@for_every_server
def test_greedy_answers_repeat(connect):
    model = connect()
    first = send_query(model)
    assert first.text
    assert send_query(model).text == first.text


@for_mock_servers
def test_no_field_is_refused_when_it_samples_and_lists(connect, server, dialect):
    query = Query(
        "a", "typed", mode=(model := connect()).user_query_mode, decoding=Decoding(8, 1.2, 0, 5, 20)
    )
    response = model.submit([query])[0].result(30)
    assert len(server.requests) == 1
    assert response.uncontrolled == UNCONTROLLED.get(dialect, ())
    assert response.reply


@for_every_server
def test_the_continuation_comes_without_its_prompt(connect):
    model, control = connect(), CAPABILITY_PROBES[1]
    model.restore_capabilities(model.endpoint_capabilities)
    response = send_query(model, control.prompt)
    assert response.text.startswith(control.expected) == model.endpoint_capabilities.continues


@pytest.mark.parametrize("dialect", [d for d in DIALECTS if d not in CHAT_DIALECTS])
def test_whitespace_and_a_repeated_prompt_are_kept(connect, server):
    server.models["default"] = lambda p: f"{p}  \n" if p == " la la " else FakeModel("")(p)
    assert connect().generate([" la la "], Decoding())[0].text == " la la   \n"


@pytest.mark.parametrize("dialect", ["openai", "hf", "custom"])
def test_echo_and_stripping_are_found(connect, server):
    server.echo = True
    model = connect()
    assert model.endpoint_capabilities.echoes
    assert model.generate(["ab"], Decoding())[0].text == FakeModel("default")("ab")
    server.echo, server.strip = False, True
    assert connect().endpoint_capabilities.strips


@for_mock_servers
def test_refusals_are_retried(connect, server):
    server.faults += [
        respond_with(429, {"error": "slow down"}, {"Retry-After": "0"}),
        respond_with(503, {"error": "loading", "estimated_time": 0.01}),
        respond_with(521, b"<html><h1>Web server is down</h1></html>"),
        respond_with(529, {"error": {"type": "overloaded_error", "message": "Overloaded"}}),
    ]
    assert send_query(connect()).text
    assert len(server.requests) == 5


@for_mock_servers
@pytest.mark.parametrize(
    ("fault", "message", "spent"),
    [
        (respond_with(401, {"error": {"message": "bad key"}}), "HTTP 401: bad key", False),
        (respond_with(404, b"<html><b>Not here</b></html>"), "HTTP 404: Not here", False),
        (respond_with(200, {"error": "out of memory"}), "HTTP 200: out of memory", True),
        (
            respond_with(200, {"error": {"code": 502, "message": "upstream"}}),
            "HTTP 200: upstream",
            True,
        ),
        (respond_with(200, {"surprise": 1}), "not in this dialect's form", True),
        (respond_with(200, b"<html>Sign in</html>"), "Sign in", True),
        (respond_with(500, {"error": "invalid UTF-8"}), "HTTP 500: invalid UTF-8", True),
        (respond_with(502, b"<html>Bad gateway</html>"), "HTTP 502: Bad gateway", True),
        (respond_with(524, b"<html>A timeout occurred</html>"), "HTTP 524: A timeout", True),
        (truncate_response, "cut off", True),
        (stall_response, "no complete reply within", True),
    ],
)
def test_a_failure_is_no_answer_and_is_not_sent_again(connect, server, fault, message, spent):
    server.fault = fault
    with pytest.raises(RequestError, match=message) as caught:
        send_query(connect(timeout=0.3 if fault is stall_response else 30))
    paths = [request.path for request in server.requests]
    assert (caught.value.may_be_billed, len(paths)) == (spent, len(set(paths)))


@pytest.mark.parametrize(
    ("dialect", "present", "absent"),
    [
        ("openai", {"temperature": 0, "max_tokens": 8}, ["repetition_penalty", "repeat_penalty"]),
        ("openai-chat", {"max_completion_tokens": 8}, ["max_tokens"]),
        ("vllm", {"repetition_penalty": 1, "presence_penalty": 0}, ["repeat_penalty"]),
        ("vllm-chat", {"continue_final_message": True, "add_generation_prompt": False}, []),
        ("llamacpp", {"repeat_penalty": 1, "cache_prompt": False, "dry_multiplier": 0}, ["echo"]),
        ("ollama", {"raw": True, "think": False, "repeat_penalty": 1, "num_predict": 8}, []),
        ("tgi", {"do_sample": False, "return_full_text": False}, ["temperature", "top_p"]),
        ("tgi-chat", {"model": "tgi", "max_tokens": 8}, ["presence_penalty"]),
        ("custom", {"n": 8}, []),
    ],
)
def test_each_server_gets_its_own_neutral_settings(connect, server, present, absent):
    send_query(connect())
    body = server.requests[0].body
    fields = body | body.get("options", {}) | body.get("parameters", {})
    assert present.items() <= fields.items()
    assert not fields.keys() & set(absent)


@pytest.mark.parametrize("dialect", ["vllm-chat"])
@pytest.mark.parametrize(
    ("message", "text", "reasoning"),
    [
        ({"content": "<think>hm</think> yes"}, " yes", "hm"),
        ({"content": " yes", "reasoning_content": "hm"}, " yes", "hm"),
        ({"content": "hm</think> yes"}, " yes", "hm"),
        ({"content": [THOUGHT, {"type": "text", "text": " yes"}]}, " yes", "hm"),
        ({"content": None, "reasoning": "hm"}, "", "hm"),
        ({"content": None, "refusal": "no"}, "", ""),
    ],
)
def test_reasoning_and_refusals_are_kept_apart(connect, server, message, text, reasoning):
    server.faults.append(respond_with(200, {"choices": [{"message": message}]}))
    response = send_query(connect())
    assert (response.text, response.reasoning) == (text, reasoning)
    assert bool(response.withheld) == (not text)

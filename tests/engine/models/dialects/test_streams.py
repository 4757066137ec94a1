"""A reply that is streamed gives the same response as one that is sent whole."""

import json

import pytest
from case_builders import open_model
from hypothesis import given
from hypothesis import strategies as st
from mock_server import respond_with, stream_events

from voirdire.engine.case.permissions import Permission, save_permissions
from voirdire.engine.core.errors import RequestError
from voirdire.engine.models.dialects.streams import merge_chunks
from voirdire.engine.records import Decoding, Query

PIECES = ["Rain", " fell\u2028", " at", " dusk."]
TEXT = "".join(PIECES)
CUSTOM_FIELDS = {"request": {"prompt": "{prompt}"}, "text_path": "out.0.words"}


def build_chat_chunks(pieces):
    def build_logprobs(piece):
        top_logprobs = [{"token": " other", "logprob": -1}]
        return {"content": [{"token": piece, "top_logprobs": top_logprobs}]}

    choices = [
        {"delta": {"role": "assistant", "content": None}},
        *({"delta": {"content": piece}, "logprobs": build_logprobs(piece)} for piece in pieces),
        {"delta": {}, "finish_reason": "stop"},
    ]
    usage = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": len(pieces)}}
    return [*({"model": "acme", "choices": [choice]} for choice in choices), usage]


def build_completion_chunks(pieces):
    choices = [*({"text": piece} for piece in pieces), {"text": "", "finish_reason": "stop"}]
    return [{"choices": [choice]} for choice in choices]


def build_anthropic_chunks(pieces):
    def build_delta(index, block_type, text):
        delta = {"type": f"{block_type}_delta", block_type: text}
        return {"type": "content_block_delta", "index": index, "delta": delta}

    return [
        {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 3}}},
        {"type": "ping"},
        build_delta(0, "thinking", "hm"),
        build_delta(0, "signature", "abc"),
        {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": ""}},
        *(build_delta(1, "text", piece) for piece in pieces),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {}},
        {"type": "message_stop"},
    ]


def build_gemini_chunks(pieces):
    candidates = [{"content": {"parts": [{"text": piece}]}} for piece in pieces]
    return [{"candidates": [item]} for item in (*candidates, {"finishReason": "STOP"})]


def build_tgi_chunks(pieces):
    chunks = [{"token": {"text": piece}, "generated_text": None} for piece in pieces]
    return [*chunks[:-1], chunks[-1] | {"generated_text": "".join(pieces)}]


CHUNKS = {
    "openai-chat": build_chat_chunks(PIECES),
    "vllm": build_completion_chunks(PIECES),
    "anthropic": build_anthropic_chunks(PIECES),
    "gemini": build_gemini_chunks(PIECES),
    "tgi": build_tgi_chunks(PIECES),
    "hf": build_tgi_chunks(PIECES),
    "ollama": [*({"response": piece, "done": False} for piece in PIECES), {"done": True}],
    "ollama-chat": [*({"message": {"content": piece}} for piece in PIECES), {"done": True}],
    "custom": [{"out": []}, *({"out": [{"words": piece}]} for piece in PIECES), {"done": True}],
}


def request_response(server, dialect, **fields):
    model = open_model(
        server.format_address(dialect), **fields, **CUSTOM_FIELDS if dialect == "custom" else {}
    )
    query = Query("a", "typed", mode=model.user_query_mode, decoding=Decoding(8, logprobs=5))
    return model.submit([query])[0].result(30)


@pytest.mark.parametrize("dialect", CHUNKS)
def test_server_sent_events_are_concatenated(server, dialect):
    server.fault = stream_events(*CHUNKS[dialect])
    assert request_response(server, dialect).text == TEXT


@pytest.mark.parametrize("dialect", ["ollama", "ollama-chat"])
def test_json_lines_are_concatenated(server, dialect):
    lines = (json.dumps(chunk, ensure_ascii=False) for chunk in CHUNKS[dialect])
    server.fault = respond_with(200, "\n".join(lines).encode())
    assert request_response(server, dialect).text == TEXT


@pytest.mark.parametrize("dialect", ["openai", "openai-chat"])
def test_chat_deltas_keep_their_counts_and_log_probabilities_on_either_route(server, dialect):
    server.fault = stream_events(*build_chat_chunks(PIECES), "[DONE]")
    response = request_response(server, dialect)
    assert (response.text, response.finish, response.model) == (TEXT, "stop", "acme")
    assert (response.prompt_tokens, response.completion_tokens) == (3, len(PIECES))
    assert response.logprobs == tuple((piece, {" other": -1}) for piece in PIECES)


def test_comments_crlf_and_an_unterminated_last_event_are_read(server):
    chunks = (json.dumps(chunk, ensure_ascii=False) for chunk in CHUNKS["vllm"])
    events = [": keep-alive", *(f"event: chunk\r\ndata:{chunk}" for chunk in chunks)]
    server.fault = respond_with(200, "\r\n\r\n".join(events).encode("utf-8-sig"))
    assert request_response(server, "vllm").text == TEXT


@pytest.mark.parametrize("dialect", ["openai-chat", "vllm", "anthropic", "gemini", "tgi"])
def test_a_stream_that_ends_early_is_no_response(server, dialect):
    server.fault = stream_events(*CHUNKS[dialect][:3])
    with pytest.raises(RequestError, match="cut off") as caught:
        request_response(server, dialect)
    assert caught.value.may_be_billed


@pytest.mark.parametrize(
    ("last_payload", "message"),
    [({"error": {"message": "out of memory"}}, "out of memory"), ('{"choi', "damaged")],
)
def test_an_error_in_a_stream_is_no_response(server, last_payload, message):
    server.fault = stream_events(*CHUNKS["vllm"][:2], last_payload, "[DONE]")
    with pytest.raises(RequestError, match=message) as caught:
        request_response(server, "vllm")
    assert caught.value.may_be_billed


def test_a_key_that_is_split_between_chunks_is_removed(server, monkeypatch):
    monkeypatch.setenv("KEY", "sesame-1234")
    save_permissions([Permission("KEY", server.url)])
    server.fault = stream_events(*build_chat_chunks(["key: ses", "ame-", "1234"]))
    response = request_response(server, "openai-chat", key_env="KEY")
    assert response.text == "key: ***"
    assert "1234" not in repr(response)


def test_a_stream_is_requested_only_from_a_server_that_requires_it(server):
    server.faults += [
        respond_with(400, {"error": "This model only supports stream mode."}),
        stream_events(*CHUNKS["openai-chat"]),
    ]
    response = request_response(server, "openai-chat")
    assert (response.text, response.uncontrolled) == (TEXT, ())
    assert [request.body["stream"] for request in server.requests] == [False, True]


@given(st.lists(st.text(), min_size=1))
def test_any_division_of_a_text_merges_to_that_text(pieces):
    (choice,) = merge_chunks(build_chat_chunks(pieces))["choices"]
    assert choice["delta"] == {"role": "assistant", "content": "".join(pieces)}
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == pieces

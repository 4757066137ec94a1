"""Log-probabilities from servers that spell their tokens unlike the text."""

import json
from contextlib import closing

import pytest
from case_builders import build_endpoint_entry, build_fake_case, open_model, write_case
from fake_models import FakeModel
from mock_server import MockServer, respond_with

from voirdire.engine.models.protocol import Capability, ScoringRequest
from voirdire.engine.records import Decoding, EndpointCapabilities, Query

ALTERNATIVES = {" a": -1.0, " the": -2.0}


def build_reply(text, tokens, alternatives=ALTERNATIVES):
    logprobs = {
        "tokens": tokens,
        "token_logprobs": [None, *[-3.0] * (len(tokens) - 1)],
        "top_logprobs": [alternatives] * len(tokens),
    }
    choice = {"text": text, "message": {"content": text}, "logprobs": logprobs}
    return respond_with(200, {"choices": [choice]})


def request_response(model, prompt="Once"):
    query = Query(prompt, "typed", mode=model.user_query_mode, decoding=Decoding(8, logprobs=5))
    return model.submit([query])[0].result(30)


class SpaceDroppingModel(FakeModel):
    """Lists each token as a SentencePiece tokenizer decodes it alone."""

    def build_logprobs(self, text, start=0):
        scores = super().build_logprobs(text, start)
        return scores | {
            "tokens": [token.removeprefix(" ") for token in scores["tokens"]],
            "top_logprobs": [
                {token.removeprefix(" "): value for token, value in top.items()}
                for top in scores["top_logprobs"]
            ],
        }


def test_the_tokens_of_reasoning_are_removed(server):
    tokens = ["<think>", " go", " on", "</think>", " go", " on"]
    server.fault = build_reply("".join(tokens), tokens)
    response = request_response(open_model(server.format_address("vllm-chat")))
    assert "".join(token for token, _ in response.logprobs) == response.text
    assert response.logprobs[1:] == ((" on", ALTERNATIVES),)


@pytest.mark.parametrize("echoed_tokens", [[], [" la", " la"]])
def test_the_tokens_of_an_echo_are_removed_once(server, echoed_tokens):
    server.fault = build_reply(" la la la la di", [*echoed_tokens, " la", " la", " di"])
    model = open_model(server.format_address("openai"))
    model.restore_capabilities(EndpointCapabilities(echoes=True))
    response = request_response(model, " la la")
    assert response.text == " la la di"
    assert response.logprobs == tuple((token, ALTERNATIVES) for token in (" la", " la", " di"))


def test_parts_of_characters_are_no_alternatives(server):
    top_logprobs = [
        {"token": " ", "bytes": [32, 227, 129], "logprob": -1},
        {"token": "\ufffd", "bytes": None, "logprob": -2},
        {"token": " é", "bytes": [32, 195, 169], "logprob": -3},
    ]
    logprobs = {"content": [{"token": " x", "top_logprobs": top_logprobs}]}
    server.fault = respond_with(200, {"choices": [{"text": " x", "logprobs": logprobs}]})
    assert request_response(open_model(server.format_address("llamacpp"))).logprobs == (
        (" x", {" é": -3}),
    )


@pytest.mark.parametrize(
    "logprobs",
    [
        {"tokens": [" x"], "top_logprobs": {" x": -1.0}},
        {"tokens": [7], "top_logprobs": [{" x": -1.0}]},
        {"tokens": [" x"], "top_logprobs": [{" x": "-1"}]},
        {"content": [{"text": " x"}]},
        [-1.0],
        3,
    ],
)
def test_log_probabilities_of_an_unexpected_shape_leave_the_text(server, logprobs):
    server.fault = respond_with(200, {"choices": [{"text": " x", "logprobs": logprobs}]})
    response = request_response(open_model(server.format_address("together")))
    assert (response.text, response.logprobs) == (" x", ())


@pytest.mark.parametrize(
    ("alternatives", "expected"),
    [({}, False), ({" Friday": -1}, False), ({"Friday": -1, "a": -2}, False), (ALTERNATIVES, True)],
)
def test_a_route_lists_log_probabilities_only_with_usable_alternatives(
    cli, server, tmp_path, alternatives, expected
):
    with closing(MockServer()) as vendor:
        vendor.fault = build_reply(" Friday", [" Friday"], alternatives)
        settings = build_fake_case(server, [build_endpoint_entry(vendor, "acme")])
        result = cli("check", write_case(tmp_path / "case.toml", settings), "--json")
    assert vendor.requests[1].body["logprobs"] == 20
    assert result.suspect["route"]["logprobs"] is expected


def test_tgi_gives_its_alternatives_and_its_prompt_token_count(server):
    top_tokens = [{"text": token, "logprob": value} for token, value in ALTERNATIVES.items()]
    details = {"generated_tokens": 1, "tokens": [{"text": " x"}], "top_tokens": [top_tokens]}
    server.fault = respond_with(
        200, {"generated_text": " x", "details": details}, {"x-prompt-tokens": 4}
    )
    response = request_response(open_model(server.format_address("tgi")))
    assert server.requests[0].body["parameters"]["top_n_tokens"] == 5
    assert (response.prompt_tokens, response.tokens) == (4, 5)
    assert response.logprobs == ((" x", ALTERNATIVES),)
    assert json.loads(response.reply)["details"] == {"generated_tokens": 1}


@pytest.mark.parametrize(
    ("tokens", "expected_substrings"),
    [
        (["We", " met", "â\x80", "\x99", "s", " on"], [" met", "’", "’", "s", " on"]),
        (["We", " met", "", "’", "s", " on"], [" met", "", "’", "s", " on"]),
        (["<s>", " We", " met", "’s", " on"], [" met", "’s", " on"]),
        (["<s>", "We", "met", "’", "s", "on"], [" met", "’", "s", " on"]),
    ],
)
def test_a_served_bases_steps_have_the_spans_of_their_tokens(server, tokens, expected_substrings):
    text = "We met’s on"
    server.fault = build_reply(f"{text} it", [*tokens, " it"])
    (steps,) = open_model(server.format_address("sglang")).score_tokens([ScoringRequest(text, 2)])
    assert [text[step.start : step.end] for step in steps] == expected_substrings
    assert {(step.logprob, max(step.top_logprobs.values())) for step in steps} == {(-3, -1)}


def test_a_served_base_whose_tokens_lose_their_spaces_cannot_score(server):
    server.models["default"] = SpaceDroppingModel("elm")
    reports = []
    assert (
        Capability.SCORE
        not in open_model(server.format_address("sglang"), reports.append).detect_capabilities()
    )
    assert "without their leading spaces" in reports[-1].task

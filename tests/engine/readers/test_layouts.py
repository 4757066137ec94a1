"""Data sets and logs as their own tools write them."""

import gzip
import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from voirdire.engine.case.queries import read_queries
from voirdire.engine.case.transcript import load_transcript
from voirdire.engine.core.errors import BadInput

Q, A, Q2, A2 = "Why salt pasta water?", "For flavour.", "How much?", "A spoonful."
BRIEF = (("system", "Be brief."),)
ONE, TWO = [(Q, (), A)], [(Q, BRIEF, A), (Q2, (*BRIEF, ("user", Q), ("assistant", A)), A2)]


def build_messages(keys, roles, texts):
    return [dict(zip(keys, pair, strict=True)) for pair in zip(roles, texts, strict=True)]


DIALOGUE = ["Be brief.", Q, A, Q2, A2]
MESSAGES = build_messages(("role", "content"), ["system", *["user", "assistant"] * 2], DIALOGUE)
USER_MESSAGES = [{"role": "user", "content": [{"type": "text", "text": Q}]}]
REPLY = {"choices": [{"message": {"role": "assistant", "content": A}}]}
RESPONSES_REPLY = {
    "object": "response",
    "prompt": None,
    "error": None,
    "text": {"format": {"type": "text"}},
    "output": [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Think."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": A}]},
    ],
}
ANTHROPIC_REQUEST = {"system": [{"type": "text", "text": "Be brief."}], "messages": USER_MESSAGES}
ANTHROPIC_REPLY = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "thinking", "thinking": "Think."}, {"type": "text", "text": A}],
}
GEMINI_REQUEST = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "contents": [{"parts": [{"inlineData": {}}, {"text": Q}]}],
}
GEMINI_REPLY = {
    "candidates": [{"content": {"parts": [{"text": "Think.", "thought": True}, {"text": A}]}}]
}
LAYOUTS = {
    "alpaca": (
        [
            {"instruction": "Shorten.", "input": Q, "output": A},
            {"instruction": Q2, "input": "", "output": A2},
        ],
        [(f"Shorten.\n\n{Q}", (), A), (Q2, (), A2)],
    ),
    "messages": ([{"messages": MESSAGES}], TWO),
    "one conversation": (MESSAGES, TWO),
    "sharegpt": (
        [
            {
                "conversations": build_messages(
                    ("from", "value"), ["system", *["human", "gpt"] * 2], DIALOGUE
                )
            }
        ],
        TWO,
    ),
    "batch": (
        [
            {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": USER_MESSAGES}},
            {"custom_id": "a", "response": {"status_code": 200, "body": REPLY}, "error": None},
        ],
        ONE,
    ),
    "proxy": ([{"request": {"messages": USER_MESSAGES}, "response": REPLY}], ONE),
    "mt-bench": (
        [{"question_id": 81, "turns": [Q]}, {"question_id": 81, "choices": [{"turns": [A]}]}],
        ONE,
    ),
    "lm-eval": ([{"doc": {}, "arguments": {"gen_args_0": {"arg_0": Q}}, "resps": [[A]]}], ONE),
    "lm-eval with a chat API and two filters": (
        [
            {
                "doc_id": 0,
                "arguments": {
                    "gen_args_0": {"arg_0": [json.dumps(USER_MESSAGES)], "arg_1": {"until": []}}
                },
                "resps": [[A]],
                "filter": name,
            }
            for name in ("strict-match", "flexible-extract")
        ],
        ONE,
    ),
    "lm-eval with a numeric answer": (
        [{"arguments": {"gen_args_0": {"arg_0": Q, "arg_1": {}}}, "resps": [["-3.5"]]}],
        [(Q, (), "-3.5")],
    ),
    "responses batch": (
        [
            {"custom_id": "a", "body": {"instructions": "Be brief.", "input": Q}},
            {"custom_id": "a", "response": {"status_code": 200, "body": RESPONSES_REPLY}},
        ],
        TWO[:1],
    ),
    "responses with a tool call": (
        [
            {
                "input": [*USER_MESSAGES, {"type": "function_call", "name": "f"}],
                "response": RESPONSES_REPLY,
            }
        ],
        ONE,
    ),
    "arena-hard": (
        [
            {
                "uid": "a",
                "messages": [*USER_MESSAGES, {"role": "assistant", "content": {"answer": A}}],
            }
        ],
        ONE,
    ),
    "older arena-hard": (
        [
            {"question_id": "a", "turns": [{"content": Q}]},
            {"question_id": "a", "choices": [{"turns": [{"content": A, "token_len": 3}]}]},
        ],
        ONE,
    ),
    "anthropic batch": (
        [
            {"custom_id": "a", "result": {"type": "succeeded", "message": ANTHROPIC_REPLY}},
            {"custom_id": "a", "params": ANTHROPIC_REQUEST},
        ],
        TWO[:1],
    ),
    "anthropic proxy": ([{"request": ANTHROPIC_REQUEST, "response": ANTHROPIC_REPLY}], TWO[:1]),
    "anthropic in one row": ([ANTHROPIC_REQUEST | ANTHROPIC_REPLY], TWO[:1]),
    "gemini": ([{"request": GEMINI_REQUEST, "response": GEMINI_REPLY}], TWO[:1]),
    "gemini batch": (
        [{"key": "a", "request": GEMINI_REQUEST}, {"key": "a", "response": GEMINI_REPLY}],
        TWO[:1],
    ),
    "ollama chat": ([{"messages": USER_MESSAGES, "message": MESSAGES[2], "done": True}], ONE),
    "ollama generate": (
        [{"request": {"prompt": Q}, "response": {"response": A, "context": [1, 2]}}],
        ONE,
    ),
    "langfuse": (
        [
            {"traceId": "t", "type": "SPAN", "input": "retrieve", "output": "documents"},
            {"traceId": "t", "type": "GENERATION", "input": MESSAGES[:2], "output": MESSAGES[2]},
            {
                "traceId": "t",
                "type": "GENERATION",
                "input": json.dumps({"messages": MESSAGES[:4]}),
                "output": json.dumps(MESSAGES[4]),
            },
        ],
        TWO,
    ),
    "trl": ([{"prompt": MESSAGES[:2], "completion": MESSAGES[2:3]}], TWO[:1]),
    "history": ([{"system": "Be brief.", "history": [[Q, A]], "query": Q2, "response": A2}], TWO),
    "unrelated keys": (
        [{"key": 1, "type": "math", "system": {"os": "x"}, "question": Q, "answer": A}],
        ONE,
    ),
    "older lm-eval": ([{"arguments": [[Q, {"until": []}]], "resps": [[A]]}], ONE),
}
FILE_ENCODERS = {
    "a.jsonl": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "a.txt": lambda rows: json.dumps(rows, indent=1).encode(),
    "a.json.gz": lambda rows: gzip.compress(json.dumps({"data": rows}).encode()),
}


def read_exchanges(path):
    return load_transcript(path, {"bases": ["some/base"]})[1]


@pytest.mark.parametrize("name", FILE_ENCODERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_reads_as_a_log_and_as_queries(tmp_path, layout, name):
    rows, expected = LAYOUTS[layout]
    (path := tmp_path / name).write_bytes(FILE_ENCODERS[name](rows))
    assert [
        (e.query.prompt, e.query.context, e.response.text) for e in read_exchanges(path)
    ] == expected
    assert [(q.prompt, q.context) for q in read_queries(path)] == [row[:2] for row in expected]


def write_rows(directory, rows):
    (path := directory / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("layout", ["responses batch", "anthropic batch", "gemini"])
def test_reasoning_parts_are_stored_as_reasoning(tmp_path, layout):
    (exchange,) = read_exchanges(write_rows(tmp_path, LAYOUTS[layout][0]))
    assert exchange.response.reasoning == "Think."


@pytest.mark.parametrize("body", [{"messages": MESSAGES[:4]}, {"prompt": Q2}, {"input": Q2}])
@pytest.mark.parametrize(
    "failure",
    [
        {"response": None, "error": {"code": "batch_expired"}},
        {"response": {"status_code": 400, "body": {"error": {"message": "no"}}}, "error": None},
        {"response": {"status_code": 500, "body": None}},
        {"result": {"type": "errored", "error": {"type": "error"}}},
        {"result": {"type": "expired"}},
        {"response": {"promptFeedback": {"blockReason": "SAFETY"}}},
        None,
    ],
)
def test_a_failed_or_unanswered_request_is_no_exchange(tmp_path, body, failure):
    results = [{"custom_id": link} | failure for link in ("b", "no request")] if failure else []
    path = write_rows(tmp_path, [{"custom_id": "b", "body": body}, *LAYOUTS["batch"][0], *results])
    assert [exchange.response.text for exchange in read_exchanges(path)] == [A]
    assert {query.prompt for query in read_queries(path)} == {Q, Q2}


@pytest.mark.parametrize("response", [{}, {"response": None}, {"response": ""}])
def test_a_plain_row_with_only_an_error_is_no_exchange(tmp_path, response):
    rows = [{"prompt": Q2, "error": "timeout"} | response, {"prompt": Q, "response": A}]
    assert [exchange.response.text for exchange in read_exchanges(write_rows(tmp_path, rows))] == [
        A
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"messages": MESSAGES[:4]}, "response": {"message": MESSAGES[4]}},
        {"arguments": [[json.dumps(MESSAGES[:4]), {}]], "resps": [[A2]]},
        {"prompt": MESSAGES[:4], "completion": MESSAGES[4:]},
    ],
)
def test_examples_in_a_request_are_context_and_not_responses(tmp_path, row):
    (exchange,) = read_exchanges(write_rows(tmp_path, [row]))
    assert (exchange.query.prompt, exchange.query.context, exchange.response.text) == TWO[1]


@pytest.mark.parametrize(
    ("arguments", "score"),
    [({}, "-41.5"), ({}, -41.5), ({"arg_1": " yes"}, ["-1.5", "False"]), ({}, "(-1.5, False)")],
)
def test_lm_eval_scores_are_not_taken_for_text(tmp_path, arguments, score):
    row = {"arguments": {"gen_args_0": {"arg_0": Q} | arguments}, "resps": [[score]]}
    with pytest.raises(BadInput, match="scores choices or text"):
        read_exchanges(write_rows(tmp_path, [row]))


def test_a_speaker_is_read_in_any_spelling_or_named_in_an_error(tmp_path):
    def write_roles(*roles):
        return write_rows(
            tmp_path, [{"messages": build_messages(("role", "content"), roles, [Q, "1", A])}]
        )

    (exchange,) = read_exchanges(write_roles(" User ", "tool", "Ａssistant."))
    assert (exchange.query.prompt, exchange.response.text) == (Q, A)
    with pytest.raises(BadInput, match="row 1 has a message with the role 'usr'"):
        read_exchanges(write_roles("usr", "tool", "assistant"))


def test_content_in_an_unknown_format_is_refused_and_not_read_as_blank(tmp_path):
    row = {"messages": [*USER_MESSAGES, {"role": "assistant", "content": {"utterance": A}}]}
    with pytest.raises(BadInput, match="row 1 is not laid out"):
        read_exchanges(write_rows(tmp_path, [row]))


@pytest.mark.parametrize("is_one_document", [True, False])
def test_promptfoo_has_one_suspect_for_each_provider(tmp_path, is_one_document):
    results = [
        {"prompt": {"raw": prompt, "label": "{{q}}"}, "provider": provider} | outcome
        for prompt, provider, outcome in [
            (Q, {"id": "fir", "label": ""}, {"response": {"output": A}}),
            (
                json.dumps(USER_MESSAGES),
                {"id": "x", "label": "yew"},
                {"response": {"output": {"a": 1}}},
            ),
            (Q2, {"id": "fir"}, {"response": {"output": A2}, "error": "An assertion failed"}),
            (Q2, {"id": "x", "label": "yew"}, {"response": {"error": "429"}, "error": "429"}),
        ]
    ]
    document = {"results": {"prompts": [], "results": results}, "config": {"prompts": []}}
    exchanges = read_exchanges(write_rows(tmp_path, [document] if is_one_document else results))
    assert [(e.model, e.query.prompt, e.response.text) for e in exchanges] == [
        ("fir", Q, A),
        ("yew", Q, '{"a": 1}'),
        ("fir", Q2, A2),
    ]


def list_containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from list_containers(child)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=400)
@given(st.sampled_from(list(LAYOUTS)), st.data())
def test_a_damaged_layout_gives_text_or_an_input_error(tmp_path, layout, data):
    rows = json.loads(json.dumps(LAYOUTS[layout][0]))
    container = data.draw(st.sampled_from(list(list_containers(rows))))
    key = data.draw(st.sampled_from(list(container) if isinstance(container, dict) else [0]))
    container[key] = data.draw(st.sampled_from([None, 3, True, "", "x", [], [None], [[]], {}]))
    with suppress(BadInput):
        for exchange in read_exchanges(write_rows(tmp_path, rows)):
            assert {type(exchange.query.text), type(exchange.response.text)} == {str}


def test_alpaca_eval_names_its_models(tmp_path):
    rows = [{"instruction": Q, "output": A, "generator": name} for name in ("fir", "yew")]
    (path := tmp_path / "outputs.json").write_text(json.dumps(rows))
    assert [exchange.model for exchange in read_exchanges(path)] == ["fir", "yew"]


def test_replies_without_their_prompts_say_what_to_do(tmp_path):
    (path := tmp_path / "out.jsonl").write_text(json.dumps(LAYOUTS["batch"][0][1]))
    with pytest.raises(BadInput, match="Join the file of requests"):
        read_exchanges(path)


@pytest.mark.parametrize(
    ("name", "content", "responses"),
    [
        ("a.tsv", 'prompt\tresponse\na\t"Stop\nb\tno\nc\t6"\n', ['"Stop', "no", '6"']),
        (
            "a.tsv",
            'prompt\tresponse\na\t"two\nlines"\nb\t"say ""no"""\n',
            ["two\nlines", 'say "no"'],
        ),
        (
            "a.csv",
            'prompt,response\na,"So:\n|text|input|output|x|\n|-|-|-|-|"\nb,c\n',
            ["So:\n|text|input|output|x|\n|-|-|-|-|", "c"],
        ),
        (
            "a.csv",
            'prompt,response\na,"So:\nid;question;answer"\nb,c\n',
            ["So:\nid;question;answer", "c"],
        ),
    ],
)
def test_no_cell_is_taken_for_a_header_and_no_quote_merges_rows(tmp_path, name, content, responses):
    (path := tmp_path / name).write_text(content)
    assert [exchange.response.text for exchange in read_exchanges(path)] == responses


def test_a_gzip_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("voirdire.engine.readers.files.read_text.__defaults__", (2**20,))
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\n" * 2**20))
    with pytest.raises(BadInput, match="over the limit"):
        read_queries(path)

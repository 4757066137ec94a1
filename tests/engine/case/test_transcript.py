import csv
import json

import pytest
from fake_models import FakeModel
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from voirdire.engine.case.queries import read_queries
from voirdire.engine.case.transcript import load_transcript
from voirdire.engine.core.errors import BadInput

FIELDS = "model", "role", "prompt", "response"
PROMPTS = [f"query {n}" for n in range(30)]


def build_rows(model, role, line=None, prompts=PROMPTS):
    return [(model, role, prompt, FakeModel(line or model)(prompt)) for prompt in prompts]


ROWS = build_rows("ash", "base") + build_rows("elm", "base") + build_rows("acme", "suspect", "elm")


def save_rows(path, rows, fields=FIELDS, separator=","):
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file, delimiter=separator).writerows([fields, *rows])
        else:
            file.writelines(json.dumps(dict(zip(fields, r, strict=True))) + "\n" for r in rows)
    return path


@pytest.fixture
def run(cli):
    methods = "--methods", "inheritance,likelihood,bleu,vsm"
    return lambda path, *options: cli("run", "--transcript", path, *methods, "--json", *options)


def test_a_transcript_of_two_bases_gives_only_a_ranking(run, tmp_path):
    result = run(save_rows(tmp_path / "log.jsonl", ROWS)).suspect
    assert (result["verdict"], result["queries"]) == ("inconclusive", 30)
    assert result["steadiness"] == {"elm": 1, "ash": 0}
    assert result["methods"]["bleu"]["scores"]["elm"] == pytest.approx(100)
    assert "needs a base's weights" in result["methods"]["inheritance"]["unavailable"]
    assert "cannot score" in result["methods"]["likelihood"]["unavailable"]


def test_other_spellings_and_echoes_change_nothing(run, tmp_path):
    roles = {"base": "Base ", "suspect": "Fine-tuned"}
    rows = [(m, roles[r], p, text if m == "ash" else p + text) for m, r, p, text in ROWS]
    path = save_rows(
        tmp_path / "log.csv", rows, ("Model Name", "TYPE", "Input", "generated_text"), ";"
    )
    path.write_bytes(b"\xef\xbb\xbfOur log\r\n\r\n" + path.read_bytes())
    assert run(path).suspect == run(save_rows(tmp_path / "clean.jsonl", ROWS)).suspect


def test_one_response_that_repeats_its_prompt_is_no_echo(tmp_path):
    exchanges = load_transcript(
        save_rows(tmp_path / "a.csv", [*ROWS, ("acme", "suspect", "la", "la la")])
    )[1]
    assert exchanges[-1].response.text == "la la"


def test_methods_that_need_shared_prompts_say_so(run, tmp_path):
    rows = ROWS[:60] + build_rows("acme", "suspect", "elm", ["another query"])
    methods = run(save_rows(tmp_path / "log.csv", rows)).suspect["methods"]
    assert "every base" in methods["bleu"]["unavailable"]
    assert methods["vsm"]["responses"] == 1


def test_a_base_may_be_recorded_live_or_both(run, server, tmp_path):
    elm, oak = (server.format_address(name=name) for name in ("elm", "oak"))
    rows = build_rows("ash", "base") + build_rows(elm, "base", "elm", PROMPTS[:10]) + ROWS[60:]
    result = run(save_rows(tmp_path / "log.csv", rows), "--base", elm, "--base", oak).suspect
    assert result["ranking"][0] == elm
    assert result["methods"]["bleu"]["responses"] == 30
    asked = {r.body["prompt"] for r in server.requests if r.body["model"] == "elm"}
    assert asked & set(PROMPTS) == set(PROMPTS[10:])


@pytest.mark.parametrize("form", ["json", "csv"])
def test_an_export_imports_again_without_its_chosen_queries(cli, run, server, tmp_path, form):
    server.models["acme"] = lambda prompt: f"={FakeModel('elm')(prompt)}"
    models = (
        "--suspect",
        server.format_address(name="acme"),
        "--base",
        server.format_address(name="elm"),
    )
    live = cli("run", *models, "--methods", "bleu", "--budget", 12, "--json")
    path = tmp_path / f"export.{form}"
    path.write_bytes(cli("export", live.json["session"], "--format", form).out.encode())
    again = run(path)
    assert again.suspect["methods"]["bleu"] == live.suspect["methods"]["bleu"]
    assert cli("resume", again.json["session"], "--json").json == again.json


@pytest.mark.parametrize(
    ("rows", "fields", "message"),
    [
        (ROWS[:60], FIELDS, "no response from a suspect"),
        (ROWS[60:], FIELDS, "holds no base"),
        ([("a", "judge", "p", "r")], FIELDS, "row 1 has the role"),
        ([("", "base", "p", "r")], FIELDS, "names no model"),
        (ROWS, ("model", "role", "prompt", "other"), "no text under: response"),
    ],
)
def test_a_bad_transcript_is_refused_with_its_cause(tmp_path, rows, fields, message):
    with pytest.raises(BadInput, match=message):
        load_transcript(save_rows(tmp_path / "log.csv", rows, fields))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text('a ,;"\t\r\n='), st.sampled_from(["log.csv", "log.jsonl"]))
def test_a_response_is_read_as_it_was_written(tmp_path, text, name):
    path = save_rows(tmp_path / name, [ROWS[0], ("acme", "suspect", "p", text)])
    assert load_transcript(path)[1][1].response.text == text


def read_suspect_exchanges(path):
    return load_transcript(path, {"bases": ["some/base"]})[1]


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("log.csv", "prompt,response,Response\np,a,b\n", "response"),
        ("log.csv", "model,prompt,response,model\nx,p,a,y\n", "model"),
        ("log.csv", "role,prompt,response,role\nbase,p,a,suspect\n", "role"),
        ("log.jsonl", '{"prompt": "p", "response": "a", "response": "b"}', "response"),
        ("log.jsonl", '{"prompt": "p", "Prompt ": "q", "response": "a"}', "prompt"),
    ],
)
def test_a_repeated_column_is_named(tmp_path, name, content, column):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(BadInput, match=f"row 1 has two columns named '{column}'"):
        read_suspect_exchanges(path)


def test_a_repeated_column_that_is_unused_or_equal_is_accepted(tmp_path):
    (path := tmp_path / "log.csv").write_text("note,note,prompt,response,response\n1,2,p,a,a\n")
    assert [exchange.response.text for exchange in read_suspect_exchanges(path)] == ["a"]


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_a_withheld_column_may_hold_booleans_or_reasons(tmp_path, name):
    cells = [False, "FALSE", "no", 0, "0.0", None, "NaN", True, "1", "a refusal"]
    rows = [("p", "r", cell) for cell in cells]
    path = save_rows(tmp_path / name, rows, ("prompt", "response", "withheld"))
    reasons = [exchange.response.withheld for exchange in read_suspect_exchanges(path)]
    assert reasons == [""] * 7 + ["the log marks it as withheld"] * 2 + ["a refusal"]


@pytest.mark.parametrize(("column", "value"), [("type", "math"), ("role", "assistant")])
def test_a_type_or_role_with_another_meaning_is_ignored(tmp_path, column, value):
    path = save_rows(tmp_path / "log.csv", [(value, "p", "r")], (column, "prompt", "response"))
    assert [exchange.role for exchange in read_suspect_exchanges(path)] == ["suspect"]


def test_a_misspelled_role_among_known_ones_is_refused(tmp_path):
    rows = [("a", "base", "p", "r"), ("b", "bsae", "p", "r")]
    path = save_rows(tmp_path / "log.csv", rows, ("model", "type", "prompt", "response"))
    with pytest.raises(BadInput, match="row 2 has the role 'bsae'"):
        read_suspect_exchanges(path)


def test_reasoning_in_a_log_is_separated_as_in_a_live_reply(tmp_path):
    rows = [
        ("ash", "p", "Still thinking", "length"),
        ("ash", "q", "Think.</think>\n\nYes.", "stop"),
        ("elm", "p", "A long answer", "length"),
        ("elm", "q", "<think>Think.</think>No.", ""),
    ]
    path = save_rows(tmp_path / "log.csv", rows, ("model", "prompt", "response", "finish_reason"))
    responses = [exchange.response for exchange in read_suspect_exchanges(path)]
    assert [(r.text, r.reasoning, r.withheld) for r in responses] == [
        ("", "Still thinking", "reasoning used up the limit"),
        ("Yes.", "Think.", ""),
        ("A long answer", "", ""),
        ("No.", "Think.", ""),
    ]


@pytest.mark.parametrize("suffix", ["", " [request {}]"])
def test_a_repeated_exchange_is_scored_once(run, tmp_path, suffix):
    rows = [
        (model, role, f"Describe the {topic} briefly{suffix.format(copy)}", FakeModel(line)(topic))
        for model, role, line in [
            ("ash", "base", "ash"),
            ("elm", "base", "elm"),
            ("acme", "suspect", "elm"),
        ]
        for topic in ("sea", "moon", "wind")
        for copy in range(10)
    ]
    assert run(save_rows(tmp_path / "log.csv", rows)).suspect["methods"]["bleu"]["responses"] == 3


def write_conversations(path, system_prompt, *conversations):
    rows = (
        [{"role": "system", "content": system_prompt}]
        + [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        for texts in conversations
    )
    path.write_text("\n".join(json.dumps({"messages": messages}) for messages in rows))
    return path


def test_the_context_of_a_logged_exchange_is_bounded(tmp_path):
    texts = [f"{number} " * 1500 for number in range(200)]
    path = write_conversations(tmp_path / "log.jsonl", "rule " * 40_000, texts)
    exchanges = read_suspect_exchanges(path)
    assert [*(e.query.prompt, e.response.text) for e in exchanges] == texts
    assert max(sum(len(text) for _, text in e.query.context) for e in exchanges) < 10_100
    assert {exchange.query.context[0][0] for exchange in exchanges} == {"system"}


@pytest.mark.parametrize(
    "build_texts",
    [
        lambda word: [word, *["same"] * 59],
        lambda word: ["x" * 5000 + word + "x" * 5000, *["same"] * 3],
    ],
    ids=["an omitted turn", "the middle of a long turn"],
)
def test_conversations_that_differ_only_in_omitted_text_stay_distinct(tmp_path, build_texts):
    conversations = list(map(build_texts, ["red", "red", "blue"]))
    exchanges = read_suspect_exchanges(
        write_conversations(tmp_path / "log.jsonl", "Be brief.", *conversations)
    )
    turn_count = len(exchanges) // 3
    first, copy, other = (e.query.text for e in exchanges[turn_count - 1 :: turn_count])
    assert first == copy != other
    assert len({exchange.query.text for exchange in exchanges}) == 2 * turn_count


def test_the_context_of_a_query_is_not_shortened(tmp_path):
    path = write_conversations(tmp_path / "q.jsonl", "rule " * 1000, ["a" * 5000, "b", "c"])
    assert [text for _, text in read_queries(path)[-1].context] == ["rule " * 1000, "a" * 5000, "b"]

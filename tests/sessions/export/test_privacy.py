"""What redaction and deletion remove, and what a hostile session file cannot do."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from case_builders import build_endpoint_entry, build_fake_case, write_case

from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.sessions.export.redaction import redact_snapshot
from voirdire.sessions.export.session_export import EXPORT_FORMATS
from voirdire.sessions.storage.session_file import SessionSnapshot
from voirdire.sessions.storage.session_store import SessionStore

HOSTILE = "x\x1b]0;title\x07\x9b2J$(touch pwned); `id`"


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_a_redacted_export_has_no_path_and_no_login_name(
    cli, server, tiny_models, tmp_path, monkeypatch
):
    monkeypatch.setenv("LOGNAME", "jdoe")
    directory = tmp_path / "jdoe" / "private models"
    bases = [str(shutil.copytree(tiny_models[n], directory / f"run{n}/final")) for n in range(2)]
    server.served_names["acme"] = "/srv/jdoe/served-model"
    settings = {
        "bases": [{"model": base, "parent": "none"} for base in bases],
        "suspects": [build_endpoint_entry(server, "acme"), tiny_models[2]],
        "methods": ["inheritance", "likelihood", "multiclass"],
        "default_fillers": False,
        "encoder": str(directory / "missing encoder"),
        "budget": 8,
    }
    for _ in range(2):
        assert cli("run", write_case(tmp_path / "case.toml", settings)).status == 0
    assert "run by jdoe" in cli("export", "latest", "--format=html").out
    for form in EXPORT_FORMATS:
        text = cli("export", "latest", "--format", form, "--redact").out
        assert "final (2)" in text
        for private in ("jdoe", "private models", str(tmp_path.parent)):
            assert private not in text, form
    assert "Other sessions on it: 1" in cli("export", "latest", "--format=html", "--redact").out
    (path := tmp_path / "redacted.session").write_text(text)
    assert sorted(cli("export", path).suspect["ranking"]) == ["final", "final (2)"]


@pytest.mark.parametrize(
    "model", [r"C:\Users\jdoe\ours", "~jdoe/ours", "../jdoe/ours", "vllm:/jdoe/ours@http://host/v1"]
)
def test_every_form_of_path_is_redacted(model):
    (base,) = redact_snapshot(
        SessionSnapshot("id", Case(bases=(ModelConfig(model),)), [])
    ).case.bases
    assert base.model in ("ours", "vllm:ours@http://host/v1")


def test_a_deleted_session_leaves_no_prompt_in_the_home_directory(cli, server, home, tmp_path):
    kept = cli(
        "run", write_case(tmp_path / "kept.toml", build_fake_case(server, ["elm"])), "--json"
    )
    (queries := tmp_path / "queries.txt").write_text(
        "\n".join(f"confidential question {number}" for number in range(30))
    )
    settings = build_fake_case(server, ["elm"], methods=["inheritance", "vsm"], seed=2)
    cli("run", write_case(tmp_path / "case.toml", settings), "--queries", queries, "--send-files")
    exchanges = cli("export", "latest").json["exchanges"]
    secret_prompts = [e["prompt"].encode() for e in exchanges if e["kind"] == "inheritance"]
    assert b"confidential question 29" in read_all_files(home)
    queries.unlink()
    # The second connection keeps the write-ahead log in place, as a running console does.
    with closing(SessionStore()) as store, closing(SessionStore()):
        store.delete_session("latest")
        content = read_all_files(home)
    assert secret_prompts
    assert not [text for text in (b"confidential", *secret_prompts) if text in content]
    assert cli("export", "latest").json["suspects"] == kept.json["suspects"]
    assert b"I wonder whether" in read_all_files(home / "cache")


def test_an_unreadable_session_is_named_and_is_no_damage_to_the_database(cli, server, home):
    models = "--suspect", server.format_address(), "--base", server.format_address(name="base")
    first, second = (
        cli("run", *models, "--methods=bleu", "--budget=4", "--json").json["session"]
        for _ in range(2)
    )
    with closing(sqlite3.connect(home / "sessions.db")) as connection, connection:
        statement = "INSERT INTO events (session, time, event, data) VALUES (?, '', 'new', ?)"
        connection.execute(statement, [second, '{"event": "new"}'])
    result = cli("export", second)
    assert result.status == 1
    assert f"An event of session {second}" in result.err
    assert "damaged" not in result.err
    with closing(SessionStore()) as store:
        store.delete_session(second)
    assert cli("export", "latest").json["session"] == first


def test_the_id_and_method_names_of_a_session_file_are_inert(cli, server, tmp_path):
    settings = build_fake_case(server, [build_endpoint_entry(server, "elm", parent="elm")])
    cli("run", write_case(tmp_path / "case.toml", settings))
    text = cli("export", "latest", "--format=session").out.replace('"bleu"', json.dumps(HOSTILE))
    document = json.loads(text) | {"session": f"--{HOSTILE}"}
    next(e for e in document["events"] if e["event"] == "prepared")["columns"][1]["sample"] = 8
    (path := tmp_path / "hostile.session").write_text(json.dumps(document))
    for arguments in (
        ["verify", path, "--contact-servers"],
        ["evaluate", path],
        ["compare", path, path],
    ):
        result = cli(*arguments)
        assert "title" in result.out
        assert not set(result.out + result.err) & set("\x1b\x07\x9b")
    command = cli("export", path, "--format=html").out.partition("<pre>")[2].partition("</pre>")[0]
    program, verb, file_name = command.split()
    assert (program, verb) == ("voirdire", "verify")
    assert file_name.removesuffix(".session").isidentifier()

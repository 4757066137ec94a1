"""Keys, seeds and private files reach only the servers that may have them."""

import base64
import json
import shutil
import stat
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest
from case_builders import build_endpoint_entry
from hypothesis import given
from hypothesis import strategies as st
from mock_server import MockServer, respond_with

from voirdire.engine.core.redaction import SecretRedactor
from voirdire.sessions import api
from voirdire.tui.cli import commands

KEY = "open/sesame+12345"


def read_all_files(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


@pytest.mark.parametrize("named_by", ["case", "operator"])
def test_no_file_goes_to_a_cases_server_until_that_is_allowed(
    run_bleu_case, server, tmp_path, named_by
):
    (notes := tmp_path / "notes.txt").write_text("the spare key")
    own = ["--queries", notes] * (named_by == "operator")
    settings = {"queries": "notes.txt"} if named_by == "case" else {}
    refused = run_bleu_case("acme", *own, **settings)
    assert (refused.status, "--send-files" in refused.err, server.requests) == (2, True, [])
    assert run_bleu_case("acme", *own, "--send-files", **settings).status == 0


def test_the_operators_own_file_goes_to_their_own_server(server, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("the spare key")
    models = {"bases": [server.format_address(name="elm")], "suspects": server.format_address()}
    assert api.run(queries=notes, methods=["bleu"], **models)["suspects"][0]["queries"] == 3


@given(st.text("abcXYZ019/+=_- &<", min_size=10), st.text("Bearer :", max_size=7))
def test_a_secret_is_removed_in_every_encoding(secret, before):
    raw = f"{before}{secret}".encode()
    for form in (
        base64.b64encode(raw).decode(),
        base64.urlsafe_b64encode(raw).decode(),
        quote(raw, ""),
        raw.hex(),
    ):
        assert len(SecretRedactor([secret])(form).replace("***", "")) <= len(form) - len(secret)


def test_secrets_are_removed_and_harmless_parameters_are_not(run_bleu_case, cli, server, home):
    echo = f" the western shore {base64.b64encode(KEY.encode()).decode()} {quote(KEY)}"
    server.models["acme"] = lambda prompt: f"{prompt}{echo}"
    result = run_bleu_case(
        {"model": f"{server.format_address(name='acme')}?zone=western&api_key={quote(KEY, '')}"}
    )
    responses = [e["response"] for e in cli("export", result.json["session"]).json["exchanges"]]
    assert "the western shore ***" in responses[0]
    assert b"sesame" not in read_all_files(home)


def test_a_key_in_a_custom_request_is_sent_and_never_stored(
    run_bleu_case, cli, server, home, tmp_path
):
    server.models["default"] = lambda _: f" your key is {KEY}"
    request = {"prompt": "{prompt}", "auth": {"api_key": KEY}}
    entry = {"model": f"custom:x@{server.url}/own", "request": request, "text_path": "out.0.words"}
    session = run_bleu_case(entry).json["session"]
    assert {"api_key": KEY} in [request.body.get("auth") for request in server.requests]
    assert b"sesame" not in read_all_files(home)
    assert "--secrets-from" in cli("resume", session).err
    assert cli("resume", session, "--secrets-from", tmp_path / "case.toml").status == 0


def test_a_redacted_export_drops_an_error_that_quotes_a_query(run_bleu_case, cli, server):
    with closing(MockServer()) as picky:
        picky.faults += [None] * 4
        picky.fault = lambda handler: handler.send_reply(
            400, {"error": picky.requests[-1].body["prompt"]}
        )
        session = run_bleu_case(
            build_endpoint_entry(picky, "acme", concurrency=1), methods=["inheritance"]
        ).json["session"]
    quoted = picky.requests[4].body["prompt"][:40]
    assert quoted in cli("export", session, "--format", "session").out
    for form in ("json", "html", "session"):
        assert quoted not in cli("export", session, "--format", form, "--redact").out


def test_a_grant_is_for_one_path(run_bleu_case, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    with closing(MockServer()) as host:
        host.fault = respond_with(307, {}, {"Location": "/theirs/v1/completions"})
        mine, theirs = (
            {"model": f"openai:m@{host.url}/{p}", "key_env": "MY_KEY"} for p in ("mine", "theirs")
        )
        assert "redirected" in run_bleu_case(mine, "--key-env", "MY_KEY").err
        assert run_bleu_case(theirs).status == 2
    assert {request.path for request in host.requests} == {"/mine/completions"}


def test_the_seed_never_reaches_a_suspect(run_bleu_case, server):
    run_bleu_case(seed=424242, methods=["inheritance", "bleu"])
    seeds = [request.body["seed"] for request in server.requests if request.body["model"] == "acme"]
    assert len(set(seeds)) == len(seeds)
    assert "424242" not in json.dumps([request.body for request in server.requests])


@pytest.mark.parametrize("existing", [False, True])
def test_the_home_folder_is_its_owners_alone(run_bleu_case, home, existing):
    if existing:
        home.mkdir(0o755)
        shutil.copy(Path(__file__).parent / "sessions/released-0.2.0.db", home / "sessions.db")
        (home / "sessions.db").chmod(0o644)
    run_bleu_case()
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (home, *home.rglob("*"))} == {0}


@pytest.mark.parametrize("content", ["", "[1"])
@pytest.mark.parametrize("name", ["grants.json", "secret-seed"])
def test_a_damaged_file_in_the_home_folder_is_named(cli, server, home, tmp_path, name, content):
    home.mkdir()
    (home / name).write_text(content)
    (notes := tmp_path / "notes.txt").write_text("a query")
    models = "--base", server.format_address(name="elm"), "--suspect", server.format_address()
    result = cli("run", *models, "--methods=bleu", "--queries", notes)
    assert (result.status, f"{name} is damaged" in result.err.splitlines()[-1]) == (1, True)
    assert (home / name).read_text() == content


def test_an_unexpected_failure_is_logged_without_secrets(cli, home, monkeypatch):
    def raise_with_secret(_):
        SecretRedactor([KEY])
        raise KeyError(KEY)

    monkeypatch.setitem(commands.COMMAND_HANDLERS, "locate", raise_with_secret)
    result, log = cli("locate"), (home / "errors.log").read_text()
    assert (result.status, str(home / "errors.log") in result.err) == (1, True)
    assert "in raise_with_secret" in log
    assert "sesame" not in log + result.err

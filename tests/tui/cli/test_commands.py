import subprocess
import sys
from importlib.metadata import version

import pytest
from mock_server import respond_with


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --budget 5", "lineup is empty"),
        ("run --base a", "no suspect"),
        ("run --base a --base a --suspect b", "listed twice"),
        ("run --base a --suspect b --budget 0", "budget"),
        ("run --base a --suspect b --queries missing.txt", "missing.txt"),
        ("run --base ./no/such/folder --suspect ./nor/this", "neither a folder nor"),
        ("run missing.toml", "missing.toml"),
        ("run --preset nothing", "no preset"),
        ("resume nothing", "no session"),
        ("export nothing", "no session"),
        ("export latest", "no session"),
        ("run --suspect b --parent none", "one base"),
    ],
)
def test_bad_input_exits_2_with_one_line(cli, arguments, message):
    result = cli(*arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_no_network_gives_one_message(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = "import sys; from voirdire.tui.cli.commands import run_cli; sys.exit(run_cli())"
    arguments = ["run", "--base", "nobody/one", "--suspect", "nobody/two"]
    done = subprocess.run([sys.executable, "-P", "-c", script, *arguments], capture_output=True)
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)
    assert b"Check the network" in done.stderr


def test_a_servers_escape_sequences_do_not_reach_the_terminal(cli, server):
    server.fault = respond_with(400, {"error": "\x1b]0;title\x07"})
    result = cli(
        "run",
        "--suspect",
        server.format_address(),
        "--base",
        server.format_address(name="b"),
        "--methods=bleu",
    )
    assert "title" in result.err
    assert "\x1b" not in result.out + result.err


def test_sessions_are_listed_newest_first(cli, server):
    models = "--suspect", server.format_address(), "--base", server.format_address(name="b")
    runs = [cli("run", *models, "--methods", "bleu", "--budget", 3, "--json") for _ in range(2)]
    listed = [row["session"] for row in cli("sessions", "--json").json]
    assert listed == [run.json["session"] for run in reversed(runs)]
    assert cli("export", "latest").json["session"] == listed[0]


def test_the_version_is_printed(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    assert capsys.readouterr().out == f"voirdire {version('voirdire')}\n"


def test_locate_follows_the_home_folder(cli, home):
    assert str(home / "sessions.db") in cli("locate").out

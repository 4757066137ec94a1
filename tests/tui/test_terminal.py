"""Closed output streams, signals and crashes leave the terminal usable."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

KEY = "open/sesame+12345"
PROGRAM = Path(sys.executable).with_name("voirdire")


@pytest.mark.parametrize("redirect", [">&-", "| true", ">/dev/full"])
def test_a_closed_output_gives_one_line(redirect):
    line = f"{PROGRAM} export practice --format session {redirect}"
    said = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=120).stderr
    assert (said.count("\n"), said.startswith("voirdire: ")) == (1, True)


@pytest.mark.parametrize("redirect", ["2>&-", "2>/dev/full", "2>&1 >&3 | true"])
def test_a_run_goes_on_without_standard_error(server, redirect):
    models = f"--suspect {server.format_address()} --base {server.format_address(name='elm')}"
    run_line = f"{PROGRAM} run {models} --methods bleu --budget 5 --json; echo $?"
    line = f"exec 3>&1; {{ {run_line}; }} {redirect}"
    output = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=120).stdout
    document, _, status = output.strip().rpartition("\n")
    assert status == "0"
    assert json.loads(document)["suspects"][0]["queries"] == 5


def read_until(terminal, expected):
    """Return the output of `terminal` up to `expected`. Reading fails if the program ends first."""
    output, deadline = b"", time.monotonic() + 120
    while expected not in output:
        assert select.select([terminal], [], [], max(0, deadline - time.monotonic()))[0], output
        output += os.read(terminal, 65536)
    return output


@contextmanager
def start_console(*command):
    """Yield the console's process and its terminal, once the home screen is drawn."""
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            read_until(ours, b"practice")
            yield process, ours
        finally:
            process.kill()
            with suppress(OSError):
                os.close(ours)


def test_sigterm_puts_the_terminal_back():
    with start_console(PROGRAM) as (process, terminal):
        process.send_signal(signal.SIGTERM)
        assert b"Traceback" not in read_until(terminal, b"\x1b[?1049l")


def test_the_console_ends_when_its_terminal_closes(home):
    with start_console(PROGRAM) as (process, terminal):
        assert process.poll() is None
        os.close(terminal)
        assert process.wait(60) == 1
    assert not (home / "errors.log").exists()


def test_a_crash_of_the_console_exits_1_and_shows_no_local_variable(home):
    script = f"""
import sys
from voirdire.tui.cli.commands import run_cli
from voirdire.tui.console.screens.home import HomeScreen
def crash(screen, key={KEY!r}):
    raise KeyError("injected")
HomeScreen.action_search = crash
sys.exit(run_cli([]))
"""
    with start_console(sys.executable, "-P", "-c", script) as (process, terminal):
        os.write(terminal, b"/")
        assert b"sesame" not in read_until(terminal, b"errors.log")
        assert process.wait(60) == 1
    assert "in crash" in (home / "errors.log").read_text()

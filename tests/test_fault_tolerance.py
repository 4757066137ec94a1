"""Kills, full disks, concurrent starts and untrusted case files."""

import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import crash_injection
import pytest
from case_builders import build_endpoint_entry, write_case
from subprocess_helpers import SCRIPT, run_in_subprocess

from voirdire.engine.case.loader import load_case


@pytest.fixture
def case(server, tmp_path):
    def write_settings(**settings):
        models = {
            "suspects": [build_endpoint_entry(server, "acme")],
            "bases": [build_endpoint_entry(server, "elm")],
        }
        return write_case(tmp_path / "case.toml", models | {"methods": ["bleu"]} | settings)

    return write_settings


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("stage", crash_injection.STAGES)
def test_a_stop_at_any_moment_changes_nothing(tmp_path, server, study_models, stage, how):
    crash_injection.assert_recovers_from_kills(
        crash_injection.Stage(stage, tmp_path, server, study_models), 2, how
    )


@pytest.mark.parametrize("room", [0, 60_000, 300_000])
def test_a_disk_that_fills_gives_one_message_and_loses_nothing(cli, case, room):
    first = cli("run", case(budget=5), "--json").json
    full = run_in_subprocess("run", case(budget=200), resource_limit=(resource.RLIMIT_FSIZE, room))
    assert full.returncode == 1
    assert full.stderr.splitlines()[-1].startswith("voirdire: ")
    assert cli("export", first["session"]).json["suspects"] == first["suspects"]
    newest = cli("sessions", "--json").json[0]["session"]
    assert cli("resume", newest, "--json").suspect["spent"] in (5, 200)


def test_a_read_only_home_is_named(cli, case, home):
    cli("run", case(budget=5))
    before = (home / "sessions.db").read_bytes()
    for path in (*home.rglob("*"), home):
        path.chmod(0o555)
    # Root may write anywhere, so it becomes another user once the code is loaded.
    leave = "import os, voirdire.sessions.services.runner, encodings.utf_8_sig; os.setuid(65534)"
    refused = run_in_subprocess("sessions", setup_code=leave if os.getuid() == 0 else "pass")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert str(home) in refused.stderr
    assert (home / "sessions.db").read_bytes() == before


def test_a_database_from_a_newer_version_is_refused_and_untouched(cli, home):
    cli("sessions")
    with closing(sqlite3.connect(home / "sessions.db")) as db, db:
        db.execute("UPDATE _sqlite_migrations SET name = 'm999' WHERE name LIKE 'm002%'")
    before = (home / "sessions.db").read_bytes()
    for result in (cli("sessions"), cli("export", "abc")):
        assert (result.status, "newer voirdire" in result.err) == (1, True)
    assert (home / "sessions.db").read_bytes() == before


def test_processes_that_start_together_on_a_new_home_all_finish(cli, case):
    line = [sys.executable, "-P", "-c", SCRIPT.format("pass"), "run", case(budget=30), "--json"]
    processes = [subprocess.Popen(line, stdout=subprocess.PIPE) for _ in range(4)]
    results = [json.loads(process.communicate(timeout=120)[0])["suspects"] for process in processes]
    assert [suspect["queries"] for (suspect,) in results] == [30] * 4
    assert len(cli("sessions", "--json").json) == 4


@pytest.mark.parametrize("name", ["../secret.txt", "{outside}", "link.txt", ".env", "~/notes.txt"])
def test_a_case_file_reads_nothing_outside_its_folder(cli, case, server, tmp_path, name):
    (outside := tmp_path / "secret.txt").write_text("private")
    (folder := tmp_path / "received").mkdir()
    (folder / "link.txt").symlink_to(outside)
    (folder / ".env").write_text("private")
    result = cli("run", case(queries=name.format(outside=outside)).rename(folder / "case.toml"))
    assert (result.status, "--queries" in result.err, server.requests) == (2, True, [])


def test_a_case_file_in_the_home_folder_reads_nothing_below_it(cli, case, tmp_path, monkeypatch):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/notes.txt").write_text("private")
    path = case(queries="papers/notes.txt")
    assert load_case(path).case.query_files == (str(tmp_path / "papers/notes.txt"),)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cli("run", path).status == 2

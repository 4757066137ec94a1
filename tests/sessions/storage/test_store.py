import csv
import io
import json
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from fake_models import FakeModel
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.events import Exchange
from voirdire.engine.records import Decoding, Query, Response
from voirdire.engine.study.results import StudyResults
from voirdire.sessions.export.session_export import export_session, format_session_json
from voirdire.sessions.storage.session_file import SessionSnapshot, load_snapshot
from voirdire.sessions.storage.session_store import Session, SessionStore
from voirdire.sessions.storage.study_store import StudyStore

CASE = Case(suspects=(ModelConfig("s"),), bases=(ModelConfig("b"),))


def build_exchange(text, number=1):
    return Exchange(number, "s", "suspect", Query(text, "typed"), Response(text), Decoding())


def build_arguments(server, name="suspect", budget=20):
    models = (
        "--suspect",
        server.format_address(name=name),
        "--base",
        server.format_address(name="base"),
    )
    return ["run", *models, "--methods", "bleu", "--budget", str(budget), "--json"]


def start_process(arguments):
    script = "import sys; from voirdire.tui.cli.commands import run_cli; sys.exit(run_cli())"
    command = [sys.executable, "-P", "-c", script, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.text(st.sampled_from("\0\r\n'\";%\x1b你🙂\ud800a")))
def test_any_text_is_stored_whole(text):
    with closing(SessionStore()) as store, closing(Session(store, CASE)) as session:
        session.append(build_exchange(text))
        assert session.load_events() == [build_exchange(text)]


def test_a_killed_run_resumes_without_asking_a_stored_query_again(cli, server):
    server.latency = 0.05

    def list_prompts():
        return [r.body["prompt"] for r in server.requests if r.body["model"] == "suspect"]

    def generate_response(prompt):
        if len(list_prompts()) >= 20:
            has_twenty_requests.set()
        return FakeModel("suspect")(prompt)

    server.models["suspect"], has_twenty_requests = generate_response, threading.Event()
    with start_process(build_arguments(server, budget=60)) as process:
        try:
            assert has_twenty_requests.wait(120)
        finally:
            process.kill()
    (listed,) = cli("sessions", "--json").json
    stored = cli("export", listed["session"]).suspect["queries"]
    assert len(list_prompts()) - 8 <= stored < 60
    resumed = cli("resume", listed["session"], "--json").suspect
    assert resumed["spent"] == 60 >= len(list_prompts())
    # The connection check, the test of determinism and the resume check each repeat one query.
    assert len(list_prompts()) - len(set(list_prompts())) <= 3


def test_two_processes_share_the_database(cli, server):
    processes = [start_process(build_arguments(server, name)) for name in ("one", "two")]
    results = [json.loads(process.communicate(timeout=120)[0]) for process in processes]
    assert [result["suspects"][0]["queries"] for result in results] == [20, 20]
    assert len(cli("sessions", "--json").json) == 2


def test_one_process_at_a_time_holds_a_session():
    with closing(SessionStore()) as store, closing(Session(store, CASE)) as session:
        session.append(build_exchange("a"))
        with pytest.raises(VoirdireError, match="in use"):
            Session.resume(store, session.id)


def test_replay_and_the_views_show_the_same_numbers(cli, server, home):
    live = cli(*build_arguments(server)).json
    recording = load_snapshot(live["session"][:4])
    assert (
        format_session_json(recording.session_id, CaseState(recording.case, recording.events))
        == live
    )
    with closing(sqlite3.connect(home / "sessions.db")) as db:
        last = db.execute("SELECT base, suspicion FROM suspicions").fetchall()[-1]
        assert dict([last]) == pytest.approx(live["suspects"][0]["methods"]["bleu"]["scores"])
        assert db.execute("SELECT verdict FROM verdicts").fetchall() == [("inconclusive",)]


def test_a_damaged_database_is_named_and_left_alone(cli, home):
    home.mkdir()
    (home / "sessions.db").write_bytes(b"not a database" * 100)
    result = cli("sessions")
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert "damaged" in result.err
    assert (home / "sessions.db").read_bytes() == b"not a database" * 100


def test_a_full_disk_loses_nothing_stored():
    with closing(SessionStore()) as store, closing(Session(store, CASE)) as session:
        session.append(build_exchange("kept"))
        store._db.execute("PRAGMA max_page_count = 1")
        with pytest.raises(VoirdireError, match="disk is full"):
            session.append(build_exchange("x" * 100_000, 2))
        assert session.load_events() == [build_exchange("kept")]


@pytest.mark.parametrize("text", ["=1+1", " @SUM(A1)", "-2", "\t=1", "'quoted"])
def test_a_spreadsheet_runs_no_cell(text):
    (row,) = csv.DictReader(
        io.StringIO(export_session(SessionSnapshot("s", CASE, [build_exchange(text)]), "csv"))
    )
    assert row["response"] == f"'{text}"


def test_a_released_database_opens_whole(cli, home):
    """Never remake this fixture: every later version must read it as it is."""
    home.mkdir()
    shutil.copy(Path(__file__).parents[1] / "released-0.1.0.db", home / "sessions.db")
    (listed,) = cli("sessions", "--json").json
    recording = load_snapshot(listed["session"])
    assert (recording.note, len(recording.events)) == ("a note", 87)
    assert len({type(event) for event in recording.events}) == 8
    result = cli("export", listed["session"]).json["suspects"][1]
    assert (result["name"], result["verdict"], result["base"]) == ("birch", "match", "distilgpt2")
    tells = [
        e.query for e in recording.events if isinstance(e, Exchange) and e.query.kind == "tell"
    ]
    assert {len(tell.known_answers) for tell in tells} == {2}
    page = cli("export", listed["session"], "--format", "html").out
    assert all(
        text in page for text in (tells[0].prompt, "strangers were taken to give its answer")
    )
    assert tells[0].prompt not in cli("export", listed["session"], "--redact").out


def test_a_released_database_with_a_study_opens_whole(home):
    """Never remake this one either."""
    home.mkdir()
    shutil.copy(Path(__file__).parents[1] / "released-0.2.0.db", home / "sessions.db")
    with closing(StudyStore()) as studies, closing(SessionStore()) as store:
        (study,), (session,) = studies.list_studies(), store.list_sessions()
        (cell,), events = studies.load_cells(study.id), store.load_events(session["session"])
    assert (study.settings.title, cell.kind, len(cell.trials)) == ("sample", "manual", 4)
    assert StudyResults([cell]).explainers == ["attention", "ig", "shapley", "random"]
    assert (len(events), len(events[-1].trials)) == (88, 2)


def test_a_released_database_with_inheritance_opens_whole(cli, home):
    """Nor this one."""
    home.mkdir()
    shutil.copy(Path(__file__).parents[1] / "released-0.3.0.db", home / "sessions.db")
    session = cli("sessions", "--json").json[0]["session"]
    events, found = load_snapshot(session).events, cli("export", session).suspect
    assert (len(events), len(set(map(type, events)))) == (42, 10)
    assert (found["base"], found["tokenizer"], found["queries"]) == ("distilgpt2", "GPT-2", 4)
    assert "What inheritance found" in cli("export", session, "--format=html").out


@pytest.mark.parametrize("export_format", ["json", "csv", "html", "session"])
def test_a_key_stored_in_an_address_by_an_earlier_release_is_not_exported(export_format):
    address = "openai:m@http://127.0.0.1:1/sk-abc123def456ghi789/v1"
    case = Case(suspects=(ModelConfig(address),), bases=(ModelConfig("b"),))
    with closing(SessionStore()) as store, closing(Session(store, case)) as session:
        session.append(
            Exchange(1, address, "suspect", Query("a", "typed"), Response("b"), Decoding())
        )
    exported = export_session(load_snapshot(session.id), export_format, False)
    assert "127.0.0.1:1/***" in exported
    assert "abc123" not in exported

"""Kill voirdire at random moments, then see that it ends as if it had been left alone."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

from case_builders import build_endpoint_entry, build_fake_case, write_case
from study_builders import write_study

from voirdire.tui.cli.commands import run_cli
from voirdire.tui.cli.main import install_interrupt_handler

STAGES = ("migrating", "running", "preparing", "training", "fine-tuning", "studying")
MAX_KILLS_PER_HOME = 4
# A miss is a run that finishes before its kill. This many in a row fail the test.
MAX_MISSES, TIMEOUT_SECONDS = 20, 300
RELEASED_DATABASE = Path(__file__).parent / "sessions/released-0.1.0.db"
# Forked with the libraries loaded, so that a kill lands in voirdire's work and not in an import.
FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(
    [
        *(
            "voirdire.tui.worker.process",
            "voirdire.tui.cli.commands",
            "voirdire.engine.study.training",
        ),
        *("transformers.models.bert.modeling_bert", "transformers.models.auto.modeling_auto"),
        *("transformers.models.auto.tokenization_auto", "sklearn.linear_model", "captum.attr"),
        *(
            "torch._dynamo",
            "pytest",
            "model_builders",
            "voirdire.engine.explain.huggingface_model",
            "peft",
        ),
        *("voirdire.engine.evidence.inheritance.evidence", "voirdire.sessions.services.runner"),
    ]
)


def run_child(home, arguments, ready):
    os.environ["VOIRDIRE_HOME"] = str(home)
    install_interrupt_handler()
    sys.stdout, sys.stderr = ((home / name).open("w") for name in ("out", "err"))
    os.dup2(sys.stderr.fileno(), 2)
    ready.set()
    status = run_cli(list(map(str, arguments)))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.exit(status)


def run_with_kill(home, arguments, seconds=TIMEOUT_SECONDS, how=signal.SIGKILL):
    """The exit status, and how long it ran."""
    process = FORK_CONTEXT.Process(
        target=run_child, args=(home, arguments, ready := FORK_CONTEXT.Event())
    )
    process.start()
    assert ready.wait(120)
    started = time.monotonic()
    process.join(seconds)
    if process.exitcode is None:
        os.kill(process.pid, how)
        process.join(TIMEOUT_SECONDS)
    assert "Traceback" not in (home / "err").read_text()
    return process.exitcode, time.monotonic() - started


def read_rows(home, table, columns="*"):
    with closing(sqlite3.connect(home / "sessions.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        known = db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchall()
        return db.execute(f"SELECT {columns} FROM {table}").fetchall() if known else []


class Stage:
    def __init__(self, name, folder, server, models):
        self.name, self.directory, self.server, self.home_count = name, folder, server, 0
        case = {
            "suspects": [build_endpoint_entry(server, "acme")],
            "bases": [build_endpoint_entry(server, n) for n in "ab"],
        }
        learning = {"methods": ["multiclass"], "encoder": models["masked"], "budget": 16}
        settings = {
            "running": case | {"methods": ["bleu", "vsm"], "budget": 200},
            "preparing": build_fake_case(
                server, ["acme"], bases=["ash"], methods=["inheritance", "bleu"]
            ),
            "training": case | learning,
            "fine-tuning": case | learning | {"recipe": "paper"},
        }
        self.case = write_case(folder / "case.toml", settings.get(name, {}))
        self.study = write_study(folder, models, seeds=[0, 1], least_steps=2, test_examples=2)

    def create_home(self):
        self.home_count += 1
        (home := self.directory / f"home{self.home_count}").mkdir()
        if self.name == "migrating":
            shutil.copy(RELEASED_DATABASE, home / "sessions.db")
        self.server.requests.clear()
        return home

    def build_arguments(self, home):
        if self.name in ("running", "migrating") and (
            sessions := read_rows(home, "sessions", "id")
        ):
            command = "resume" if self.name == "running" else "export"
            return command, sessions[0][0], "--json" if command == "resume" else "--format=json"
        return {
            "preparing": ("prepare", self.case),
            "studying": ("study", self.study, "--json"),
        }.get(self.name, ("run", self.case, "--json"))

    def read_outcome(self, home):
        printed = (home / "out").read_text()
        if self.name == "running":
            asked = [r.body["prompt"] for r in self.server.requests if r.body["model"] == "acme"]
            # Only checks repeat a query: the connection check, the test of determinism, and the
            # first query of each resumed run.
            assert len(asked) - len(set(asked)) <= 2 + MAX_KILLS_PER_HOME
            return json.loads(printed)["suspects"][0]["spent"] == 200 >= len(asked)
        if self.name in ("training", "fine-tuning"):
            scores = json.loads(printed)["suspects"][0]["methods"]["multiclass"]["scores"]
            return {base: round(score, 4) for base, score in scores.items()}
        return printed


def assert_recovers_from_kills(stage, kills, how=signal.SIGKILL):
    """Stop one home's work up to four times, let it finish, and go on until `kills` have landed."""
    home, chance = stage.create_home(), random.Random(stage.name)
    status, seconds = run_with_kill(home, stage.build_arguments(home))
    assert status == 0, (home / "err").read_text()
    expected = stage.read_outcome(home)
    assert expected
    miss_count = 0
    while kills:
        home, stored = stage.create_home(), []
        for _ in range(min(kills, MAX_KILLS_PER_HOME)):
            status, took = run_with_kill(
                home, stage.build_arguments(home), chance.uniform(0, seconds / 2), how
            )
            if status == 0:
                seconds, miss_count = max(took, seconds / 2), miss_count + 1
                assert miss_count < MAX_MISSES
                break
            assert status == (-how if how == signal.SIGKILL else 1), (home / "err").read_text()
            kills, miss_count = kills - 1, 0
            before, stored = stored, read_rows(home, "events")
            assert stored[: len(before)] == before
        assert run_with_kill(home, stage.build_arguments(home))[0] == 0, (home / "err").read_text()
        assert read_rows(home, "events")[: len(stored)] == stored
        assert stage.read_outcome(home) == expected

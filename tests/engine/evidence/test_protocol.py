"""A kind of evidence that voirdire has never heard of reaches every front end."""

import subprocess
import sys

import pytest
from case_builders import build_fake_case, write_case
from fake_models import FakeModel
from pilot_helpers import get_screen_text, open_console, start_session, wait_for_text

from voirdire.engine.core.registry import EVIDENCE_TYPES

PLUGIN_SOURCE = """
from voirdire.engine.evidence.protocol import Evidence, Weighing
from voirdire.engine.records import Finding, Query


class Echo(Evidence):
    meaning = "How often the suspect says just what the base says."

    def propose(self, history):
        return [Query(f"toy {len(history.sent)}", self.name, why="tries the toy")]

    def weigh(self, history):
        own = [answer for answer in history.answers if answer.query.kind == self.name]
        rows = self.lineup.responses([answer.query.prompt for answer in own])
        same = [[r.text == a.response.text for r in row] for a, row in zip(own, rows)]
        findings = tuple(
            Finding(base.name, f"It echoes {hits} times.", 10.0**hits, estimate=hits / len(own))
            for base, hits in zip(self.lineup.bases, map(sum, zip(*same)))
        )
        parts = {a.number: tuple(((0, 4, hit - 0.5),) for hit in row) for a, row in zip(own, same)}
        return Weighing(findings, parts, family="Toys")
"""


@pytest.fixture
def settings(server, tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(PLUGIN_SOURCE)
    (info := tmp_path / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[voirdire.evidence]\necho = toy:Echo\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    vars(EVIDENCE_TYPES).pop("_plugin_entries", None)
    server.models["acme"] = FakeModel("elm")
    yield build_fake_case(server, ["acme"], methods=["echo", "bleu"])
    vars(EVIDENCE_TYPES).pop("_plugin_entries", None)


async def test_a_new_kind_reaches_the_console_replay_and_the_report(cli, settings):
    async with open_console(settings) as pilot:
        await start_session(pilot, "a")
        await wait_for_text(pilot, "Ready")
        assert "MATCH elm" in get_screen_text(pilot)
        await pilot.press("r", "G")
        await wait_for_text(pilot, "Paused")
        assert "It echoes" in get_screen_text(pilot)
        await pilot.press("e")
        await wait_for_text(pilot, "for descent from elm")
    session = cli("sessions", "--json").json[0]["session"]
    assert cli("export", session).suspect["family"] == "Toys"
    page = cli("export", session, "--format", "html").out
    assert "What echo found" in page
    assert "says just what the base says" in page


def test_the_product_works_without_any_kind(server, tmp_path):
    settings = build_fake_case(server, ["acme"], budget=5, encoder=str(tmp_path / "missing"))
    del settings["methods"]
    script = """
import sys
from voirdire.engine.core.registry import EVIDENCE_TYPES
EVIDENCE_TYPES.built_in.clear()
for kind in ("inheritance", "phrasing", "tokenizer"):
    sys.modules[f"voirdire.engine.evidence.{kind}"] = None
from voirdire.tui.cli.commands import run_cli
sys.exit(run_cli())
"""
    line = [sys.executable, "-P", "-c", script, "run", write_case(tmp_path / "c.toml", settings)]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, "INCONCLUSIVE · 5 of 5" in done.stdout) == (0, True), done.stderr

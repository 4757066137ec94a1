"""Evidence plugins with simple rules, for tests of the code that runs any evidence."""

from contextlib import contextmanager
from pathlib import Path

from voirdire.engine.core.registry import EVIDENCE_TYPES
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.evidence.protocol import Evidence, Weighing
from voirdire.engine.records import Finding, Query

ENTRY_POINTS = "[voirdire.evidence]\ntoy = toy_evidence:Toy\nclearing = toy_evidence:ClearingToy\n"


class Toy(Evidence):
    """Doubles a base's e-value for each response that equals the base's. It needs parents."""

    meaning = "The fraction of responses that equal the base's."

    def list_undeclared_bases(self):
        return [base.label for base in self.lineup.case.bases if not base.parent]

    def obstacles(self):
        return [f"{name} has no declared parent." for name in self.list_undeclared_bases()]

    def propose(self, history):
        return [Query(f"secret {compute_digest(history.seed, len(history.sent))}", self.name)]

    def weigh(self, history):
        answers = [answer for answer in history.answers if self.uses_query(answer.query)]
        rows = self.lineup.responses([answer.query.prompt for answer in answers])
        findings = []
        for index, base in enumerate(self.lineup.bases):
            hit_count = sum(
                row[index].text == answer.response.text
                for answer, row in zip(answers, rows, strict=True)
            )
            findings.append(
                Finding(
                    base.name,
                    f"{hit_count} of {len(answers)} responses are equal.",
                    odds=2.0**hit_count,
                    cleared=len(answers) - hit_count >= 8,
                    estimate=hit_count / max(1, len(answers)),
                    barrier=" ".join(self.obstacles()),
                )
            )
        return Weighing(tuple(findings))


class ClearingToy(Toy):
    """It can reach `none` even where it cannot match."""

    def can_decide(self):
        return True


@contextmanager
def install_toys(directory, monkeypatch):
    """Register `toy` and `clearing`, in this process and in those that it starts."""
    (metadata := directory / "toys-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: toys\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setenv("PYTHONPATH", f"{directory}:{Path(__file__).parent}")
    vars(EVIDENCE_TYPES).pop("_plugin_entries", None)
    yield
    vars(EVIDENCE_TYPES).pop("_plugin_entries", None)

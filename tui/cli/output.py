"""What the command line prints: progress to standard error, results to standard output."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

lazy from rich.console import Console

from voirdire.engine.analysis.evaluation import MethodEvaluation
from voirdire.engine.analysis.state import CaseState, SuspectState
from voirdire.engine.case.schema import Case
from voirdire.engine.core.events import (
    CandidatesReadyEvent,
    CapabilitiesEvent,
    Event,
    EvidenceEvent,
    Progress,
    RequestFailedEvent,
    VerdictEvent,
)
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import Attribution, format_e_value
from voirdire.tui.formatting import (
    format_budget_usage,
    format_capabilities,
    format_confusion_matrix,
    format_finding,
    format_leaderboard,
    format_parameter_count,
    format_score,
    format_session_row,
    format_verdict_headline,
    truncate_text,
)
lazy from voirdire.engine.explain.faithfulness_summary import FaithfulnessSummary
lazy from voirdire.engine.models.catalogue.entries import CatalogueEntry
lazy from voirdire.engine.study import tables
lazy from voirdire.engine.study.results import StudyResults
lazy from voirdire.tui.attribution_colours import render_attribution, render_legend

PROGRESS_INTERVAL_SECONDS = 5
MAX_LISTED_TOKENS = 10
MAX_COLUMN_WIDTH = 60


def print_stderr(*lines: str) -> None:
    """Print progress to standard error. If that is closed or full, the work goes on without it."""
    try:
        for line in lines if sys.stderr else ():
            print(escape_control_characters(line), file=sys.stderr, flush=True)
    except OSError, ValueError:
        discard_stderr()


def discard_stderr() -> None:
    """Send all later writes to standard error, including the flush at exit, to the null device."""
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115 (it stays open until exit)
    os.dup2(sys.stderr.fileno(), 2)


def prompt_confirmation(question: str) -> bool:
    """Only a person at a terminal can."""
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


class ProgressPrinter:
    """Reads the same events as the console, and tells of the few that matter."""

    def __init__(self) -> None:
        self._current_task, self._last_print_time = "", 0.0
        self._printed_lines: set[str] = set()

    def __call__(self, event: Event | Progress) -> None:
        match event:
            case Progress(task, done, total):
                self._printed_lines.add(task)
                if (
                    task != self._current_task
                    or time.monotonic() - self._last_print_time > PROGRESS_INTERVAL_SECONDS
                ):
                    self._current_task, self._last_print_time = task, time.monotonic()
                    print_stderr(f"{task}: {done:,} of {total:,}" if total else task)
            case CandidatesReadyEvent():
                print_stderr(
                    *(warning for warning in event.warnings if warning not in self._printed_lines)
                )
            case CapabilitiesEvent():
                print_stderr(f"{event.suspect}: {format_capabilities(event.capabilities)}")
            case RequestFailedEvent():
                print_stderr(f"{event.suspect}: a request failed: {event.message}")
            case EvidenceEvent(invalid_reason="") if event.findings:
                best = max(event.findings, key=lambda finding: finding.estimate)
                standing = f"{best.base} at {format_score(best.estimate)}, {format_finding(best)}"
                print_stderr(
                    f"{event.suspect}: {event.method}, after {event.exchange_count}: {standing}"
                )
            case VerdictEvent() if event.verdict.is_final:
                if (
                    line := f"{event.suspect}: {format_verdict_headline(event.verdict)}"
                ) not in self._printed_lines:
                    self._printed_lines.add(line)
                    print_stderr(line)


def print_results(session: str, state: CaseState) -> None:
    if len(state.suspect_states) > 1:
        _print_summary(state)
    for name, dossier in state.suspect_states.items():
        print(
            escape_control_characters(
                f"{name}: {format_verdict_headline(dossier.verdict)} · "
                f"{format_budget_usage(state, dossier)}"
            )
        )
        print(escape_control_characters(dossier.verdict.reason))
        if dossier.verdict.tokenizer:
            print(escape_control_characters(f"Its tokenizer is {dossier.verdict.tokenizer}."))
        for weighed in dossier.evidence_events.values():
            _print_findings(weighed)
        if state.passive_methods:
            _print_scores(state, dossier)
    for column in state.method_infos:
        if column.unavailable_reason:
            print(
                escape_control_characters(
                    f"{column.method} did not run: {column.unavailable_reason}"
                )
            )
        elif column.sample_size:
            sample = f"up to {column.sample_size} responses of each suspect"
            print(escape_control_characters(f"{column.method} scored a sample: {sample}"))
    diversity = state.ready_event.query_diversity if state.ready_event else 0
    key = f"* the method's pick · query diversity {diversity:.1f} · " * bool(state.passive_methods)
    print(escape_control_characters(f"{key}session {session}"))


def print_base_sources(case: Case) -> None:
    """Print the model behind each base's name, which is only a label that the case chose."""
    for base in case.bases:
        if base.label != base.model:
            print(escape_control_characters(f"{base.label} is the session's name for {base.model}"))


def _print_summary(state: CaseState) -> None:
    rows = [["suspect", "verdict", "base", "evidence", "family", "tokenizer", "queries"]]
    for name, dossier in state.suspect_states.items():
        verdict = dossier.verdict
        evidence = format_e_value(verdict.e_value) if verdict.base else None
        cells = verdict.base, evidence, verdict.family, verdict.tokenizer
        rows.append(
            [name, verdict.outcome, *(cell or "-" for cell in cells), str(dossier.budget_used)]
        )
    _print_table(rows)
    print()


def _print_scores(state: CaseState, dossier: SuspectState) -> None:
    latest = [dossier.get_latest_score(column.method) for column in state.passive_methods]
    rows = [["", *(column.method for column in state.passive_methods)]]
    for base in dossier.verdict.ranking:
        i = state.bases.index(base)
        cells = (
            format_score(s.aggregate_scores[i]) + "*" * (s.predicted_base == base) if s else "-"
            for s in latest
        )
        rows.append([base, *cells])
    rows.append(
        ["responses", *(str(len(dossier.score_events[c.method])) for c in state.passive_methods)]
    )
    _print_table(rows, "  ")
    print()


def _print_findings(weighed: EvidenceEvent) -> None:
    rows = [[weighed.method, "estimate", "interval", "strangers reach", ""]]
    for f in () if weighed.invalid_reason else sorted(weighed.findings, key=lambda f: -f.estimate):
        interval = " to ".join(map(format_score, f.interval))
        figures = (
            [format_score(f.estimate), interval, format_score(f.bar)] if f.is_tested else ["-"] * 3
        )
        rows.append([f.base, *figures, format_finding(f)])
    if rows[1:]:
        _print_table(rows, "  ")
        print()


def print_evaluation(results: list[MethodEvaluation]) -> None:
    _print_table(format_leaderboard(results))
    for result in results:
        print(f"\n{escape_control_characters(result.method)}")
        _print_table(format_confusion_matrix(result), "  ")


def print_folds(accuracies: dict[str, list[float]], chance: float) -> None:
    rows = [["method", "accuracy", "lowest fold", "highest fold", "chance"]]
    for method, folds in accuracies.items():
        figures = sum(folds) / len(folds), min(folds), max(folds), chance
        rows.append([method, *(f"{figure:.1%}" for figure in figures)])
    _print_table(rows)


def print_attributions(found: Sequence[Mapping[str, Attribution]]) -> None:
    rows = [*row.items() for row in found]
    for n, (name, attribution) in enumerate(rows):
        print("\n" * bool(n) + escape_control_characters(f"{name} · ") * (len(rows) > 1), end="")
        _print_attribution(attribution)


def _print_attribution(found: Attribution) -> None:
    console = Console()
    colour = bool(console.color_system) and not console.no_color
    print(
        escape_control_characters(
            f"Prediction: {found.prediction} · "
            f"log-odds of {found.target}: {found.deletion_outputs[0]:.2f}"
        )
    )
    console.print(
        render_attribution(found, True, colour), render_legend(found, True, colour), sep="\n"
    )
    strongest = sorted(found.tokens, key=lambda token: -abs(token[2]))[:MAX_LISTED_TOKENS]
    _print_table(
        [[found.text[a:b], f"{s:+.3f}", f"± {e:.2g}" * (e > 0)] for a, b, s, e in strongest], "  "
    )
    if found.completeness_error is not None:
        print(f"Completeness error: {found.completeness_error:+.3f}")
    if found.warning:
        print(found.warning)


def print_study(results: StudyResults) -> None:
    for table in (tables.build_results_table(results), tables.build_differences_table(results)):
        _print_table(table)
        print()
    print(*tables.list_notes(results), sep="\n")


def print_faithfulness(audit: FaithfulnessSummary) -> None:
    rows = [["explainer", "faithfulness", "F1 with 0, 10, ... 100% masked"]]
    for name, curve in audit.curves.items():
        rows.append([name, str(audit.areas[name]), " ".join(map(format_score, curve))])
    _print_table(rows)
    print(f"Lower is better. {audit.conclusion}")


def print_catalogue(models: Sequence[CatalogueEntry]) -> None:
    if not models:
        return print_stderr("The catalogue has no such model. `voirdire catalogue --add` adds one.")
    rows = [["model", "size", "family", "tokenizer", "parent"]]
    for known in models:
        name, size = (
            known.id + " (gated)" * known.family.is_gated,
            format_parameter_count(known.parameter_count),
        )
        rows.append([name, size, known.family.name, known.family.tokenizer, known.parent])
    _print_table(rows)


def print_sessions(listing: list[dict[str, Any]]) -> None:
    if not listing:
        return print_stderr(
            "There are no sessions yet. `voirdire replay practice` shows a recorded one."
        )
    header = ["session", "created (UTC)", "title", "verdicts", "note"]
    rows = map(format_session_row, listing)
    _print_table(
        [header, *([a, b, truncate_text(c), d, truncate_text(e)] for a, b, c, d, e in rows)]
    )


def _print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    widths = [min(MAX_COLUMN_WIDTH, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            escape_control_characters(
                indent + "  ".join(map(str.ljust, row, widths, strict=False)).rstrip()
            )
        )

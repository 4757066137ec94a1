"""Word what both front ends say."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from voirdire.engine.analysis.evaluation import MethodEvaluation
from voirdire.engine.analysis.state import CaseState, SuspectState
from voirdire.engine.core.events import Progress
from voirdire.engine.records import EndpointCapabilities, Finding, Query, Verdict, format_e_value
from voirdire.sessions.services.drift_report import SuspectDrift

MAX_LISTED_CHANGES = 10
# A session's line names so many suspects, and cuts each text at so many characters.
MAX_LISTED_VERDICTS, MAX_CELL_CHARACTERS = 3, 28


def build_short_names(labels: Iterable[str]) -> dict[str, str]:
    """Each model without its owner, folder or server, unless two would then read alike."""

    def strip_label(label: str) -> str:
        before, scheme, rest = label.partition("://")
        if not scheme:
            return label.rstrip("/").rpartition("/")[2] or label
        name = before.rpartition("@")[0].partition(":")[2] or before.rpartition("@")[0]
        name = "" if name.endswith(":") or name == "default" else name.rpartition("/")[2]
        return name or rest.partition("/")[0].partition("?")[0].rpartition("@")[2]

    names = {label: strip_label(label) for label in labels}
    counts = Counter(names.values())
    return {label: name if counts[name] == 1 else label for label, name in names.items()}


def truncate_text(text: str, width: int = MAX_CELL_CHARACTERS) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def format_verdict_headline(verdict: Verdict) -> str:
    if verdict.outcome == "match":
        return f"MATCH {verdict.base} · evidence {format_e_value(verdict.e_value)}"
    family = f" · resembles the {verdict.family} family" if verdict.family else ""
    return verdict.outcome.upper() + family


def format_finding(finding: Finding) -> str:
    """Where one base stands, in a few words."""
    if finding.cleared:
        return "cleared"
    return "no match possible" if finding.barrier else f"evidence {format_e_value(finding.odds)}"


def format_budget_usage(state: CaseState, dossier: SuspectState) -> str:
    if state.case.is_offline:
        return f"{dossier.budget_used:,} recorded responses"
    tokens = f" · {dossier.token_count:,} tokens" if dossier.token_count else ""
    return f"{dossier.budget_used} of {state.case.budget} queries{tokens}"


def format_query_source(query: Query) -> str:
    return f"{query.kind} · {query.source}" if query.source not in ("", query.kind) else query.kind


def format_score(value: float) -> str:
    """A suspicion in at most five cells."""
    return f"{value:.{2 if abs(value) < 9.995 else 1 if abs(value) < 99.95 else 0}f}"


def format_parameter_count(parameters: float) -> str:
    return f"{parameters / 1e9:.3g}B"


def format_progress(progress: Progress) -> str:
    task, done, total = progress.task, progress.completed, progress.total
    filled = 20 * min(done, total) // max(total, 1)
    return f"{task} {'━' * filled:─<20} {done:,} of {total:,}" if total else task


def format_capabilities(route: EndpointCapabilities) -> str:
    reach = "raw text is continued" if route.continues else "raw text is not continued"
    reach = "an assistant prefill is continued" if route.prefill else reach
    reach = "it takes messages only" if route.raw_mode == "chat" else reach
    habits = {
        "echoes the prompt": route.echoes,
        "strips leading whitespace": route.strips,
        "samples": route.samples,
        "lists log-probabilities": route.logprobs,
    }
    parts = [f"{route.dialect}, model {route.model or 'default'}"] * bool(route.dialect)
    parts += [reach, *(f"it {habit}" for habit, on in habits.items() if on)]
    return "; ".join(
        parts + [f"not controlled: {', '.join(route.uncontrolled)}"] * bool(route.uncontrolled)
    )


def format_endpoint_lines(state: CaseState) -> list[str]:
    """What each suspect's server offers, or why it gave no answer."""
    lines = []
    for name, dossier in state.suspect_states.items():
        if dossier.capabilities:
            tokenizer = f"; tokenizer: {dossier.tokenizer}" if dossier.tokenizer else ""
            lines.append(f"{name}: {format_capabilities(dossier.capabilities)}{tokenizer}.")
        elif dossier.last_error:
            lines.append(f"{name} does not answer: {dossier.last_error}")
    return lines


def format_leaderboard(results: list[MethodEvaluation]) -> list[list[str]]:
    """A table of the methods, under its header."""
    return [["rank", "method", "correct", "accuracy", "queries"]] + [
        [
            str(r.rank),
            r.method,
            f"{r.correct_count} of {len(r.predictions)}",
            f"{r.accuracy:.0%}",
            f"{r.query_count:,}",
        ]
        for r in results
    ]


def format_confusion_matrix(result: MethodEvaluation) -> list[list[str]]:
    """A table of true parents by picks. Picks that are parents are numbered like their rows."""
    rows = result.confusion_matrix
    picks = list(dict.fromkeys([*rows, *(pick for row in rows.values() for pick in row)]))
    header = [str(n) if pick in rows else pick for n, pick in enumerate(picks, 1)]
    return [["parent \\ pick", *header]] + [
        [f"{n} {parent}", *(str(row.get(pick, "·")) for pick in picks)]
        for n, (parent, row) in enumerate(rows.items(), 1)
    ]


def format_session_row(row: dict[str, Any]) -> list[str]:
    verdicts = row["verdicts"]
    names = build_short_names({*(v["suspect"], v["base"] or v["verdict"]) for v in verdicts})
    parts = [
        f"{truncate_text(names[v['suspect']])}: {truncate_text(names[v['base'] or v['verdict']])}"
        for v in verdicts
    ]
    if len(verdicts) > MAX_LISTED_VERDICTS:
        parts = [
            f"{n} {verdict}" for verdict, n in Counter(v["verdict"] for v in verdicts).most_common()
        ]
    created = row["created"][:16].replace("T", " ")
    return [row["session"], created, row["title"], ", ".join(parts), row["note"]]


def format_drift_report(compared: list[SuspectDrift]) -> list[str]:
    lines = []
    for earlier, name, found in compared:
        lines.append(
            f"{name}, since {earlier}: {found.reason}" if earlier else f"{name}: {found.reason}"
        )
        for was, now in found.differing_pairs[: MAX_LISTED_CHANGES if found.changed else 0]:
            texts = was.query.prompt, was.response.text, now.response.text
            lines += map("  {:<6}{:.60}".format, ("query", "was", "now"), texts, strict=False)
    return lines

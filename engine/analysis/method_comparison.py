"""Set methods side by side."""

import heapq
from typing import NamedTuple

from voirdire.engine.analysis.state import SuspectState
from voirdire.engine.core.events import Exchange, MethodInfo
from voirdire.engine.records import PlotLine

MAX_PLOT_POINTS = 200


class ScoreHistory(NamedTuple):
    """A method's line for each base, its lead over the runner-up, and when its pick settled."""

    lines: list[PlotLine]
    predicted_base: str | None
    margin: float
    stable_since: int


def build_score_history(dossier: SuspectState, column: MethodInfo) -> ScoreHistory | None:
    if not (history := dossier.score_events[column.method]):
        return None
    places = {exchange.number: n for n, exchange in enumerate(dossier.exchanges, 1)}
    last = history[-1]
    since = next(
        (
            i
            for i in range(len(history), 0, -1)
            if history[i - 1].predicted_base != last.predicted_base
        ),
        0,
    )
    best, *rest = sorted(last.aggregate_scores, reverse=not column.lower_is_closer)
    shown = history[:: -(1 + len(history) // MAX_PLOT_POINTS)][::-1]
    lines = [
        [(places[scored.number] / len(places), scored.aggregate_scores[base]) for scored in shown]
        for base in range(len(last.aggregate_scores))
    ]
    return ScoreHistory(
        lines,
        last.predicted_base,
        abs(best - rest[0]) if rest else 0,
        places[history[since].number],
    )


def group_by_prediction(
    dossier: SuspectState, columns: tuple[MethodInfo, ...]
) -> dict[str, list[str]]:
    """The methods by their pick, the largest group first."""
    groups: dict[str, list[str]] = {}
    for column in columns:
        if latest := dossier.get_latest_score(column.method):
            groups.setdefault(latest.predicted_base or "none", []).append(column.method)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def find_disagreements(
    dossier: SuspectState, first: MethodInfo, second: MethodInfo, count: int = 20
) -> list[tuple[Exchange, int, int]]:
    """The exchanges on which two methods differ most, with the base that each one favours."""

    def normalize_scores(column: MethodInfo) -> dict[int, list[float]]:
        sign = -1 if column.lower_is_closer else 1
        rows = {
            s.number: [sign * v for v in s.response_scores]
            for s in dossier.score_events[column.method]
        }
        spread = sum(max(row) - min(row) for row in rows.values()) / max(1, len(rows)) or 1
        return {number: [v / spread for v in row] for number, row in rows.items()}

    ours, theirs, gaps = normalize_scores(first), normalize_scores(second), []
    for exchange in dossier.exchanges:
        if (a := ours.get(exchange.number)) and (b := theirs.get(exchange.number)):
            i, j = a.index(max(a)), b.index(max(b))
            if (gap := min(a[i] - a[j], b[j] - b[i])) > 0:
                gaps.append((gap, exchange, i, j))
    return [found[1:] for found in heapq.nlargest(count, gaps, key=lambda found: found[0])]

"""The suspicion matrix: bases by the methods that decide nothing."""

from rich.text import Text
from textual.content import Content
from textual.widgets import DataTable

from voirdire.engine.analysis.state import CaseState, SuspectState
from voirdire.engine.core.events import MethodInfo, ScoreEvent
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.tui.console.display_names import shorten_model_names
from voirdire.tui.console.theme import get_series_colour
from voirdire.tui.formatting import format_score

# Cells for a number, its star and the gap after it.
SCORE_WIDTH = 8
MAX_BAR_WIDTH = 12


class ScoreTable(DataTable[Text]):
    BORDER_TITLE = "2 Other methods"

    def __init__(self, classes: str) -> None:
        super().__init__(
            classes=classes,
            cell_padding=0,
            fixed_columns=1,
            cursor_foreground_priority="renderable",
        )
        self._displayed_states: tuple[CaseState, SuspectState] | None = None
        self._render_key: object = None

    def on_resize(self) -> None:
        if self._displayed_states:
            self.show_scores(*self._displayed_states)

    def show_scores(self, state: CaseState, dossier: SuspectState) -> None:
        self._displayed_states = state, dossier
        room, columns = (
            self.size.width - 1,
            state.passive_methods,
        )  # one cell is kept for a scroll bar
        labels = [shorten_model_names(state.case, base) for base in state.bases]
        names = min(max(map(len, [*labels, "responses"])) + 2, max(13, room // 4))
        # Every column has its whole name. What room is left goes to the bars.
        least = [max(SCORE_WIDTH - 1, len(column.method) + 2) for column in columns]
        even = min((room - names) // max(1, len(columns)), SCORE_WIDTH + MAX_BAR_WIDTH)
        widths = [even] * len(columns) if even >= max(least, default=0) else least
        bar = min(widths, default=0) - SCORE_WIDTH - 1
        rows = [
            [
                Text(truncate_name(label, names).plain, get_series_colour(i)),
                *(
                    _render_score_cell(c, dossier.get_latest_score(c.method), i, base, bar)
                    for c in columns
                ),
            ]
            for i, (base, label) in enumerate(zip(state.bases, labels, strict=True))
        ]
        counts = (
            "n/a" if c.unavailable_reason else len(dossier.score_events[c.method]) for c in columns
        )
        rows.append([Text("responses", "dim"), *(Text(f"{count:>5}", "dim") for count in counts)])
        drawn = names, widths, columns, [[(cell.plain, cell.spans) for cell in row] for row in rows]
        if drawn == self._render_key:
            return
        self._render_key, cursor, scroll = drawn, self.cursor_coordinate, self.scroll_offset
        with self.prevent(DataTable.CellHighlighted):
            self.clear(columns=True)
            self.add_column("", width=names)
            for column, width in zip(columns, widths, strict=True):
                self.add_column(
                    Text(f"{escape_control_characters(column.method):>5}", "dim"), width=width
                )
            self.add_rows(rows)
            self.move_cursor(row=cursor.row, column=max(1, cursor.column), scroll=False)
        self.call_after_refresh(self.scroll_to, *scroll, animate=False)
        if state.ready_event:
            sampled = ", ".join(column.method for column in columns if column.sample_size)
            note = (
                f"{sampled}: a sample"
                if sampled
                else f"query diversity {state.ready_event.query_diversity:.1f}"
            )
            self.border_subtitle = Content(escape_control_characters(f"* pick · {note}"))


def _render_score_cell(
    column: MethodInfo, scored: ScoreEvent | None, i: int, base: str, bar: int
) -> Text:
    if scored is None:
        return Text("    ·", "dim")
    picked, filled = (
        scored.predicted_base == base,
        round(bar * normalize_score(column, scored.aggregate_scores, i)),
    )
    value = (
        f"{format_score(scored.aggregate_scores[i]):>5}{'*' if picked else ' '}",
        "bold" if picked else "",
    )
    return Text.assemble(value, (" " + "━" * filled if bar > 2 else "", "dim"))


def truncate_name(name: str, width: int) -> Text:
    """Cut a long name from the left, where a path or an owner's name says least."""
    name = escape_control_characters(name)
    if len(name) >= width:
        name = f"…{name[2 - width :]}" if "/" in name else f"{name[: width - 2]}…"
    return Text(name)


def normalize_score(column: MethodInfo, scores: tuple[float, ...], i: int) -> float:
    if column.lower_is_closer:
        return min(scores) / scores[i] if scores[i] else 1.0
    empty, full = column.score_range or (0.0, max(scores) or 1.0)
    return min(1.0, max(0.0, (scores[i] - empty) / (full - empty)))

"""The whole case at once: a row for each suspect, with its verdict and every base's score."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.widgets import DataTable

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.core.events import MethodInfo
from voirdire.tui.attribution_colours import get_score_style
from voirdire.tui.console.display_names import shorten_model_names
from voirdire.tui.console.screens.base_screen import BaseScreen
from voirdire.tui.console.screens.dialogs import bind_key
from voirdire.tui.console.theme import VERDICT_STYLES, get_series_colour
from voirdire.tui.console.widgets.key_bar import KeyBar
from voirdire.tui.console.widgets.score_table import normalize_score
from voirdire.tui.console.widgets.verdict_card import VerdictCard
from voirdire.tui.formatting import format_score, truncate_text

FIXED_COLUMNS = ("suspect", "verdict", "queries")
# A cell, and what it sorts by.
SortableCell = tuple[Text, tuple[float, str]]


class OverviewScreen(BaseScreen[str]):
    """Its result is the suspect to look at."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("s", "sort", "sort", "Sort by this column, or reverse it", id="sort"),
        bind_key("p", "method", "method", "Colour by the next method", id="method"),
        bind_key("escape", "leave", "back", "Go back", id="leave"),
    ]

    def __init__(self, state: CaseState) -> None:
        super().__init__()
        self._state, self._method_index, self._suspect_order = state, 0, list(state.suspect_states)
        self._sort_state: tuple[int, bool] | None = None

    def list_method_infos(self) -> tuple[MethodInfo, ...]:
        return self._state.method_infos

    def compose(self) -> ComposeResult:
        yield DataTable[Text](classes="pane", fixed_columns=1, cursor_background_priority="css")
        yield VerdictCard()
        yield KeyBar()

    def on_mount(self) -> None:
        state, table = self._state, self.query_one(DataTable)
        column, cursor = state.method_infos[self._method_index], table.cursor_coordinate
        rows = {name: self._build_row_cells(name, column) for name in state.suspect_states}
        headings = [Text(fact) for fact in FIXED_COLUMNS]
        headings += [
            Text(truncate_text(shorten_model_names(state.case, b)), get_series_colour(n))
            for n, b in enumerate(state.bases)
        ]
        if self._sort_state:
            by, reverse = self._sort_state
            self._suspect_order.sort(key=lambda name: rows[name][by][1], reverse=reverse)
            headings[by].append(" ▲" if reverse else " ▼")
        table.clear(columns=True).add_columns(*headings)
        table.add_rows([text for text, _ in rows[name]] for name in self._suspect_order)
        table.move_cursor(row=cursor.row, column=cursor.column)
        table.border_title = Content(f"Every suspect by {column.method} · enter selects one")
        self.on_data_table_cell_highlighted()

    def action_method(self) -> None:
        self._method_index = (self._method_index + 1) % len(self._state.method_infos)
        self.on_mount()

    def action_sort(self, by: int | None = None) -> None:
        by = self.query_one(DataTable).cursor_column if by is None else by
        self._sort_state = by, self._sort_state == (by, False)
        self.on_mount()

    def on_data_table_header_selected(self, event: DataTable.HeaderSelected) -> None:
        self.action_sort(event.column_index)

    def on_data_table_cell_highlighted(self) -> None:
        state, column, suspect = (
            self._state,
            self._state.method_infos[self._method_index],
            self._get_selected_suspect(),
        )
        dossier, card = state.suspect_states[suspect], self.query_one(VerdictCard)
        meaning = shorten_model_names(
            state.case, f"{column.method}: {column.unavailable_reason or column.description}"
        )
        reason = shorten_model_names(state.case, f"{suspect}: {dossier.verdict.reason}")
        rows = min(len(state.bases), max(2, self.app.size.height // 6))
        card.show_verdict(state, dossier, Content.assemble(reason, (f"\n{meaning}", "dim")), rows)

    def on_data_table_cell_selected(self) -> None:
        self.action_leave(self._get_selected_suspect())

    def _get_selected_suspect(self) -> str:
        return self._suspect_order[self.query_one(DataTable).cursor_row]

    def _build_row_cells(self, name: str, column: MethodInfo) -> list[SortableCell]:
        state, dossier = self._state, self._state.suspect_states[name]
        verdict, latest = dossier.verdict, dossier.get_latest_score(column.method)
        short, look = (
            shorten_model_names(state.case, name),
            (self.app.current_theme.dark, not self.app.no_color),
        )
        outcome = (
            f"match {shorten_model_names(state.case, verdict.base)}"
            if verdict.base
            else verdict.outcome
        )
        outcome = outcome if verdict.is_final or not dossier.budget_used else "interrogating"
        rank = list(VERDICT_STYLES).index(verdict.outcome)
        cells: list[SortableCell] = [
            (Text(truncate_text(short)), (0, short)),
            (Text(truncate_text(outcome), VERDICT_STYLES[verdict.outcome]), (rank, outcome)),
            (Text(str(dossier.budget_used), justify="right"), (-dossier.budget_used, "")),
        ]
        for i, base in enumerate(state.bases):
            width = len(truncate_text(shorten_model_names(state.case, base)))
            if not latest:
                cells.append((Text("·", "dim", justify="center"), (1, "")))
                continue
            part = normalize_score(column, latest.aggregate_scores, i)
            marker = "*" if latest.predicted_base == base else " "
            value = f"{format_score(latest.aggregate_scores[i])}{marker}".rjust(max(6, width))
            cells.append((Text.assemble((value, get_score_style(part, *look))), (-part, "")))
        return cells

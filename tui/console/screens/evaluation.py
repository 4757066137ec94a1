"""Each method's accuracy against the true parents, and its confusion matrix."""

from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.widgets import DataTable, Static

from voirdire.engine.analysis import evaluation
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.sessions.export.session_export import format_predictions_csv, write_new_file
from voirdire.tui.console.screens.base_screen import BaseScreen
from voirdire.tui.console.screens.dialogs import InputDialog, bind_key, parse_path_input
from voirdire.tui.console.widgets.key_bar import KeyBar
from voirdire.tui.console.widgets.table import TextTable
from voirdire.tui.formatting import format_confusion_matrix, format_leaderboard


class EvaluationScreen(BaseScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("o", "open", "truth file", "Read the true parents from a file", id="open"),
        bind_key("x", "export", "export pairs", "Write every method's pairs as CSV", id="export"),
        bind_key("escape", "leave", "back", "Go back", id="leave"),
    ]

    def __init__(self, state: CaseState) -> None:
        super().__init__()
        self._state = state
        self._results: list[evaluation.MethodEvaluation] = []

    def compose(self) -> ComposeResult:
        table = TextTable(id="league", classes="pane", cursor_type="row")
        table.border_title = "Methods: most correct first, then fewest queries"
        yield table
        yield TextTable(id="confusion", classes="pane", show_cursor=False, fixed_columns=1)
        yield Static(id="notes")
        yield KeyBar()

    def on_mount(self) -> None:
        self._evaluate_methods(None)

    def action_open(self) -> None:
        meaning = "A JSON object from suspect to parent, or a table with those two columns."
        self.app.push_screen(InputDialog("True parents", meaning), self._evaluate_methods)

    def action_export(self) -> None:
        if self._results:
            self.app.push_screen(
                InputDialog("Export the pairs", "Name a new CSV file."), self._export_predictions
            )

    def _evaluate_methods(self, path: str | None) -> None:
        if self._results and not path:
            return
        try:
            truth = evaluation.read_ground_truth(parse_path_input(path)) if path else {}
            parents, warnings = evaluation.resolve_true_parents(self._state, truth)
        except VoirdireError as error:
            return self._show_note(f"{error} Press o to open a truth file.")
        self._results = evaluation.evaluate_methods(self._state, parents)
        self.query_one("#league", TextTable).show_rows(format_leaderboard(self._results))
        self._show_note(" ".join(warnings))

    def _export_predictions(self, path: str | None) -> None:
        with self.catch_errors():
            if path:
                write_new_file(
                    parse_path_input(path), ["csv"], lambda _: format_predictions_csv(self._results)
                )
                self._show_note(f"Wrote {path}.")

    @on(DataTable.RowHighlighted, "#league")
    def _show_confusion(self, event: DataTable.RowHighlighted) -> None:
        result = self._results[event.cursor_row]
        self.query_one("#confusion", TextTable).show_rows(format_confusion_matrix(result))
        self.query_one("#confusion").border_title = Content(f"Confusion: {result.method}")

    def _show_note(self, text: str) -> None:
        self.query_one("#notes", Static).update(Content(escape_control_characters(text)))

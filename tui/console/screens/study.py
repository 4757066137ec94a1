"""Run studies, and look through the stored ones."""

from contextlib import closing
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.widgets import Static

from voirdire.engine.core.events import Progress
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.study import tables
from voirdire.engine.study.grid import NamedStudy
from voirdire.engine.study.results import StudyResults
from voirdire.engine.study.schema import SAMPLE_NOTICE, Study, load_study
from voirdire.sessions.export import study_export
from voirdire.sessions.export.session_export import write_new_file
from voirdire.sessions.storage.study_store import StudyStore
from voirdire.tui.console.screens.base_screen import BaseScreen
from voirdire.tui.console.screens.dialogs import (
    ConfirmDialog,
    InputDialog,
    bind_key,
    parse_path_input,
)
from voirdire.tui.console.screens.examples import ExamplesScreen
from voirdire.tui.console.widgets.key_bar import KeyBar
from voirdire.tui.console.widgets.study_view import StudyView
from voirdire.tui.console.widgets.table import TextTable
from voirdire.tui.console.worker_client import WorkerClient, WorkerExited, WorkerReplied
from voirdire.tui.formatting import format_progress
from voirdire.tui.worker import messages

ABOUT_TEXT = (
    "Can an explanation be trusted? A study trains each model on a few examples and explains its "
    "answers. An explainer is plausible if it marks the words that people marked, and faithful if "
    "masking its top words changes the answer."
)
WELCOME_TEXT = (
    f"{ABOUT_TEXT}\n\nPress n, then enter, to run this one in a few minutes.\n\n{SAMPLE_NOTICE}"
)


class StudyScreen(BaseScreen[None]):
    """Given a study, it offers to run that."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("n", "run", "run", "Run a study, or go on with one", id="run"),
        bind_key(
            "d",
            "differences",
            "differences",
            "Show or hide the paired differences",
            id="differences",
        ),
        bind_key("x", "export_study", "export", "Export as HTML, CSV or JSON", id="export_study"),
        bind_key("comma", "study(-1)", "newer", "Show a newer study", id="study(-1)"),
        bind_key("full_stop", "study(1)", "older", "Show an older study", id="study(1)"),
        bind_key("escape", "stop", "back", "Stop the study that is running, or go back", id="stop"),
    ]

    def __init__(self, study: Study | None = None) -> None:
        super().__init__()
        self._initial_study, self._study_index = study, 0
        self._stored_studies: list[NamedStudy] = []
        self._worker_client: WorkerClient | None = None

    def compose(self) -> ComposeResult:
        yield StudyView()
        yield TextTable(id="differences", classes="pane", cursor_type="row")
        yield Static(id="status")
        yield KeyBar()

    def on_mount(self) -> None:
        self.query_one("#differences").border_title = "Paired differences, with 95% intervals"
        self.query_one("#differences").display = False
        self.action_study(0)
        if self._initial_study:
            self._open_study(self._initial_study)

    def on_unmount(self) -> None:
        if self._worker_client:
            self._worker_client.kill()
        self._worker_client = None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        needed = {"differences": 1, "export_study": 1, "study": 2}
        planned = any(view.has_class("-planned") for view in self.query(StudyView))
        return len(self._stored_studies) * (not planned) >= needed.get(action, 0)

    def action_study(self, by: int) -> None:
        with self.catch_errors(), closing(StudyStore()) as studies:
            self._stored_studies = studies.list_studies()
            if not self._stored_studies:
                self.query_one(StudyView).show_plan("The default study", load_study(), WELCOME_TEXT)
            else:
                self._study_index = (self._study_index + by) % len(self._stored_studies)
                name, settings = self._stored_studies[self._study_index]
                results = StudyResults(studies.load_cells(name))
                self.query_one(StudyView).show_results(f"{settings.title} · {name}", results)
                self.query_one("#differences", TextTable).show_rows(
                    tables.build_differences_table(results)
                )
        self.refresh_bindings()

    def action_differences(self) -> None:
        view, table = self.query_one(StudyView), self.query_one("#differences")
        view.display, table.display = table.display, view.display
        (table if table.display else view.query_one(TextTable)).focus()

    def on_data_table_cell_selected(self) -> None:
        if self.query_one(StudyView).results.rows and self.is_active:
            seeds, _, explainer = self.query_one(StudyView).selection
            self.app.push_screen(ExamplesScreen(seeds, explainer))

    def action_export_study(self) -> None:
        (name, settings), results = (
            self._stored_studies[self._study_index],
            self.query_one(StudyView).results,
        )

        def write_export(path: str | None) -> None:
            with self.catch_errors():
                if path:
                    write_new_file(
                        parse_path_input(path),
                        study_export.STUDY_EXPORT_FORMATS,
                        lambda form: study_export.export_study(settings.title, name, results, form),
                    )
                    self._show_status(f"Wrote {path}.")

        meaning = "A new file ending in .html, .csv or .json:"
        self.app.push_screen(
            InputDialog("Export the study", meaning, f"study-{name}.html"), write_export
        )

    def action_run(self) -> None:
        def open_chosen_study(text: str | None) -> None:
            with self.catch_errors():
                if text is not None:
                    path = parse_path_input(text)
                    settings = path.suffix.lower() == ".toml"
                    data = [str(path)] if text and not settings else []
                    self._open_study(load_study(path if settings else None, data))

        meaning = "A study's .toml file, a table of labelled texts, or nothing for the sample:"
        self.app.push_screen(InputDialog("Run a study", meaning), open_chosen_study)

    def action_stop(self) -> None:
        if self._worker_client:
            self._stop_study(
                "Stopped. Every finished cell is stored, and running it again goes on."
            )
        else:
            self.action_leave()

    def on_worker_replied(self, message: WorkerReplied) -> None:
        match reply := message.reply if message.worker_client is self._worker_client else None:
            case messages.CostEstimateReply():
                self.app.push_screen(
                    ConfirmDialog("Before we begin", reply.lines, "Go on"), self._start_study
                )
            case Progress():
                self._show_status(format_progress(reply))
            case messages.CellSavedReply(done, cells):
                self._study_index = 0
                self.action_study(0)
                if done == cells:
                    self._stop_study(f"Finished all {cells} cells.")
            case messages.ErrorReply(problem):
                self.show_error(problem)
                self._stop_study(problem)

    def on_worker_exited(self, message: WorkerExited) -> None:
        if message.worker_client is self._worker_client:
            self._stop_study(
                "The worker stopped, perhaps for lack of memory. Finished cells are stored."
            )

    def _open_study(self, study: Study) -> None:
        self._stop_study("Reading the data")
        self.query_one(StudyView).show_plan(f"To run: {study.title}", study, ABOUT_TEXT)
        self.refresh_bindings()
        self._worker_client = WorkerClient(self)
        self._worker_client.send_command(messages.OpenStudyCommand(study))

    def _start_study(self, agreed: bool | None) -> None:
        self._worker_client.send_command(
            messages.RunStudyCommand()
        ) if agreed and self._worker_client else self._stop_study("")

    def _stop_study(self, status: str) -> None:
        self.on_unmount()
        self.action_study(0)
        self._show_status(status)

    def _show_status(self, status: str) -> None:
        self.query_one("#status", Static).update(Content(escape_control_characters(status)))

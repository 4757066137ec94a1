"""Where the console starts: the practice case, a new case, and the stored sessions."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.widgets import Input, OptionList, Static

from voirdire.engine.case.loader import LoadedCase, load_case
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.sessions.services.drift_report import compare_sessions
from voirdire.sessions.storage.session_file import PRACTICE_SESSION, load_snapshot
from voirdire.tui.console.screens.base_screen import BaseScreen
from voirdire.tui.console.screens.dialogs import (
    ConfirmDialog,
    InputDialog,
    bind_key,
    parse_path_input,
)
from voirdire.tui.console.screens.live import LiveScreen
from voirdire.tui.console.screens.replay import ReplayScreen
from voirdire.tui.console.widgets.key_bar import KeyBar
from voirdire.tui.formatting import format_drift_report, format_session_row
lazy from voirdire.engine.case.case_file_editor import CaseDraft
lazy from voirdire.sessions.storage.session_store import SessionStore
lazy from voirdire.tui.console.screens.case_editor import CaseEditor
lazy from voirdire.tui.console.screens.study import StudyScreen

START_OPTIONS = {
    "practice": ("Open the practice case", "three real suspects against three bases"),
    "watch": ("Watch it recorded", "offline, with attributions"),
    "new": ("Build a new case", "your own lineup and suspects"),
    "edit": ("Open a case file", "edit, check or run it"),
    "file": ("Open a session file", "from a colleague"),
    "studies": ("Study the explainers", "can an explanation be trusted?"),
}
ABOUT_TEXT = Content.from_markup(
    "Give voirdire the candidates' weights and a suspect, which may be only a chat API. It asks "
    "for nonsense, where a base's quirks show, and stops once the verdict is settled.\n\n"
    "[b]match[/]         it follows one base's quirks more than any stranger does\n"
    "[b]none[/]          no base explains as much of its text as a parent would\n"
    "[b]inconclusive[/]  neither is shown, and the reason says what is lacking\n\n"
    "A log can give a match too, but never none. With no base in mind, name only the suspect: "
    "its tokenizer suggests a lineup.\n\n"
    "Each session is stored here as it runs, to be replayed, continued or exported as a report."
)
SESSION_ACTIONS = ("rename", "annotate", "delete", "drift")
MAX_LISTED_SESSIONS = 500


class HomeScreen(BaseScreen[None]):
    AUTO_FOCUS = "#starts"
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key(
            "a",
            "practice(True)",
            "practice",
            "Interrogate the practice suspects now",
            id="practice(True)",
        ),
        bind_key("n", "new", "new", "Build a new case", id="new"),
        bind_key("c", "edit", "case", "Open a case file, to edit or run it", id="edit"),
        bind_key("r", "watch", "watch", "Watch the practice recording", show=False, id="watch"),
        bind_key("o", "file", "file", "Open a session file", show=False, id="file"),
        bind_key(
            "s", "studies", "studies", "Run a study of the explainers, or see one", id="studies"
        ),
        bind_key("slash", "search", "search", "Search the sessions", id="search"),
        bind_key("t", "rename", "title", "Rename the session", id="rename"),
        bind_key("e", "annotate", "note", "Annotate the session", id="annotate"),
        bind_key(
            "d",
            "drift",
            "diff",
            "Mark the session; on a second, see if the model changed",
            id="drift",
        ),
        bind_key("delete,X", "delete", "delete", "Delete the session", id="delete"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._all_sessions: list[dict[str, Any]] = []
        self._listed_sessions: list[dict[str, Any]] = []
        self._marked_session = ""

    def compose(self) -> ComposeResult:
        tagline = ("  Which base model is this black box a fine-tune of?", "dim")
        yield Static(Content.assemble(("voirdire", "bold"), tagline), id="banner")
        rows = (
            Content.assemble(f"{name:<24}", (hint, "dim")) for name, hint in START_OPTIONS.values()
        )
        yield OptionList(*rows, id="starts", classes="pane")
        yield OptionList(id="sessions", classes="pane")
        yield Static(ABOUT_TEXT, id="details", classes="pane")
        yield Input(placeholder="/ to search the sessions", compact=True)
        yield KeyBar(show_palette=True)

    def on_screen_resume(self) -> None:
        self.query_one("#starts").border_title = "Start"
        self.call_after_refresh(self._update_store, lambda _: None)

    def _update_store(self, change: Callable[[SessionStore], None]) -> None:
        with self.catch_errors(), closing(SessionStore()) as store:
            change(store)
            self._all_sessions = store.list_sessions()
            self._filter_sessions()

    @on(Input.Changed)
    def _filter_sessions(self) -> None:
        wanted, listing = (
            self.query_one(Input).value.casefold(),
            self.query_one("#sessions", OptionList),
        )
        rows = ((row, "  ".join(format_session_row(row))) for row in self._all_sessions)
        found = [(row, text) for row, text in rows if wanted in _build_search_text(row, text)]
        self._listed_sessions, at = (
            [row for row, _ in found[:MAX_LISTED_SESSIONS]],
            listing.highlighted or 0,
        )
        listing.set_options(
            Content(escape_control_characters(text)) for _, text in found[:MAX_LISTED_SESSIONS]
        )
        listing.highlighted = min(at, len(self._listed_sessions) - 1) if found else None
        listing.border_title = f"Sessions: {len(found)}" + " · tab, then enter replays" * bool(
            found
        )

    @on(OptionList.OptionHighlighted, "#sessions")
    def _show_details(self) -> None:
        if not self._listed_sessions:
            return
        row, details = self._selected_session, self.query_one("#details", Static)
        verdicts = (f"{v['suspect']}: {v['verdict']} {v['base'] or ''}" for v in row["verdicts"])
        details.border_title = Content(
            escape_control_characters(f"{row['session']} {row['title']}".strip())
        )
        lines = "\n".join(map(escape_control_characters, filter(None, (row["note"], *verdicts))))
        details.update(Content.assemble(lines, "\n\n", ABOUT_TEXT.stylize("dim")))

    @on(Input.Submitted)
    def _focus_sessions(self) -> None:
        self.query_one("#sessions").focus()

    @on(OptionList.OptionSelected)
    async def _open_selected_option(self, event: OptionList.OptionSelected) -> None:
        if not self.is_active:
            return
        if event.option_list.id == "starts":
            await self.run_action(list(START_OPTIONS)[event.option_index])
        else:
            self.action_watch(self._selected_session["session"])

    @property
    def _selected_session(self) -> dict[str, Any]:
        return self._listed_sessions[self.query_one("#sessions", OptionList).highlighted or 0]

    def on_descendant_focus(self) -> None:
        self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        on_session = self._listed_sessions and self.focused and self.focused.id == "sessions"
        return action not in SESSION_ACTIONS or bool(on_session)

    def action_practice(self, start: bool = False) -> None:
        self.app.push_screen(LiveScreen(*load_case(preset=PRACTICE_SESSION)[:2], auto_start=start))

    def action_watch(self, name: str = PRACTICE_SESSION) -> None:
        with self.catch_errors():
            self.app.push_screen(ReplayScreen(load_snapshot(name)))

    def action_studies(self) -> None:
        self.app.push_screen(StudyScreen())

    def action_file(self) -> None:
        self.app.push_screen(
            InputDialog("Open a session file", "Its path:"),
            lambda path: (
                self.action_watch(str(parse_path_input(path).absolute())) if path else None
            ),
        )

    def action_new(self, path: Path | None = None) -> None:
        def open_live_screen(opened: LoadedCase | None) -> None:
            if opened:
                self.app.push_screen(LiveScreen(opened.case, opened.credentials))

        with self.catch_errors():
            self.app.push_screen(CaseEditor(CaseDraft(path)), open_live_screen)

    def action_edit(self) -> None:
        dialog = InputDialog("Open a case file", "Its path:")
        self.app.push_screen(
            dialog, lambda path: self.action_new(parse_path_input(path)) if path else None
        )

    def action_search(self) -> None:
        self.query_one(Input).focus()

    def action_rename(self) -> None:
        self._edit_field("title", "A new title:")

    def action_annotate(self) -> None:
        self._edit_field("note", "A note, which the report shows too:")

    def _edit_field(self, field: str, prompt: str) -> None:
        row = self._selected_session

        def save_field(text: str | None) -> None:
            if text is not None:
                self._update_store(
                    lambda store: store.update_metadata(row["session"], **{field: text})
                )

        self.app.push_screen(
            InputDialog(f"Session {row['session']}", prompt, row[field]), save_field
        )

    def action_delete(self) -> None:
        row = self._selected_session
        remove = partial(self._update_store, lambda store: store.delete_session(row["session"]))
        lines = ["  ".join(format_session_row(row)), "Its exchanges cannot be recovered."]
        dialog = ConfirmDialog("Delete this session?", lines, "Delete", focus_confirm=False)
        self.app.push_screen(dialog, lambda answer: answer and remove())

    def action_drift(self) -> None:
        first, second = self._marked_session, self._selected_session["session"]
        self._marked_session = second if first in ("", second) else ""
        if self._marked_session:
            return self.notify(f"Marked {second}. Press d on another session.", markup=False)
        with self.catch_errors():
            lines = format_drift_report(compare_sessions(first, second))
            self.app.push_screen(ConfirmDialog(f"{first} against {second}", lines, "Close"))


def _build_search_text(row: dict[str, Any], line: str) -> str:
    """A session's line shortens its models' names, or only counts them."""
    names = (f"{verdict['suspect']} {verdict['base'] or ''}" for verdict in row["verdicts"])
    return " ".join([line, *names]).casefold()

"""The panes that the live view and the replay share. Both only draw a CaseState."""

import gc
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from msgspec.structs import replace
from textual import on
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.content import Content
from textual.message import Message
from textual.widget import Widget
from textual.widgets import DataTable, OptionList

from voirdire.engine.analysis.attributions import list_explainers
from voirdire.engine.analysis.state import CaseState, SuspectState
from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.schema import generate_prompt_set_id
from voirdire.engine.core.events import Event, Exchange, MethodInfo, PinEvent
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import ExplainRequest, Verdict
from voirdire.sessions.export.session_export import EXPORT_FORMATS, export_session, write_new_file
from voirdire.sessions.storage.session_file import PRACTICE_SESSION, SessionSnapshot, load_snapshot
from voirdire.tui.console.display_names import shorten_model_names
from voirdire.tui.console.screens.base_screen import BaseScreen
from voirdire.tui.console.screens.dialogs import (
    ConfirmDialog,
    InputDialog,
    bind_key,
    parse_path_input,
)
from voirdire.tui.console.widgets.caption import Caption
from voirdire.tui.console.widgets.exchange import ExchangeView
from voirdire.tui.console.widgets.key_bar import KeyBar
from voirdire.tui.console.widgets.score_table import ScoreTable
from voirdire.tui.console.widgets.suspects import SuspectList
from voirdire.tui.console.widgets.transcript import TranscriptView
from voirdire.tui.console.widgets.verdict_card import VerdictCard
from voirdire.tui.formatting import format_budget_usage, format_capabilities
lazy from voirdire.sessions.storage.session_store import SessionStore
lazy from voirdire.tui.console.screens.attribution import AttributionScreen
lazy from voirdire.tui.console.screens.compare import CompareScreen
lazy from voirdire.tui.console.screens.evaluation import EvaluationScreen
lazy from voirdire.tui.console.screens.overview import OverviewScreen

REDRAW_SECONDS = 0.1
# From so many rows, the card has room for blank lines.
TALL_LAYOUT_HEIGHT = 32
PANES: tuple[type[Widget], ...] = (SuspectList, ScoreTable, TranscriptView, ExchangeView)


class CaseScreen(BaseScreen[None]):
    AUTO_FOCUS = "SuspectList"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            bind_key(
                str(n),
                f"pane({n})",
                "pane",
                f"Go to the pane {pane.BORDER_TITLE}",
                show=False,
                id=f"pane({n})",
            )
            for n, pane in enumerate(PANES, 1)
        ),
        bind_key(
            "e",
            "explain",
            "explain",
            "Colour the tokens behind the selected score or exchange",
            id="explain",
        ),
        bind_key("m", "compare", "compare", "Compare the methods on this suspect", id="compare"),
        bind_key(
            "w",
            "heat_map",
            "all",
            "See every suspect in one table, as a heat map",
            show=False,
            id="heat_map",
        ),
        bind_key(
            "v",
            "reveal",
            "reveal",
            "Show or hide the true parents, if the case gives them",
            id="reveal",
        ),
        bind_key(
            "t",
            "evaluate",
            "evaluate",
            "Score each method against the true parents",
            show=False,
            id="evaluate",
        ),
        bind_key(
            "slash",
            "search",
            "search",
            "Find the next exchange that holds a text",
            show=False,
            id="search",
        ),
        bind_key(
            "y", "copy", "copy", "Copy the selected query and response", show=False, id="copy"
        ),
        bind_key("z", "zoom", "zoom", "Maximise the pane, or restore it", show=False, id="zoom"),
        bind_key(
            "x",
            "export(False)",
            "export",
            "Export a report, a table or a session file",
            show=False,
            id="export(False)",
        ),
        bind_key(
            "X",
            "export(True)",
            "redacted",
            "Export without the secret queries",
            show=False,
            id="export(True)",
        ),
        bind_key(
            "F",
            "confirm",
            "confirm",
            "Confirm the verdict on fresh queries",
            show=False,
            id="confirm",
        ),
        bind_key("h", "home", "home", "Go to the list of sessions", show=False, id="home"),
    ]

    class HomeRequested(Message):
        pass

    @dataclass
    class LiveRequested(Message):
        screen: CaseScreen
        snapshot: SessionSnapshot
        credentials: Credentials
        auto_start: bool

    def __init__(self, state: CaseState) -> None:
        super().__init__()
        self.state = state
        self.suspect = next(iter(state.suspect_states), "")
        self.status = self.placeholder = Content()
        # The view moves to whichever suspect is being questioned, until the operator picks one.
        self.is_following = True
        # Has attributions computed, or the explainers audited on a method. A replay has none.
        self.request_explanations: Callable[[tuple[ExplainRequest, ...] | str], None] | None = None
        self.credentials, self.label = Credentials(), Content.styled("voirdire", "bold")
        self._shows_true_parents = self._needs_redraw = False
        self._search_text, self._finding_row_count = "", 0

    def get_snapshot(self) -> SessionSnapshot:
        raise NotImplementedError

    def record_event(self, event: Event) -> None:
        """Take in an event that the console itself has made."""
        raise NotImplementedError

    def is_stored(self) -> bool:
        recording = self.get_snapshot()
        return (
            bool(recording.events)
            and not recording.is_imported
            and recording.session_id != PRACTICE_SESSION
        )

    def list_method_infos(self) -> tuple[MethodInfo, ...]:
        return self.state.method_infos

    def open_live_screen(
        self,
        recording: SessionSnapshot,
        access: Credentials | None = None,
        auto_start: bool = False,
    ) -> None:
        self.post_message(
            self.LiveRequested(self, recording, access or self.credentials, auto_start)
        )

    def compose(self) -> ComposeResult:
        with Horizontal(id="banner"):
            yield Caption(id="title")
            yield Caption(id="headline")
        with Horizontal(id="top"):
            yield SuspectList(classes="pane")
            yield VerdictCard()
        yield ScoreTable(classes="pane")
        with Horizontal(id="bottom"):
            yield TranscriptView(classes="pane")
            yield ExchangeView(classes="pane")
        yield Caption(id="status")
        yield from self.compose_controls()
        yield KeyBar()

    def compose_controls(self) -> ComposeResult:
        yield from ()

    def on_mount(self) -> None:
        # A full collection walks every event and module, which holds up a key for 100 ms.
        self.call_after_refresh(gc.freeze)
        self.call_after_refresh(self.redraw)  # only then do the panes know their sizes

    def on_unmount(self) -> None:
        gc.unfreeze()

    def on_resize(self) -> None:
        self.redraw()

    def on_screen_resume(self) -> None:
        self.redraw()

    def schedule_redraw(self) -> None:
        """Events come in bursts; draw once for each burst."""
        if not self._needs_redraw:
            self._needs_redraw = True
            self.set_timer(REDRAW_SECONDS, self.redraw)

    def show_status(self, status: str) -> None:
        self.status = Content(shorten_model_names(self.state.case, status))
        for line in self.query("#status").results(Caption):
            line.set_text(self.status)

    def redraw(self) -> None:
        self._needs_redraw = False
        state = self.state
        if not self.query(KeyBar):
            return
        dossier = state.suspect_states.get(self.suspect) or SuspectState(
            Verdict("inconclusive", "", ())
        )
        title = Content.assemble(self.label, "  ", escape_control_characters(state.case.title))
        self.query_one("#title", Caption).set_text(title)
        self.query_one("#headline", Caption).set_text(Content(format_budget_usage(state, dossier)))
        self.query_one("#status", Caption).set_text(self.status)
        # The card has a border, the ladder and the reason, and the matrix a border and a header.
        tall, height = self.size.height >= TALL_LAYOUT_HEIGHT, self.size.height
        rows = min(len(state.bases), max(2, (height - (24 if tall else 18)) // 2))
        self._finding_row_count, matrix = rows, self.query_one(ScoreTable)
        self.query_one("#top").styles.height = rows + (8 if tall else 6)
        matrix.display = bool(state.passive_methods and state.bases)
        matrix.styles.height = None if matrix.is_maximized else rows + 3 + tall
        self.query_one(SuspectList).show_suspects(state, self.suspect, self._shows_true_parents)
        matrix.show_scores(state, dossier)
        self.query_one(VerdictCard).show_verdict(state, dossier, self._format_reason(dossier), rows)
        self.query_one(TranscriptView).show_exchanges(dossier.exchanges)
        self._show_exchange()

    def _format_reason(self, dossier: SuspectState) -> Content:
        matrix = self.query_one(ScoreTable)
        if matrix.has_focus and self.state.passive_methods:
            column = self.state.passive_methods[max(0, matrix.cursor_column - 1)]
            meaning = column.unavailable_reason or column.description or "Not started yet."
            return Content.assemble(
                (f"{column.method}: ", "bold"), escape_control_characters(meaning)
            )
        if not self.suspect:
            return Content("This case has no suspect. Press n to add an endpoint.")
        if not self.state.bases:
            return Content("No base is named. Press a to be offered a lineup, by the tokenizer.")
        return Content.assemble(
            shorten_model_names(self.state.case, dossier.verdict.reason),
            (
                f" Route: {escape_control_characters(format_capabilities(dossier.capabilities))}."
                if dossier.capabilities
                else "",
                "dim",
            ),
        )

    @on(TranscriptView.CursorMoved)
    def _show_exchange(self) -> None:
        selected = self.query_one(TranscriptView).selected_exchange
        self.query_one(ExchangeView).show_exchange(self.state, selected, self.placeholder)

    @on(OptionList.OptionHighlighted, "SuspectList")
    def _select_suspect(self, event: OptionList.OptionHighlighted) -> None:
        if (name := list(self.state.suspect_states)[event.option_index]) != self.suspect:
            self._show_suspect(name)

    @on(DataTable.CellHighlighted)
    def on_descendant_focus(self) -> None:
        if dossier := self.state.suspect_states.get(self.suspect):
            self.query_one(VerdictCard).show_verdict(
                self.state, dossier, self._format_reason(dossier), self._finding_row_count
            )

    def action_pane(self, number: int) -> None:
        self.query_one(PANES[number - 1].__name__).focus()

    def action_reveal(self) -> None:
        self._shows_true_parents = not self._shows_true_parents
        self.redraw()

    def action_explain(self) -> None:
        if not (request := self._build_selected_request()):
            return self.notify("No response has been scored here yet.")
        screen = AttributionScreen(
            lambda: self.state,
            request,
            self.request_explanations,
            lambda: self.status,
            self._toggle_pin,
        )
        self.app.push_screen(
            screen, lambda _: self.request_explanations and self.request_explanations(())
        )

    def _toggle_pin(self, request: ExplainRequest) -> None:
        event = PinEvent(request, request not in self.state.pinned_requests)
        with self.catch_errors():
            if self.is_stored():
                with closing(SessionStore()) as store:
                    store.append_events(self.get_snapshot().session_id, None, (event,))
            self.record_event(event)

    def _build_selected_request(self) -> ExplainRequest | None:
        """The matrix's cell while it has the focus, and otherwise the transcript's exchange."""
        state, matrix = self.state, self.query_one(ScoreTable)
        if not (state.bases and (selected := self.query_one(TranscriptView).selected_exchange)):
            return None
        dossier, methods = (
            state.suspect_states[self.suspect],
            [c.method for c in state.method_infos],
        )
        numbers = {m: [scored.number for scored in dossier.score_events[m]] for m in methods}
        source = selected.query.source
        base = (
            source
            if selected.query.known_answers and source in state.bases
            else dossier.verdict.ranking[0]
        )
        method = next((m for m in methods if selected.number in numbers[m]), "")
        if not method and selected.query.kind == "check":  # a session often ends with one
            method = next((m for m in methods if numbers[m]), "")
        if matrix.has_focus and state.passive_methods:
            method = state.passive_methods[max(0, matrix.cursor_column - 1)].method
            base = state.bases[min(matrix.cursor_row, len(state.bases) - 1)]
        if not numbers.get(method):
            return None
        number = selected.number if selected.number in numbers[method] else numbers[method][-1]
        return ExplainRequest(
            self.suspect, number, method, base, list_explainers(state.get_method_info(method))[0]
        )

    def action_evaluate(self) -> None:
        self.app.push_screen(EvaluationScreen(self.state))

    def action_compare(self) -> None:

        def jump_to_exchange(exchange: Exchange | None) -> None:
            if exchange:
                self._show_suspect(exchange.model)
                place = self.state.suspect_states[exchange.model].exchanges.index(exchange)
                self.query_one(TranscriptView).focus().move_cursor(place)

        self.app.push_screen(CompareScreen(lambda: self.state, self.suspect), jump_to_exchange)

    def action_heat_map(self) -> None:
        self.app.push_screen(OverviewScreen(self.state), self._show_suspect)

    def _show_suspect(self, suspect: str | None) -> None:
        if suspect:
            self.suspect, self.is_following = suspect, False
            self.redraw()

    def action_search(self) -> None:
        def find_text(text: str | None) -> None:
            self._search_text = text or self._search_text
            if text and not self.query_one(TranscriptView).focus().find_next(text):
                self.notify("No exchange holds that text.")

        self.app.push_screen(
            InputDialog("Search the transcript", "Find the next:", self._search_text), find_text
        )

    def action_copy(self) -> None:
        if exchange := self.query_one(TranscriptView).selected_exchange:
            text = f"{exchange.query.prompt}\n{exchange.response.text}"
            self.app.copy_to_clipboard(escape_control_characters(text, keep_newlines=True))
            self.notify("Copied, if the terminal allows it. x exports to a file.")

    def action_zoom(self) -> None:
        if self.maximized:
            self.minimize()
        elif self.focused and self.focused.has_class("pane"):
            self.maximize(self.focused, container=False)
        self.call_after_refresh(self.redraw)

    def action_export(self, redact: bool) -> None:
        def write_export(path: str | None) -> None:
            with self.catch_errors():
                if path:
                    shown = self.get_snapshot()  # the stored one has the times too
                    whole = load_snapshot(shown.session_id) if self.is_stored() else shown
                    document = partial(export_session, whole, redact=redact)
                    write_new_file(parse_path_input(path), EXPORT_FORMATS, document)
                    self.notify(escape_control_characters(f"Wrote {path}."), markup=False)

        title = "Export, redacted" if redact else "Export"
        meaning = "A new file ending in .html, .json, .csv or .session:"
        self.app.push_screen(
            InputDialog(title, meaning, f"{self.get_snapshot().session_id or 'report'}.html"),
            write_export,
        )

    def action_confirm(self) -> None:
        case = self.state.case
        suspects = tuple(entry for entry in case.suspects if entry.label == self.suspect)
        fresh = replace(case, suspects=suspects, prompt_set_id=generate_prompt_set_id())
        lines = [f"Ask {self.suspect} up to {case.budget} new queries, in a new session."]
        self.app.push_screen(
            ConfirmDialog("Confirm on fresh queries", lines, "Go on"),
            lambda answer: (
                self.open_live_screen(SessionSnapshot("", fresh, []), auto_start=True)
                if answer
                else None
            ),
        )

    def action_home(self) -> None:
        self.post_message(self.HomeRequested())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        case, decides = (
            self.state.case,
            any(column.is_decisive for column in self.state.method_infos),
        )
        allowed = {
            "reveal": any(entry.parent for entry in case.suspects),
            "confirm": bool(case.suspects and case.bases) and decides and not case.is_offline,
        }
        whole = bool(case.suspects and case.bases)
        return allowed.get(action, whole or action not in ("compare", "heat_map", "evaluate"))

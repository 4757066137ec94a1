"""The live interrogation: orders go to the worker, and its events come back."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from msgspec import to_builtins
from msgspec.structs import replace
from textual import work
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Input

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.loader import set_parents
from voirdire.engine.case.permissions import list_missing_permissions, save_permissions
from voirdire.engine.case.presets import is_practice_case
from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.engine.core.errors import VoirdireError, describe_error
from voirdire.engine.core.events import (
    AttributionEvent,
    CandidatesReadyEvent,
    Event,
    Exchange,
    FaithfulnessEvent,
    Progress,
    QuerySentEvent,
)
from voirdire.engine.core.paths import get_error_log_path
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import ExplainRequest
from voirdire.sessions.services.candidate_discovery import CandidateSuggestions, replace_bases
from voirdire.sessions.storage.session_file import PRACTICE_SESSION, SessionSnapshot, load_snapshot
from voirdire.tui.console.display_names import shorten_model_names
from voirdire.tui.console.screens.case import CaseScreen
from voirdire.tui.console.screens.dialogs import (
    ConfirmDialog,
    InputDialog,
    bind_key,
    parse_path_input,
)
from voirdire.tui.console.screens.replay import ReplayScreen
from voirdire.tui.console.widgets.caption import Caption
from voirdire.tui.console.widgets.query_line import QueryLine
from voirdire.tui.console.worker_client import WorkerClient, WorkerExited, WorkerReplied
from voirdire.tui.formatting import format_endpoint_lines, format_progress, format_query_source
from voirdire.tui.worker import messages
lazy from voirdire.engine.case.transcript import load_transcript
lazy from voirdire.sessions.storage.session_store import store_events
lazy from voirdire.tui.console.screens.candidate_picker import CandidatePicker
lazy from voirdire.tui.console.screens.endpoint import EndpointForm

QUERY_BATCH_SIZE = 12
MAX_LISTED_ENDPOINTS = 6
PARENT_QUESTION = (
    "Its ancestry is unknown, so it cannot be matched. Type the model that it was tuned from, or "
    "none if it was trained from scratch. Leave this empty if you do not know."
)
WELCOME_TEXT = (
    "Which base was each suspect fine-tuned from?\n\n"
    "[b $text-warning]a[/]  interrogate them all\n"
    "[b $text-warning]i[/]  type a query yourself\n"
    "[b $text-warning]n[/]  add an endpoint of your own\n"
    "[b $text-warning]r[/]  watch a recording, offline"
)


class LiveScreen(CaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("a", "auto", "auto", "Start or pause the automatic sequence", id="auto"),
        bind_key(
            "escape", "stop", "stop", "Leave the input line, or stop all work at once", id="stop"
        ),
        bind_key("i", "type", "query", "Type a query; enter sends it", id="type"),
        bind_key(
            "ctrl+t",
            "target",
            "one/all",
            "Send to the selected suspect, or to all",
            show=False,
            id="target",
        ),
        bind_key(
            "b",
            "batch",
            "bank",
            f"Ask {QUERY_BATCH_SIZE} more queries from the bank",
            show=False,
            id="batch",
        ),
        bind_key(
            "n",
            "endpoint",
            "endpoint",
            "Add an endpoint as a suspect, and test it",
            show=False,
            id="endpoint",
        ),
        bind_key(
            "o", "open", "open", "Import a transcript of recorded exchanges", show=False, id="open"
        ),
        bind_key(
            "r",
            "replay",
            "replay",
            "Replay this session, or the practice one if it is empty",
            id="replay",
        ),
    ]

    def __init__(
        self,
        case: Case,
        access: Credentials,
        session: str = "",
        events: Sequence[Event] = (),
        auto_start: bool = False,
    ) -> None:
        super().__init__(CaseState(case, events))
        self.placeholder = Content.from_markup(WELCOME_TEXT)
        self.credentials, self._session_id, self._events = access, session, list(events)
        self._worker_client: WorkerClient | None = None
        # Orders wait here until the worker has the case and its cost is accepted.
        self._queued_commands: list[messages.Command] | None = None
        self._is_automatic = self._is_busy = self._targets_all = False
        self.request_explanations, self._auto_start = self._send_explain_command, auto_start

    def get_snapshot(self) -> SessionSnapshot:
        return SessionSnapshot(self._session_id, self.state.case, list(self._events))

    def on_mount(self) -> None:
        if self._auto_start:
            self.action_auto()

    def compose_controls(self) -> ComposeResult:
        with Horizontal(id="line"):
            yield Caption(id="target")
            typed = (e.query for e in self._events if isinstance(e, QuerySentEvent))
            yield QueryLine(list(dict.fromkeys(q.prompt for q in typed if q.kind == "typed")))

    def redraw(self) -> None:
        super().redraw()
        name = "all" if self._targets_all else shorten_model_names(self.state.case, self.suspect)
        for target in self.query("#target").results(Caption):
            target.set_text(Content(f"{name} ›"))

    def on_unmount(self) -> None:
        self.stop_worker()

    def action_auto(self) -> None:
        self._is_automatic = not self._is_automatic
        self.is_following |= self._is_automatic
        self._send_command(messages.ControlCommand("start" if self._is_automatic else "pause"))

    def action_stop(self) -> None:
        if self.query_one(Input).has_focus:
            self.action_pane(1)
        elif self._is_busy:
            self.stop_worker()
            self.show_status("Stopped. Every answer is stored; press a to go on.")

    def action_type(self) -> None:
        self.query_one(Input).focus()

    def action_target(self) -> None:
        self._targets_all = not self._targets_all
        self.redraw()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if event.value.strip():
            self._send_command(
                messages.UserQueryCommand(
                    self.query_one(QueryLine).pop_query(event.value), self._list_target_suspects()
                )
            )

    def action_batch(self) -> None:
        names = self._list_target_suspects()
        costs = {
            name: min(QUERY_BATCH_SIZE, self.state.get_remaining_budget(name)) for name in names
        }
        lines = [
            f"{name}: {cost} of its {self.state.get_remaining_budget(name)} remaining queries"
            for name, cost in costs.items()
        ]
        order = messages.QueryBatchCommand(QUERY_BATCH_SIZE, names)
        self._request_confirmation(
            "More from the bank", lines, "Ask", lambda: self._send_command(order)
        )

    def _send_explain_command(self, wanted: tuple[ExplainRequest, ...] | str) -> None:
        if wanted or (self._worker_client and self._is_busy):
            self._send_command(messages.ExplainCommand(wanted))

    def action_replay(self) -> None:
        shown = self.get_snapshot() if self._events else load_snapshot(PRACTICE_SESSION)
        self.app.push_screen(ReplayScreen(shown, is_nested=True))

    def action_endpoint(self) -> None:
        self.app.push_screen(EndpointForm(list(self.state.suspect_states)), self._add_suspect)

    def _add_suspect(self, added: tuple[ModelConfig, dict[str, str]] | None) -> None:
        if not added:
            return
        (entry, addresses), case = added, self.state.case
        if is_practice_case(case):
            case = replace(case, title="", suspects=())
        elif self._events:  # these have a session already, and must not be paid for twice
            case = replace(case, suspects=())
        if case.is_offline:
            live = tuple(base for base in case.bases if not base.is_offline)
            case = replace(case, suspects=(), bases=live, transcript="")
            if not case.bases:
                return self.show_error("An endpoint needs live bases, and these are only recorded.")
        self.credentials = replace(
            self.credentials, addresses=self.credentials.addresses | addresses
        )
        self._switch_case(replace(case, suspects=(*case.suspects, entry)), "", [], entry.label)
        self.show_status(f"Added {entry.label}. Press a to begin a new session.")

    def action_open(self) -> None:
        meaning = "CSV or JSON Lines, with a model, a role, a prompt and a response in each row."
        self.app.push_screen(InputDialog("Import a transcript", meaning), self._import_transcript)

    def _import_transcript(self, path: str | None) -> None:
        if path:
            self.show_status(f"Reading {path}")
            self._read_transcript(parse_path_input(path))

    @work(thread=True, exit_on_error=False)
    def _read_transcript(self, path: Path) -> None:
        case = self.state.case
        # The operator's own lineup goes with the transcript; the practice one does not.
        bases = [] if is_practice_case(case) else [b for b in case.bases if not b.is_offline]
        settings = {"bases": to_builtins(bases), "methods": list(case.methods)}
        try:
            case, exchanges = load_transcript(path, settings)
            session = store_events(case, exchanges)
        except Exception as error:
            self.app.call_from_thread(self.show_error, describe_error(error))
        else:
            self.app.call_from_thread(
                self._switch_case, case, session, exchanges, case.suspects[0].label
            )
            self.app.call_from_thread(self.action_auto)

    def _switch_case(self, case: Case, session: str, events: Sequence[Event], suspect: str) -> None:
        self.stop_worker()
        self.state = CaseState(case, events)
        self._session_id, self._events, self.suspect = session, list(events), suspect
        self.refresh_bindings()
        self.schedule_redraw()

    def _list_target_suspects(self) -> tuple[str, ...]:
        return tuple(
            name for name in self.state.suspect_states if self._targets_all or name == self.suspect
        )

    def _send_command(self, order: messages.Command) -> None:
        try:
            wanted = list_missing_permissions(self.state.case)
        except (VoirdireError, OSError) as error:
            self._is_automatic = False
            return self.show_error(describe_error(error))
        if wanted:
            self._is_automatic, lines = False, [f"Send {grant}?" for grant in wanted]
            dialog = ConfirmDialog(
                "This case needs your permission", lines, "Allow", focus_confirm=False
            )
            self.app.push_screen(dialog, lambda yes: self._approve_and_send(order) if yes else None)
            return None
        if self._worker_client is None:
            self._worker_client, self._queued_commands = WorkerClient(self), []
            stored = self._session_id if self._events else ""
            case, access = self.state.case, self.credentials
            self._worker_client.send_command(
                messages.OpenCaseCommand(case, access, stored)
                if case.bases
                else messages.DiscoverCandidatesCommand(case, access)
            )
        self._is_busy = True
        self.show_status("Pausing" if order == messages.ControlCommand("pause") else "Starting")
        self._worker_client.send_command(
            order
        ) if self._queued_commands is None else self._queued_commands.append(order)

    def _approve_and_send(self, order: messages.Command) -> None:
        with self.catch_errors():
            save_permissions(list_missing_permissions(self.state.case))
            self._is_automatic = order == messages.ControlCommand("start")
            self._send_command(order)

    def _request_confirmation(
        self, title: str, lines: Sequence[str], yes: str, accepted: Callable[[], None]
    ) -> None:
        def handle_answer(answer: bool | None) -> None:
            if answer:
                accepted()
            elif self._queued_commands is not None:
                self.action_stop()

        self.app.push_screen(ConfirmDialog(title, lines, yes), handle_answer)

    def _accept_suggestions(self, offer: CandidateSuggestions, models: list[str] | None) -> None:
        waiting, automatic = self._queued_commands or [], self._is_automatic
        with self.catch_errors():
            case = replace_bases(self.state.case, models or ())
            if not models:
                self._switch_case(case, "", [], self.suspect)
                return self.show_status("No lineup was chosen. Press a to be offered one again.")
            self._switch_case(case, store_events(case, offer.events), offer.events, self.suspect)
            self._is_automatic = automatic
            for order in waiting:
                self._send_command(order)

    def _ask_for_parents(
        self, link: WorkerClient, bases: Sequence[str], parents: dict[str, str]
    ) -> None:
        """Ask for the parent of each of `bases` in turn, then send all the `parents` to `link`."""
        if not bases:
            self.state.case = set_parents(self.state.case, parents)
            return link.send_command(messages.DeclareParentsCommand(parents))

        def accept_parent(parent: str | None) -> None:
            if link is not self._worker_client:
                return None
            if parent is None:
                self.stop_worker()
                return self.show_status("Stopped before any download. Press a to go on.")
            declared = {bases[0]: parent} if parent else {}
            try:
                set_parents(self.state.case, declared)
            except VoirdireError as error:
                self.show_error(describe_error(error))
                return self._ask_for_parents(link, bases, parents)
            self._ask_for_parents(link, bases[1:], parents | declared)

        title = f"The parent of {shorten_model_names(self.state.case, bases[0])}"
        self.app.push_screen(InputDialog(title, PARENT_QUESTION), accept_parent)

    def _flush_commands(self) -> None:
        waiting, self._queued_commands = self._queued_commands or [], None
        for order in waiting:
            self._send_command(order)

    def stop_worker(self) -> None:
        if self._worker_client:
            self._worker_client.kill()
        self._worker_client = self._queued_commands = None
        self._is_automatic = self._is_busy = False

    def on_worker_replied(self, message: WorkerReplied) -> None:
        if message.worker_client is not self._worker_client:
            return
        match reply := message.reply:
            case messages.CostEstimateReply():
                self._session_id, self._events = reply.session_id, reply.events
                self.state = CaseState(self.state.case, reply.events)
                self.schedule_redraw()
                if reply.needs_confirmation:
                    lines = [
                        *format_endpoint_lines(self.state)[:MAX_LISTED_ENDPOINTS],
                        *reply.lines,
                    ]
                    lines = [shorten_model_names(self.state.case, line) for line in lines]
                    self._request_confirmation(
                        "Before we begin", lines, "Go on", self._flush_commands
                    )
                else:
                    self._flush_commands()
            case messages.UndeclaredBasesReply(bases):
                self._ask_for_parents(message.worker_client, bases, {})
            case CandidateSuggestions():
                findings = [
                    shorten_model_names(self.state.case, line) for line in reply.summary_lines
                ]
                self.app.push_screen(
                    CandidatePicker(reply, findings), partial(self._accept_suggestions, reply)
                )
            case messages.IdleReply():
                if (
                    reply.command_count == message.worker_client.command_count
                    and self._queued_commands is None
                ):
                    self._is_automatic = self._is_busy = False
                    self.show_status(" · ".join(["Ready", *self._summarize_session()]))
                    self.redraw()  # so that Ready never stands beside a stale verdict
            case messages.ErrorReply():
                if self._queued_commands is not None:
                    self.stop_worker()
                self.show_error(reply.message)
            case Progress():
                self.show_status(format_progress(reply))
            case messages.CellSavedReply() | messages.ModelListReply():
                pass
            case _ if self.state.bases:  # a survey's events come again with its offer
                self.record_event(reply)

    def _summarize_session(self) -> list[str]:
        verdicts = Counter(
            d.verdict.outcome for d in self.state.suspect_states.values() if d.verdict.is_final
        )
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        ending = [counts, "x exports the report"] if counts else []
        return [*ending, f"session {self._session_id}"] if self._events else []

    def on_worker_exited(self, message: WorkerExited) -> None:
        if message.worker_client is self._worker_client:
            self.stop_worker()
            self.show_error(
                "The worker stopped, perhaps for lack of memory. Every answer is stored; "
                f"press a to go on. A crash is logged in {get_error_log_path()}."
            )

    def record_event(self, event: Event) -> None:
        if not isinstance(event, AttributionEvent | FaithfulnessEvent) or event.is_final:
            self._events.append(event)
        self.state.apply_event(event)
        if isinstance(event, QuerySentEvent):
            why = f", which {event.query.why}" if event.query.why else ""
            self.show_status(f"Asking {event.suspect}: {format_query_source(event.query)}{why}")
        elif isinstance(event, CandidatesReadyEvent):
            for warning in event.warnings:
                self.notify(
                    escape_control_characters(warning), severity="warning", markup=False, timeout=20
                )
        elif isinstance(event, Exchange) and event.role == "suspect" and self.is_following:
            watched = self.state.suspect_states[self.suspect]
            if self._is_automatic and (watched.verdict.is_final or not watched.sent_queries):
                self.suspect = event.model
        self.schedule_redraw()

    def show_error(self, message: str) -> None:
        super().show_error(message)
        self.show_status(message)

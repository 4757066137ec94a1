"""The process that owns the models and the session. The console can kill it at any moment."""

import faulthandler
import os
import queue
import sys
import threading
from contextlib import suppress

from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.loader import LoadedCase
from voirdire.engine.core.error_log import log_exception
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import CapabilitiesEvent, Progress
from voirdire.engine.core.filesystem import open_for_append
from voirdire.engine.core.paths import get_error_log_path
from voirdire.engine.core.serialization import decode_json, encode_json
from voirdire.engine.models.factory import ModelFactory
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.models.remote.model import RemoteModel
from voirdire.engine.runner.preflight import PreflightReport, run_preflight
from voirdire.engine.runner.session_runner import SessionRunner
from voirdire.engine.study.runner import StudyRunner
from voirdire.sessions.services.candidate_discovery import (
    add_suggested_candidates,
    discover_candidates,
)
from voirdire.sessions.services.runner import check_case
from voirdire.sessions.storage.session_store import Session, SessionStore
from voirdire.sessions.storage.study_store import StudyStore
from voirdire.tui.formatting import format_endpoint_lines
from voirdire.tui.worker import messages


class Worker:
    def __init__(self) -> None:
        # Keep the pipe to ourselves, so that a library's stray print cannot corrupt it.
        self._pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._write_lock = threading.Lock()
        self._commands: queue.Queue[messages.Command] = queue.Queue()
        self._session: Session
        self._credentials: Credentials
        self._session_runner: SessionRunner
        self._study_runner: StudyRunner
        self._is_prepared = False

    def serve(self) -> None:
        threading.Thread(target=self._read_commands, daemon=True).start()
        busy, taken = False, 0
        while True:
            try:
                while not (busy and self._commands.empty()):
                    order = self._commands.get()
                    taken += 1
                    self._handle_command(order)
                    busy = self._is_prepared
                busy = self._session_runner.run_iteration()
            except Exception as error:
                self._send_reply(messages.ErrorReply(log_exception(error)))
                busy = self._is_prepared and self._session_runner.pause()
            if not busy:
                self._send_reply(messages.IdleReply(taken))

    def _read_commands(self) -> None:
        for line in sys.stdin:
            self._commands.put(decode_json(line, messages.Command))
        os._exit(0)  # the console is gone, and every answer is already committed

    def _send_reply(self, reply: messages.Reply) -> None:
        with self._write_lock:
            print(encode_json(reply), file=self._pipe, flush=True)

    def _handle_command(self, order: messages.Command) -> None:
        match order:
            case messages.OpenCaseCommand():
                self._open_session(order)
            case messages.DeclareParentsCommand(parents):
                self._session_runner.close()
                self._session.set_base_parents(parents)
                self._send_cost_estimate(self._create_session_runner())
            case messages.CheckCaseCommand(case, access):
                opened = add_suggested_candidates(LoadedCase(case, access, []), self._send_reply)
                state, found = check_case(opened, self._send_reply)
                self._send_reply(
                    messages.CostEstimateReply(
                        "", [], (*format_endpoint_lines(state), *found.lines), False
                    )
                )
            case messages.DiscoverCandidatesCommand(case, access):
                self._send_reply(
                    discover_candidates(LoadedCase(case, access, []), self._send_reply)
                )
            case messages.ProbeEndpointCommand(entry, access) | messages.ListModelsCommand(
                entry, access
            ):
                model = ModelFactory(ModelCache(), access, self._send_reply).open_model(entry)
                assert isinstance(model, RemoteModel)
                listing = isinstance(order, messages.ListModelsCommand)
                self._send_reply(
                    messages.ModelListReply(model.identify_server().models)
                    if listing
                    else CapabilitiesEvent(entry.label, model.endpoint_capabilities)
                )
            case messages.ControlCommand("start"):
                if not self._session_runner.state.ready_event and (
                    reason := self._session_runner.stop_if_blocked()
                ):
                    raise BadInput(reason)
                self._ensure_prepared().start()
            case messages.ControlCommand("pause"):
                self._session_runner.pause()
            case messages.UserQueryCommand(prompt, suspects):
                self._ensure_prepared().enqueue_user_query(prompt, suspects)
            case messages.QueryBatchCommand(size, suspects):
                self._ensure_prepared().enqueue_default_queries(size, suspects)
            case messages.ExplainCommand(str(method)):
                self._ensure_prepared().pipeline.schedule_faithfulness(method)
            case messages.ExplainCommand(tuple(requests)):
                self._ensure_prepared().pipeline.schedule_attributions(requests)
            case messages.OpenStudyCommand(study):
                self._study_runner = StudyRunner(study, StudyStore(), self._send_reply)
                cost = self._study_runner.estimate_cost()
                self._send_reply(
                    messages.CostEstimateReply(
                        self._study_runner.named_study.id, [], cost.lines, cost.needs_confirmation
                    )
                )
            case messages.RunStudyCommand():
                for done, _ in enumerate(self._study_runner.run_cells(), 1):
                    self._send_reply(messages.CellSavedReply(done, len(self._study_runner.plans)))

    def _open_session(self, order: messages.OpenCaseCommand) -> None:
        store = SessionStore()
        stored = order.session_id
        self._session = Session.resume(store, stored) if stored else Session(store, order.case)
        self._credentials = order.credentials
        found = self._create_session_runner()
        if found.undeclared_bases and not self._session_runner.state.ready_event:
            self._send_reply(messages.UndeclaredBasesReply(found.undeclared_bases))
        else:
            self._send_cost_estimate(found)

    def _create_session_runner(self) -> PreflightReport:
        self._send_reply(Progress("Looking at the models"))
        self._session_runner = SessionRunner(
            self._session.case, self._session, self._send_reply, self._credentials
        )
        return run_preflight(
            self._session_runner.candidates,
            self._session_runner.evidence_runner,
            self._session_runner.suspects,
        )

    def _send_cost_estimate(self, found: PreflightReport) -> None:
        is_blocked = bool(self._session_runner.evidence_runner.get_blocking_reason())
        if not is_blocked:
            self._session_runner.probe_endpoints()
        # What stands in the way of a match is worth a pause before queries are spent.
        barred = (
            self._session_runner.evidence_runner.list_match_blockers() and found.cost.query_count
        )
        pause = found.needs_confirmation or bool(
            barred and not self._session_runner.state.ready_event
        )
        self._send_reply(
            messages.CostEstimateReply(
                self._session.id, self._session.load_events(), found.lines, pause
            )
        )

    def _ensure_prepared(self) -> SessionRunner:
        if not self._is_prepared:
            self._session_runner.prepare()
            self._is_prepared = True
        return self._session_runner


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(15)  # keys come first
    with suppress(OSError):  # a crash in native code leaves no exception to log
        faulthandler.enable(open_for_append(get_error_log_path()))
    Worker().serve()

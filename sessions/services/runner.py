"""Run an interrogation or a study to its end, storing it as it goes."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.loader import LoadedCase, load_resume_credentials
from voirdire.engine.case.schema import assign_prompt_set, list_unknown_methods
from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.events import Event, Progress, ProgressCallback
from voirdire.sessions.storage.session_store import Session, SessionStore
lazy from voirdire.engine.runner.preflight import PreflightReport, run_preflight
lazy from voirdire.engine.runner.session_runner import SessionRunner
lazy from voirdire.engine.study.results import StudyResults
lazy from voirdire.engine.study.runner import StudyRunner
lazy from voirdire.engine.study.schema import Study
lazy from voirdire.sessions.storage.study_store import StudyStore

EventCallback = Callable[[Event | Progress], None]


class RunResult(NamedTuple):
    """`unreachable_suspects` names the suspects whose failures cut their interrogation short."""

    session_id: str
    state: CaseState
    unreachable_suspects: list[str]

    def raise_for_failures(self) -> None:
        if changes := [
            f"{s}: {d.model_change}" for s, d in self.state.suspect_states.items() if d.model_change
        ]:
            raise VoirdireError(f"{' '.join(changes)} No verdict can span two models.")
        if failures := [
            f"{s}: {self.state.suspect_states[s].last_error}" for s in self.unreachable_suspects
        ]:
            raise VoirdireError(
                f"{'; '.join(failures)}. To go on: voirdire resume {self.session_id}"
            )


class InMemoryEventStore:
    """A journal that keeps nothing past this process."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events = list(events)

    def append(self, *events: Event) -> None:
        self._events += events

    def load_events(self) -> list[Event]:
        return list(self._events)


def run_case(opened: LoadedCase, emit: EventCallback) -> RunResult:
    with closing(SessionStore()) as store, closing(Session(store, opened.case)) as session:
        if opened.events:
            session.append(*opened.events)
        return _run_session(session, opened.credentials, emit)


def check_case(opened: LoadedCase, emit: EventCallback) -> tuple[CaseState, PreflightReport]:
    """Nothing is stored, and no weights are fetched."""
    case = assign_prompt_set(opened.case)
    with closing(
        SessionRunner(case, InMemoryEventStore(opened.events), emit, opened.credentials)
    ) as work:
        found = run_preflight(work.candidates, work.evidence_runner, work.suspects)
        work.probe_endpoints()
        work.identify_tokenizers()
        return work.state, found


def resume_session(name: str, emit: EventCallback, audit: str = "", **allowed: Any) -> RunResult:
    """With `audit`, test the explainers on that method's classifier, and ask nothing."""
    with closing(SessionStore()) as store, closing(Session.resume(store, name)) as session:
        if list_unknown_methods(session.case) and not audit:
            state = CaseState(session.case, session.load_events())
            if all(dossier.verdict.is_final for dossier in state.suspect_states.values()):
                return RunResult(session.id, state, [])
        return _run_session(session, load_resume_credentials(session.case, **allowed), emit, audit)


def run_study(study: Study, report: ProgressCallback) -> tuple[str, StudyResults]:
    with closing(StudyStore()) as studies:
        runner = StudyRunner(study, studies, report)
        for line in runner.estimate_cost().lines:
            report(Progress(line))
        return runner.named_study.id, StudyResults(list(runner.run_cells()))


def _run_session(
    session: Session, access: Credentials, emit: EventCallback, audit: str = ""
) -> RunResult:
    with closing(SessionRunner(session.case, session, emit, access)) as work:
        for line in run_preflight(work.candidates, work.evidence_runner, work.suspects).lines:
            emit(Progress(line))
        if not (audit or work.state.ready_event) and work.stop_if_blocked():
            return RunResult(session.id, work.state, [])
        if not audit:
            work.probe_endpoints()
        if len(work.unreachable_suspects) < len(work.suspects) or work.state.ready_event:
            work.prepare()
            emit(Progress(f"Session {session.id}"))
            if audit:
                work.pipeline.schedule_faithfulness(audit)
            work.run(send_queries=not audit)
        return RunResult(session.id, work.state, work.unreachable_suspects)

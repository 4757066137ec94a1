"""The loop: pick a query, ask the suspect, score the response, emit events."""

import getpass
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.permissions import require_permissions
from voirdire.engine.case.schema import Case, list_unknown_methods, require_distinct_labels
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import (
    CandidatesReadyEvent,
    Event,
    EventStore,
    Progress,
    VerdictEvent,
    find_first_numbers,
)
from voirdire.engine.evidence.fixed_probes import ProbeSchedule
from voirdire.engine.models.factory import ModelFactory
from voirdire.engine.models.local.model import LocalModel, filter_local_models, hash_checkpoints
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.models.protocol import Model
from voirdire.engine.models.remote.capability_probe import MAX_PROBE_COUNT
from voirdire.engine.models.remote.model import RemoteModel
from voirdire.engine.readers.conversation_formats import validate_prompt_length
from voirdire.engine.records import ModelIdentity, Query
from voirdire.engine.runner import continuity
from voirdire.engine.runner.analysis_pipeline import AnalysisPipeline
from voirdire.engine.runner.evidence_runner import EvidenceRunner, build_history
from voirdire.engine.runner.query_dispatcher import QueryDispatcher, wait_for_responses
from voirdire.engine.runner.query_scheduler import QueryScheduler

# Of the time spent asking, so much goes to the passive methods when no evidence needs it.
TRAINING_TIME_FRACTION = 0.2
# One answer to a query that decides nothing may call for another, so the bank leaves so many.
RESERVED_AUXILIARY_QUERIES = 2
# Building a history is linear in the session's length, so a long one stops looking for a repeat.
MAX_QUERIES_BEFORE_REPEAT = 300


class SessionRunner:
    """Call `probe_endpoints` and `prepare`, then `run`; or `run_iteration` in a loop, to take
    orders meanwhile.
    """

    def __init__(
        self,
        case: Case,
        journal: EventStore,
        emit: Callable[[Event | Progress], None] = lambda _: None,
        access: Credentials = Credentials(),  # noqa: B008 (immutable)
    ) -> None:
        require_distinct_labels(case)
        require_permissions(case)
        if gone := list_unknown_methods(case):
            raise BadInput(
                f"This session uses {', '.join(gone)}, which this voirdire does not have. It can "
                "be replayed, exported and rescored, but not continued."
            )
        if not case.suspects:
            raise BadInput("There is no suspect: name one with --suspect or in a case file.")
        events = journal.load_events()
        self.case, self.state = case, CaseState(case, events)
        self._first_numbers = find_first_numbers(events)
        self.is_automatic = False
        self._event_store, self._emit = journal, emit
        self._factory = ModelFactory(ModelCache.from_case(case), access, emit)
        self.suspects: list[Model] = list(map(self._factory.open_model, case.suspects))
        self.candidates = CandidateSet(case, self._factory, *self.state.get_transcript_data())
        self.evidence_runner = EvidenceRunner(self.candidates)
        self._dispatchers = {
            model.name: QueryDispatcher(model, self.state, self.candidates, self._record_events)
            for model in self.suspects
        }
        self._probe_logprob_count = (
            case.max_logprobs if self.evidence_runner.decisive_tests or not case.bases else 0
        )
        self._query_seconds = self._training_seconds = 0.0
        # The served suspects of a resumed session, until each is checked against stored responses.
        self._resume_number = self.state.last_number
        self._unconfirmed_suspects = {
            model.name
            for model in self.suspects
            if isinstance(model, RemoteModel) and self.state.ready_event
        }

    @property
    def unreachable_suspects(self) -> list[str]:
        """The suspects whose failures, or change of model, cut their interrogation short."""
        return [
            name
            for name, s in self._dispatchers.items()
            if s.is_unavailable or (s.suspect_state.last_error and not s.suspect_state.exchanges)
        ]

    def stop_if_blocked(self) -> str:
        """Return why no query should be sent, if so, and record it for each unweighed suspect."""
        if reason := self.evidence_runner.get_blocking_reason():
            for name, dossier in self.state.suspect_states.items():
                if not dossier.evidence_events and dossier.verdict.reason != reason:
                    self._record_events(VerdictEvent(name, replace(dossier.verdict, reason=reason)))
        return reason

    def probe_endpoints(self) -> None:
        """Find what each server offers, and what is wrong with the case, before any slow work."""
        for model in filter_local_models([*self.suspects, *self.candidates.bases]):
            for query in self.candidates.queries[: self.case.budget]:
                model.validate_query(replace(query, decoding=self.candidates.decoding))
        served = [s for s in self._dispatchers.values() if isinstance(s.model, RemoteModel)]
        while waiting := [
            s
            for s in served
            if not s.advance_capability_probe(self._probe_logprob_count) and s.pending
        ]:
            wait_for_responses(waiting)
        for suspect in served:
            if (dossier := suspect.suspect_state).last_error and not dossier.exchanges:
                reason = f"No request succeeded: {dossier.last_error}"
                self._record_events(
                    VerdictEvent(suspect.name, replace(dossier.verdict, reason=reason))
                )

    def identify_tokenizers(self, exhaustive: bool = False) -> None:
        """Spend what is left of the connection check's queries on evidence that needs no models.

        To have the `whole` of it, ask as many again, and load a local suspect.
        """
        for suspect in self._dispatchers.values():
            dossier, answers = (
                suspect.suspect_state,
                continuity.CurrentResponseFilter(suspect.suspect_state),
            )
            served = isinstance(suspect.model, RemoteModel)
            while (
                dossier.capabilities
                if served
                else exhaustive and suspect.advance_capability_probe(0)
            ):
                answers.process_new_exchanges()
                history = build_history(self.state, suspect.name, answers, self.candidates)
                self._record_events(
                    *self.evidence_runner.evaluate_pending_tests(suspect.name, dossier, history)
                )
                proposed = (*kind.propose(history) for kind in self.evidence_runner.auxiliary_tests)
                queries = list(filter(suspect.accepts_query, proposed))
                if not (
                    queries
                    and suspect.free_slot_count
                    and dossier.budget_used < MAX_PROBE_COUNT * (1 + exhaustive)
                ):
                    break
                suspect.send_queries(queries[:1])
                while suspect.pending:
                    wait_for_responses([suspect])

    def prepare(self) -> None:
        """Do all the work that must come before the first query that counts."""
        lineup, weigher = self.candidates, self.evidence_runner
        hash_checkpoints(
            [*self.suspects, *lineup.bases, *(*k.cost().models for k in weigher.decisive_tests)]
        )
        self._check_unchanged(identities := tuple(base.resolve_identity() for base in lineup.bases))
        preparations = [kind.prepare() for kind in weigher.decisive_tests]
        references = tuple(*preparation.fillers for preparation in preparations)
        self._check_unchanged(references)
        self._can_decide, self._is_blocked = (
            weigher.can_decide(),
            bool(weigher.get_blocking_reason()),
        )
        self.pipeline = AnalysisPipeline(
            self.state,
            lineup,
            weigher,
            self.suspects,
            self._record_events,
            self._emit,
            self._first_numbers,
        )
        scorer, order = self.pipeline.method_runner, self.case.methods
        probes = ProbeSchedule(self.case, bool(scorer.methods))
        self._scheduler = QueryScheduler(
            lineup.queries,
            weigher.decisive_tests,
            weigher.auxiliary_tests,
            bool(scorer.methods),
            probes,
        )
        if self.state.ready_event and self.state.ready_event.reference_identities != references:
            # Before the new list is stored, so that no kill leaves old findings beside it.
            for name in self._dispatchers:
                self.pipeline.recompute_findings(name)
        prepared = CandidatesReadyEvent(
            identities,
            tuple(
                sorted(
                    weigher.method_infos + scorer.method_infos, key=lambda c: order.index(c.method)
                )
            ),
            lineup.query_diversity,
            weigher.list_match_blockers(),
            tuple(*preparation.notes for preparation in preparations),
            references,
            self.state.ready_event.user_name if self.state.ready_event else _get_user_name(),
        )
        if prepared != self.state.ready_event:
            self._record_events(prepared)
        if self.case.is_offline:
            for name in self._dispatchers:  # a log's verdicts need not wait for the slow methods
                self.pipeline.analyse_suspect(name, update_scores=False)
        if not (
            self._can_decide
            or self._is_blocked
            or (weigher.decisive_tests and self.case.is_offline)
        ):
            lineup.collect_documents(
                lineup.prepared_prompts
            )  # in one batch, since all will be asked
        self._analyse_all()

    def run(self, send_queries: bool = True) -> CaseState:
        """Ask until every suspect is settled, out of budget or unreachable, and finish all jobs."""
        self.is_automatic = send_queries
        while self.run_iteration():
            pass
        return self.state

    def start(self) -> None:
        self.is_automatic = True
        for suspect in self._dispatchers.values():
            suspect.consecutive_failures = 0

    def pause(self) -> bool:
        """Choose no more queries. Says whether answers are still to come."""
        self.is_automatic = False
        return any(suspect.pending for suspect in self._dispatchers.values())

    def enqueue_user_query(self, prompt: str, names: Iterable[str]) -> None:
        """Queue one query of the operator's own."""
        suspects = self._get_available_dispatchers(names)
        query = Query(validate_prompt_length(prompt), "typed", decoding=self.case.build_decoding())
        for model in (*(suspect.model for suspect in suspects), *self.candidates.bases):
            model.validate_query(query)
        for suspect in suspects:
            suspect.user_queue.append(query)

    def enqueue_default_queries(self, size: int, names: Iterable[str]) -> None:
        """Queue more queries from the bank."""
        for suspect in self._get_available_dispatchers(names):
            if not (
                queries := self._scheduler.select_default_queries(suspect.list_used_prompts(), size)
            ):
                raise BadInput(f"{suspect.name} has answered every query in the bank.")
            suspect.user_queue.extend(queries)

    def run_iteration(self) -> bool:
        """Send what is due and take in what has come back. False means that nothing is left."""
        working = local_ran = False
        started = time.monotonic()
        for suspect in self._dispatchers.values():
            local = isinstance(suspect.model, LocalModel)
            # Local suspects go one after another, so that each is loaded once.
            if not (local and local_ran) and (queries := self._get_next_queries(suspect)):
                suspect.send_queries(queries)
                local_ran |= local
            working |= bool(suspect.pending)
        refusal_counts = {
            name: len(s.suspect_state.rejected_queries) for name, s in self._dispatchers.items()
        }
        for suspect in wait_for_responses(self._dispatchers.values()):
            if len(suspect.suspect_state.rejected_queries) > refusal_counts[suspect.name]:
                suspect.proposal_queue.clear()  # the rest of the round may have the refused setting
            waiting = suspect.pending or (
                suspect.proposal_queue and self.is_automatic and not suspect.is_unavailable
            )
            self.pipeline.analyse_suspect(suspect.name, update_evidence=not waiting)
        self._query_seconds += time.monotonic() - started
        self.is_automatic &= working
        # Training gets its share of the time, and all of it once there is nothing else to do.
        spare = (
            not self._can_decide
            and self._training_seconds < TRAINING_TIME_FRACTION * self._query_seconds
        )
        if spare or not (working or self.pipeline.jobs):
            started = time.monotonic()
            if self.pipeline.method_runner.run_training_step():
                working = True
                self._analyse_all()
            self._training_seconds += time.monotonic() - started
        working |= self.pipeline.jobs.run_step()
        if not working:
            self._analyse_all(is_last=True)
        return working

    def close(self) -> None:
        for suspect in self._dispatchers.values():
            for future in suspect.pending:
                future.cancel()
        self._factory.close()

    def _analyse_all(self, is_last: bool = False) -> None:
        for name, suspect in self._dispatchers.items():
            self.pipeline.analyse_suspect(
                name, update_evidence=not suspect.pending, is_last=is_last
            )

    def _check_unchanged(self, identities: tuple[ModelIdentity, ...]) -> None:
        """New evidence adds to the old only if every model is the one that it was."""
        prepared = self.state.ready_event
        stored = (
            {i.name: i for i in (*prepared.base_identities, *prepared.reference_identities)}
            if prepared
            else {}
        )
        changed = [
            new.name
            for new in identities
            if (old := stored.get(new.name))
            and (
                old.content_hash != new.content_hash
                or (not old.weights_hash and old.revision not in ("", new.revision))
            )
        ]
        changed += [
            model.name
            for model in filter_local_models(self.suspects)
            if not model.resolve_identity().content_hash.startswith(
                self.state.suspect_states[model.name].served_model
            )
        ]
        if changed:
            raise BadInput(
                f"{', '.join(changed)} has changed since this session began, so new evidence "
                "would not add to the old. Start a new session."
            )

    def _get_available_dispatchers(self, names: Iterable[str]) -> list[QueryDispatcher]:
        if self.case.is_offline:
            raise BadInput("These suspects are only recorded, so they cannot be asked anything.")
        suspects = [
            self._dispatchers[name] for name in names if self.state.get_remaining_budget(name) > 0
        ]
        if not suspects:
            raise BadInput(f"The budget of {self.case.budget} queries is spent.")
        for suspect in suspects:
            if suspect.suspect_state.model_change:
                raise BadInput(f"{suspect.suspect_state.model_change} Start a new session.")
            suspect.consecutive_failures = 0
        return suspects

    def _get_next_queries(self, suspect: QueryDispatcher) -> list[Query]:
        dossier, room, sequencer = suspect.suspect_state, suspect.free_slot_count, self._scheduler
        is_active = (self.is_automatic and not self._is_blocked) or suspect.user_queue
        if not (room and is_active and suspect.advance_capability_probe(self._probe_logprob_count)):
            return []
        if suspect.name in self._unconfirmed_suspects:
            if self._has_remaining_queries(suspect):
                if suspect.pending:
                    return []
                if check := self._advance_resume_check(suspect):
                    return [check]
            elif not suspect.user_queue:
                return []
        early = len(dossier.sent_queries) < self.evidence_runner.auxiliary_exchange_limit
        if not (suspect.user_queue or self._can_decide):
            return self._select_default_queries(suspect, early)[:room]
        if not (suspect.user_queue or suspect.proposal_queue or suspect.pending):
            history = self.pipeline.get_history(suspect.name)
            if not dossier.verdict.is_final:
                suspect.proposal_queue += sequencer.plan_next_round(
                    history, suspect.list_used_prompts(), suspect.accepts_query
                )
            else:
                suspect.proposal_queue += sequencer.probes.propose_repeat(history)
                if early and not dossier.tokenizer:
                    suspect.proposal_queue += sequencer.propose_auxiliary_queries(
                        history, suspect.accepts_query
                    )
        return suspect.pop_queries(room)

    def _select_default_queries(self, suspect: QueryDispatcher, early: bool) -> list[Query]:
        """Return the next queries when only passive methods run. `early` allows auxiliary ones."""
        sequencer, queries, reserved_count = self._scheduler, [], 0
        if early or len(suspect.suspect_state.sent_queries) < MAX_QUERIES_BEFORE_REPEAT:
            history = self.pipeline.get_history(suspect.name)
            queries = (
                sequencer.propose_auxiliary_queries(history, suspect.accepts_query) if early else []
            )
            pending = (intent.query for intent in suspect.pending.values())
            if queries or any(map(sequencer.is_auxiliary_query, pending)):
                reserved_count = RESERVED_AUXILIARY_QUERIES
            queries += sequencer.probes.propose_repeat(history)
            if suspect.pending or not any(query.is_passive for query in history.sent):
                reserved_count += sequencer.probes.count_reserved_queries(history)
        free_count = self.state.get_remaining_budget(suspect.name) - len(queries) - reserved_count
        return [
            *queries,
            *sequencer.select_default_queries(
                suspect.list_used_prompts(), min(suspect.free_slot_count, free_count)
            ),
        ]

    def _has_remaining_queries(self, suspect: QueryDispatcher) -> bool:
        return not suspect.suspect_state.verdict.is_final and bool(
            self._can_decide
            or self._scheduler.select_default_queries(suspect.list_used_prompts(), 1)
        )

    def _advance_resume_check(self, suspect: QueryDispatcher) -> Query | None:
        """Return the check to send first, or None once `suspect` is confirmed or restarted."""
        dossier, history = suspect.suspect_state, self.pipeline.get_history(suspect.name)
        is_sampled = self._scheduler.probes.is_sampled(history.route)
        if reference := continuity.select_reference_answer(dossier, history, is_sampled):
            last = dossier.exchanges[-1]
            if last.number <= self._resume_number or last.query.source != continuity.RESUME_SOURCE:
                return continuity.build_resume_check(reference)
            must_restart = not continuity.is_same_model(reference.response, last.response)
        else:
            must_restart = any(
                kind.uses_query(answer.query)
                for kind in self.evidence_runner.decisive_tests
                for answer in history.answers
            )
        if must_restart:
            self._emit(Progress(f"{suspect.name}: {continuity.RESTART_NOTICE}"))
            self.pipeline.restart_evidence(suspect.name)
        self._unconfirmed_suspects.remove(suspect.name)
        return None

    def _record_events(self, *events: Event) -> None:
        if events:
            self._event_store.append(*events)
        for event in events:
            self.state.apply_event(event)
            self._emit(event)


def _get_user_name() -> str:
    with suppress(OSError):
        return getpass.getuser()
    return ""

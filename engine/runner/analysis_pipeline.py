"""All that is derived from a session's exchanges: scores, verdicts, attributions and audits."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from voirdire.engine.analysis.attributions import get_exchange
from voirdire.engine.analysis.ranking import Ranker
from voirdire.engine.analysis.state import CaseState, SuspectState
from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.core.events import (
    Event,
    EvidenceEvent,
    Exchange,
    Progress,
    RestartEvent,
    VerdictEvent,
)
from voirdire.engine.decision.decision_rule import (
    MIN_E_VALUE_RATIO,
    build_ranking_verdict,
    decide_verdict,
)
from voirdire.engine.evidence.protocol import History
from voirdire.engine.models.local.model import filter_local_models
from voirdire.engine.models.protocol import Model
from voirdire.engine.records import ExplainRequest, Query, Verdict
from voirdire.engine.runner.continuity import RESTART_NOTICE, CurrentResponseFilter
from voirdire.engine.runner.evidence_runner import EvidenceRunner, build_history
from voirdire.engine.runner.job_queue import JobQueue
from voirdire.engine.runner.method_runner import MethodRunner


class AnalysisPipeline:
    """`record` stores events and applies them to the state; `emit` only shows one.

    `first_numbers` has the first exchange number that counts for each restarted suspect.
    """

    def __init__(
        self,
        state: CaseState,
        lineup: CandidateSet,
        weigher: EvidenceRunner,
        suspects: Sequence[Model],
        record: Callable[..., None],
        emit: Callable[[Event | Progress], None],
        first_numbers: Mapping[str, int],
    ) -> None:
        self._state, self._candidates, self._evidence_runner, self._suspects = (
            state,
            lineup,
            weigher,
            suspects,
        )
        self._record, self._emit = record, emit
        self.method_runner = MethodRunner(lineup, emit)
        self.jobs = JobQueue(record, emit)
        self._response_filters = {
            name: CurrentResponseFilter(dossier, first_numbers.get(name, 0))
            for name, dossier in state.suspect_states.items()
        }
        # The suspects whose stored token contributions come from fits before the latest.
        self._has_stale_contributions = {
            name
            for name, d in state.suspect_states.items()
            if d.evidence_events and not d.verdict.is_final
        }
        self._rankers: dict[str, Ranker] = {}
        self._paired_counts = dict.fromkeys(state.suspect_states, 0)

    def analyse_suspect(
        self,
        suspect: str,
        update_evidence: bool = True,
        is_last: bool = False,
        update_scores: bool = True,
    ) -> None:
        """Catch up with the suspect's answers. Until the `last` time, slow methods may wait."""
        dossier, answers = self._state.suspect_states[suspect], self._response_filters[suspect]
        if answers.process_new_exchanges() or suspect not in self._rankers:
            self._record(*self.method_runner.invalidate_stale_scores(suspect, dossier, answers))
            self._rankers[suspect] = Ranker(self._state, suspect, answers)
        is_final = (
            suspect in self._has_stale_contributions
            and self._state.get_remaining_budget(suspect) <= 0
        )
        if update_evidence and any(self._evidence_runner.iter_pending_tests(dossier, is_final)):
            self._update_evidence(suspect, dossier, is_final)
        if update_scores:
            if self.method_runner.methods or not self._state.case.is_offline:
                self._record_base_responses(dossier, self._paired_counts[suspect])
            self._paired_counts[suspect] = len(dossier.exchanges)
            for events in self.method_runner.score_new_responses(
                suspect, dossier, answers, is_last or self._can_run_bases()
            ):
                self._record(*events)
        elif not dossier.evidence_events:
            return
        if (verdict := self._compute_verdict(suspect, dossier, update_evidence)) != dossier.verdict:
            self._record(VerdictEvent(suspect, verdict))

    def recompute_findings(self, suspect: str) -> None:
        """Weigh `suspect`'s responses again, although none is new."""
        self._response_filters[suspect].process_new_exchanges()
        self._rankers.pop(suspect, None)
        self._update_evidence(suspect, self._state.suspect_states[suspect], force=True)

    def restart_evidence(self, suspect: str) -> None:
        """Exclude all of `suspect`'s responses so far from its findings and scores."""
        first_number = self._state.last_number + 1
        self._record(RestartEvent(suspect, first_number))
        self._response_filters[suspect] = CurrentResponseFilter(
            self._state.suspect_states[suspect], first_number
        )
        self.recompute_findings(suspect)
        self.analyse_suspect(suspect)

    def get_history(self, suspect: str) -> History:
        return build_history(
            self._state, suspect, self._response_filters[suspect], self._candidates
        )

    def schedule_attributions(self, requests: Iterable[ExplainRequest]) -> None:
        """Work out these attributions between queries, and drop any job asked for before."""
        self.jobs.replace_jobs(
            self.method_runner.iter_attribution_events(
                r, self._response_filters[r.suspect].build_sample(get_exchange(self._state, r))
            )
            for r in requests
            if r not in self._state.attributions
        )

    def schedule_faithfulness(self, method: str) -> None:
        """Likewise, for the explainers' faithfulness on a classifier."""
        self.jobs.replace_jobs(
            []
            if method in self._state.faithfulness_events
            else [self.method_runner.iter_faithfulness_events(method)]
        )

    def _update_evidence(self, suspect: str, dossier: SuspectState, force: bool) -> None:
        for weighed in self._evidence_runner.evaluate_pending_tests(
            suspect, dossier, self.get_history(suspect), force
        ):
            scores = list(self._evidence_runner.build_score_events(weighed, dossier))
            if previous := dossier.evidence_events.get(weighed.method):
                all_weighed = dossier.evidence_events | {weighed.method: weighed}
                # A new fit moves every token's part a little. All are stored again only at the end.
                if force or self._decide_from_evidence(suspect, all_weighed).is_final:
                    empty_row = ((),) * len(weighed.findings)
                    parts = (
                        dict.fromkeys(previous.token_contributions, empty_row)
                        | weighed.token_contributions
                    )
                    self._has_stale_contributions.discard(suspect)
                else:
                    parts = {
                        n: row
                        for n, row in weighed.token_contributions.items()
                        if n not in previous.token_contributions
                    }
                    self._has_stale_contributions.add(suspect)
                weighed = replace(weighed, token_contributions=parts)
            self._record(weighed, *scores)

    def _compute_verdict(self, suspect: str, dossier: SuspectState, weighed: bool) -> Verdict:
        """`weighed` says that the evidence has seen every answer."""
        verdict = dossier.verdict
        if dossier.last_error and not dossier.exchanges:
            return replace(verdict, reason=f"No request succeeded: {dossier.last_error}")
        if not dossier.exchanges or (dossier.evidence_events and not weighed):
            return verdict
        verdict = self._decide_from_evidence(suspect, dossier.evidence_events)
        if dossier.model_change:
            reason = f"{dossier.model_change} No verdict can span two models: start a new session."
            return Verdict("inconclusive", reason, verdict.ranking, is_final=True, is_tied=True)
        if dossier.last_error and not verdict.is_final:
            return replace(
                verdict, reason=f"{verdict.reason} The last request failed: {dossier.last_error}"
            )
        return verdict if weighed else replace(verdict, is_final=False)

    def _decide_from_evidence(self, suspect: str, weighed: dict[str, EvidenceEvent]) -> Verdict:
        state, kinds = self._state, len(self._evidence_runner.decisive_tests)
        dossier, passive = state.suspect_states[suspect], self._rankers[suspect].compute_ranking()
        last = state.get_remaining_budget(suspect) <= 0 or state.case.is_offline
        if weighed and kinds:
            ending = (
                "The log can show no more." if state.case.is_offline else "The budget is spent."
            )
            verdict = decide_verdict(list(weighed.values()), passive, kinds, ending * last)
            # Short of a clear lead, all that recorded bases show ranks better than their phrasing.
            unclear = verdict.outcome == "inconclusive" and verdict.e_value < MIN_E_VALUE_RATIO
            if (
                unclear
                and all(b.is_offline for b in state.case.bases)
                and not verdict.bootstrap_win_rates
            ):
                ranked = build_ranking_verdict(passive, verdict.reason, last)
                verdict = replace(ranked, e_value=verdict.e_value, family=verdict.family)
        else:
            verdict = build_ranking_verdict(passive, self._explain_missing_findings(), last)
        sentences = [verdict.reason]
        favoured_bases = {*weighed.preferred_bases for weighed in dossier.auxiliary_events.values()}
        if verdict.bootstrap_win_rates and 0 < len(favoured_bases) < len(state.bases):
            sentences.append(
                "Bases with the suspect's tokenizer rank first, whatever their scores."
            )
        if self._response_filters[suspect].first_number:
            sentences.append(RESTART_NOTICE)
        tokenizer = verdict.tokenizer or dossier.tokenizer
        return replace(verdict, reason=" ".join(sentences), tokenizer=tokenizer)

    def _explain_missing_findings(self) -> str:
        if self._evidence_runner.can_decide():
            return "No evidence has been weighed yet."
        return (
            " ".join(self._evidence_runner.list_match_blockers())
            or self._evidence_runner.unavailable_reason
        )

    def _record_base_responses(self, dossier: SuspectState, start: int) -> None:
        known, lineup = self._state.base_responses, self._candidates
        asked = (exchange.query for exchange in dossier.exchanges[start:])
        fresh = {
            query.text: Query(query.prompt, query.kind, query.source, context=query.context)
            for query in asked
            if query.is_passive
            and len(known.get(query.text, ())) < len(lineup.bases)
            and lineup.has_all_responses(query.text)
        }
        missing = [
            (base.name, query, response)
            for query, row in zip(fresh.values(), lineup.responses(list(fresh)), strict=True)
            for base, response in zip(lineup.bases, row, strict=True)
            if base.name not in known.get(query.text, ())
        ]
        numbered = enumerate(missing, self._state.last_number + 1)
        self._record(*(Exchange(n, b, "base", q, r, lineup.decoding) for n, (b, q, r) in numbered))

    def _can_run_bases(self) -> bool:
        """Whether the bases can run now without holding up the questions."""
        bases = filter_local_models(self._candidates.bases)
        if not self.method_runner.runs_bases:
            return False
        suspect = max(
            (model.size_bytes for model in filter_local_models(self._suspects)), default=0
        )
        return (
            not bases
            or sum(b.size_bytes for b in bases) + suspect
            <= self._candidates.model_cache.budget_bytes
        )

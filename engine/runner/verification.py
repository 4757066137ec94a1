"""Recompute a session's results from its exchanges, and compare them with the stored ones.

No suspect is contacted. The caller decides whether served bases may be.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from msgspec.structs import replace

from voirdire.engine.analysis.state import CaseState, SuspectState
from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.candidates.lineage import find_catalogue_entry
from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.schema import Case, ModelConfig, is_evidence
from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.events import (
    CandidatesReadyEvent,
    Event,
    EvidenceEvent,
    Progress,
    ProgressCallback,
    ScoreEvent,
    ScoresInvalidatedEvent,
    TrafficEvent,
    find_first_numbers,
)
from voirdire.engine.core.registry import EVIDENCE_TYPES, METHODS
from voirdire.engine.models.catalogue.entries import lookup_model
from voirdire.engine.models.factory import ModelFactory
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.records import ModelIdentity
from voirdire.engine.runner.analysis_pipeline import AnalysisPipeline
from voirdire.engine.runner.differences import find_differences, is_token_distance_small
from voirdire.engine.runner.evidence_runner import EvidenceRunner
from voirdire.engine.runner.preflight import run_preflight


@dataclass
class VerificationResult:
    """The result of `verify_session`. It is a success only if both lists are empty.

    Attributes:
        state: The recomputed session, or None if nothing could be recomputed.
        differences: A sentence for each stored value that is contradicted.
        unverifiable: A sentence for each part that could be neither confirmed nor contradicted.
    """

    state: CaseState | None = None
    differences: list[str] = field(default_factory=list)
    unverifiable: list[str] = field(default_factory=list)


def is_recomputable(method: str) -> bool:
    """A method that trains depends on query files and a seed, which a session file omits."""
    return is_evidence(method) or (method in METHODS and not METHODS.load(method).needs_training)


def verify_session(
    case: Case, events: Sequence[Event], access: Credentials, report: ProgressCallback
) -> VerificationResult:
    stored, result = CaseState(case, events), VerificationResult()
    if not (stored.ready_event and any(column.is_decisive for column in stored.method_infos)):
        return VerificationResult(
            unverifiable=["The session has no evidence that can decide a verdict."]
        )
    if missing := [
        c.method for c in stored.method_infos if c.is_decisive and c.method not in EVIDENCE_TYPES
    ]:
        return VerificationResult(
            unverifiable=[f"This voirdire does not have {', '.join(missing)}."]
        )
    runnable_case = replace(
        case,
        suspects=tuple(replace(entry, key_env="") for entry in case.suspects),
        methods=tuple(filter(is_recomputable, case.methods)),
        query_files=(),
        query_sample_size=None,
        transcript="",
        device="auto",
    )
    try:
        with closing(ModelFactory(ModelCache(precision=case.precision), access, report)) as factory:
            lineup = CandidateSet(
                runnable_case, factory, stored.get_transcript_data()[0], stored.base_responses
            )
            _Verifier(stored, stored.ready_event, lineup, result).compare_session(events)
    except VoirdireError as error:
        result.unverifiable.append(str(error))
    return result


@dataclass
class _Verifier:
    stored_state: CaseState
    ready_event: CandidatesReadyEvent
    candidates: CandidateSet
    result: VerificationResult

    def compare_session(self, events: Sequence[Event]) -> None:
        weigher = EvidenceRunner(self.candidates)
        for line in run_preflight(self.candidates, weigher).lines[1:]:
            self.candidates.factory.report(Progress(line))
        bases = [base.resolve_identity() for base in self.candidates.bases]
        if not self._compare_identities("bases", self.ready_event.base_identities, bases):
            return
        preparations = [kind.prepare() for kind in weigher.decisive_tests]
        is_current = self._check_versions(events, weigher)
        references = [*preparation.fillers for preparation in preparations]
        if is_current and not self._compare_references(references):
            return
        self.result.unverifiable += _find_misleading_names(self.candidates.case)
        self.result.state = state = self._recompute_state(events, weigher)
        notes = tuple(*preparation.notes for preparation in preparations)
        state.ready_event = replace(
            self.ready_event,
            base_identities=tuple(bases),
            reference_identities=tuple(references),
            notes=notes,
            warnings=weigher.list_match_blockers(),
        )
        if not is_current:
            return
        self._compare_values("notes", self.ready_event.notes, notes)
        self._compare_values("warnings", self.ready_event.warnings, weigher.list_match_blockers())
        self._compare_values(
            "methods", _describe_methods(self.stored_state), _describe_methods(state)
        )
        for name, dossier in state.suspect_states.items():
            self._compare_suspect_states(name, self.stored_state.suspect_states[name], dossier)

    def _check_versions(self, events: Sequence[Event], weigher: EvidenceRunner) -> bool:
        """Return whether each stored result comes from the installed version of its method."""
        installed = {kind.name: kind.version for kind in weigher.decisive_tests} | {
            name: METHODS.load(name).version
            for name in self.candidates.case.methods
            if not is_evidence(name)
        }
        versions = {
            e.method: e.version for e in events if isinstance(e, EvidenceEvent | ScoreEvent)
        }
        outdated = [
            f"Its figures come from version {version} of {name}, and this voirdire has version "
            f"{installed[name]}."
            for name, version in versions.items()
            if installed.get(name, version) != version
        ]
        self.result.unverifiable += outdated
        return not outdated

    def _compare_references(self, references: Sequence[ModelIdentity]) -> bool:
        stored, case = self.ready_event.reference_identities, self.candidates.case
        unshared = {i.name for i in stored} ^ {i.name for i in references}
        is_default = case.use_default_references and unshared.isdisjoint(
            e.label for e in case.references
        )
        if unshared and is_default and all(map(lookup_model, unshared)):
            self.result.unverifiable.append(
                "The default reference models that can be fetched here are not the session's: "
                f"only one side has {', '.join(sorted(unshared))}."
            )
            return False
        return self._compare_identities("fillers", stored, references)

    def _compare_identities(
        self, location: str, stored: Sequence[ModelIdentity], local: Sequence[ModelIdentity]
    ) -> bool:
        """Return whether the models here have the stored names and hashes."""
        old_fields, new_fields = ([replace(i, revision="") for i in own] for own in (stored, local))
        if differences := list(find_differences(location, old_fields, new_fields)):
            self.result.differences += differences
            return False
        for old, new in zip(stored, local, strict=True):
            if old.revision != new.revision:
                # A later commit on the Hub may change only files that are not hashed.
                is_later_commit = old.weights_hash and old.revision and new.revision
                (self.result.unverifiable if is_later_commit else self.result.differences).append(
                    f"{old.name} is stored with revision {old.revision!r}, but has revision "
                    f"{new.revision!r} here. Its hashes are the same."
                )
        return True

    def _recompute_state(self, events: Sequence[Event], weigher: EvidenceRunner) -> CaseState:
        """Replay the exchanges, weighing each suspect where the session last did."""
        state = CaseState(self.candidates.case)

        def apply_events(*derived_events: Event) -> None:
            for event in derived_events:
                state.apply_event(event)

        analyst = AnalysisPipeline(
            state,
            self.candidates,
            weigher,
            [],
            apply_events,
            lambda _: None,
            find_first_numbers(events),
        )
        columns = {
            c.method: c for c in (*weigher.method_infos, *analyst.method_runner.method_infos)
        }
        copied = {
            c.method: c for c in self.stored_state.passive_methods if not is_recomputable(c.method)
        }
        order = {
            column.method: index for index, column in enumerate(self.stored_state.method_infos)
        }
        state.method_infos = tuple(
            sorted((copied | columns).values(), key=lambda column: order.get(column.method, 0))
        )
        # Findings depend on the budget that remained, which later fixed queries reduce.
        last_indexes = {
            event.suspect: index
            for index, event in enumerate(events)
            if isinstance(event, EvidenceEvent) and event.findings
        }
        for index, event in enumerate(events):
            if isinstance(event, TrafficEvent) or (
                isinstance(event, ScoreEvent | ScoresInvalidatedEvent) and event.method in copied
            ):
                apply_events(event)
            elif isinstance(event, EvidenceEvent) and last_indexes.get(event.suspect) == index:
                analyst.recompute_findings(event.suspect)
        for suspect in state.suspect_states:
            analyst.analyse_suspect(suspect, is_last=True)
        return state

    def _compare_suspect_states(
        self, name: str, stored: SuspectState, recomputed: SuspectState
    ) -> None:
        verdict = stored.verdict
        if verdict.outcome == "inconclusive" and not verdict.is_final:
            self.result.unverifiable.append(f"The interrogation of {name} is unfinished.")
            return
        if verdict.tokenizer and not recomputed.verdict.tokenizer:
            self.result.unverifiable.append(
                f"The tokenizer of {name} is stored as {verdict.tokenizer}, which the tokenizer "
                "files on this machine do not confirm."
            )
        # A machine with more tokenizer files may identify one that the session did not.
        tokenizer = recomputed.verdict.tokenizer and verdict.tokenizer
        self._compare_values(
            f"{name}: verdict",
            replace(verdict, tokenizer=tokenizer),
            replace(recomputed.verdict, tokenizer=tokenizer and recomputed.verdict.tokenizer),
        )
        old_findings, new_findings = (
            {
                method: replace(weighed, token_contributions={})
                for method, weighed in dossier.evidence_events.items()
            }
            for dossier in (stored, recomputed)
        )
        self._compare_values(f"{name}: findings", old_findings, new_findings)
        for method in self.candidates.case.methods:
            old_scores, new_scores = stored.score_events[method], recomputed.score_events[method]
            if is_evidence(method):
                self._compare_values(
                    f"{name}: {method} scores",
                    [
                        (scored.aggregate_scores, scored.predicted_base)
                        for scored in old_scores[-1:]
                    ],
                    [
                        (scored.aggregate_scores, scored.predicted_base)
                        for scored in new_scores[-1:]
                    ],
                )
                old_tokens, new_tokens = (
                    _map_contributions(d, method) for d in (stored, recomputed)
                )
            else:
                # A session can end before a slow method has scored every response.
                new_scores = new_scores[: len(old_scores)]
                self._compare_values(
                    f"{name}: {method} scores",
                    [replace(scored, token_logprobs=()) for scored in old_scores],
                    [replace(scored, token_logprobs=()) for scored in new_scores],
                )
                old_tokens, new_tokens = _map_logprobs(old_scores), _map_logprobs(new_scores)
            if not is_token_distance_small(old_tokens, new_tokens):
                self.result.differences.append(
                    f"{name}: the token values of {method} are not those that are recomputed."
                )

    def _compare_values(self, location: str, stored: object, recomputed: object) -> None:
        self.result.differences += find_differences(location, stored, recomputed)


def _describe_methods(state: CaseState) -> dict[str, Any]:
    return {
        column.method: replace(
            column, unavailable_reason=column.unavailable_reason if column.is_decisive else ""
        )
        for column in state.method_infos
    }


def _map_contributions(dossier: SuspectState, method: str) -> dict[Hashable, float]:
    parts = (
        dossier.evidence_events[method].token_contributions
        if method in dossier.evidence_events
        else {}
    )
    return {
        (number, base_index, start, end): value
        for number, row in parts.items()
        for base_index, tokens in enumerate(row)
        for start, end, value in tokens
    }


def _map_logprobs(scores: Sequence[ScoreEvent]) -> dict[Hashable, float]:
    return {
        (scored.number, base_index, start, end): logprob
        for scored in scores
        for base_index, tokens in enumerate(scored.token_logprobs)
        for start, end, logprob, _ in tokens
    }


def _find_misleading_names(case: Case) -> Iterator[str]:
    """Yield a sentence for each model that is labelled as a catalogued model that it is not."""
    for entry in (*case.bases, *case.references):
        named = lookup_model(entry.label)
        if named and named != find_catalogue_entry(entry) and not _is_labelled_by_path(entry):
            yield f"The name {entry.label} stands for {entry.model}, and not for {named.id}."


def _is_labelled_by_path(entry: ModelConfig) -> bool:
    return entry.is_offline or (
        "/" not in entry.label and PurePath(entry.model).name == entry.label
    )

"""The state of an interrogation, folded from its events: the same live, resumed and replayed."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from msgspec import structs

from voirdire.engine.case.schema import Case
from voirdire.engine.core.events import (
    AttributionEvent,
    CandidatesReadyEvent,
    CapabilitiesEvent,
    Event,
    EvidenceEvent,
    Exchange,
    FaithfulnessEvent,
    MethodInfo,
    PinEvent,
    QuerySentEvent,
    RequestFailedEvent,
    ScoreEvent,
    ScoresInvalidatedEvent,
    VerdictEvent,
)
from voirdire.engine.core.registry import EVIDENCE_TYPES
from voirdire.engine.records import (
    Attribution,
    EndpointCapabilities,
    ExplainRequest,
    Query,
    Verdict,
)


@dataclass
class SuspectState:
    """Everything known about one suspect."""

    verdict: Verdict
    # By number. A query whose outcome is unknown, or that is in `abandoned_queries`, stays here. So
    # it counts against the budget, and is not drawn again.
    sent_queries: dict[int, Query] = field(default_factory=dict)
    billed_failure_count: int = 0
    exchanges: list[Exchange] = field(default_factory=list)
    score_events: defaultdict[str, list[ScoreEvent]] = field(
        default_factory=lambda: defaultdict(list)
    )
    capabilities: EndpointCapabilities | None = None
    last_error: str = ""
    token_count: int = 0
    # The latest word of each kind of evidence, with the token parts of all the earlier ones.
    evidence_events: dict[str, EvidenceEvent] = field(default_factory=dict)
    # Likewise, of the kinds that decide nothing.
    auxiliary_events: dict[str, EvidenceEvent] = field(default_factory=dict)
    # What its replies call the model, and how that has changed, if it has.
    served_model: str = ""
    model_change: str = ""
    rejected_queries: tuple[Query, ...] = ()
    # The queries that may have been billed, brought no response, and may be the cause of that.
    abandoned_queries: tuple[Query, ...] = ()

    @property
    def budget_used(self) -> int:
        return max(len(self.sent_queries), len(self.exchanges)) + self.billed_failure_count

    @property
    def tokenizer(self) -> str | None:
        return next((w.tokenizer for w in self.auxiliary_events.values() if w.tokenizer), None)

    def find_contributing_method(self, number: int) -> str:
        """The kind of evidence in which this exchange's tokens have a part, if any."""
        return next(
            (
                kind
                for kind, w in self.evidence_events.items()
                if str(number) in w.token_contributions
            ),
            "",
        )

    def get_latest_score(self, method: str) -> ScoreEvent | None:
        return self.score_events[method][-1] if self.score_events[method] else None


class CaseState:
    def __init__(self, case: Case, events: Iterable[Event] = ()) -> None:
        self.case = case
        self.bases = tuple(base.label for base in case.bases)
        unasked = Verdict("inconclusive", "No query has been answered yet.", self.bases)
        self.suspect_states = {suspect.label: SuspectState(unasked) for suspect in case.suspects}
        # Which kinds of evidence apply is not known until the lineup is prepared.
        later = (name for name in case.methods[1:] if name not in EVIDENCE_TYPES.built_in)
        self.method_infos = tuple(
            MethodInfo(name, is_decisive=name in EVIDENCE_TYPES.built_in)
            for name in (*case.methods[:1], *later)
        )
        self.ready_event: CandidatesReadyEvent | None = None
        self.base_responses: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self.attributions: dict[ExplainRequest, Attribution] = {}
        self.pinned_requests: tuple[ExplainRequest, ...] = ()
        self.faithfulness_events: dict[str, FaithfulnessEvent] = {}
        self.last_number = 0
        for event in events:
            self.apply_event(event)

    def apply_event(self, event: Event) -> None:
        if isinstance(event, QuerySentEvent | Exchange):
            self.last_number = max(self.last_number, event.number)
        match event:
            case CandidatesReadyEvent():
                self.ready_event, self.method_infos = event, event.method_infos
            case QuerySentEvent():
                self.suspect_states[event.suspect].sent_queries[event.number] = event.query
            case Exchange(role="base"):
                self.base_responses[event.query.text][event.model] = event.response.text
            case Exchange():
                dossier = self.suspect_states[event.model]
                dossier.exchanges.append(event)
                dossier.token_count += event.response.tokens
                dossier.last_error = ""
                dossier.served_model = dossier.served_model or event.response.model
                dossier.model_change = dossier.model_change or event.response.describe_model_change(
                    dossier.served_model
                )
            case RequestFailedEvent():
                dossier = self.suspect_states[event.suspect]
                dossier.last_error = event.message
                if event.may_be_billed and event.is_rejected:
                    dossier.abandoned_queries += (dossier.sent_queries[event.number],)
                else:
                    dossier.billed_failure_count += event.may_be_billed
                    query = dossier.sent_queries.pop(event.number)
                    dossier.rejected_queries += (query,) * event.is_rejected
            case CapabilitiesEvent():
                self.suspect_states[event.suspect].capabilities = event.capabilities
            case ScoreEvent():
                self.suspect_states[event.suspect].score_events[event.method].append(event)
            case ScoresInvalidatedEvent():
                self.suspect_states[event.suspect].score_events[event.method] = []
                self.attributions = {
                    request: attribution
                    for request, attribution in self.attributions.items()
                    if (request.suspect, request.method) != (event.suspect, event.method)
                }
            case EvidenceEvent(findings=()):
                self.suspect_states[event.suspect].auxiliary_events[event.method] = event
            case EvidenceEvent():
                weighed = self.suspect_states[event.suspect].evidence_events
                earlier = (
                    weighed[event.method].token_contributions if event.method in weighed else {}
                )
                weighed[event.method] = structs.replace(
                    event, token_contributions=earlier | event.token_contributions
                )
            case VerdictEvent():
                self.suspect_states[event.suspect].verdict = event.verdict
            case AttributionEvent():
                self.attributions[event.request] = event.attribution
            case PinEvent(request, pinned):
                self.pinned_requests = (
                    *(r for r in self.pinned_requests if r != request),
                    *[request] * pinned,
                )
            case FaithfulnessEvent():
                self.faithfulness_events[event.method] = event

    def copy(self) -> CaseState:
        """A copy. It shares the bases' responses, which never change."""
        state = copy.copy(self)
        state.attributions, state.faithfulness_events = (
            dict(self.attributions),
            dict(self.faithfulness_events),
        )
        state.suspect_states = {
            name: replace(
                dossier,
                sent_queries=dict(dossier.sent_queries),
                evidence_events=dict(dossier.evidence_events),
                auxiliary_events=dict(dossier.auxiliary_events),
                exchanges=list(dossier.exchanges),
                score_events=defaultdict(
                    list, {m: list(rows) for m, rows in dossier.score_events.items()}
                ),
            )
            for name, dossier in self.suspect_states.items()
        }
        return state

    @property
    def passive_methods(self) -> tuple[MethodInfo, ...]:
        return tuple(column for column in self.method_infos if not column.is_decisive)

    def get_transcript_data(self) -> tuple[list[Exchange], dict[str, dict[str, str]]]:
        """A transcript's exchanges with suspects, and each base's response to their prompts."""
        exchanges = [*dossier.exchanges for dossier in self.suspect_states.values()]
        return (exchanges, self.base_responses) if self.case.is_offline else ([], {})

    def get_method_info(self, method: str) -> MethodInfo:
        return next(column for column in self.method_infos if column.method == method)

    def get_remaining_budget(self, suspect: str) -> int:
        """How many more queries the budget allows."""
        return self.case.budget - self.suspect_states[suspect].budget_used

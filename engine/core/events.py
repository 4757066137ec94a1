"""What an interrogation emits. The store appends these; the front ends draw them."""

from collections.abc import Callable, Iterable
from typing import Literal, Protocol

from msgspec import field

from voirdire.engine.records import (
    Attribution,
    Decoding,
    EndpointCapabilities,
    ExplainerTrial,
    ExplainRequest,
    Finding,
    ModelIdentity,
    Query,
    Record,
    Response,
    Verdict,
)


class TaggedRecord(Record, frozen=True, tag_field="event"):
    """An event or a worker message. Each subclass gives its own `tag`, which must never change."""

    @property
    def tag(self) -> str:
        return str(self.__struct_config__.tag)


class MethodInfo(Record, frozen=True):
    """A method as the front ends show it. `unavailable_reason` says why it cannot run.

    `score_range` is the suspicion at an empty and a full bar; without one, the best base fills it.
    One that `is_decisive` is a kind of evidence; the others are passive. Of a long log, one that is
    slow scores at most `sample_size` responses of each suspect.
    """

    method: str = field(name="method")
    description: str = field(name="meaning", default="")
    lower_is_closer: bool = field(name="lower_is_closer", default=False)
    unavailable_reason: str = field(name="unavailable", default="")
    score_range: tuple[float, float] | None = field(name="scale", default=None)
    is_decisive: bool = field(name="decides", default=False)
    sample_size: int = field(name="sample", default=0)


class CandidatesReadyEvent(TaggedRecord, frozen=True, tag="prepared"):
    """The lineup is ready. `query_diversity` is datasets per hundred queries.

    `notes` say what each kind of evidence measures strangers by. `user_name` is a login name.
    """

    base_identities: tuple[ModelIdentity, ...] = field(name="cards")
    method_infos: tuple[MethodInfo, ...] = field(name="columns")
    query_diversity: float = field(name="diversity")
    warnings: tuple[str, ...] = field(name="warnings", default=())
    notes: tuple[str, ...] = field(name="notes", default=())
    reference_identities: tuple[ModelIdentity, ...] = field(name="fillers", default=())
    user_name: str = field(name="operator", default="")


class QuerySentEvent(TaggedRecord, frozen=True, tag="intent"):
    """A query is about to be sent. Its exchange or failure carries the same number."""

    number: int = field(name="number")
    suspect: str = field(name="suspect")
    query: Query = field(name="query")


class Exchange(TaggedRecord, frozen=True, tag="exchange"):
    number: int = field(name="number")
    model: str = field(name="model")
    role: Literal["base", "suspect"] = field(name="role")
    query: Query = field(name="query")
    response: Response = field(name="response")
    decoding: Decoding = field(name="decoding")


class RequestFailedEvent(TaggedRecord, frozen=True, tag="failed"):
    """It is `is_rejected` when the server would take other requests, but not this one."""

    number: int = field(name="number")
    suspect: str = field(name="suspect")
    message: str = field(name="message")
    may_be_billed: bool = field(name="spent")
    is_rejected: bool = field(name="refused", default=False)


class CapabilitiesEvent(TaggedRecord, frozen=True, tag="checked"):
    suspect: str = field(name="suspect")
    capabilities: EndpointCapabilities = field(name="route")


class RestartEvent(TaggedRecord, frozen=True, tag="restarted"):
    """A resumed suspect may be another model: exchanges before `first_number` no longer count."""

    suspect: str = field(name="suspect")
    first_number: int = field(name="first_number")


class ScoreEvent(TaggedRecord, frozen=True, tag="scored"):
    """One method's view of exchange `number`, with a value for each base in lineup order.

    `response_scores` are for this response and `aggregate_scores` for all so far. `token_logprobs`
    holds, for each base, (start, end, log-probability, regret) of each token of the response.
    """

    number: int = field(name="number")
    suspect: str = field(name="suspect")
    method: str = field(name="method")
    version: int = field(name="version")
    response_scores: tuple[float, ...] = field(name="values")
    aggregate_scores: tuple[float, ...] = field(name="scores")
    predicted_base: str | None = field(name="pick")
    token_logprobs: tuple[tuple[tuple[int, int, float, float], ...], ...] = field(
        name="tokens", default=()
    )
    is_tied: bool = field(name="tied", default=False)


class ScoresInvalidatedEvent(TaggedRecord, frozen=True, tag="withdrawn"):
    """A method's scores so far no longer hold. Those that follow take their place."""

    suspect: str = field(name="suspect")
    method: str = field(name="method")


class EvidenceEvent(TaggedRecord, frozen=True, tag="weighed"):
    """What one kind of evidence finds, once so many `exchange_count` of its own are in.

    `token_contributions` has, by an exchange's number and then for each base, the (start, end,
    part) of each token that counts. `invalid_reason` says why the suspect's text cannot be relied
    on. A kind that decides nothing has no `findings`, and may name the bases that it
    `preferred_bases`.
    """

    suspect: str = field(name="suspect")
    method: str = field(name="method")
    version: int = field(name="version")
    exchange_count: int = field(name="exchanges")
    findings: tuple[Finding, ...] = field(name="findings")
    token_contributions: dict[str, tuple[tuple[tuple[int, int, float], ...], ...]] = field(
        name="parts", default_factory=dict
    )
    invalid_reason: str = field(name="doubt", default="")
    tokenizer: str | None = field(name="tokenizer", default=None)
    family: str | None = field(name="family", default=None)
    preferred_bases: tuple[str, ...] = field(name="favours", default=())


class VerdictEvent(TaggedRecord, frozen=True, tag="judged"):
    suspect: str = field(name="suspect")
    verdict: Verdict = field(name="verdict")


class AttributionEvent(TaggedRecord, frozen=True, tag="explained"):
    """Stored once its attribution is final."""

    request: ExplainRequest = field(name="drill")
    version: int = field(name="version")
    attribution: Attribution = field(name="attribution")

    @property
    def is_final(self) -> bool:
        return self.attribution.is_final


class PinEvent(TaggedRecord, frozen=True, tag="pinned"):
    """The operator wants this attribution in the report, or no longer does."""

    request: ExplainRequest = field(name="request")
    is_pinned: bool = field(name="pinned")


class FaithfulnessEvent(TaggedRecord, frozen=True, tag="audited"):
    """The explainers, tried on a method's classifier. Stored once it is final."""

    method: str = field(name="method")
    trials: tuple[ExplainerTrial, ...] = field(name="trials")
    is_final: bool = field(name="final", default=True)


class Progress(TaggedRecord, frozen=True, tag="progress"):
    """Work in hand; never stored. A `total` of 0 means that its size is unknown."""

    task: str
    completed: int = 0
    total: int = 0


# What passed between voirdire and a model, which holds for any lineup.
TrafficEvent = QuerySentEvent | Exchange | RequestFailedEvent | CapabilitiesEvent | RestartEvent
Event = (
    CandidatesReadyEvent
    | TrafficEvent
    | ScoreEvent
    | ScoresInvalidatedEvent
    | EvidenceEvent
    | VerdictEvent
    | AttributionEvent
    | PinEvent
    | FaithfulnessEvent
)
ProgressCallback = Callable[[Progress], None]


def find_first_numbers(events: Iterable[Event]) -> dict[str, int]:
    """Return, for each suspect that was restarted, the first exchange number that counts."""
    return {
        event.suspect: event.first_number for event in events if isinstance(event, RestartEvent)
    }


class EventStore(Protocol):
    """Where events are kept. Once `append` returns, they survive a kill."""

    def append(self, *events: Event) -> None: ...

    def load_events(self) -> list[Event]: ...

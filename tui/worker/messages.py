"""What the console and its worker say to each other, one JSON object to a line."""

from typing import Literal

from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.engine.core.events import Event, Progress, TaggedRecord
from voirdire.engine.records import ExplainRequest
from voirdire.engine.study.schema import Study
from voirdire.sessions.services.candidate_discovery import CandidateSuggestions


class OpenCaseCommand(TaggedRecord, frozen=True, tag="open"):
    """Take up a case, or the stored `session_id`.

    The reply is a CostEstimateReply or an UndeclaredBasesReply.
    """

    case: Case
    credentials: Credentials
    session_id: str = ""


class UndeclaredBasesReply(TaggedRecord, frozen=True, tag="undeclaredbases"):
    """These bases have unknown ancestry. The worker awaits a DeclareParentsCommand."""

    bases: tuple[str, ...]


class DeclareParentsCommand(TaggedRecord, frozen=True, tag="declareparents"):
    """`parents` maps bases' labels to a MODEL or "none", and may omit any.

    The reply is a CostEstimateReply.
    """

    parents: dict[str, str]


class ControlCommand(TaggedRecord, frozen=True, tag="control"):
    action: Literal["start", "pause"]


class UserQueryCommand(TaggedRecord, frozen=True, tag="ask"):
    prompt: str
    suspects: tuple[str, ...]


class QueryBatchCommand(TaggedRecord, frozen=True, tag="askbatch"):
    size: int
    suspects: tuple[str, ...]


class ExplainCommand(TaggedRecord, frozen=True, tag="explain"):
    """Attributions, or the method whose explainers to audit. They replace any still in hand."""

    requests: tuple[ExplainRequest, ...] | str


class OpenStudyCommand(TaggedRecord, frozen=True, tag="openstudy"):
    """The reply is a CostEstimateReply."""

    study: Study


class RunStudyCommand(TaggedRecord, frozen=True, tag="runstudy"):
    """The replies are a CellSavedReply for each cell."""


class CellSavedReply(TaggedRecord, frozen=True, tag="kept"):
    completed_count: int
    cell_count: int


class ProbeEndpointCommand(TaggedRecord, frozen=True, tag="probe"):
    """Run the connection check outside any session. The reply is a Checked or a ErrorReply."""

    entry: ModelConfig
    credentials: Credentials


class CheckCaseCommand(TaggedRecord, frozen=True, tag="check"):
    """Do as `voirdire check` does. The reply is a CostEstimateReply."""

    case: Case
    credentials: Credentials


class DiscoverCandidatesCommand(TaggedRecord, frozen=True, tag="survey"):
    """For a case with no base. The reply is an CandidateSuggestions."""

    case: Case
    credentials: Credentials


class ListModelsCommand(TaggedRecord, frozen=True, tag="listmodels"):
    """The reply is a ModelListReply."""

    entry: ModelConfig
    credentials: Credentials


class ModelListReply(TaggedRecord, frozen=True, tag="listed"):
    names: tuple[str, ...]


class CostEstimateReply(TaggedRecord, frozen=True, tag="quote"):
    """The session that the worker holds, all of its events, and what preparing will cost."""

    session_id: str
    events: list[Event]
    lines: tuple[str, ...]
    needs_confirmation: bool


class IdleReply(TaggedRecord, frozen=True, tag="idle"):
    """The worker has done all that its first `command_count` orders asked."""

    command_count: int


class ErrorReply(TaggedRecord, frozen=True, tag="problem"):
    message: str


Command = (
    OpenCaseCommand
    | DeclareParentsCommand
    | ControlCommand
    | UserQueryCommand
    | QueryBatchCommand
    | ExplainCommand
    | ProbeEndpointCommand
    | CheckCaseCommand
    | DiscoverCandidatesCommand
    | ListModelsCommand
    | OpenStudyCommand
    | RunStudyCommand
)
Reply = (
    Event
    | Progress
    | CostEstimateReply
    | UndeclaredBasesReply
    | CandidateSuggestions
    | IdleReply
    | CellSavedReply
    | ModelListReply
    | ErrorReply
)

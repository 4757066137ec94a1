"""The one protocol behind which local and remote models stand."""

from collections.abc import Sequence
from concurrent.futures import Future
from enum import StrEnum
from typing import NamedTuple, Protocol

from voirdire.engine.records import Decoding, Mode, ModelIdentity, Query, Response

# The most that vLLM lists unless it is told otherwise.
MAX_TOP_LOGPROBS = 20


class Capability(StrEnum):
    GENERATE = "generate text"
    SCORE = "score a continuation"
    WEIGHTS = "expose weights"


class ScoringRequest(NamedTuple):
    """A text to be read, with predictions wanted from character `start` to its end.

    With `required_offsets`, only the predictions at those offsets are needed.
    """

    text: str
    start: int
    required_offsets: frozenset[int] = frozenset()


class TokenPosition(NamedTuple):
    """The point in a text at which a token starts."""

    text: str
    start: int


class TokenLogprob(NamedTuple):
    """The token at text[start:end], and the likeliest tokens there, best first.

    Values are natural log-probabilities.
    """

    start: int
    end: int
    logprob: float
    top_logprobs: dict[str, float]


class Model(Protocol):
    name: str
    max_concurrency: int
    """How many queries are best submitted at once."""

    @property
    def cache_key(self) -> str:
        """Changes with anything that could change what the model gives."""

    @property
    def user_query_mode(self) -> Mode:
        """How a question of the operator's own is put to it."""

    def detect_capabilities(self) -> frozenset[Capability]: ...

    def resolve_identity(self) -> ModelIdentity: ...

    def validate_query(self, query: Query) -> None:
        """Raise BadInput if the model is known to be unable to take this query."""

    def submit(self, queries: Sequence[Query]) -> list[Future[Response]]: ...

    def generate(self, prompts: Sequence[str], decoding: Decoding) -> list[Response]:
        """The raw continuation of each prompt."""

    def score_tokens(self, passages: Sequence[ScoringRequest]) -> list[list[TokenLogprob]]:
        """Needs Ability.SCORE."""

    def close(self) -> None: ...

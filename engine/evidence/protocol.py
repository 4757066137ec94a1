"""The one protocol for kinds of evidence. A kind never sees a suspect's name or weights."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.models.protocol import Model
from voirdire.engine.records import Answer as Answer  # plugins import it from here
from voirdire.engine.records import (
    EndpointCapabilities,
    Finding,
    ModelIdentity,
    Query,
)

# For each base, the (start, end, part) of each token of a response that counts.
TokenContributions = tuple[tuple[tuple[int, int, float], ...], ...]


class History(NamedTuple):
    """One suspect so far. `sent` includes the queries in flight, and `refused` those turned down.

    `remaining` is how many more the budget allows. `first` has the first exchanges, usable or not.
    `seed` is secret, and differs for each session and suspect: draw all prompts from it.
    """

    answers: Sequence[Answer]
    sent: Sequence[Query]
    route: EndpointCapabilities
    remaining: int
    refused: Sequence[Query] = ()
    first: Sequence[Answer] = ()
    seed: int = 0


class Cost(NamedTuple):
    """The models that a kind runs, and about how much each reads for one suspect.

    A suspect usually takes `queries`, and writes as many tokens as each model reads.
    """

    models: Sequence[Model] = ()
    tokens: int = 0
    requests: int = 0
    queries: int = 0


class Preparation(NamedTuple):
    """The other models that findings rest on, and sentences on them for the report."""

    fillers: tuple[ModelIdentity, ...] = ()
    notes: tuple[str, ...] = ()


class Weighing(NamedTuple):
    """A finding for each base, in the lineup's order, and the parts of each answer that counted.

    `doubt` says why the suspect's text cannot be relied on. It rules out `match` and `none`.
    A kind that decides nothing gives no findings, and may name the bases that it `favours`.
    """

    findings: tuple[Finding, ...] = ()
    parts: Mapping[int, TokenContributions] = frozendict()
    doubt: str = ""
    tokenizer: str | None = None
    family: str | None = None
    favours: tuple[str, ...] = ()


class Evidence:
    """A kind of test that can bear on a verdict. `name` is its key in the registry."""

    meaning: ClassVar[str]
    version: ClassVar[int] = 1
    # A kind that does not decide only fills a lower rung of the ladder, from the first exchanges.
    is_decisive: ClassVar[bool] = True
    # The estimate at an empty and at a full bar.
    score_range: ClassVar[tuple[float, float]] = (0.0, 1.0)

    def __init__(self, name: str, lineup: CandidateSet) -> None:
        self.name, self.lineup = name, lineup

    def is_applicable(self) -> bool:
        """Whether this sort of case is one for it. If not, it is left out without a word."""
        return True

    def unavailable(self) -> str:
        """Why it cannot run on this case, if it cannot. No weights are downloaded to tell."""
        return ""

    def obstacles(self) -> Sequence[str]:
        """What stands in the way of a match, and what to do about it, as far as is known yet."""
        return ()

    def can_match(self) -> bool:
        """Whether any base could be matched."""
        return not self.obstacles()

    def can_decide(self) -> bool:
        """Return whether `match` or `none` is reachable. If not, it is sent no query."""
        return self.can_match()

    def list_undeclared_bases(self) -> Sequence[str]:
        """Return the names of the bases that cannot be matched until their `parent` is declared."""
        return ()

    def cost(self) -> Cost:
        return Cost()

    def prepare(self) -> Preparation:
        """Do the work that needs no suspect."""
        return Preparation()

    def propose(self, history: History) -> list[Query]:
        """The queries to send before it weighs again. Their `kind` is its `name`."""
        raise NotImplementedError

    def uses_query(self, query: Query) -> bool:
        """Whether an answer to this query gives it more to weigh."""
        return query.kind == self.name

    def weigh(self, history: History) -> Weighing:
        raise NotImplementedError

"""One suspect's queries: checking its connection, sending, and taking in what comes back."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress

from msgspec.structs import astuple, replace

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.core.errors import BadInput, RequestError, ServerError
from voirdire.engine.core.events import (
    CapabilitiesEvent,
    Exchange,
    QuerySentEvent,
    RequestFailedEvent,
)
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.models.local.model import LocalModel
from voirdire.engine.models.protocol import Model
from voirdire.engine.models.remote import capability_probe
from voirdire.engine.models.remote.client import RemoteResponse
from voirdire.engine.models.remote.model import RemoteModel
from voirdire.engine.records import EndpointCapabilities, Query, Response

# One failure may be the query's fault. Three in a row are the server's.
MAX_CONSECUTIVE_FAILURES = 3
MAX_ATTEMPTS_PER_QUERY = 2
# Some servers fail on a share of what they generate, so it takes more of those to show an outage.
MAX_CONSECUTIVE_SERVER_ERRORS = 5


class QueryDispatcher:
    """`record` stores events and applies them to the state."""

    def __init__(
        self, model: Model, state: CaseState, lineup: CandidateSet, record: Callable[..., None]
    ) -> None:
        self.model, self.name, self.suspect_state = (
            model,
            model.name,
            state.suspect_states[model.name],
        )
        self._state, self._candidates, self._record = state, lineup, record
        # The operator's own queries, and the rest of the round that the evidence proposed.
        self.user_queue, self.proposal_queue = deque[Query](), deque[Query]()
        self.pending: dict[Future[Response], QuerySentEvent] = {}
        self._failure_counts, self.consecutive_failures = Counter[str](), 0
        # Whether a server error came after the last response, and how many count towards an outage.
        self._is_recovering, self._server_error_count = False, 0
        if isinstance(model, RemoteModel):
            model.restore_capabilities(self.suspect_state.capabilities or EndpointCapabilities())
            if self.suspect_state.exchanges and (
                reply := self.suspect_state.exchanges[0].response.reply
            ):
                model.restore_provider(reply)

    @property
    def is_unavailable(self) -> bool:
        return self.consecutive_failures >= MAX_CONSECUTIVE_FAILURES or bool(
            self.suspect_state.model_change
        )

    @property
    def free_slot_count(self) -> int:
        """How many queries may be sent now. After a server error, which is billed, only one."""
        width = 1 if self._is_recovering else self.model.max_concurrency
        free = min(self._state.get_remaining_budget(self.name), width - len(self.pending))
        return 0 if self.is_unavailable else max(0, free)

    def list_used_prompts(self) -> set[str]:
        """The prompts that must not be chosen again."""
        hopeless = {
            p for p, count in self._failure_counts.items() if count >= MAX_ATTEMPTS_PER_QUERY
        }
        return hopeless | {
            query.text for query in (*self.suspect_state.sent_queries.values(), *self.user_queue)
        }

    def pop_queries(self, max_count: int) -> list[Query]:
        """Remove up to `max_count` queries from `user_queue` or, if it is empty, `proposal_queue`.

        At most one typed query is in flight. Concurrent responses arrive in any order, and the
        console shows the latest exchange, which must be that of the query that was typed last.
        """
        queue, queries = self.user_queue or self.proposal_queue, list[Query]()
        has_typed_query = any(event.query.kind == "typed" for event in self.pending.values())
        while queue and len(queries) < max_count:
            if queue[0].kind == "typed":
                if has_typed_query:
                    break
                has_typed_query = True
            queries.append(queue.popleft())
        return queries

    def accepts_query(self, query: Query) -> bool:
        with suppress(BadInput):
            for model in (self.model, *(self._candidates.bases if query.is_passive else ())):
                model.validate_query(query)
            return True
        return False

    def advance_capability_probe(self, logprobs: int) -> bool:
        """Whether its route is known. If not, the connection check takes its next step."""
        model, dossier = self.model, self.suspect_state
        if isinstance(model, LocalModel) and dossier.capabilities is None:
            self._record(CapabilitiesEvent(self.name, model.endpoint_capabilities))
        if not isinstance(model, RemoteModel) or dossier.capabilities or self.pending:
            return dossier.capabilities is not None
        if self.is_unavailable:
            return False
        try:
            dialect = model.dialect
        except RequestError as failure:
            # The server could not be identified, which is recorded as a failure of the first check.
            intent = QuerySentEvent(
                self._state.last_number + 1, self.name, capability_probe.CAPABILITY_PROBES[0]
            )
            self._record(
                intent,
                RequestFailedEvent(intent.number, self.name, str(failure), may_be_billed=False),
            )
            self.consecutive_failures = MAX_CONSECUTIVE_FAILURES
            return False
        checks = [(e.query, e.response) for e in dossier.exchanges]
        # What a server has turned down once is not asked for again.
        logprobs *= not any(query.decoding.logprobs for query in dossier.rejected_queries)
        closed = any(
            q.mode == "prefill" and not q.decoding.logprobs for q in dossier.rejected_queries
        )
        prefill = not (closed or model.chat_only)
        check = capability_probe.select_next_probe(
            checks, dialect, logprobs, prefill, dossier.abandoned_queries
        )
        if not check:
            model.restore_capabilities(route := model.summarize_probes(checks))
            self._record(CapabilitiesEvent(self.name, route))
        elif self.free_slot_count:
            self.send_queries([check])
        return not check

    def send_queries(self, queries: Iterable[Query]) -> None:
        model, first = self.model, self._state.last_number + 1
        worded = [
            self._finalize_query(q, n)
            for n, q in enumerate(queries, len(self.suspect_state.sent_queries))
        ]
        if isinstance(model, LocalModel):
            # Before the intents, so that a failure spends nothing.
            for query in worded:
                model.validate_query(query)
            model.load_engine()
        intents = [
            QuerySentEvent(first + index, self.name, self._apply_dialect_limits(query))
            for index, query in enumerate(worded)
        ]
        self._record(*intents)
        self.pending.update(zip(model.submit(worded), intents, strict=True))

    def collect_responses(self) -> bool:
        """Commit whatever has arrived, before anything that could fail is done with it."""
        dossier, done = self.suspect_state, [future for future in self.pending if future.done()]
        for future in done:
            number, name, query = astuple(self.pending.pop(future))
            try:
                response, decoding = future.result(), query.decoding
            except RequestError as failure:
                self._record_failure(number, query, failure, bool(self.pending))
            else:
                self.consecutive_failures, self._is_recovering, self._server_error_count = (
                    0,
                    False,
                    0,
                )
                if isinstance(response, RemoteResponse):
                    decoding = response.sent_decoding
                    response = response.to_response()
                if change := response.describe_model_change(dossier.served_model):
                    response = replace(response, withheld=change)
                self._record(Exchange(number, name, "suspect", query, response, decoding))
        return bool(done)

    def _record_failure(self, number: int, query: Query, failure: RequestError, more: bool) -> None:
        """`more` says that others went with it."""
        if isinstance(self.model, RemoteModel) and self.model.try_next_dialect(failure):
            message = f"{failure}; trying another route"
            return self._record(RequestFailedEvent(number, self.name, message, False))
        self._failure_counts[query.text] += 1
        # Queries that went together and failed together are one failure.
        if isinstance(failure, ServerError):
            refused = self._is_recovering = True
            self._server_error_count += not more
            if self._server_error_count >= MAX_CONSECUTIVE_SERVER_ERRORS:
                self.consecutive_failures, self._server_error_count = MAX_CONSECUTIVE_FAILURES, 0
        elif failure.is_server_wide:
            refused, self.consecutive_failures = False, MAX_CONSECUTIVE_FAILURES
        elif failure.may_be_billed:
            refused = self._failure_counts[query.text] >= MAX_ATTEMPTS_PER_QUERY
            self.consecutive_failures += 1
        else:
            refused = True
            self.consecutive_failures += not (query.is_secret and more)
        self._record(
            RequestFailedEvent(number, self.name, str(failure), failure.may_be_billed, refused)
        )

    def _apply_dialect_limits(self, query: Query) -> Query:
        """Return `query` with the decoding that the suspect's dialect is known to be limited to."""
        if not isinstance(self.model, RemoteModel):
            return query
        return replace(query, decoding=self.model.dialect.limit_decoding(query.decoding))

    def _finalize_query(self, query: Query, place: int) -> Query:
        if query.is_passive:
            # The bank has texts to be continued. The operator's own queries are put as they are.
            own = query.kind == "typed" or query.context
            mode = (
                self.model.user_query_mode
                if own
                else (self.suspect_state.capabilities or EndpointCapabilities()).raw_mode
            )
            query = replace(query, mode=mode, decoding=self._candidates.case.build_decoding())
        # Each sample gets a seed of its own, from which the secret one cannot be worked out.
        seed = compute_digest(
            "sampling",
            self._candidates.derive_suspect_seed(self.name),
            query.text,
            place * bool(query.expected),
        )
        return replace(query, decoding=replace(query.decoding, seed=int(seed[:7], 16)))


def wait_for_responses(suspects: Iterable[QueryDispatcher]) -> list[QueryDispatcher]:
    """Wait a moment for an answer. Gives the suspects for which something came."""
    waiting = [suspect for suspect in suspects if suspect.pending]
    wait([*suspect.pending for suspect in waiting], timeout=0.1, return_when=FIRST_COMPLETED)
    return [suspect for suspect in waiting if suspect.collect_responses()]

"""A model behind HTTP. Its requests run on a background event loop, so they can be cancelled."""

import asyncio
import json
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import cache, cached_property, partial
from typing import Any, cast

from msgspec.structs import replace

from voirdire.engine.case.endpoint_url import AUTO_DIALECT, parse_endpoint
from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.errors import RequestError, ServerError, VoirdireError
from voirdire.engine.core.events import Progress, ProgressCallback
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.models.cache import DiskCache
from voirdire.engine.models.dialects.dialect import Dialect, Json, ScoringDialect
from voirdire.engine.models.protocol import Capability, ScoringRequest, TokenLogprob
from voirdire.engine.models.remote import capability_probe
from voirdire.engine.models.remote.client import Client
from voirdire.engine.models.remote.discovery import ServerInfo, discover_server, open_dialect
from voirdire.engine.models.remote.replies import NonJsonResponseError, RequestRejectedError
from voirdire.engine.models.remote.transport import MAX_ATTEMPTS, Transport
from voirdire.engine.records import (
    Decoding,
    EndpointCapabilities,
    Mode,
    ModelIdentity,
    Query,
    Response,
)

# Open-ended, so that different models answer them differently.
IDENTITY_PROMPTS = (
    "The strangest thing about the lighthouse was",
    "My neighbour keeps a",
    "In 1911, the town council voted to",
    "Recipe: take two",
    "She opened the letter and read:",
    "The best name for a grey cat is",
)
# Enough to outlast a stray time-out, and few enough that a dead server is soon reported.
MAX_BASE_ATTEMPTS = 3


@cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _submit_coroutine[Result](work: Coroutine[Any, Any, Result]) -> Future[Result]:
    return asyncio.run_coroutine_threadsafe(work, _get_event_loop())


class RemoteModel:
    """`real` is the entry with its secrets in place."""

    def __init__(
        self, entry: ModelConfig, real: ModelConfig, key: str, report: ProgressCallback
    ) -> None:
        address = parse_endpoint(real.model)
        assert address
        self.name, self.max_concurrency, self.chat_only = (
            entry.label,
            entry.concurrency,
            entry.chat_only,
        )
        self._entry, self._unredacted_entry, self._endpoint, self._report = (
            entry,
            real,
            address,
            report,
        )
        self._transport = Transport(real, address, key, report)
        # The routes that are left to try, the one in use first.
        self._clients: list[Client] = []
        # What the connection check found, and the first reply of the session that is resumed.
        self._probed_capabilities = EndpointCapabilities()
        self._first_reply: Json = None
        if address.dialect != AUTO_DIALECT:
            self._create_clients([address.dialect], address.model_name)
        # What its replies call it, when it serves as a base or a filler.
        self._served_model = ""

    @property
    def dialect(self) -> Dialect:
        return self._client.dialect

    @property
    def user_query_mode(self) -> Mode:
        return "chat" if self.dialect.is_chat else "completion"

    @property
    def cache_key(self) -> str:
        return compute_digest(
            self.resolve_identity().content_hash, self.resolve_identity().revision
        )

    def detect_capabilities(self) -> frozenset[Capability]:
        return frozenset(
            {Capability.GENERATE} | ({Capability.SCORE} if self._supports_scoring else set())
        )

    def resolve_identity(self) -> ModelIdentity:
        return self._identity

    def validate_query(self, query: Query) -> None:
        """Only the server knows its context length."""

    def submit(self, queries: Sequence[Query]) -> list[Future[Response]]:
        """Each result is a RemoteResponse."""
        futures = [
            _submit_coroutine(self._client.send_query(query, self._probed_capabilities))
            for query in queries
        ]
        return cast(list[Future[Response]], futures)

    def generate(self, prompts: Sequence[str], decoding: Decoding) -> list[Response]:
        route = self.endpoint_capabilities
        queries = (
            Query(prompt, "bank", mode=self.user_query_mode, decoding=decoding)
            for prompt in prompts
        )
        return self._gather_results(self._request_response(query, route) for query in queries)

    def score_tokens(self, passages: Sequence[ScoringRequest]) -> list[list[TokenLogprob]]:
        return self._gather_results(map(self._score_request, passages))

    def close(self) -> None:
        _submit_coroutine(self._transport.close())

    def identify_server(self, needs_models: bool = True) -> ServerInfo:
        try:
            return _submit_coroutine(
                discover_server(self._transport, self._unredacted_entry, needs_models)
            ).result()
        except RequestError as failure:
            raise RequestError(f"{self.name}: {failure}", is_server_wide=True) from None

    def summarize_probes(self, asked: capability_probe.ProbeExchanges) -> EndpointCapabilities:
        route = capability_probe.infer_capabilities(asked, self.dialect)
        return replace(route, dialect=self._client.dialect_name, model=self.dialect.name)

    def restore_capabilities(self, route: EndpointCapabilities) -> None:
        """Keep to the route that a session found before."""
        self._probed_capabilities = route
        if route.dialect and not self._clients:
            self._create_clients([route.dialect], route.model)

    def restore_provider(self, first_reply: str) -> None:
        """Keep to the provider that `first_reply`, the JSON stored by a resumed session, names."""
        self._first_reply = json.loads(first_reply)
        for client in self._clients:
            client.dialect.pin_provider(self._first_reply)

    def try_next_dialect(self, failure: RequestError) -> bool:
        """Leave a route that the server turns out not to offer, if there is another."""
        absent = (
            isinstance(failure, RequestRejectedError | NonJsonResponseError)
            and not self._client.has_response
        )
        return absent and len(self._clients) > 1 and bool(self._clients.pop(0))

    @cached_property
    def endpoint_capabilities(self) -> EndpointCapabilities:
        """Run the connection check outside any budget, as for a base."""
        asked: list[tuple[Query, Response]] = []
        prefill = not self.chat_only
        while query := capability_probe.select_next_probe(asked, self.dialect, 0, prefill):
            try:
                asked.append(
                    (
                        query,
                        _submit_coroutine(
                            self._request_response(query, EndpointCapabilities())
                        ).result(),
                    )
                )
            except RequestError as failure:
                if query.mode == "prefill" and not (
                    failure.is_server_wide or failure.may_be_billed
                ):
                    prefill = False
                elif not self.try_next_dialect(failure):
                    raise VoirdireError(f"{self.name}: {failure}") from None
        return self.summarize_probes(asked)

    @property
    def _client(self) -> Client:
        if not self._clients:
            server = self.identify_server(needs_models=not self._endpoint.model_name)
            routes = server.dialects[-1:] if self.chat_only else server.dialects
            self._create_clients(
                routes, self._endpoint.model_name or server.select_model(self._entry)
            )
        return self._clients[0]

    def _create_clients(self, dialects: Sequence[str], model: str) -> None:
        for name in dialects:
            dialect = open_dialect(name, model, self._unredacted_entry, self._transport.root_url)
            dialect.pin_provider(self._first_reply)
            self._clients.append(Client(name, dialect, self._transport))

    @cached_property
    def _identity(self) -> ModelIdentity:
        """A server has no weights to hash, so it is known by its answers to a few queries."""
        answers = [r.text for r in self.generate(IDENTITY_PROMPTS, Decoding(max_tokens=8))]
        entry = self._entry
        where = entry.model, entry.request, entry.text_path, entry.provider
        seen = DiskCache[list[str]](list[str], "known queries", where)
        # One answer may differ, since batching on a server can turn a near-tie.
        same = (
            k
            for k, old in seen.values.items()
            if sum(map(str.__ne__, old, answers, strict=False)) < 2
        )
        if not (fingerprint := next(same, "")):
            fingerprint = compute_digest(where, answers)
            seen.add_values({fingerprint: answers})
        return ModelIdentity(
            self.name, fingerprint, "", self._served_model, int(entry.parameter_count or 0)
        )

    @cached_property
    def _supports_scoring(self) -> bool:
        """Try it, since servers of one dialect differ. Only a firm refusal shows that it cannot."""
        if not isinstance(self.dialect, ScoringDialect):
            return False
        # An unreachable server must fail here, not pass for one that cannot score.
        self.resolve_identity()
        if not isinstance(self.dialect, ScoringDialect):  # the check moved to another route
            return False
        try:
            steps = _submit_coroutine(
                self._score_request(ScoringRequest(IDENTITY_PROMPTS[0], 1))
            ).result()
        except RequestError as failure:
            if failure.is_transient:
                raise VoirdireError(f"{self.name}: {failure}") from None
            return False
        is_aligned = any(step.top_logprobs.keys() - {""} for step in steps)
        if steps and not is_aligned:
            reason = "its server lists tokens without their leading spaces, or unlike the text"
            self._report(Progress(f"{self.name} cannot {Capability.SCORE}: {reason}."))
        return is_aligned

    async def _score_request(self, passage: ScoringRequest) -> list[TokenLogprob]:
        named, steps = await _retry_request(partial(self._client.score_tokens, passage))
        self._require_same_model(named)
        return steps

    async def _request_response(self, query: Query, route: EndpointCapabilities) -> Response:
        response = await _retry_request(partial(self._client.send_query, query, route))
        self._require_same_model(response.model)
        return replace(response.to_response(), reply="")

    def _require_same_model(self, named: str) -> None:
        self._served_model = self._served_model or named
        if change := Response("", model=named).describe_model_change(self._served_model):
            raise VoirdireError(f"{self.name}: {change} Nothing from the second was kept.")

    def _gather_results[Result](self, work: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
        futures = [_submit_coroutine(item) for item in work]
        try:
            while waiting := wait(futures, 1, "FIRST_EXCEPTION").not_done:
                for future in set(futures) - waiting:
                    future.result()
                done = len(futures) - len(waiting)
                self._report(Progress(f"Waiting for {self.name}", done, len(futures)))
            return [future.result() for future in futures]
        except RequestError as failure:
            raise VoirdireError(f"{self.name}: {failure}") from None
        finally:
            for future in futures:
                future.cancel()


async def _retry_request[Result](request: Callable[[], Awaitable[Result]]) -> Result:
    """A base has no budget, so a request whose outcome is unknown can go again."""
    attempt = 0
    while True:
        attempt += 1
        try:
            return await request()
        except RequestError as failure:
            max_attempts = MAX_ATTEMPTS if isinstance(failure, ServerError) else MAX_BASE_ATTEMPTS
            if not failure.may_be_billed or attempt >= max_attempts:
                raise

"""Ask one server, learning as it goes where the route is and which fields it takes."""

from collections.abc import Callable
from typing import NamedTuple

import httpx
import msgspec
from msgspec.structs import asdict, replace

from voirdire.engine.core.errors import RequestError
from voirdire.engine.core.reasoning import ReasoningTracker
from voirdire.engine.core.redaction import REDACTED
from voirdire.engine.core.serialization import encode_json
from voirdire.engine.core.token_alignment import align_logprobs
from voirdire.engine.models.dialects.dialect import Dialect, Json, ScoringDialect
from voirdire.engine.models.protocol import ScoringRequest, TokenLogprob
from voirdire.engine.models.remote.capability_probe import strip_prompt_echo
from voirdire.engine.models.remote.parameter_fallback import (
    LOGPROB_FIELDS,
    TOKEN_LIMIT_FIELDS,
    ParameterFallbacks,
)
from voirdire.engine.models.remote.replies import (
    SHAPE_ERRORS,
    NonJsonResponseError,
    RequestRejectedError,
)
from voirdire.engine.models.remote.transport import Transport
from voirdire.engine.models.remote.urls import list_candidate_urls
from voirdire.engine.records import Decoding, EndpointCapabilities, Query, Response

# They are stored with the response, and would make a reply a hundred times as long.
TOKEN_LIST_KEYS = (*LOGPROB_FIELDS, "logprobsResult", "prompt_logprobs", "tokens", "top_tokens")
# A count of tokens may include a few that the limit does not.
TOKEN_LIMIT_TOLERANCE = 8
# What gateways answer for a path that they do not serve. The first two may also concern the key.
UNKNOWN_PATH_STATUSES = (401, 403, 404, 405, 410, 501)


class RemoteResponse(Response, frozen=True):
    """A response with the settings of its request, which may differ from those of its query."""

    sent_decoding: Decoding = Decoding()

    def to_response(self) -> Response:
        return Response(**{name: getattr(self, name) for name in Response.__struct_fields__})


class _PostResult(NamedTuple):
    """A reply, and the changes that were made to the request that it answers."""

    reply: Json
    fallbacks: ParameterFallbacks


class Client:
    """`name` is the dialect's."""

    def __init__(self, name: str, dialect: Dialect, transport: Transport) -> None:
        self.dialect_name, self.dialect, self._transport = name, dialect, transport
        self.has_response = False
        self._urls, self._fallbacks = (
            list_candidate_urls(transport.root_url, dialect),
            ParameterFallbacks(),
        )
        self._reasoning_tracker = ReasoningTracker()

    async def send_query(self, query: Query, route: EndpointCapabilities) -> RemoteResponse:
        """Send `query`. Reasoning, and the echo that `route` reports, are removed from the text."""
        decoding = self._reasoning_tracker.extend_token_limit(
            self.dialect.limit_decoding(query.decoding)
        )
        body = self.dialect.body(query, decoding)
        reply, refusals = await self._post_request(body)
        # Conversion checks the type of every field that came from the server.
        response = _parse_or_raise(
            reply,
            lambda r: msgspec.convert(msgspec.to_builtins(self.dialect.response(r)), Response),
        )
        if self.dialect.is_chat:
            room = decoding.max_tokens - query.decoding.max_tokens
            response = self._reasoning_tracker.separate_reasoning(response, room)
        if (
            response.completion_tokens > decoding.max_tokens + TOKEN_LIMIT_TOLERANCE
            and TOKEN_LIMIT_FIELDS[1] in body
        ):
            self._fallbacks[TOKEN_LIMIT_FIELDS[1]] = (
                1  # it was ignored, so the older name is used from now on
            )
        # The tokens would spell out a secret that was removed from the text.
        logprobs = () if REDACTED in response.text + response.reasoning else response.logprobs
        response = strip_prompt_echo(query, response, route)
        uncontrolled = {
            *self.dialect.list_uncontrolled(query.decoding),
            *refusals.list_uncontrolled(body),
        }
        response = replace(
            response,
            model=response.model or _get_served_model(reply),
            logprobs=align_logprobs(response.text, logprobs),
            uncontrolled=tuple(sorted(uncontrolled)),
            reply=encode_json(_strip_token_lists(reply)),
        )
        sent_decoding = refusals.adjust_decoding(decoding, body)
        return RemoteResponse(**asdict(response), sent_decoding=sent_decoding)

    async def score_tokens(self, passage: ScoringRequest) -> tuple[str, list[TokenLogprob]]:
        """With what the reply calls its model."""
        dialect = self.dialect
        assert isinstance(dialect, ScoringDialect)
        reply, _ = await self._post_request(dialect.build_scoring_body(passage))
        return _get_served_model(reply), _parse_or_raise(
            reply, lambda r: dialect.parse_token_logprobs(r, passage)
        )

    async def _post_request(self, body: Json) -> _PostResult:
        """Post `body` to each candidate URL until one answers, and keep to that URL."""
        failures: list[RequestError] = []
        for url in self._urls:
            try:
                outcome = await self._post_to_url(url, body)
            except (RequestRejectedError, NonJsonResponseError) as failure:
                if (
                    isinstance(failure, RequestRejectedError)
                    and failure.status not in UNKNOWN_PATH_STATUSES
                ):
                    raise
                failures.append(failure)
            else:
                # What was changed is kept only now: a refusal may have had another cause.
                self._fallbacks |= outcome.fallbacks
                self._urls, self.has_response = [url], True
                self.dialect.pin_provider(outcome.reply)
                return outcome
        raise min(failures, key=_rank_failure)

    async def _post_to_url(self, url: httpx.URL, body: Json) -> _PostResult:
        """A refusal costs nothing, so the request is reworded until it is taken."""
        refusals = ParameterFallbacks(self._fallbacks)
        while True:
            try:
                reply = await self._transport.request_json(
                    url, self.dialect, refusals.rewrite_body(body)
                )
            except RequestRejectedError as failure:
                is_custom = self.dialect.entry.request  # the user's own wording is left as it is
                if is_custom or not refusals.record_rejection(
                    body, failure, allow_guess=not self.has_response
                ):
                    raise
            else:
                return _PostResult(reply, refusals)


def _rank_failure(failure: RequestError) -> int:
    """Rank the failures of several URLs, lowest for the one that says most about the cause."""
    statuses = UNKNOWN_PATH_STATUSES
    return (
        statuses.index(failure.status)
        if isinstance(failure, RequestRejectedError)
        else len(statuses)
    )


def _parse_or_raise[Result](reply: Json, parse: Callable[[Json], Result]) -> Result:
    try:
        return parse(reply)
    except SHAPE_ERRORS:
        message = f"the reply is not in this dialect's form: {encode_json(reply)[:200]}"
        raise RequestError(message, may_be_billed=True) from None


def _get_served_model(reply: Json) -> str:
    named = reply.get("model") if isinstance(reply, dict) else None
    return named[:200] if isinstance(named, str) else ""


def _strip_token_lists(value: Json) -> Json:
    if isinstance(value, dict):
        return {
            key: _strip_token_lists(item)
            for key, item in value.items()
            if key not in TOKEN_LIST_KEYS or isinstance(item, int)
        }
    return list(map(_strip_token_lists, value)) if isinstance(value, list) else value

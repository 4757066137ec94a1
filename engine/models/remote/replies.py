"""Turn an HTTP response into JSON without secrets, or into the failure that it stands for."""

import email.utils
import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress

import httpx
lazy import httpx2

from voirdire.engine.core.errors import RequestError, ServerError
from voirdire.engine.core.redaction import SecretRedactor
from voirdire.engine.models.dialects.dialect import Dialect, Json

MAX_ADVISED_WAIT = 120.0
# The request did not reach the model.
BUSY_STATUSES = (408, 409, 429, 503, 521, 522, 523, 529)
# The model may have run, and the request may be billed.
SERVER_ERROR_STATUSES = (424, 500, 502, 504, 520, 524)
# These can be the fault of one query: too long, or refused by moderation.
QUERY_SPECIFIC_STATUSES = (400, 403, 413, 422)
END_OF_STREAM = "[DONE]"
# What indexing JSON of an unexpected shape raises.
SHAPE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, RecursionError)


class RequestRejectedError(RequestError):
    """The server turned the request down as it stands. `about` has the fields that it names."""

    def __init__(self, message: str, status: int, about: str) -> None:
        super().__init__(message, is_server_wide=status not in QUERY_SPECIFIC_STATUSES)
        self.status, self.error_details = status, about


class ServerBusyError(RequestError):
    """The server did no work, and may take the request after `advised_wait` seconds."""

    def __init__(
        self, message: str, *, advised_wait: float | None = None, is_rate_limit: bool = False
    ) -> None:
        self.advised_wait, self.is_rate_limit = advised_wait, is_rate_limit
        self.is_retryable = (advised_wait or 0) <= MAX_ADVISED_WAIT
        note = "" if self.is_retryable else f" (wait {advised_wait:.0f} s)"
        super().__init__(message + note, is_server_wide=True, is_transient=True)


class NonJsonResponseError(RequestError):
    """A successful status with no JSON, as a web front end gives for any unknown path."""

    def __init__(self, message: str) -> None:
        super().__init__(message, may_be_billed=True)


def parse_reply(reply: httpx.Response, text: str, dialect: Dialect, scrub: SecretRedactor) -> Json:
    """Return the JSON in `text`, the body of `reply`, or raise the matching RequestFailed."""
    try:
        # A stream is merged first, since a secret can be split between its chunks.
        data = scrub(_decode_body(text, dialect))
    except RecursionError:
        data = None
    error_fields = _find_error(data)
    if reply.is_success and data is not None and error_fields is None:
        headers = {name: scrub(reply.headers.get(name, "")) for name in dialect.reply_headers}
        return data | {"headers": headers} if headers and isinstance(data, dict) else data
    details = error_fields or _unwrap_result(data)
    page = scrub(text) if data is None else json.dumps(data)
    stated = details.get("message") or details.get("detail") or details.get("error")
    summary = " ".join(str(stated or re.sub(r"<[^<>]*>", " ", page[:5000])).split())
    status = reply.status_code
    message = f"HTTP {status}: {summary[:300] or 'no message'}"
    is_permanent = "insufficient_quota" in text or reply.headers.get("x-should-retry") == "false"
    if status in BUSY_STATUSES and not is_permanent:
        advised_wait = parse_advised_wait(reply.headers, _unwrap_result(data) | details)
        raise ServerBusyError(message, advised_wait=advised_wait, is_rate_limit=status == 429)
    if status in SERVER_ERROR_STATUSES or (reply.is_success and error_fields is not None):
        raise ServerError(message, is_transient=not reply.is_success)
    if reply.is_success:
        is_damaged_json = text.lstrip().startswith(("{", "["))
        raise (
            RequestError(message, may_be_billed=True)
            if is_damaged_json
            else NonJsonResponseError(message)
        )
    raise RequestRejectedError(message, status, f"{details.get('param') or ''} {summary[:2000]}")


def parse_advised_wait(headers: httpx.Headers, error_fields: Json) -> float | None:
    """Return the seconds that the server asks to wait, or None if it gives no usable value."""
    retry_after = headers.get("retry-after", "")
    with suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(retry_after):
            retry_after = str(email.utils.mktime_tz(date) - time.time())
    advice = (
        (headers.get("retry-after-ms"), 1000),
        (retry_after, 1),
        (error_fields.get("estimated_time"), 1),
        *((delay, 1) for delay in _iterate_retry_delays(error_fields)),
    )
    for value, units_per_second in advice:
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(seconds := float(value or "") / units_per_second):
                return max(0.0, seconds)
    return None


def _iterate_retry_delays(error_fields: Json) -> Iterator[str]:
    """Yield the seconds in each google.rpc.RetryInfo among an error's details."""
    details = error_fields.get("details")
    for detail in details if isinstance(details, list) else ():
        match detail:
            case {"retryDelay": str(delay)}:
                yield delay.removesuffix("s")


def _decode_body(text: str, dialect: Dialect) -> Json:
    """Decode JSON, JSON Lines or server-sent events. Return None if `text` is none of these."""
    with suppress(ValueError):
        return json.loads(text)
    is_json_lines = text.startswith("{")
    payloads = text.split("\n") if is_json_lines else _list_event_payloads(text)
    payloads = [payload.strip() for payload in payloads if payload.strip()]
    if len(payloads) < (2 if is_json_lines else 1):
        return None
    # These messages quote no chunk: the parts of a split secret cannot be recognized.
    try:
        chunks = [json.loads(payload) for payload in payloads if payload != END_OF_STREAM]
        for chunk in chunks:
            if _find_error(chunk) is not None:
                return chunk
        merged = dialect.merge_stream(chunks)
        is_complete = END_OF_STREAM in payloads or dialect.is_stream_complete(merged)
    except SHAPE_ERRORS:
        return {"error": "the reply is damaged, or is a stream that this dialect cannot read"}
    if not is_complete:
        raise RequestError("the streamed reply was cut off", may_be_billed=True, is_transient=True)
    return merged


def _list_event_payloads(text: str) -> list[str]:
    # The blank line ends a last event that the server left open.
    response = httpx2.Response(
        200,
        headers={"content-type": "text/event-stream"},
        text=f"{text}\n\n",
        request=httpx2.Request("POST", ""),
    )
    return [event.data for event in httpx2.EventSource(response, max_event_size=None)]


def _unwrap_result(data: Json) -> Json:
    """Return the object that holds the status fields of `data`, or an empty one."""
    match data:
        case {"result": dict(fields)} | [dict(fields), *_] | dict(fields):
            return fields
    return {}


def _find_error(data: Json) -> Json:
    """Return the object that describes the error in `data`, or None if it reports none."""
    for fields in (_unwrap_result(data), data):
        match fields:
            case {"error": dict(error)} if error:
                return error
            case dict() if fields.get("error") or fields.get("object") == "error":
                return fields
    return None

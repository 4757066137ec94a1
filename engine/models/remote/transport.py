"""Exchange JSON with one server: limits, retries, and the one place where secrets are removed."""

import asyncio
import json
import time
import zlib

import httpx
import tenacity
lazy from socksio import SOCKSError

from voirdire.engine.case.credentials import list_request_secrets
from voirdire.engine.case.endpoint_url import Endpoint, redact_url
from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.errors import BadInput, RequestError, ServerError
from voirdire.engine.core.events import Progress, ProgressCallback
from voirdire.engine.core.redaction import SecretRedactor
from voirdire.engine.models.dialects.dialect import Dialect, Json
from voirdire.engine.models.remote.proxies import select_proxy
from voirdire.engine.models.remote.replies import (
    MAX_ADVISED_WAIT,
    RequestRejectedError,
    ServerBusyError,
    parse_advised_wait,
    parse_reply,
)

# With the waits doubling from half a second, this rides out an outage of about eight.
MAX_ATTEMPTS = 5
INITIAL_BACKOFF_SECONDS = 0.5
BACKOFF_FACTOR = 2
# The waits then add up to 78 seconds, which outlasts a limit by the minute.
RATE_LIMIT_BACKOFF_FACTOR = 5
MAX_REPLY_BYTES = 16 * 2**20


class Transport:
    def __init__(
        self, entry: ModelConfig, address: Endpoint, key: str, report: ProgressCallback
    ) -> None:
        self._entry, self._report, self._server_url, self._key = (
            entry,
            report,
            address.server_url,
            key,
        )
        try:
            self.root_url = url = httpx.URL(address.url)
        except httpx.InvalidURL:
            raise BadInput("An endpoint's address is not a valid URL.") from None
        self._proxy = proxy = select_proxy(url)
        login = f"{url.username}:{url.password}" if url.userinfo else ""
        proxy_secrets = (proxy.auth[1], ":".join(proxy.auth)) if proxy and proxy.auth else ()
        url_secrets = (*redact_url(address.url)[1], *address.list_path_secrets())
        self._redact = SecretRedactor(
            [key, login, *url_secrets, *proxy_secrets, *list_request_secrets(entry)]
        )
        self._client = httpx.AsyncClient(
            headers={"Content-Type": "application/json", "Accept-Encoding": "gzip"},
            timeout=None,
            transport=httpx.AsyncHTTPTransport(
                proxy=proxy, limits=httpx.Limits(max_connections=None)
            ),
        )
        self._semaphore = asyncio.Semaphore(entry.concurrency)
        self._send_lock = asyncio.Lock()
        self._next_send_time = 0.0
        # The number of consecutive server errors. Those of concurrent requests count as one.
        self._server_error_count = 0

    async def request_json(self, url: httpx.URL, dialect: Dialect, body: Json = None) -> Json:
        """The reply to a POST, or to a GET if there is no body.

        Only a busy server is asked again: any other request may have been paid for.
        """

        def announce_retry(state: tenacity.RetryCallState) -> None:
            wait, attempt = state.upcoming_sleep, state.attempt_number + 1
            notice = f"{_get_failure(state)}; attempt {attempt} of {MAX_ATTEMPTS} in {wait:.0f} s"
            self._report(Progress(f"{self._entry.label}: {notice}"))
            self._delay_requests(wait)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, ServerBusyError) and error.is_retryable
            ),
            stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
            wait=_compute_wait,
            before_sleep=announce_retry,
            reraise=True,
        )
        async with self._semaphore:
            return await retrying(self._try_request, url, dialect, body)

    async def close(self) -> None:
        await self._client.aclose()

    def _build_headers(self, dialect: Dialect) -> dict[str, str]:
        # A signed token, such as Microsoft Entra gives, goes as a bearer everywhere.
        own = "" if self._key.startswith("eyJ") else dialect.key_header
        named = self._entry.key_header or own
        carrier = {named: self._key} if named else {"Authorization": f"Bearer {self._key}"}
        return {**dialect.headers, **(carrier if self._key else {})}

    def _delay_requests(self, seconds: float) -> None:
        self._next_send_time = max(self._next_send_time, time.monotonic() + seconds)

    async def _try_request(self, url: httpx.URL, dialect: Dialect, body: Json) -> Json:
        async with self._send_lock:
            while (delay := self._next_send_time - time.monotonic()) > 0:
                await asyncio.sleep(delay)
            self._delay_requests(1 / self._entry.rate_limit if self._entry.rate_limit else 0)
        earlier_error_count = self._server_error_count
        try:
            reply, content = await self._fetch_reply(url, self._build_headers(dialect), body)
            text = content.decode("utf-8-sig", errors="replace")
            data = parse_reply(reply, text, dialect, self._redact)
        except RequestError as failure:
            if isinstance(failure, ServerError) and failure.is_transient:
                self._server_error_count = min(earlier_error_count + 1, MAX_ATTEMPTS - 1)
                backoff = INITIAL_BACKOFF_SECONDS * BACKOFF_FACTOR ** (self._server_error_count - 1)
                advised_wait = parse_advised_wait(reply.headers, {})
                self._delay_requests(min(advised_wait or backoff, MAX_ADVISED_WAIT))
            failure.args = (f"{failure}{self._build_hints(failure)}",)
            raise
        self._server_error_count = 0
        return data

    def _build_hints(self, failure: RequestError) -> str:
        """Return what to append to the message of `failure`: the proxy, and advice on the key."""
        hints = []
        if self._proxy:
            hints.append(
                f"via the proxy {self._proxy.url.scheme}://{self._proxy.url.netloc.decode()}"
            )
        if isinstance(failure, RequestRejectedError) and failure.status == httpx.codes.UNAUTHORIZED:
            hints.append(
                f"check the key in {self._entry.key_env}, the variable named by --key-env"
                if self._key
                else "to send a key, put it in an environment variable and name that with --key-env"
            )
        return f" ({'; '.join(hints)})" if hints else ""

    async def _fetch_reply(
        self, url: httpx.URL, headers: dict[str, str], body: Json
    ) -> tuple[httpx.Response, bytes]:
        """Send one request within the timeout, and raise RequestFailed for any network error."""
        try:
            async with asyncio.timeout(self._entry.timeout):
                return await self._send_with_redirects(url, headers, body)
        except TimeoutError:
            message = f"no complete reply within {self._entry.timeout:g} s"
            raise RequestError(message, may_be_billed=True, is_transient=True) from None
        except (httpx.ConnectError, httpx.ProxyError, SOCKSError) as error:
            message = self._redact(f"cannot connect to {url.netloc.decode()}: {error}")
            if "SSL" in message:
                raise RequestError(message, is_server_wide=True) from None
            raise ServerBusyError(message) from None
        except (httpx.HTTPError, zlib.error) as error:
            message = self._redact(f"the reply was cut off or damaged: {error!r}")
            raise RequestError(message, may_be_billed=True, is_transient=True) from None

    async def _send_with_redirects(
        self, url: httpx.URL, headers: dict[str, str], body: Json
    ) -> tuple[httpx.Response, bytes]:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        for _ in range(5):
            async with self._client.stream(method, url, content=content, headers=headers) as reply:
                if not reply.has_redirect_location:
                    return reply, await _read_limited_body(reply)
                url = url.join(reply.headers["location"])
            # Neither a key nor a query may go to a server that the user did not name.
            root = httpx.URL(self._server_url)
            inside = f"{url.path}/".startswith(root.path.rstrip("/") + "/") and ".." not in url.path
            if (url.scheme, url.netloc) != (root.scheme, root.netloc) or not inside:
                target = self._redact(f"{url.scheme}://{url.netloc.decode()}{url.path}")
                message = f"redirected to {target}; name that address if you trust it"
                raise RequestError(message, is_server_wide=True)
        raise RequestError("too many redirects", is_server_wide=True)


def _get_failure(state: tenacity.RetryCallState) -> ServerBusyError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, ServerBusyError)
    return error


def _compute_wait(state: tenacity.RetryCallState) -> float:
    """Return the wait that the server advised, or else an exponential backoff with jitter."""
    failure = _get_failure(state)
    if failure.advised_wait is not None:
        return failure.advised_wait
    factor = RATE_LIMIT_BACKOFF_FACTOR if failure.is_rate_limit else BACKOFF_FACTOR
    return tenacity.wait_exponential_jitter(
        multiplier=INITIAL_BACKOFF_SECONDS, exp_base=factor, jitter=INITIAL_BACKOFF_SECONDS / 2
    )(state)


async def _read_limited_body(reply: httpx.Response) -> bytes:
    """Decompress here, because httpx expands a chunk of any size before it can be counted."""
    gzipped = reply.headers.get("content-encoding") == "gzip"
    inflater = zlib.decompressobj(wbits=31)
    content = bytearray()
    async for chunk in reply.aiter_raw():
        content += inflater.decompress(chunk, MAX_REPLY_BYTES + 1) if gzipped else chunk
        if len(content) > MAX_REPLY_BYTES:
            message = f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MB"
            raise RequestError(message, may_be_billed=True)
    return bytes(content)

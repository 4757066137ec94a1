import gzip
import queue
import ssl
import subprocess
import threading
import time
from contextlib import closing
from itertools import pairwise

import pytest
from case_builders import open_model
from hypothesis import given
from hypothesis import strategies as st
from mock_server import MockServer, respond_with

from voirdire.engine.case.endpoint_url import parse_endpoint, redact_url
from voirdire.engine.case.permissions import Permission, save_permissions
from voirdire.engine.core.errors import BadInput, RequestError
from voirdire.engine.models.remote import transport
from voirdire.engine.records import Query

TIMEOUT = 30
RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "0.3s"}


def submit_queries(model, count=1):
    return model.submit([Query(f"q{n}", "typed") for n in range(count)])


@pytest.mark.parametrize(
    "refusal",
    [
        respond_with(429, {"error": "wait"}, {"Retry-After": "0.3"}),
        respond_with(503, {"result": {"error": "loading", "estimated_time": 0.3}}),
        respond_with(429, {"error": {"message": "quota", "details": [{"links": []}, RETRY_INFO]}}),
        respond_with(429, [{"error": {"message": "quota", "details": [RETRY_INFO]}}]),
    ],
)
def test_an_advised_wait_is_kept_and_shown(server, refusal):
    server.faults.append(refusal)
    shown = []
    submit_queries(open_model(server.format_address(), shown.append))[0].result(TIMEOUT)
    assert server.requests[1].time - server.requests[0].time >= 0.3
    assert "attempt 2 of" in shown[0].task


@pytest.mark.parametrize(
    ("refusal", "requests"),
    [
        (respond_with(503, {"error": "busy"}), transport.MAX_ATTEMPTS),
        (respond_with(429, {"error": "later"}, {"Retry-After": "86400"}), 1),
        (respond_with(429, {"error": {"code": "insufficient_quota"}}), 1),
    ],
)
def test_retries_are_bounded(server, refusal, requests):
    server.fault = refusal
    assert submit_queries(open_model(server.format_address()))[0].exception(TIMEOUT).is_server_wide
    assert len(server.requests) == requests


@pytest.mark.parametrize(
    "refusal",
    [
        respond_with(
            429, {"error": "wait"}, {"Retry-After": "Fri, 31 Dec 99999999999 23:59:59 GMT"}
        ),
        respond_with(429, {"error": "wait"}, {"Retry-After": "Fri, 31 Dec 10000 23:59:59 GMT"}),
        respond_with(429, {"error": "wait"}, {"Retry-After": "inf"}),
        respond_with(503, {"error": "loading", "estimated_time": 10**400}),
        respond_with(429, {"error": {"details": [{"retryDelay": "soon"}, 7]}}),
    ],
)
def test_an_unusable_advised_wait_is_treated_as_absent(server, refusal):
    server.faults.append(refusal)
    assert submit_queries(open_model(server.format_address()))[0].result(TIMEOUT).text
    assert len(server.requests) == 2


def test_retries_outlast_a_limit_by_the_minute_that_advises_no_wait(server):
    server.faults += [respond_with(429, {"error": "too many requests"})] * (
        transport.MAX_ATTEMPTS - 1
    )
    submit_queries(open_model(server.format_address()))[0].result(TIMEOUT)
    # FIRST_WAIT is half a second outside the tests, so this stands for a minute.
    assert (
        server.requests[-1].time - server.requests[0].time
        >= 120 * transport.INITIAL_BACKOFF_SECONDS
    )


def test_the_request_after_a_server_error_keeps_the_advised_wait(server):
    server.faults.append(respond_with(502, {"error": "restarting"}, {"Retry-After": "0.3"}))
    model = open_model(server.format_address())
    assert submit_queries(model)[0].exception(TIMEOUT).may_be_billed
    submit_queries(model)[0].result(TIMEOUT)
    assert server.requests[1].time - server.requests[0].time >= 0.3


def test_a_cancelled_request_is_not_retried(server):
    is_submitted = threading.Event()

    def refuse_once_submitted(handler):
        is_submitted.wait(TIMEOUT)
        handler.send_reply(429, {"error": "wait"}, {"Retry-After": "0.05"})

    server.faults.append(refuse_once_submitted)
    model = open_model(server.format_address(), lambda _: future.cancel(), concurrency=1)
    # With one slot, the second query is sent only when the first has no retry left.
    future, next_future = submit_queries(model, 2)
    is_submitted.set()
    next_future.result(TIMEOUT)
    assert future.cancelled()
    assert [request.body["prompt"] for request in server.requests] == ["q0", "q1"]


def test_the_rate_limit_spaces_requests(server):
    started = time.monotonic()
    for future in submit_queries(open_model(server.format_address(), rate_limit=20), 6):
        future.result(TIMEOUT)
    times = sorted(request.time for request in server.requests)
    assert all(later - started >= 0.05 * n for n, (_, later) in enumerate(pairwise(times), 1))


def test_requests_run_together_up_to_the_limit(server):
    arrivals = queue.Queue()

    def hold_request(_):
        arrivals.put(None)
        server.closing.wait(TIMEOUT)

    server.fault = hold_request
    futures = submit_queries(open_model(server.format_address(), concurrency=3), 6)
    for _ in range(3):
        arrivals.get(timeout=TIMEOUT)
    # A later request on the same event loop gives any further one the time to arrive.
    with closing(MockServer()) as other:
        submit_queries(open_model(other.format_address()))[0].result(TIMEOUT)
    assert len(server.requests) == 3
    assert all(future.cancel() for future in futures)


@pytest.mark.parametrize(("key_env", "advice"), [("", "to send a key"), ("KEY", "the key in KEY")])
def test_a_401_mentions_key_env(server, monkeypatch, key_env, advice):
    monkeypatch.setenv("KEY", "sesame-1234")
    save_permissions([Permission("KEY", server.url)])
    server.fault = respond_with(401, {"error": "unauthorized"})
    with pytest.raises(RequestError, match=f"HTTP 401: unauthorized .*{advice}.*--key-env"):
        submit_queries(open_model(server.format_address(), key_env=key_env))[0].result(TIMEOUT)


def test_the_decompressed_size_is_capped(server):
    server.fault = respond_with(200, gzip.compress(b" " * 2**25), {"Content-Encoding": "gzip"})
    with pytest.raises(RequestError, match="over the limit"):
        submit_queries(open_model(server.format_address()))[0].result(TIMEOUT)


def test_a_key_does_not_follow_a_redirect_to_another_server(server, monkeypatch):
    monkeypatch.setenv("KEY", "sesame-1234")
    save_permissions([Permission("KEY", server.url)])
    model = open_model(server.format_address(), key_env="KEY")
    with closing(MockServer()) as other:
        server.faults.append(respond_with(307, b"", {"Location": f"{other.url}/v1/completions"}))
        with pytest.raises(RequestError, match="redirected"):
            submit_queries(model)[0].result(TIMEOUT)
        assert not other.requests
    server.faults.append(respond_with(307, b"", {"Location": "/v1/completions"}))
    assert submit_queries(model)[0].result(TIMEOUT).text
    assert server.requests[-1].headers["Authorization"] == "Bearer sesame-1234"


def test_an_unverified_certificate_is_refused(server, tmp_path):
    pem = tmp_path / "self-signed.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1"
    subprocess.run(
        [*command.split(), "-keyout", pem, "-out", pem],
        check=True,
        capture_output=True,
        timeout=TIMEOUT,
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with pytest.raises(RequestError, match="CERTIFICATE_VERIFY_FAILED"):
        submit_queries(open_model(server.format_address().replace("http:", "https:")))[0].result(
            TIMEOUT
        )


def test_a_changed_server_gets_a_new_cache(server):
    first = open_model(server.format_address()).resolve_identity()
    assert open_model(server.format_address()).resolve_identity() == first
    server.models["default"] = lambda prompt: "something else"
    assert open_model(server.format_address()).resolve_identity().content_hash != first.content_hash


@given(st.text(), st.text())
def test_any_address_parses_or_is_refused_clearly(name, rest):
    try:
        address = parse_endpoint(f"openai:{name}@http://{rest}")
    except BadInput as error:
        assert "address" in str(error) or "DIALECT" in str(error)
    else:
        assert address.dialect == "openai"


@given(st.text("ABCDEF0123456789", min_size=8))
def test_secrets_leave_an_address(secret):
    shown, found = redact_url(f"https://me:{secret}@example.org/v1?key={secret}&api-version=2")
    assert shown == "https://***@example.org/v1?key=***&api-version=2"
    assert secret in found

"""Which requests go through a proxy. The proxies here are loopback mocks."""

import os
import socket
import socketserver
from contextlib import closing

import httpx
import pytest
from case_builders import open_model
from mock_server import Handler, MockServer, respond_with

from voirdire.engine.core.errors import BadInput, RequestError
from voirdire.engine.models.remote.proxies import select_proxy
from voirdire.engine.records import Query

# A reserved name. Only the mock proxy is ever connected to.
ENDPOINT = "openai:m@http://vendor.invalid/v1"


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def request_text(address):
    return open_model(address).submit([Query("a", "typed")])[0].result(30).text


class SocksHandler(socketserver.BaseRequestHandler):
    """Accepts a SOCKS5 connection, and then answers as the mock server itself."""

    def handle(self):
        for answer in (b"\x05\x00", b"\x05\x00\x00\x01" + bytes(6)):
            self.request.recv(512)
            self.request.sendall(answer)
        Handler(self.request, self.client_address, self.server)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
@pytest.mark.parametrize("scheme", ["http", "socks5", "unknown"])
def test_a_loopback_request_bypasses_the_proxy(server, monkeypatch, variable, scheme):
    with closing(MockServer()) as proxy:
        monkeypatch.setenv(variable, proxy.url.replace("http", scheme))
        monkeypatch.setenv("NO_PROXY", "::1/128")
        assert request_text(server.format_address())
    assert (len(server.requests), proxy.requests) == (1, [])


@pytest.mark.parametrize(
    ("host", "no_proxy", "uses_proxy"),
    [
        *((host, "", False) for host in ("localhost", "a.localhost", "127.8.0.1", "127.1")),
        *((host, "", False) for host in ("[::1]", "[::ffff:127.0.0.1]", "0.0.0.0")),
        ("localhost.example", "", True),
        ("api.example", "::1/128, .example", False),
        ("api.example", "other,*", False),
        ("api.example:8000", "API.example:8000", False),
        ("api.example:8000", "api.example:9000", True),
        ("myapi.example", "api.example", True),
        ("192.0.2.7", "::1/128,192.0.2.0/24", False),
        ("192.0.2.7", "192.0.2.8,[,/", True),
        ("[2001:db8::1]", "2001:db8::/32", False),
    ],
)
def test_proxy_selection(monkeypatch, host, no_proxy, uses_proxy):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (select_proxy(httpx.URL(f"https://{host}")) is not None) == uses_proxy


def test_an_error_names_the_proxy_without_its_password(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url.replace("//", "//me:sesame-1234@"))
    server.faults += [None, respond_with(407, {"error": "sesame-1234 has expired"})]
    assert request_text(ENDPOINT)
    assert server.requests[0].path == "http://vendor.invalid/v1/completions"
    with pytest.raises(RequestError, match=f"via the proxy {server.url}") as caught:
        request_text(ENDPOINT)
    assert "sesame" not in str(caught.value)


def test_a_socks_proxy_is_used(server, monkeypatch):
    server.RequestHandlerClass = SocksHandler
    monkeypatch.setenv("ALL_PROXY", server.url.replace("http", "socks5"))
    assert request_text(ENDPOINT)
    assert server.requests[0].headers["Host"] == "vendor.invalid"


def test_a_proxy_that_does_not_speak_socks_is_named(server, monkeypatch):
    server.RequestHandlerClass = lambda connection, *_: connection.sendall(connection.recv(9) * 3)
    monkeypatch.setenv("ALL_PROXY", server.url.replace("http", "socks5"))
    with pytest.raises(RequestError, match="via the proxy socks5://") as caught:
        request_text(ENDPOINT)
    assert not caught.value.may_be_billed


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_proxy_that_is_down_is_named(monkeypatch, scheme):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        proxy_url = f"{scheme}://127.0.0.1:{unlistening.getsockname()[1]}"
        monkeypatch.setenv("ALL_PROXY", proxy_url)
        with pytest.raises(RequestError, match=f"cannot connect .*via the proxy {proxy_url}"):
            request_text(ENDPOINT)


@pytest.mark.parametrize("proxy_url", ["socks4://me:sesame@proxy.invalid", "http://proxy:port"])
def test_an_invalid_proxy_is_refused_by_its_variable(monkeypatch, proxy_url):
    monkeypatch.setenv("ALL_PROXY", proxy_url)
    with pytest.raises(BadInput, match="ALL_PROXY is not a valid") as caught:
        open_model(ENDPOINT)
    assert "sesame" not in str(caught.value)

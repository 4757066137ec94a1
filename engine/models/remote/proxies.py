"""Choose the proxy for a server from the environment."""

import ipaddress
import socket
import urllib.request
from contextlib import suppress

import httpx

from voirdire.engine.core.errors import BadInput


def select_proxy(url: httpx.URL) -> httpx.Proxy | None:
    """Return the proxy for `url`, or None for a loopback host or one that NO_PROXY lists.

    httpx's own selection sends loopback requests to the proxy, and fails on IPv6 ranges.
    """
    proxies = urllib.request.getproxies()
    scheme = url.scheme if url.scheme in proxies else "all"
    if scheme not in proxies or _is_loopback(url.host) or _is_excluded(url, proxies.get("no", "")):
        return None
    proxy_url = proxies[scheme]
    try:
        return httpx.Proxy(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
    except ValueError, httpx.InvalidURL:
        # The value is not repeated, since it may hold a password.
        raise BadInput(
            f"{scheme.upper()}_PROXY is not a valid proxy URL. It must have the form "
            "SCHEME://HOST:PORT, with the scheme http, https, socks5 or socks5h."
        ) from None


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError, OSError):
        # inet_aton also takes short forms, such as 127.1.
        return ipaddress.ip_address(host if ":" in host else socket.inet_aton(host))
    return None


def _is_loopback(host: str) -> bool:
    if address := _parse_ip_address(host):
        return address.is_loopback or address.is_unspecified
    return f".{host}".removesuffix(".").endswith(".localhost")


def _is_excluded(url: httpx.URL, no_proxy: str) -> bool:
    """Return whether `no_proxy` has "*", the host, a domain above it or a range that holds it."""
    address = _parse_ip_address(url.host)
    for item in no_proxy.lower().replace(",", " ").split():
        pattern = item.rpartition("://")[2]
        with suppress(ValueError):
            if address and address in ipaddress.ip_network(pattern.strip("[]"), strict=False):
                return True
        hosts = f".{url.host}", f".{url.netloc.decode()}"
        if pattern == "*" or any(host.endswith(f".{pattern.lstrip('*.')}") for host in hosts):
            return True
    return False

"""Decide whether two sessions questioned the same suspect, however its address was written."""

from urllib.parse import parse_qs, urlsplit

lazy import httpx

from voirdire.engine.case.endpoint_url import parse_endpoint
from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.errors import BadInput
lazy from voirdire.engine.models.remote.urls import list_base_paths

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
DEFAULT_PORTS = (80, 443)
# With one of these model names, the server chooses the model.
UNSPECIFIED_NAMES = ("", "default")


def is_same_suspect(first: ModelConfig, second: ModelConfig) -> bool:
    """Return whether both entries name one model, ignoring the dialect and the API route."""
    (server, name), (other_server, other_name) = (
        _normalize_identity(first),
        _normalize_identity(second),
    )
    is_unspecified = name in UNSPECIFIED_NAMES or other_name in UNSPECIFIED_NAMES
    return server == other_server and (name == other_name or bool(server and is_unspecified))


def _normalize_identity(entry: ModelConfig) -> tuple[str, str]:
    """Return the normalized server, which is "" unless `entry` is an endpoint, and model name."""
    try:
        address = None if entry.is_offline else parse_endpoint(entry.model)
    except BadInput:  # its dialect is no longer installed
        address = None
    if not address:
        return "", entry.model.rstrip("/").casefold()
    url = urlsplit(address.url)
    host = LOOPBACK_HOSTS[0] if url.hostname in LOOPBACK_HOSTS else url.hostname
    port = None if url.port in DEFAULT_PORTS else url.port
    (path,) = list_base_paths(httpx.URL(path=url.path), "")
    name = address.model_name or parse_qs(url.query).get("model", [""])[0]
    return f"{host}:{port}{path}", name.casefold()

"""From a bare address: what server it is, which model it serves, and the routes to try."""

from typing import NamedTuple

import httpx
from msgspec.structs import replace

from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.errors import BadInput, RequestError, ServerError
from voirdire.engine.core.redaction import REDACTED
from voirdire.engine.core.registry import DIALECTS
from voirdire.engine.models.dialects.dialect import Dialect, Json
from voirdire.engine.models.dialects.profiles import load_profiles
from voirdire.engine.models.remote.replies import ServerBusyError
from voirdire.engine.models.remote.transport import MAX_ATTEMPTS, Transport
from voirdire.engine.models.remote.urls import list_base_paths, list_candidate_urls

# The servers that have no profile, because they do not imitate OpenAI.
NATIVE_API_HOSTS = {
    "anthropic": ("api.anthropic.com",),
    "gemini": ("generativelanguage.googleapis.com",),
}
# The ways to ask an unknown host for its models. They differ in path and in how the key goes.
MODEL_LISTING_DIALECTS = ("openai", "anthropic", "gemini", "azure")
# For a server that its listing does not give away: a route of its own, and a field in the reply.
IDENTIFYING_ROUTES = {
    "ollama": ("/api/tags", "models"),
    "sglang": ("/model_info", "model_path"),
    "tgi": ("/info", "model_id"),
    "llamacpp": ("/props", "default_generation_settings"),
}
MAX_LISTED_MODELS = 12
# A server that is loading its model gets this many of the transport's series of attempts.
MAX_BUSY_ROUNDS = 2


class ServerInfo(NamedTuple):
    """`dialects` has the most telling route first."""

    dialects: tuple[str, ...]
    models: tuple[str, ...]

    def select_model(self, entry: ModelConfig) -> str:
        if len(self.models) > 1:
            more = f" and {len(self.models) - MAX_LISTED_MODELS} more" * (
                len(self.models) > MAX_LISTED_MODELS
            )
            raise BadInput(
                f"{entry.label} serves {', '.join(self.models[:MAX_LISTED_MODELS])}{more}. "
                "Choose one, as auto:NAME@URL."
            )
        if self.models and REDACTED in self.models[0]:
            raise BadInput(
                f"The name of the model at {entry.label} is also in the URL's path, where it looks "
                "like a key and is hidden. Give the name, as auto:NAME@URL."
            )
        return self.models[0] if self.models else "default"


def open_dialect(dialect: str, model: str, entry: ModelConfig, root: httpx.URL) -> Dialect:
    opened: Dialect = DIALECTS.load(dialect)(
        model, replace(entry, model=f"{dialect}:{model}@{root}")
    )
    return opened


async def discover_server(
    transport: Transport, entry: ModelConfig, needs_models: bool = True
) -> ServerInfo:
    """No query is spent. A server that says nothing of itself is taken for one of OpenAI's kind.

    One that is unavailable raises RequestFailed: a guess would leave its own samplers on.
    Unless `needs_models`, a server that is known by its URL is sent no request.
    """
    root, listed = transport.root_url, list[Json]()
    hosts = {name: profile.hosts for name, profile in load_profiles().items()} | NATIVE_API_HOSTS
    kind = next(
        (name for name, parts in hosts.items() if any(_matches_host(root, p) for p in parts)), ""
    )
    if "/deployments/" in root.path:
        return ServerInfo(
            _list_dialects(kind), (root.path.partition("/deployments/")[2].partition("/")[0],)
        )
    if kind and not needs_models:
        return ServerInfo(_list_dialects(kind), ())
    for guess in [kind] if kind else MODEL_LISTING_DIALECTS:
        dialect = open_dialect(guess, "", entry, root)
        for url in list_candidate_urls(root, dialect, "/models"):
            listed = listed or _extract_model_rows(
                await _fetch_optional_json(transport, url, dialect)
            )
        if listed:
            kind = (
                kind
                or _infer_server_type(listed[0])
                or guess * (guess != MODEL_LISTING_DIALECTS[0])
            )
            break
    for name, (path, field) in IDENTIFYING_ROUTES.items() if not kind else ():
        url = root.copy_with(path=list_base_paths(root, "")[0] + path)
        reply = await _fetch_optional_json(
            transport, url, Dialect("", entry), is_server_up=bool(listed)
        )
        if isinstance(reply, dict) and field in reply:
            kind, listed = name, listed or _extract_model_rows(reply)
            break
    names = (str(row.get("id") or row.get("name") or "")[:200] for row in listed)
    return ServerInfo(_list_dialects(kind), tuple(dict.fromkeys(filter(None, names))))


async def _fetch_optional_json(
    transport: Transport, url: httpx.URL, dialect: Dialect, is_server_up: bool = False
) -> Json:
    """Return the reply, or None if the server has no such route.

    Once `is_server_up` is known, a server error is how a gateway answers an unknown path.
    """
    attempt = 0
    while True:
        attempt += 1
        try:
            return await transport.request_json(url, dialect)
        except RequestError as failure:
            match failure:
                case RequestError(is_transient=False):
                    return None
                case ServerError() if is_server_up:
                    return None
                case ServerError() if attempt < MAX_ATTEMPTS:
                    continue
                case ServerBusyError(is_retryable=True) if attempt < MAX_BUSY_ROUNDS:
                    continue
            advice = "" if failure.is_server_wide else ". To skip this step, write DIALECT:NAME@URL"
            message = f"cannot identify the server: {failure}{advice}"
            raise RequestError(message, is_server_wide=True, is_transient=True) from None


def _matches_host(root: httpx.URL, part: str) -> bool:
    if part.startswith("/"):
        return part in root.path
    return f".{root.host}".endswith("." + part.removeprefix("."))


def _extract_model_rows(reply: Json) -> list[Json]:
    rows = reply.get("data") or reply.get("models") if isinstance(reply, dict) else reply
    return [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []


def _infer_server_type(row: Json) -> str:
    if row.get("type") == "model" and "display_name" in row:
        return "anthropic"
    if "supported_parameters" in row:
        return "openrouter"
    owners = {p.owner: name for name, p in load_profiles().items() if p.owner} | {
        "library": "ollama"
    }
    return owners.get(str(row.get("owned_by")), "")


def _list_dialects(kind: str) -> tuple[str, ...]:
    kind = kind or "openai"
    return tuple(name for name in (kind, f"{kind}-chat") if name in DIALECTS.built_in)

"""Where a dialect's route lies under the address that was typed."""

import httpx

from voirdire.engine.models.dialects.dialect import Dialect

# People paste the address of a route as often as that of the server.
ROUTE_SUFFIXES = ("/chat/completions", "/completions", "/messages", "/api/generate", "/api/chat")


def list_base_paths(root: httpx.URL, prefix: str) -> list[str]:
    """The paths under which the routes may be, the likeliest first."""
    path = root.path.rstrip("/")
    path = next((path.removesuffix(end) for end in ROUTE_SUFFIXES if path.endswith(end)), path)
    if not prefix:
        return [path.removesuffix("/v1")]
    # A path may be the whole base, or only where a proxy has put the server's root.
    paths = [prefix, "/v1"] if path in ("", "/v1") else [path, path.removesuffix("/v1") + "/v1"]
    return list(dict.fromkeys(paths))


def list_candidate_urls(root: httpx.URL, dialect: Dialect, route: str = "") -> list[httpx.URL]:
    """The dialect's own route, or another beside it."""
    route = route or dialect.path
    if dialect.entry.text_path and not route:
        return [root]
    if parameters := dialect.get_url_parameters():
        root = root.copy_merge_params(parameters)
    paths = [base.removesuffix(route) for base in list_base_paths(root, dialect.path_prefix)]
    if route.startswith("/api/"):
        paths = [path.removesuffix("/api") for path in paths]
    return [root.copy_with(path=path + route or "/") for path in paths]

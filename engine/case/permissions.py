"""What the operator has let go to which server. None of it can come from a case or a session."""

import os
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from voirdire.engine.case.endpoint_url import AUTO_DIALECT, Endpoint, parse_endpoint
from voirdire.engine.case.schema import ROLES, Case, ModelConfig
from voirdire.engine.core.errors import BadInput, VoirdireError
from voirdire.engine.core.filesystem import create_file_lock, write_atomically
from voirdire.engine.core.paths import get_data_directory
from voirdire.engine.core.serialization import decode_json, encode_json

FILE_PREFIX = "file:"


class Permission(NamedTuple):
    """`resource` is the variable that holds a key, or "file:" and a path."""

    resource: str
    server_url: str

    def __str__(self) -> str:
        file = self.resource.removeprefix(FILE_PREFIX)
        what = f"the key in {self.resource}" if file == self.resource else f"the text of {file}"
        return f"{what} to {self.server_url}"


def assign_keys(case: Case, variables: Iterable[str]) -> Case:
    """Apply `--key-env`: let each variable go to one server, and remember that it may."""
    for variable in variables:
        if not any(entry.key_env == variable for entry in case.entries):
            role = next(
                (role for role in ROLES if any(map(_lacks_key, case.get_entries(role)))), ""
            )
            if not role:
                raise BadInput("--key-env was given, but no endpoint in the case lacks a key.")
            case = case.map_entries(partial(_assign_key, variable=variable), [role])
        servers = {
            _get_server_url(entry) for entry in case.entries if entry.key_env == variable
        } - {""}
        if len(servers) != 1:
            raise BadInput(
                f"A key goes to one server, but this one would go to {len(servers)}: "
                f"{', '.join(sorted(servers))}. Give each its own key_env in a case file."
            )
        save_permissions([Permission(variable, servers.pop())])
    return case


def save_permissions(grants: Iterable[Permission]) -> None:
    if not (wanted := set(grants)):
        return
    for grant in wanted:
        if not grant.resource.startswith(FILE_PREFIX):
            _read_key(grant.resource)
    with create_file_lock(get_data_directory() / "grants.lock"):
        content = encode_json(sorted(_load_permissions() | wanted)).encode()
        write_atomically(get_data_directory() / "grants.json", content)


def list_file_permissions(case: Case) -> set[Permission]:
    """What the case needs in order to send the text of its files to its servers."""
    files, servers = (
        {*case.query_files, case.transcript} - {""},
        set(map(_get_server_url, case.entries)) - {""},
    )
    return {Permission(FILE_PREFIX + file, server) for file in files for server in servers}


def list_missing_permissions(case: Case) -> list[Permission]:
    """What the case wants, and the operator has not allowed."""
    keys = {
        Permission(e.key_env, _get_server_url(e))
        for e in case.entries
        if e.key_env and _get_server_url(e)
    }
    wanted = keys | list_file_permissions(case)
    return sorted(wanted - _load_permissions()) if wanted else []


def require_permissions(case: Case) -> None:
    for grant in list_missing_permissions(case):
        _raise_missing_permission(grant)


def get_api_key(entry: ModelConfig) -> str:
    if not entry.key_env:
        return ""
    if (grant := Permission(entry.key_env, _get_server_url(entry))) not in _load_permissions():
        _raise_missing_permission(grant)
    return _read_key(entry.key_env)


def _raise_missing_permission(grant: Permission) -> None:
    option = (
        "--send-files" if grant.resource.startswith(FILE_PREFIX) else f"--key-env {grant.resource}"
    )
    raise BadInput(f"The case wants to send {grant}. If you trust that server, add {option}.")


def _read_key(variable: str) -> str:
    # The name is not repeated: people paste the key itself here by mistake.
    key = os.environ.get(variable, "").strip()
    if not key:
        raise BadInput(
            "The key's environment variable is not set. Give the variable's name, not the key."
        )
    if not (key.isascii() and key.isprintable()):
        raise BadInput(f"{variable} holds characters that cannot be sent as a key.")
    return key


def _load_permissions() -> set[Permission]:
    path = get_data_directory() / "grants.json"
    try:
        stored = decode_json(path.read_text(), list[Permission]) if path.exists() else []
        # Up to version 0.3.0, the whole path was stored.
        return {
            Permission(what, _identify_server(Endpoint(AUTO_DIALECT, "", url)))
            for what, url in stored
        }
    except ValueError, RecursionError:
        raise VoirdireError(f"{path} is damaged. Delete it, and allow each server again.") from None


def _get_server_url(entry: ModelConfig) -> str:
    address = None if entry.is_offline else parse_endpoint(entry.model)
    return _identify_server(address.redact_key(entry.key_env)) if address else ""


def _identify_server(address: Endpoint) -> str:
    """Return the server's URL without path secrets. It does not depend on the model's name."""
    return address._replace(model_name="").redact_path_secrets().server_url


def _lacks_key(entry: ModelConfig) -> bool:
    return bool(_get_server_url(entry)) and not entry.key_env


def _assign_key(entry: ModelConfig, variable: str) -> ModelConfig:
    return replace(entry, key_env=variable) if _lacks_key(entry) else entry

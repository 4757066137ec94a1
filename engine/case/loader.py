"""Put a case together from a preset, a file, a transcript and the operator's own settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from voirdire.engine.case import permissions, presets
from voirdire.engine.case.credentials import Credentials, redact_case, redact_model_url
from voirdire.engine.case.schema import (
    Case,
    ModelConfig,
    build_case,
    merge_settings,
    read_settings,
    require_distinct_labels,
    resolve_model_path,
)
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import Event
lazy from voirdire.engine.case.transcript import load_transcript


class LoadedCase(NamedTuple):
    """The case, what the operator allows it, and the exchanges that it starts with, if any."""

    case: Case
    credentials: Credentials
    events: Sequence[Event]


def load_case(
    path: Path | str | None = None,
    *,
    preset: str | None = None,
    transcript: Path | str | None = None,
    parent: Path | str | None = None,
    rate: float | None = None,
    key_env: Sequence[str] = (),
    send_files: bool = False,
    trust_model_code: bool = False,
    edits: Mapping[str, Any] = frozendict(),
    **settings: Any,
) -> LoadedCase:
    """`edits` replace settings of the file, and are trusted no further than it is.

    `parent` declares what the case's only base was tuned from: a MODEL, or "none".
    """
    base = presets.load_preset(preset) if preset else {}
    written = {**(read_settings(Path(path)) if path else {}), **edits}
    if transcript:
        if settings.get("suspects"):
            raise BadInput("A transcript brings its own suspects: drop --suspect.")
        case, exchanges = load_transcript(Path(transcript), base, written, settings)
    else:
        case, exchanges = build_case(base, written, settings), []
    if rate is not None:
        if not rate > 0:
            raise BadInput("--rate must be above 0.")
        case = case.map_entries(lambda entry: replace(entry, rate_limit=rate))
    typed = {entry.model for entry in merge_settings(settings).entries}
    keyed = permissions.assign_keys(case, key_env)
    # To name both a file and a server is to allow the one to go to the other.
    own = Case(
        bases=tuple(entry for entry in keyed.entries if entry.model in typed),
        query_files=case.query_files if settings.get("queries") else (),
        transcript=case.transcript,
    )
    case, access = redact_case(keyed)
    require_distinct_labels(case)
    if parent is not None:
        if len(case.bases) != 1:
            raise BadInput(
                f"--parent declares the ancestry of one base, but the case has {len(case.bases)}. "
                "With several bases, give each its `parent` in a case file."
            )
        case = set_parents(case, {case.bases[0].label: str(parent)})
    permissions.save_permissions(permissions.list_file_permissions(case if send_files else own))
    return LoadedCase(case, replace(access, trust_model_code=trust_model_code), exchanges)


def set_parents(case: Case, parents: Mapping[str, str]) -> Case:
    """Return `case` with `parents[label]`, a MODEL or "none", as the parent of each such base."""
    bases = (
        replace(base, parent=_resolve_parent(case, base, parents[base.label].strip()))
        if base.label in parents
        else base
        for base in case.bases
    )
    return replace(case, bases=tuple(bases))


def _resolve_parent(case: Case, base: ModelConfig, parent: str) -> str:
    """Return `parent` as it is stored: without secrets, and as an absolute path if it is local."""
    if not parent:
        raise BadInput(f"The parent of {base.label} is empty. Give a MODEL, or none.")
    if parent.lower() == "none":
        return "none"
    if all(parent != entry.label for entry in (*case.bases, *case.references)):
        parent = redact_model_url(resolve_model_path(parent, Path.cwd()))
    if parent in (base.label, base.model):
        raise BadInput(f"{base.label} cannot be its own parent. If it has no parent, give none.")
    return parent


def load_resume_credentials(
    case: Case,
    key_env: Sequence[str] = (),
    address: Sequence[str] = (),
    secrets_from: Path | str | None = None,
    send_files: bool = False,
    trust_model_code: bool = False,
) -> Credentials:
    """`address` has endpoints, and `secrets_from` a case file, with the secrets not stored."""
    if permissions.assign_keys(case, key_env) != case:
        raise BadInput("No endpoint in this session takes its key from that variable.")
    permissions.save_permissions(permissions.list_file_permissions(case) if send_files else ())
    known = redact_case(merge_settings(read_settings(Path(secrets_from)) if secrets_from else {}))[
        1
    ]
    shown = {redact_model_url(model, e.key_env): model for model in address for e in case.entries}
    return Credentials(known.addresses | shown, trust_model_code, known.requests)

"""Verify a stored or imported session. An imported file's case is never trusted with a request."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from voirdire.engine.case.loader import load_resume_credentials
from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.events import ProgressCallback
from voirdire.sessions.export.redaction import is_redacted
from voirdire.sessions.export.session_export import format_session_json
from voirdire.sessions.storage.session_file import SessionSnapshot
lazy from voirdire.engine.runner.verification import VerificationResult, verify_session

REDACTED_FILE_MESSAGE = (
    "A redacted file cannot be verified: it has no secret queries. Ask for the whole file."
)


def verify_snapshot(
    recording: SessionSnapshot,
    report: ProgressCallback,
    *,
    contact_servers: bool = False,
    key_env: Sequence[str] = (),
    **access_options: Any,
) -> VerificationResult:
    """Recompute `recording`'s results, and compare them with the stored ones.

    The served bases and reference models of an imported file are contacted only with
    `contact_servers`, and receive only the keys in `key_env`, whatever was granted before.
    `access_options` go to `load_resume_credentials`.
    """
    if is_redacted(recording):
        return VerificationResult(unverifiable=[REDACTED_FILE_MESSAGE])
    case = replace(recording.case, suspects=(), query_files=(), transcript="")
    served = [entry for entry in case.entries if "://" in entry.model and not entry.is_offline]
    unverifiable = [
        f"{entry.label} is unverifiable: it is served at {entry.model}, and has no weights to hash."
        for entry in served
        if recording.is_imported
    ]
    if unverifiable and not contact_servers:
        advice = "No request was sent. To recompute from those servers, add --contact-servers."
        return VerificationResult(unverifiable=[*unverifiable, advice])
    if recording.is_imported:
        bases, fillers = (
            _filter_key_variables(entries, key_env) for entries in (case.bases, case.references)
        )
        case = replace(case, bases=bases, references=fillers)
    required_keys = [key for key in key_env if any(entry.key_env == key for entry in served)]
    access = load_resume_credentials(case, required_keys, **access_options)
    case = replace(case, suspects=recording.case.suspects)
    result = verify_session(case, recording.events, access, report)
    result.unverifiable += unverifiable
    return result


def format_verification_json(session: str, result: VerificationResult) -> dict[str, Any]:
    """Return what `verify --json` prints."""
    recomputed = (
        format_session_json(session, result.state) if result.state else {"session": session}
    )
    return recomputed | {"differences": result.differences, "unverifiable": result.unverifiable}


def _filter_key_variables(
    entries: Sequence[ModelConfig], variables: Sequence[str]
) -> tuple[ModelConfig, ...]:
    return tuple(e if e.key_env in variables else replace(e, key_env="") for e in entries)

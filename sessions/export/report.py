"""One self-contained page that says what was found, and what that does and does not prove."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import closing
from importlib.metadata import version
from importlib.resources import files

import msgspec

from voirdire.engine.analysis.attributions import EXACT_EXPLAINER, get_stored_attribution
from voirdire.engine.analysis.method_comparison import build_score_history
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.records import Attribution, ExplainRequest
from voirdire.engine.runner.verification import is_recomputable
from voirdire.sessions.export import html_renderer
from voirdire.sessions.export.redaction import is_redacted, shorten_path
from voirdire.sessions.storage.session_file import SessionSnapshot
from voirdire.sessions.storage.session_store import SessionStore


def render_report(
    recording: SessionSnapshot, session_file: str, suspects: Sequence[ModelConfig]
) -> str:
    """`session_file` is the export that goes with the report, which gives its hash.

    `suspects` are the recording's suspects before any redaction, by which other sessions are found.
    """
    redacted = is_redacted(recording)
    with closing(SessionStore()) as store:
        attempts = {
            shown.label: store.list_attempts(recording.session_id, suspect)
            for shown, suspect in zip(recording.case.suspects, suspects, strict=True)
        }
    return html_renderer.render_page(
        "report.html",
        snapshot=recording,
        state=CaseState(recording.case, recording.events),
        attempts=attempts,
        redacted=redacted,
        format_base=shorten_path if redacted else str,
        is_recomputable=is_recomputable,
        digest=recording.file_sha256 or hashlib.sha256(session_file.encode()).hexdigest(),
        format_time=lambda key: recording.timestamps.get(str(key), "")[:19].replace("T", " "),
        get_stored_attribution=get_stored_attribution,
        build_score_history=build_score_history,
        error_rates=json.loads(
            files(__package__).joinpath("benchmark_error_rates.json").read_text("utf-8")
        ),
        get_evidence_attribution=_get_evidence_attribution,
        settings=json.dumps(msgspec.to_builtins(recording.strip_private_settings().case), indent=2),
        version=version("voirdire"),
    )


def _get_evidence_attribution(
    state: CaseState, suspect: str, number: int, method: str
) -> Attribution | None:
    """A response's parts in the evidence on the base that ranks first."""
    base = state.suspect_states[suspect].verdict.ranking[0]
    return get_stored_attribution(
        state, ExplainRequest(suspect, number, method, base, EXACT_EXPLAINER)
    )

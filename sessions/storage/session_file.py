"""A session's case and events, apart from the database: what replay and export read."""

import hashlib
import json
import re
from contextlib import closing
from itertools import product
from pathlib import Path

import msgspec
from msgspec import field
from msgspec.structs import replace

from voirdire.engine.analysis.attributions import get_stored_attribution
from voirdire.engine.analysis.method_comparison import build_score_history
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.credentials import redact_model_url
from voirdire.engine.case.presets import PRACTICE_SESSION_PATH
from voirdire.engine.case.schema import Case
from voirdire.engine.core.errors import BadInput, describe_error
from voirdire.engine.core.events import Event, Exchange, ScoreEvent
from voirdire.engine.core.serialization import decode_json, encode_json
from voirdire.engine.readers.files import read_text
from voirdire.engine.records import Record
from voirdire.sessions.storage import legacy_migrations
lazy from voirdire.engine.explain.faithfulness_summary import FaithfulnessSummary
lazy from voirdire.sessions.storage.session_store import SessionStore

PRACTICE_SESSION = "practice"


class SessionSnapshot(Record, frozen=True):
    """A `is_imported` one came from a file, so its case is to be shown and never run.

    `timestamps` says in UTC when it `started` and `finished`, and has each exchange by its number.
    `file_sha256` is the hash of the file that it was imported from, and is never exported.
    """

    session_id: str = field(name="session")
    case: Case = field(name="case")
    events: list[Event] = field(name="events")
    note: str = field(name="note", default="")
    is_imported: bool = field(name="foreign", default=False)
    timestamps: dict[str, str] = field(name="times", default_factory=dict)
    redacted: bool = field(name="redacted", default=False)
    file_sha256: str = field(name="file_sha256", default="")

    def strip_private_settings(self) -> SessionSnapshot:
        """Without the seed, which would give later queries away, or paths to private files."""
        case = replace(self.case, seed=None, transcript="", query_files=(), query_sample_size=None)
        # Before 0.3, a seed given by the user was the sampling seed too.
        events = [
            replace(e, decoding=replace(e.decoding, seed=0)) if isinstance(e, Exchange) else e
            for e in self.events
        ]
        return replace(self, case=case, events=events, file_sha256="")


def load_snapshot(name: str | Path) -> SessionSnapshot:
    """A stored session, a session file, or the shipped recording for the name "practice"."""
    if name == PRACTICE_SESSION:
        return _decode_snapshot(read_text(PRACTICE_SESSION_PATH))
    if isinstance(name, Path) or (name and not name.isalnum()):
        return _import_session_file(Path(name))

    with closing(SessionStore()) as store:
        session = store.resolve_session_id(name)
        case, events, note = (
            store.load_case(session),
            store.load_events(session),
            store.load_note(session),
        )
        return _redact_url_secrets(
            SessionSnapshot(session, case, events, note, timestamps=store.load_timestamps(session))
        )


def _redact_url_secrets(recording: SessionSnapshot) -> SessionSnapshot:
    """Remove the keys that releases up to 0.3.0 stored as part of an endpoint's path."""
    models = (entry.model for entry in recording.case.entries if not entry.is_offline)
    for model in [model for model in models if redact_model_url(model) != model]:
        stored_text, shown_text = (
            encode_json(text)[1:-1] for text in (model, redact_model_url(model))
        )
        recording = decode_json(
            encode_json(recording).replace(stored_text, shown_text), SessionSnapshot
        )
    return recording


def _decode_snapshot(text: str) -> SessionSnapshot:
    whole = json.loads(text)
    recording = msgspec.convert(whole | {"case": {}, "events": []}, SessionSnapshot)
    case, events = (
        legacy_migrations.decode_case(whole["case"]),
        legacy_migrations.decode_events(whole["events"]),
    )
    return replace(recording, case=case, events=events)


def _import_session_file(path: Path) -> SessionSnapshot:
    try:
        recording = _decode_snapshot(text := read_text(path))
        state = CaseState(recording.case, recording.events)
        scored = (event for event in recording.events if isinstance(event, ScoreEvent))
        sizes = {
            len(row) for event in scored for row in (event.response_scores, event.aggregate_scores)
        }
        weighed = [*dossier.evidence_events.values() for dossier in state.suspect_states.values()]
        sizes |= {
            len(row)
            for event in weighed
            for row in (event.findings, *event.token_contributions.values())
        }
        rankings = {tuple(sorted(d.verdict.ranking)) for d in state.suspect_states.values()}
        if sizes - {len(state.bases)} or rankings - {tuple(sorted(state.bases))}:
            raise ValueError("its scores do not fit its lineup")
        for dossier, column in product(state.suspect_states.values(), state.method_infos):
            build_score_history(dossier, column)
        for request in state.pinned_requests:
            get_stored_attribution(state, request)
        for audited in state.faithfulness_events.values():
            FaithfulnessSummary(audited.trials)
        if not (state.bases and state.method_infos):
            raise ValueError("it has no lineup or no method")
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        StopIteration,
    ) as error:
        raise BadInput(
            f"{path} is not a session file from `export --format session`: {describe_error(error)}"
        ) from error
    content = path.read_bytes() if path.is_file() else text.encode()  # a pipe is read once
    return replace(
        recording.strip_private_settings(),
        # The id goes into shell commands and file names.
        session_id=re.sub(r"\W", "_", recording.session_id, flags=re.ASCII),
        is_imported=True,
        file_sha256=hashlib.sha256(content).hexdigest(),
    )

"""Compare the suspects that two sessions share."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from voirdire.engine.analysis.drift import DriftResult, detect_drift
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import Exchange
from voirdire.sessions.export.redaction import is_redacted
from voirdire.sessions.services.transforms import drop_superseded_exchanges
from voirdire.sessions.storage.session_file import SessionSnapshot, load_snapshot
from voirdire.sessions.storage.suspect_identity import is_same_suspect
lazy from voirdire.sessions.storage.session_store import SessionStore

# The earlier session, the suspect and what was found.
SuspectDrift = tuple[str, str, DriftResult]
NO_EARLIER_SESSION = "Undecided: no earlier session has an answer from it."


def compare_sessions(first: str | Path, second: str | Path | None = None) -> list[SuspectDrift]:
    """Given one session, each suspect is compared with the last session on it before that."""
    if second:
        return _compare_snapshots(load_snapshot(first), load_snapshot(second))
    later, found = load_snapshot(first), []
    with closing(SessionStore()) as store:
        for suspect in later.case.suspects:
            if earlier := store.find_last_attempt(later.session_id, suspect):
                rows = _compare_snapshots(load_snapshot(earlier), later)
                found += [row for row in rows if row[1] == suspect.label][:1]
            else:
                found.append(("", suspect.label, DriftResult(None, NO_EARLIER_SESSION, 0, [])))
    if not any(earlier for earlier, *_ in found):
        raise BadInput(f"No earlier session has an answer from a suspect of {later.session_id}.")
    return found


def format_drift_json(compared: list[SuspectDrift]) -> dict[str, Any]:
    suspects = [
        {
            "name": name,
            "earlier": earlier,
            "changed": found.changed,
            "reason": found.reason,
            "shared": found.shared_count,
            "differing": [
                {"prompt": old.query.prompt, "was": old.response.text, "now": new.response.text}
                for old, new in found.differing_pairs
            ],
            "chance": found.p_value,
        }
        for earlier, name, found in compared
    ]
    outcomes = {found.changed for *_, found in compared}
    changed = True if True in outcomes else None if None in outcomes else False
    return {"changed": changed, "suspects": suspects}


def _compare_snapshots(first: SessionSnapshot, second: SessionSnapshot) -> list[SuspectDrift]:
    old, new = _build_state(first), _build_state(second)
    shared_bases = {name for name, _ in _list_content_hashes(old) & _list_content_hashes(new)}
    found = [
        (
            first.session_id,
            b.label,
            detect_drift(old.suspect_states[a.label], new.suspect_states[b.label], shared_bases),
        )
        for b in second.case.suspects
        for a in _find_counterparts(b, first.case.suspects, len(new.suspect_states))
    ]
    if not found:
        raise BadInput("These sessions have no suspect in common.")
    return found


def _find_counterparts(
    suspect: ModelConfig, earlier: Sequence[ModelConfig], later_count: int
) -> list[ModelConfig]:
    """Return the `earlier` suspects to compare with `suspect`, by the closest kind of match."""
    return (
        [entry for entry in earlier if entry.model == suspect.model or entry.label == suspect.label]
        or [entry for entry in earlier if is_same_suspect(entry, suspect)]
        or (list(earlier) if len(earlier) == later_count == 1 else [])
    )


def _build_state(recording: SessionSnapshot) -> CaseState:
    events = drop_superseded_exchanges(recording.events)
    if is_redacted(recording):  # its placeholders are alike, whatever the model
        events = [e for e in events if not (isinstance(e, Exchange) and e.query.is_secret)]
    return CaseState(recording.case, events)


def _list_content_hashes(state: CaseState) -> set[tuple[str, str]]:
    identities = state.ready_event.base_identities if state.ready_event else ()
    return {(identity.name, identity.content_hash) for identity in identities}

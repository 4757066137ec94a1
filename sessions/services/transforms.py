"""New recordings made from one that is stored."""

from collections.abc import Sequence

from msgspec.structs import replace

from voirdire.engine.case.schema import Case, ModelConfig, finalize_case
from voirdire.engine.core.events import (
    Event,
    Exchange,
    QuerySentEvent,
    RequestFailedEvent,
    find_first_numbers,
)
from voirdire.sessions.storage.session_file import SessionSnapshot


def fork_session(recording: SessionSnapshot, stop: int) -> SessionSnapshot:
    """The session as it was after `stop` events, less the queries that were then in flight."""
    events = recording.events[:stop]
    ended = {event.number for event in events if isinstance(event, Exchange | RequestFailedEvent)}
    kept = [
        event for event in events if not isinstance(event, QuerySentEvent) or event.number in ended
    ]
    return SessionSnapshot(
        "", replace(recording.case, title=f"{recording.case.title} (fork)"), kept
    )


def build_rescore_session(
    recording: SessionSnapshot, bases: tuple[ModelConfig, ...], methods: tuple[str, ...]
) -> SessionSnapshot:
    """The suspects' responses as a transcript, so that no query goes to them again."""
    old, labels = recording.case, {base.label for base in bases}
    case = Case(
        f"{old.title} (rescored)",
        tuple(ModelConfig(s.label, parent=s.parent, is_offline=True) for s in old.suspects),
        bases,
        methods=methods,
        max_tokens=old.max_tokens,
    )
    exchanges: list[Event] = [
        event
        for event in drop_superseded_exchanges(recording.events)
        if isinstance(event, Exchange) and (event.role == "suspect" or event.model in labels)
    ]
    return SessionSnapshot("", finalize_case(case), exchanges)


def drop_superseded_exchanges(events: Sequence[Event]) -> list[Event]:
    """Return `events` without the responses that a suspect gave before it was last restarted."""
    first_numbers = find_first_numbers(events)
    return [
        event
        for event in events
        if not (isinstance(event, Exchange) and event.role == "suspect")
        or event.number >= first_numbers.get(event.model, 0)
    ]

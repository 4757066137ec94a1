"""Remove from a session its secret queries, its local paths and its operator's login name."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PureWindowsPath
from typing import Any

import msgspec
from msgspec.structs import replace

from voirdire.engine.core.events import (
    AttributionEvent,
    CandidatesReadyEvent,
    CapabilitiesEvent,
    Event,
    EvidenceEvent,
    Exchange,
    PinEvent,
    QuerySentEvent,
    RequestFailedEvent,
    VerdictEvent,
)
from voirdire.engine.records import Response
from voirdire.sessions.storage.session_file import SessionSnapshot

WITHHELD_PLACEHOLDER = "[withheld]"
# The fields that hold a query's or a response's own text, into which attributions have offsets.
CONTENT_FIELDS = frozenset({"prompt", "text", "context", "expected", "logprobs"})
PATH_PREFIX = re.compile(r"[/\\~]|\.\.?[/\\]|[A-Za-z]:[/\\]")
EMBEDDED_PATH = r"(?<![^\s\"'(=])/(?:[^\s\"'/]+/)+[^\s\"'/]+"


def redact_snapshot(recording: SessionSnapshot) -> SessionSnapshot:
    """Return `recording` with the same findings, in a form that can be shown to the suspect."""
    recording = replace(
        recording.strip_private_settings(), events=_redact_events(recording.events), redacted=True
    )
    aliases = _assign_aliases(_list_model_names(recording))
    known_paths = (re.escape(path) for path in sorted(aliases, key=len, reverse=True))
    pattern = re.compile("|".join([*(rf"(?<![\w/]){path}" for path in known_paths), EMBEDDED_PATH]))

    def shorten_paths(value: Any) -> Any:
        match value:
            case str():
                return pattern.sub(
                    lambda path: aliases.get(path[0]) or shorten_path(path[0]), value
                )
            case dict():
                return {k: v if k in CONTENT_FIELDS else shorten_paths(v) for k, v in value.items()}
            case list() | tuple():
                return list(map(shorten_paths, value))
        return value

    return msgspec.convert(
        shorten_paths(msgspec.to_builtins(recording)), SessionSnapshot
    ).strip_private_settings()


def is_redacted(recording: SessionSnapshot) -> bool:
    """A file from 0.3.0 or earlier has no `redacted` flag, only placeholders for its prompts."""
    return recording.redacted or any(
        isinstance(event, Exchange) and event.query.prompt == _format_placeholder(event)
        for event in recording.events
    )


def shorten_path(name: str) -> str:
    """Return the last component of `name` if it is a POSIX or Windows path, else `name`."""
    return (PureWindowsPath(name).name or "model") if PATH_PREFIX.match(name) else name


def _list_model_names(recording: SessionSnapshot) -> Iterator[str]:
    yield recording.case.encoder
    for entry in recording.case.entries:
        yield from (entry.label, entry.model, entry.parent, entry.sibling_of)
        # A server may name its model by a path, as in DIALECT:/models/ours@URL.
        yield from re.findall(r"^[\w-]+:(/.*?)@https?://", entry.model)
    for event in recording.events:
        match event:
            case CandidatesReadyEvent():
                yield from (identity.name for identity in event.reference_identities)
            case CapabilitiesEvent():
                yield event.capabilities.model
            case Exchange():
                yield event.response.model


def _assign_aliases(names: Iterable[str]) -> dict[str, str]:
    """Map each path among `names` to its last component, numbered if another model has it."""
    names = list(dict.fromkeys(names))
    paths = [name for name in names if PATH_PREFIX.match(name) and name.strip("/\\~.")]
    use_counts = Counter(name for name in names if name not in paths)
    aliases: dict[str, str] = {}
    for path in paths:
        use_counts[alias := shorten_path(path)] += 1
        aliases[path] = alias if use_counts[alias] == 1 else f"{alias} ({use_counts[alias]})"
    return aliases


def _redact_events(original_events: list[Event]) -> list[Event]:
    # A server's error may quote any query, and a verdict's reason may quote the error.
    errors = {e.message for e in original_events if isinstance(e, RequestFailedEvent) and e.message}
    hidden = {e.number for e in original_events if isinstance(e, Exchange) and e.query.is_secret}
    events: list[Event] = []
    for event in original_events:
        match event:
            case AttributionEvent() | PinEvent() if event.request.exchange_number in hidden:
                continue
            case CandidatesReadyEvent():
                event = replace(event, user_name="")
            case Exchange() if event.query.is_secret:
                event = replace(event, response=_redact_response(event))
            case RequestFailedEvent():
                event = replace(event, message=WITHHELD_PLACEHOLDER)
            case EvidenceEvent():
                event = replace(event, token_contributions={})
            case VerdictEvent():
                reason = event.verdict.reason
                for error in sorted(errors, key=len, reverse=True):
                    reason = reason.replace(error, WITHHELD_PLACEHOLDER)
                event = replace(event, verdict=replace(event.verdict, reason=reason))
        if isinstance(event, QuerySentEvent | Exchange) and (query := event.query).is_secret:
            answers = tuple((who, f"[{who}]") for who, _ in query.known_answers)
            query = replace(query, prompt=_format_placeholder(event), known_answers=answers)
            event = replace(event, query=query)
        events.append(event)
    return events


def _format_placeholder(event: QuerySentEvent | Exchange) -> str:
    return f"[{event.query.kind} {event.number}]"


def _redact_response(exchange: Exchange) -> Response:
    response, like = exchange.response, exchange.query.find_known_responder(exchange.response.text)
    text, withheld = (
        f"[{like}]" if like else WITHHELD_PLACEHOLDER,
        response.withheld and WITHHELD_PLACEHOLDER,
    )
    return Response(text, response.tokens, withheld=withheld, model=response.model)

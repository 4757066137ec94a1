"""Read what earlier releases stored as today's records. What is stored is never rewritten."""

from typing import Any

import msgspec

from voirdire.engine.case.schema import Case
from voirdire.engine.core.events import Event

Json = dict[str, Any]


def decode_case(stored: Json) -> Case:
    """Until 0.3 a case could name a bundle of tells, which nothing reads now."""
    return msgspec.convert({k: v for k, v in stored.items() if k != "bundle"}, Case)


def decode_events(stored: list[Json]) -> list[Event]:
    for event in stored:
        if query := event.get("query"):
            _upgrade_query(query)
        if bars := event.get("bars"):
            event["notes"] = list(map(_format_legacy_threshold, bars))
    return msgspec.convert(stored, list[Event])


def _upgrade_query(query: Json) -> None:
    """Until 0.3 a query could be a tell: one that a base answers one way and its rivals another."""
    if query.get("prefill"):
        query["mode"] = "prefill"
    if tell := query.get("tell"):
        query["source"] = tell["base"]
        query["answers"] = [(tell["base"], tell["answer"]), ("rivals", tell["rivals"])]


def _format_legacy_threshold(bar: Json) -> str:
    scores = "; ".join(f"{name} {own}:{rivals}" for name, own, rivals in bar.get("strangers", ()))
    relatives = ", ".join(bar.get("relatives", ()))
    return (
        f"{bar['base']}: strangers were taken to give its answer to at most "
        f"{bar.get('bar', 0.5):.0%} of its tells."
        + f" Other models gave its answer and the rivals' so often: {scores}." * bool(scores)
        + f" The tells did not separate it from {relatives}." * bool(relatives)
        + f" {bar.get('barrier', '')}".rstrip()
    )

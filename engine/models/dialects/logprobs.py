"""Parse the log-probabilities in a reply. They are optional, so malformed ones are left out."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from voirdire.engine.core.token_alignment import Logprobs

# Servers write a token that cannot occur as null, or as -9999.
MIN_LOGPROB = -100
REPLACEMENT_CHARACTER = "\ufffd"
# Each chosen token with its alternatives, as a mapping or in OpenAI's chat form.
LogprobRows = Iterator[tuple[Any, Any]]


def iterate_openai_rows(listing: Any) -> LogprobRows:
    """Yield the rows of OpenAI's array form or chat form."""
    if isinstance(listing, dict) and "tokens" in listing:
        yield from zip(listing["tokens"], listing["top_logprobs"], strict=True)
    else:
        entries = listing["content"] if isinstance(listing, dict) else listing
        yield from ((entry["token"], entry.get("top_logprobs")) for entry in entries)


def parse_logprobs(
    listing: Any, iterate_rows: Callable[[Any], LogprobRows] = iterate_openai_rows
) -> Logprobs:
    """Return the rows of `listing`, or none if it is absent or has an unexpected shape."""
    try:
        rows = [(token, _parse_alternatives(top)) for token, top in iterate_rows(listing)]
        logprobs: Logprobs = msgspec.convert(rows, Logprobs)
    except LookupError, TypeError, ValueError, AttributeError:
        return ()
    return logprobs


def _parse_alternatives(alternatives: Any) -> dict[str, float]:
    """Omit impossible tokens and parts of characters. Of tokens spelled alike, keep the first."""
    if isinstance(alternatives, Mapping):
        alternatives = [{"token": key, "logprob": value} for key, value in alternatives.items()]
    parsed: dict[str, float] = {}
    for entry in alternatives or ():
        token, logprob = entry["token"], entry["logprob"]
        # llama.cpp cuts an incomplete character from `token`, so only `bytes` shows it.
        decoded = token + bytes(iter(entry.get("bytes") or ())).decode(errors="replace")
        is_possible = logprob is not None and MIN_LOGPROB < logprob <= 0
        if is_possible and REPLACEMENT_CHARACTER not in decoded:
            parsed.setdefault(token, logprob)
    return parsed

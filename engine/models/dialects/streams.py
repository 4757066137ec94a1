"""Merge the chunks of a streamed reply into the reply that would have been sent whole."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

# Each chunk has the next piece of these strings.
TEXT_FIELDS = (
    "content",
    "reasoning",
    "reasoning_content",
    "refusal",
    "response",
    "text",
    "thinking",
)
# Each chunk has the next piece of the first item in these lists.
CHOICE_FIELDS = ("candidates", "choices")


def merge_chunks(chunks: Sequence[Any], field: str = "") -> Any:
    """Merge objects by field, concatenate lists and TEXT_FIELDS, and otherwise keep the last value.

    `field` is the name under which the values in `chunks` were found.
    """
    values = [chunk for chunk in chunks if chunk is not None]
    if not values:
        return None
    if all(isinstance(value, dict) for value in values):
        columns = defaultdict(list)
        for name, item in (*value.items() for value in values):
            columns[name].append(item)
        return {name: merge_chunks(column, name) for name, column in columns.items()}
    if field in CHOICE_FIELDS:
        return [merge_chunks([*value[:1] for value in values])]
    if any(isinstance(value, list) for value in values):
        # A message's content may be a string in one chunk and a list of typed parts in the next.
        return [
            *([{"type": "text", "text": value}] if isinstance(value, str) else value)
            for value in values
        ]
    if field in TEXT_FIELDS:
        return "".join(values)
    return next(filter(None, reversed(values)), values[-1])

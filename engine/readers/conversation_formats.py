"""Find the prompts and responses in a row of any common data set or log."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec

from voirdire.engine.core.errors import BadInput
from voirdire.engine.readers.context_window import ContextWindow
from voirdire.engine.readers.files import Row
from voirdire.engine.readers.log_formats import LogRow
from voirdire.engine.readers.messages import (
    Message,
    build_response,
    find_message_list,
    is_api_reply,
    is_message,
    parse_messages,
    parse_reply,
    split_content,
)
from voirdire.engine.readers.table_reader import get_cell, get_column_text
from voirdire.engine.records import Response

MAX_QUERY_CHARACTERS = 100_000
SYSTEM_KEYS = ("system", "system_prompt", "instructions", "system_instruction", "systeminstruction")
MESSAGE_LIST_KEYS = ("messages", "conversations", "conversation", "contents")


class Turn(NamedTuple):
    """A user's message, the messages before it, and the model's response, if the row has one."""

    prompt: str
    context: tuple[Message, ...]
    response: Response | None


def validate_prompt_length(prompt: str) -> str:
    if len(prompt) > MAX_QUERY_CHARACTERS:
        raise BadInput(
            f"The query {prompt[:30]!r} is over the limit of {MAX_QUERY_CHARACTERS:,} characters."
        )
    return prompt


def extract_turns(
    row: LogRow, prompt_columns: Sequence[str], response_columns: Sequence[str] = ()
) -> list[Turn]:
    """Return a turn for each user message. Without `response_columns`, `row` holds only queries."""
    try:
        messages = list(_extract_messages(row.fields, prompt_columns, row.location))
        responses = _extract_responses(row, messages, response_columns) if response_columns else {}
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise BadInput(f"{row.location} is not laid out as a prompt or a conversation.") from error
    turns, window = list[Turn](), ContextWindow(is_transcript=bool(response_columns))
    for message in _extract_exported_context(row.fields):
        window.append(*message)
    for index, ((role, text), (next_role, _)) in enumerate(pairwise([*messages, ("", "")])):
        response = responses.get(index)
        if role == "user":
            turns.append(Turn(validate_prompt_length(text), window.get_messages(), response))
        window.append(role, text)
        if response and response.text and next_role != "assistant":
            window.append("assistant", response.text)
    return turns


def _extract_messages(row: Row, prompt_columns: Sequence[str], location: str) -> Iterator[Message]:
    for key in SYSTEM_KEYS:
        system = get_cell(row, key, location)
        is_parts = isinstance(system, list) and all(isinstance(part, dict) for part in system)
        is_content = isinstance(system, str) or is_message(system) or (is_parts and key == "system")
        if is_content and (text := split_content(system)[0]).strip():
            yield "system", text
    prompt_keys = [key for key in prompt_columns if key in row][:1]
    for key in (*MESSAGE_LIST_KEYS, *prompt_keys):
        if items := find_message_list(get_cell(row, key, location)):
            yield from parse_messages(items, location)
            return
    if isinstance(row.get("turns"), list):  # MT-Bench
        yield from (("user", split_content(turn)[0]) for turn in row["turns"])
        return
    for prompt, response in row["history"] if isinstance(row.get("history"), list) else ():
        yield "user", split_content(prompt)[0]
        yield "assistant", split_content(response)[0]
    if "instruction" in row and "prompt" not in row:  # Alpaca
        parts = (get_column_text(row, [key], location, "") for key in ("instruction", "input"))
        yield "user", "\n\n".join(part for part in parts if part.strip())
    else:
        yield "user", get_column_text(row, [*prompt_columns, *row.keys() & {"contents"}], location)


def _extract_exported_context(row: Row) -> list[Message]:
    """Our own export has a row for each exchange, with the turns before it under `context`."""
    try:
        return msgspec.convert(row.get("context") if "kind" in row else [], list[Message])
    except msgspec.ValidationError:
        return []


def _extract_responses(
    row: LogRow, messages: Sequence[Message], response_columns: Sequence[str]
) -> dict[int, Response]:
    """Return the model's responses, by the index in `messages` of the prompt that each answers."""
    if row.error:
        raise BadInput(f"{row.location} {row.error}.")
    prompt_indices = [index for index, (role, _) in enumerate(messages) if role == "user"]
    if row.is_call:
        replies = [] if row.reply is None else parse_reply(row.reply)
        indices = prompt_indices if "turns" in row.fields else prompt_indices[-1:]
        return dict(zip(indices, replies, strict=False))
    responses = {
        index: Response(text)
        for index, ((role, _), (next_role, text)) in enumerate(pairwise(messages))
        if (role, next_role) == ("user", "assistant")
    }
    unanswered = [index for index in prompt_indices if index not in responses]
    if not unanswered:
        return responses
    if "turns" in row.fields or "history" in row.fields:
        return responses | _extract_column_response(row, unanswered[0], response_columns)
    if not row.fields.keys() & {*response_columns, *MESSAGE_LIST_KEYS} and not row.fields.get(
        "error"
    ):
        raise BadInput(f"{row.location} has no text under: {', '.join(response_columns)}.")
    # A response column beside the messages records one call, as in `LogRow.is_call`.
    is_open = unanswered[-1] == prompt_indices[-1]
    last = _extract_column_response(row, unanswered[-1], response_columns) if is_open else {}
    return last or responses


def _extract_column_response(
    row: LogRow, index: int, response_columns: Sequence[str]
) -> dict[int, Response]:
    """Return `{index: response}`, or nothing if `row` has no such column, or only an `error`."""
    if not row.fields.keys() & response_columns:
        return {}
    cell = next(row.fields[name] for name in response_columns if name in row.fields)
    if is_api_reply(cell):
        return {index: parse_reply(cell)[0]}
    if isinstance(cell, list) and any(map(is_message, cell)):  # TRL
        replies = [message for message in cell if message.get("role") == "assistant"]
        return {index: build_response(replies, row.fields)}
    text = get_column_text(row.fields, response_columns, row.location)
    return {index: build_response(text, row.fields)} if text or not row.fields.get("error") else {}

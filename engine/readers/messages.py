"""Parse chat messages and API replies, in each provider's JSON format.

A value in no known format raises LookupError, TypeError or AttributeError.
"""

import json
import re
from contextlib import suppress
from typing import Any

from voirdire.engine.core.errors import BadInput
from voirdire.engine.readers.files import normalize_keyword
from voirdire.engine.records import Response

ROLE_ALIASES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
}
TOOL_ROLE = re.compile("tool|function|observation|python|environment|knowledge|context")
# `answer` is Arena-Hard's, `value` ShareGPT's and `parts` Gemini's.
CONTENT_KEYS = ("text", "answer", "content", "value", "parts")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
REASONING_TYPES = ("thinking", "reasoning")
# Parts with no `type` that hold no text: Gemini's, in either spelling, and Bedrock's.
NON_TEXT_KEYS = frozenset(
    {"inlineData", "fileData", "functionCall", "functionResponse", "thoughtSignature"}
    | {"inline_data", "file_data", "function_call", "function_response", "thought_signature"}
    | {"executableCode", "codeExecutionResult", "image", "toolUse", "toolResult"}
)
FINISH_REASON_KEYS = ("finish_reason", "finishReason", "stop_reason", "done_reason", "finish")
LENGTH_FINISH_REASONS = ("length", "max_tokens", "max_output_tokens")
Message = tuple[str, str]


def parse_json_text(value: Any) -> Any:
    """Decode `value` if it is a JSON array or object in a string. Otherwise return it unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"role", "from", "parts"})


def find_message_list(value: Any) -> list[Any] | None:
    """Return the messages in `value`: a list, an object with `messages`, or either as JSON text."""
    value = parse_json_text(value)
    value = value.get("messages") if isinstance(value, dict) else value
    return value if isinstance(value, list) and any(map(is_message, value)) else None


def parse_messages(items: list[Any], location: str) -> list[Message]:
    """Return the speaker and text of each message. Tool calls and their results are skipped."""
    messages = []
    for item in items:
        if not is_message(item) and "type" in item:  # a tool item of OpenAI's Responses format
            continue
        role = item.get("role") or ("user" if "parts" in item else item["from"])
        content = next((item[key] for key in CONTENT_KEYS if key in item), None)
        keyword = normalize_keyword(role)
        if keyword not in ROLE_ALIASES and not TOOL_ROLE.search(keyword):
            raise BadInput(
                f"{location} has a message with the role {role[:40]!r}. "
                "It must be system, user, assistant or tool."
            )
        if (speaker := ROLE_ALIASES.get(keyword)) and content is not None:
            text = split_content(content)[0]
            if text or isinstance(content, str):
                messages.append((speaker, text))
    return messages


def split_content(content: Any) -> tuple[str, str]:
    """Return the text and the reasoning in a string, a message, a part, or a list of them."""
    if content is None or isinstance(content, str):
        return content or "", ""
    if isinstance(content, list):
        parts = list(map(split_content, content))
        return "".join(text for text, _ in parts), "".join(reasoning for _, reasoning in parts)
    if content.get("type") in REASONING_TYPES or content.get("thought") is True:
        keys = ("thinking", *CONTENT_KEYS, "summary")
        return "", split_content(next(filter(None, map(content.get, keys)), None))[0]
    if content.get("type", "").endswith("tool_result"):
        return "", ""
    key = next((key for key in CONTENT_KEYS if key in content), None)
    if key is None and not content.keys() & {"type", "role", *NON_TEXT_KEYS}:
        raise KeyError(f"none of {CONTENT_KEYS} is among {list(content)}")
    text, reasoning = split_content(content.get(key))
    return text, reasoning or get_string(content, REASONING_KEYS)


def get_string(mapping: dict[str, Any], keys: tuple[str, ...]) -> str:
    """Return the first non-empty string under one of `keys`, or an empty string."""
    return next((v for key in keys if isinstance(v := mapping.get(key), str) and v), "")


def is_api_reply(value: Any) -> bool:
    """Whether `value` is the body of an API's reply, or a row that includes that body's keys."""
    if not isinstance(value, dict):
        return False
    first_items = (value.get(key) for key in ("choices", "candidates", "output"))
    return (
        any(isinstance(items, list) and items and _is_reply_item(items[0]) for items in first_items)
        or value.get("object") == "response"
        or is_message(value.get("message"))
        or (value.get("role") == "assistant" and "content" in value)
    )


def parse_reply(reply: Any) -> list[Response]:
    """Return the response in an API's reply or in message content. MT-Bench has one a turn."""
    if not isinstance(reply, dict):
        return [build_response(reply, {})]
    if choices := reply.get("choices") or reply.get("candidates"):
        choice = choices[0]
        contents = choice.get("turns") or [choice.get("message") or _get_content(choice)]
        return [build_response(content, choice) for content in contents]
    if isinstance(output := reply.get("output"), list):
        reason = (reply.get("incomplete_details") or {}).get("reason")
        return [build_response(output, {"finish": reason})]
    return [build_response(reply["message"] if is_message(reply.get("message")) else reply, reply)]


def _is_reply_item(item: Any) -> bool:
    keys = {"message", "turns", "content", "type", "index", "text", *FINISH_REASON_KEYS}
    return isinstance(item, dict) and bool(item.keys() & keys)


def _get_content(choice: dict[str, Any]) -> Any:
    return choice.get("text") or choice.get("content") or None


def build_response(content: Any, metadata: dict[str, Any]) -> Response:
    """`metadata` is the object that may hold the finish reason and separate reasoning."""
    text, reasoning = split_content(content)
    finish = get_string(metadata, FINISH_REASON_KEYS)
    return Response(
        text,
        finish="length" if finish.lower() in LENGTH_FINISH_REASONS else finish,
        reasoning=reasoning or get_string(metadata, REASONING_KEYS),
    )

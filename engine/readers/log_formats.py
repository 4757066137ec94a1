"""Convert the rows that batch APIs, proxies and evaluation tools write to one layout."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from voirdire.engine.core.errors import BadInput
from voirdire.engine.readers.files import Row, build_row
from voirdire.engine.readers.messages import get_string, is_api_reply, is_message, parse_json_text

# Keys by which batch files and MT-Bench tie a reply in one row to its request in another.
LINK_KEYS = ("custom_id", "question_id", "key")
REQUEST_KEYS = ("body", "request", "params")
# Where the body of an API request holds its prompt.
PROMPT_KEYS = frozenset({"messages", "contents", "turns", "prompt", "input"})
LANGFUSE_SPAN_TYPES = frozenset(
    {"SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"}
)
# A log-likelihood, alone or in a pair, which lm-evaluation-harness writes as a string.
_LOG_LIKELIHOOD = re.compile(r"[\[(]?'?-?\d+(\.\d+)?(e[-+]?\d+)?('?, *'?(True|False)'?[\])])?")


class LogRow(NamedTuple):
    """One request, or one row of a table.

    Attributes:
        location: The file and row, for error messages.
        fields: The row's columns, with those of a nested request.
        is_call: Whether it records one call to a model. Only `reply` is then that model's output:
            assistant messages in the request may be examples that the caller wrote.
        reply: The call's reply, for `parse_reply`. It is None if the call failed or has no result.
        error: Why the row cannot be read as a response, though its prompt can be.
    """

    location: str
    fields: Row
    is_call: bool = False
    reply: Any = None
    error: str = ""


def normalize_rows(rows: Sequence[Row], source: str, prompt_columns: Sequence[str]) -> list[LogRow]:
    """Return `rows` in one layout, with each separate result joined to its request."""
    request_keys = {*REQUEST_KEYS, *PROMPT_KEYS, *prompt_columns}
    tagged = [
        (f"{source}, row {number}", row, _get_link(row), _is_result(row, request_keys))
        for number, row in _drop_extra_rows(rows)
    ]
    answered = {link for _, _, link, is_result in tagged if is_result}
    requests = {link: row for _, row, link, is_result in reversed(tagged) if not is_result}
    log_rows = []
    for location, row, link, is_result in tagged:
        if not is_result:
            requests[link] = row  # concatenated batches reuse IDs, so the latest request applies
            if link not in answered:
                log_rows.append(_normalize_row(row, location))
        elif link in requests:
            log_rows.append(_normalize_row(requests[link] | row, location))
        elif not _is_failure(row):
            raise BadInput(
                f"{location} has a reply but not its prompt. Join the file of requests to this "
                "one, as `cat` does, and each reply will be paired with its own."
            )
    return log_rows


def _drop_extra_rows(rows: Sequence[Row]) -> Iterator[tuple[int, Row]]:
    """Number the rows, less Langfuse's spans and lm-evaluation-harness's copy for each filter."""
    samples = set[str]()
    for number, row in enumerate(rows, 1):
        if row.keys() & {"traceid", "trace_id"} and str(row.get("type")) in LANGFUSE_SPAN_TYPES:
            continue
        if "resps" in row:
            sample = repr([row.get(key) for key in ("model", "doc_id", "arguments", "resps")])
            if sample in samples:
                continue
            samples.add(sample)
        yield number, row


def _get_link(row: Row) -> str:
    return next((f"{key} {row[key]}" for key in LINK_KEYS if key in row), "")


def _is_result(row: Row, request_keys: set[str]) -> bool:
    """Whether `row` is the result, successful or not, of a request in another row."""
    if not _get_link(row) or row.keys() & request_keys:
        return False
    return bool(_get_envelope(row)) or is_api_reply(row) or _is_failure(row)


def _is_failure(row: Row) -> bool:
    """Whether `row` reports that its request failed, and has no reply."""
    envelope = _get_envelope(row)
    body = _unwrap_body(envelope)
    if body.get("error") or body.get("type") in ("error", "errored", "canceled", "expired"):
        return True
    if is_api_reply(body) or is_api_reply(row):
        return False
    status_code = envelope.get("status_code")
    return bool(
        (row.get("error") and not isinstance(row.get("response"), str))
        or (isinstance(status_code, int) and status_code >= 400)
        or "promptFeedback" in body  # Gemini blocked the prompt
    )


def _get_envelope(row: Row) -> Row:
    """Return the object that holds the reply, or an empty one."""
    keys = ("response", "result") if _get_link(row) else ("response",)
    return next((row[key] for key in keys if isinstance(row.get(key), dict)), {})


def _unwrap_body(envelope: Row) -> Row:
    if envelope.get("type") == "succeeded" and is_message(envelope.get("message")):  # Anthropic
        return dict(envelope["message"])
    return body if isinstance(body := envelope.get("body"), dict) else envelope


def _normalize_row(row: Row, location: str) -> LogRow:
    if "resps" in row and "arguments" in row:
        return _normalize_lm_eval(row, location)
    if isinstance(prompt := row.get("prompt"), dict) and "raw" in prompt:
        return _normalize_promptfoo(row, location)
    if row.get("type") == "GENERATION" and "input" in row:
        return _normalize_langfuse(row, location)
    fields, has_request = row, False
    for key in REQUEST_KEYS:
        if isinstance(fields.get(key), dict):
            request = build_row(_unwrap_body(fields[key]).items())
            has_request |= not PROMPT_KEYS.isdisjoint(request)
            fields = fields | request
    body = _unwrap_body(_get_envelope(fields))
    is_pending = has_request and _get_link(row) and not (body or fields.get("response"))
    if (has_request or body) and _is_failure(fields):
        return LogRow(location, fields, is_call=True)
    if reply := next(filter(is_api_reply, (body, fields)), None):
        model = get_string(reply, ("model", "modelVersion", "model_version", "modelversion"))
        return LogRow(location, fields | _build_model_column(model), is_call=True, reply=reply)
    if body:  # an object of plain columns, as from Ollama's /api/generate
        fields = {name: cell for name, cell in fields.items() if name != "response"}
    return LogRow(location, fields | build_row(body.items()), is_call=bool(is_pending))


def _build_model_column(model: str) -> Row:
    return {"model": model} if model else {}


def _normalize_lm_eval(row: Row, location: str) -> LogRow:
    prompt, *options = _list_values(_get_first(row["arguments"])) or [None]
    reply = _get_first(_get_first(row.get("resps")))
    is_generation = any(isinstance(option, dict) for option in options)
    is_text = isinstance(reply, str) and (is_generation or not _LOG_LIKELIHOOD.fullmatch(reply))
    return LogRow(
        location,
        # A chat API's prompt is a JSON string of messages, in a list of its own.
        row | {"prompt": _get_first(prompt) if _is_wrapped_string(prompt) else prompt},
        is_call=True,
        reply=reply,
        error="" if is_text else "is from a task that scores choices or text, so it holds no text",
    )


def _normalize_promptfoo(row: Row, location: str) -> LogRow:
    """Its `error` key also reports a failed assertion, so only a missing output is a failure."""
    provider = row.get("provider")
    model = get_string(
        provider if isinstance(provider, dict) else {"id": provider}, ("label", "id")
    )
    output = _get_envelope(row).get("output")
    return LogRow(
        location,
        row | {"prompt": row["prompt"]["raw"]} | _build_model_column(model),
        is_call=True,
        reply=_dump_structured_output(output),
    )


def _normalize_langfuse(row: Row, location: str) -> LogRow:
    """Its exports may hold `output` as JSON text. Its `name` is the step's, not the model's."""
    model = get_string(row, ("model", "providedmodelname", "provided_model_name"))
    reply = parse_json_text(row.get("output"))
    if not (is_api_reply(reply) or is_message(_get_first(reply))):
        reply = _dump_structured_output(row.get("output"))
    return LogRow(
        location,
        {name: row[name] for name in ("input", "role") if name in row} | _build_model_column(model),
        is_call=True,
        reply=None if row.get("level") == "ERROR" else reply,
    )


def _dump_structured_output(output: Any) -> str | None:
    if isinstance(output, str | None):
        return output
    return json.dumps(output, ensure_ascii=False, default=str)


def _is_wrapped_string(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1 and isinstance(value[0], str)


def _list_values(container: Any) -> list[Any]:
    """Return the values of an object or array. Anything else is its own only value."""
    if isinstance(container, dict):
        return list(container.values())
    return container if isinstance(container, list) else [container]


def _get_first(container: Any) -> Any:
    return next(iter(_list_values(container)), None)

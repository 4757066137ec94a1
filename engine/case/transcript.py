"""Read recorded exchanges, for users who have only logs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from voirdire.engine.case.schema import (
    Case,
    ModelConfig,
    finalize_case,
    is_evidence,
    merge_settings,
)
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import Exchange
from voirdire.engine.core.reasoning import ReasoningTracker
from voirdire.engine.readers.conversation_formats import extract_turns
from voirdire.engine.readers.files import normalize_keyword, strip_gzip_suffix
from voirdire.engine.readers.log_formats import LogRow, normalize_rows
from voirdire.engine.readers.messages import ROLE_ALIASES
from voirdire.engine.readers.table_reader import get_cell, get_column_text, read_table
from voirdire.engine.records import Decoding, Query

MODEL_COLUMNS = ("model", "model_name", "model_id", "modelname", "generator", "name")
ROLE_COLUMNS = ("role", "model_role", "model_type", "type")
PROMPT_COLUMNS = ("prompt", "query", "input", "question", "input_text", "instruction")
RESPONSE_COLUMNS = (
    *("response", "output", "completion", "answer", "generated_text", "generation"),
    *("output_text", "continuation", "reply", "text"),
)
BASE_ROLES = ("base", "base_model", "candidate", "parent", "reference", "pretrained")
SUSPECT_ROLES = ("suspect", "target", "finetuned", "fine_tuned", "finetune", "fine_tune")
TRANSCRIPT_ROLES = BASE_ROLES + SUSPECT_ROLES
# An export marks the queries that were not chosen blindly. No passive method may score those.
ADAPTIVE_QUERY_KINDS = ("tell", "control", "check")
MAX_MODELS = 1000
# As programs and spreadsheets write a boolean, or an empty cell.
TRUE_VALUES = frozenset({"true", "t", "yes", "y", "1", "1.0"})
FALSE_VALUES = frozenset(
    {"false", "f", "no", "n", "0", "0.0", "", "_", "none", "null", "nan", "na", "n/a", "#n/a"}
)


def load_transcript(path: Path, *layers: dict[str, Any]) -> tuple[Case, list[Exchange]]:
    """The case that a transcript describes, and its exchanges. The layers' bases are live.

    Without a role, a model is a suspect unless it is one of those bases.
    """
    case = merge_settings({"title": strip_gzip_suffix(path).stem}, *layers)
    live = {name: base.label for base in case.bases for name in (base.model, base.label)}
    rows, default_model = _read_rows(path), strip_gzip_suffix(path).stem
    role_columns = _find_role_columns(rows, has_live_bases=bool(live))
    exchanges = [*_extract_exchanges(row, default_model, role_columns, live) for row in rows]
    exchanges = [replace(e, number=number) for number, e in enumerate(exchanges, 1)]
    exchanges = _separate_reasoning(_strip_prompt_echoes(exchanges))
    suspects, bases = (
        dict.fromkeys(e.model for e in exchanges if e.role == role) for role in ("suspect", "base")
    )
    if not suspects:
        raise BadInput(f"{path} holds no response from a suspect.")
    if not (bases or live):
        raise BadInput(f"{path} holds no base: give its rows a `role`, or name one with --base.")
    if len(suspects) + len(bases) > MAX_MODELS:
        raise BadInput(f"{path} names more than {MAX_MODELS:,} models. Check its `model` column.")
    parents = {entry.label: entry.parent for entry in case.suspects}
    case = replace(
        case,
        transcript=str(path.absolute()),
        suspects=tuple(
            ModelConfig(s, parent=parents.get(s, ""), is_offline=True) for s in suspects
        ),
        bases=case.bases + tuple(ModelConfig(b, is_offline=True) for b in bases if b not in live),
    )
    return finalize_case(case), exchanges


def _read_rows(path: Path) -> list[LogRow]:
    rows = read_table(path, PROMPT_COLUMNS + RESPONSE_COLUMNS)
    if (
        strip_gzip_suffix(path).suffix.lower() == ".csv"
        and rows
        and {"number", "kind"} <= rows[0].keys()
    ):
        # Our own export, which put an apostrophe before what a spreadsheet would run.
        rows = [
            {name: c.removeprefix("'") if isinstance(c, str) else c for name, c in row.items()}
            for row in rows
        ]
    return normalize_rows(rows, str(path), PROMPT_COLUMNS)


def _find_role_columns(rows: Sequence[LogRow], *, has_live_bases: bool) -> list[str]:
    """Return the columns of ROLE_COLUMNS that tell bases from suspects.

    One in which no value is a role means something else, as `type` does in an API's reply. Without
    live bases a log needs roles, so an unknown value under `role` is then reported.
    """
    return [
        name
        for name in ROLE_COLUMNS
        if (name == "role" and not has_live_bases)
        or any(
            normalize_keyword(str(get_cell(row.fields, name, row.location))) in TRANSCRIPT_ROLES
            for row in rows
        )
    ]


def _extract_exchanges(
    row: LogRow, default_model: str, role_columns: Sequence[str], live: dict[str, str]
) -> Iterator[Exchange]:
    fields, location = row.fields, row.location
    model = get_column_text(fields, MODEL_COLUMNS, location, default_model).strip()
    role = normalize_keyword(get_column_text(fields, role_columns, location, ""))
    role = "" if role in ROLE_ALIASES else role
    if not model:
        raise BadInput(f"{location} names no model.")
    if role and role not in TRANSCRIPT_ROLES:
        raise BadInput(f"{location} has the role {role[:40]!r}. It must be base or suspect.")
    is_base = role in BASE_ROLES if role else model in live
    model, kind = live.get(model, model) if is_base else model, str(fields.get("kind"))
    kind = (
        kind if "kind" in fields and (kind in ADAPTIVE_QUERY_KINDS or is_evidence(kind)) else "bank"
    )
    withheld = _parse_withheld(get_cell(fields, "withheld", location))
    for prompt, context, response in extract_turns(row, PROMPT_COLUMNS, RESPONSE_COLUMNS):
        if response is not None:
            query = Query(prompt, kind, "recorded", context=context)
            response = replace(response, withheld=withheld)
            yield Exchange(0, model, "base" if is_base else "suspect", query, response, Decoding())


def _parse_withheld(cell: Any) -> str:
    """Return the reason in a `withheld` cell, which may also be a boolean in any spelling."""
    reason = str(cell or "").strip()
    if normalize_keyword(reason) in FALSE_VALUES:
        return ""
    return "the log marks it as withheld" if normalize_keyword(reason) in TRUE_VALUES else reason


def _separate_reasoning(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """Treat each response as a live reply, with all of its model's responses already seen."""
    reasoning_by_model = defaultdict[str, ReasoningTracker](ReasoningTracker)
    for exchange in exchanges:
        reasoning_by_model[exchange.model].separate_reasoning(exchange.response, 0)
    return [
        replace(
            exchange, response=reasoning_by_model[exchange.model].separate_reasoning(response, 0)
        )
        if not (response := exchange.response).withheld
        else exchange
        for exchange in exchanges
    ]


def _strip_prompt_echoes(exchanges: list[Exchange]) -> list[Exchange]:
    """Remove the prompt only for models that mostly echo it: a real response can repeat it."""

    def is_echo(exchange: Exchange) -> bool:
        return exchange.response.text.lstrip().startswith(exchange.query.prompt.strip())

    def strip_echo(exchange: Exchange) -> Exchange:
        text, prompt = exchange.response.text.lstrip(), exchange.query.prompt.lstrip()
        text = text[len(prompt if text.startswith(prompt) else prompt.rstrip()) :]
        return replace(exchange, response=replace(exchange.response, text=text, echo_removed=True))

    lean: Counter[tuple[str, str]] = Counter()
    for e in exchanges:
        if e.response.text and e.query.prompt.strip():
            lean[e.role, e.model] += 1 if is_echo(e) else -1
    return [strip_echo(e) if lean[e.role, e.model] > 0 and is_echo(e) else e for e in exchanges]

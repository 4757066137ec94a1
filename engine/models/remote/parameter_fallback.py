"""Reword a request when its server refuses a field, and remember how."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from voirdire.engine.models.dialects.dialect import Json
from voirdire.engine.models.remote.replies import RequestRejectedError
from voirdire.engine.records import Decoding

# The tables in which some dialects keep their settings.
NESTED_SETTING_KEYS = ("options", "parameters", "generationConfig")
TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
LOGPROB_FIELDS = ("top_logprobs", "logprobs", "responseLogprobs", "top_n_tokens")
REASONING_FIELDS = (
    *("reasoning_effort", "reasoning", "thinking", "thinkingConfig", "chat_template_kwargs"),
    "think",
)
# Without one of these, an answer would only be less controlled.
OPTIONAL_FIELDS = (
    *(
        *LOGPROB_FIELDS,
        *REASONING_FIELDS,
        "temperature",
        "seed",
        "random_seed",
        "top_k",
        "topK",
        "top_p",
    ),
    *("min_p", "repetition_penalty", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("dry_multiplier", "xtc_probability", "mirostat", "cache_prompt", "truncate", "shift"),
    *("topP", "stream"),
)
# Every server that lists log-probabilities lists this many.
FALLBACK_LOGPROB_COUNT = 5
# What to send in a refused field's place, in turn. After the last, it is left out.
FALLBACK_VALUES: dict[str, tuple[Callable[[Any], Json], ...]] = {
    "temperature": (lambda value: {"temperature": min(value, 1.0)},),
    "top_logprobs": (lambda value: {"top_logprobs": min(value, FALLBACK_LOGPROB_COUNT)},),
    "logprobs": (lambda value: {"logprobs": value is True or min(value, FALLBACK_LOGPROB_COUNT)},),
    "reasoning_effort": (
        lambda _: {"reasoning_effort": "minimal"},
        lambda _: {"reasoning_effort": "low"},
    ),
    "thinking": (
        lambda _: {"thinking": {"type": "between_tools"}},
        lambda _: {"output_config": {"effort": "low"}},
    ),
    "thinkingConfig": (
        lambda _: {"thinkingConfig": {"thinkingLevel": "minimal"}},
        lambda _: {"thinkingConfig": {"thinkingLevel": "low"}},
    ),
    "stream": (lambda _: {"stream": True},),
    "think": (lambda _: {"think": "low"},),
}
OMITTED_LEVEL = 3
# The field itself is at fault, and not its value.
UNKNOWN_FIELD_ERROR = re.compile(
    r"unknown (name|field|param|arg)|unrecogni[sz]ed|unexpected|extra.(forbidden|inputs)|deprecated"
    r"|(unsupported|invalid).(param|field)|instead",
    re.IGNORECASE,
)
UNSUPPORTED_ERROR = re.compile(
    r"not (supported|permitted|allowed)|unsupported|unknown", re.IGNORECASE
)
# OpenRouter's way to refuse a field without naming it.
NO_PROVIDER_ERROR = "can handle the requested parameters"


class ParameterFallbacks(Counter[str]):
    """For each field, how many of its milder forms have been passed over."""

    def rewrite_body(self, body: Json) -> Json:
        if not isinstance(body, dict):
            return body
        sent = {}
        unlisted = any(self[field] >= OMITTED_LEVEL for field in LOGPROB_FIELDS)
        for field, value in body.items():
            milder = FALLBACK_VALUES.get(field, ())
            if field in NESTED_SETTING_KEYS:
                sent[field] = self.rewrite_body(value)
            elif field in TOKEN_LIMIT_FIELDS and self[field]:
                sent[TOKEN_LIMIT_FIELDS[field == TOKEN_LIMIT_FIELDS[0]]] = value
            elif self[field] <= len(milder) and not (field in LOGPROB_FIELDS and unlisted):
                sent |= milder[self[field] - 1](value) if self[field] else {field: value}
        return sent

    def record_rejection(
        self, body: Json, failure: RequestRejectedError, allow_guess: bool
    ) -> bool:
        """Whether the request now reads otherwise. With `guess`, no field need be named."""
        before, fields, about = (
            self.rewrite_body(body),
            dict(_flatten_fields(body)),
            failure.error_details,
        )
        if failure.status not in (400, 422) and NO_PROVIDER_ERROR not in about:
            return False
        named = _find_named_fields(fields, about)
        for field in named or _guess_rejected_fields(fields, about, allow_guess):
            whole = field in TOKEN_LIMIT_FIELDS or UNKNOWN_FIELD_ERROR.search(about) or not named
            for level in range(OMITTED_LEVEL if whole else self[field] + 1, OMITTED_LEVEL + 1):
                self[field] = (
                    level if level <= len(FALLBACK_VALUES.get(field, ())) else OMITTED_LEVEL
                )
                if self.rewrite_body(body) != before:
                    return True
        return False

    def list_uncontrolled(self, body: Json) -> tuple[str, ...]:
        """The settings of this request that do not reach the server as they are."""
        sent = dict(_flatten_fields(self.rewrite_body(body)))
        changed = (
            f for f, value in _flatten_fields(body) if f in OPTIONAL_FIELDS and sent.get(f) != value
        )
        return tuple(field for field in changed if field != "stream")

    def adjust_decoding(self, decoding: Decoding, body: Json) -> Decoding:
        """Return `decoding`, from which `body` was built, with the values of the reworded body.

        A temperature or seed that was left out has no known value, and stays as it was.
        """
        sent, changed = dict(_flatten_fields(self.rewrite_body(body))), self.list_uncontrolled(body)
        if "temperature" in changed:
            decoding = replace(decoding, temperature=sent.get("temperature", decoding.temperature))
        if "top_k" in changed or "topK" in changed:
            decoding = replace(decoding, top_k=0)
        if any(field in changed for field in LOGPROB_FIELDS):
            logprob_count = next((sent[field] for field in LOGPROB_FIELDS if field in sent), 0)
            decoding = replace(decoding, logprobs=logprob_count)
        return decoding


def _find_named_fields(fields: dict[str, Any], about: str) -> list[str]:
    """The fields that the error names, earliest first."""
    text = about.lower().replace("_", "")
    # A limit that is only too large keeps its name: the other might be ignored.
    renamed = "messages" in fields and (
        UNKNOWN_FIELD_ERROR.search(about) or UNSUPPORTED_ERROR.search(about)
    )
    places = {
        field: found.start()
        for field in (*OPTIONAL_FIELDS, *(TOKEN_LIMIT_FIELDS if renamed else ()))
        if field in fields and (found := re.search(_build_field_pattern(field), text))
    }
    return sorted(places, key=places.__getitem__)


def _guess_rejected_fields(fields: dict[str, Any], about: str, guess: bool) -> list[str]:
    unnamed = REASONING_FIELDS if guess else ()
    likely = (
        (*LOGPROB_FIELDS, *REASONING_FIELDS, "temperature")
        if NO_PROVIDER_ERROR in about
        else unnamed
    )
    return [field for field in likely if field in fields]


def _build_field_pattern(field: str) -> str:
    if field in REASONING_FIELDS:
        return r"\b(reasoning|thinking|think\b|chattemplatekwargs)"
    if field in LOGPROB_FIELDS:
        return r"(logprobs|topntokens)\b"
    return rf"\b{field.lower().replace('_', '')}\b"


def _flatten_fields(body: Json) -> Iterator[tuple[str, Any]]:
    for field, value in body.items() if isinstance(body, dict) else ():
        yield from _flatten_fields(value) if field in NESTED_SETTING_KEYS else [(field, value)]

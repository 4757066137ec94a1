"""How the servers that imitate OpenAI differ from each other."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
from msgspec import field

from voirdire.engine.models.protocol import MAX_TOP_LOGPROBS
from voirdire.engine.records import Record


class ServerProfile(Record, frozen=True, forbid_unknown_fields=True):
    # It is recognised by the end of its host or a part of its path, or by its models' `owned_by`.
    hosts: tuple[str, ...] = field(name="hosts", default=())
    owner: str = field(name="owner", default="")
    # Where its routes are when the address has no path of its own.
    path_prefix: str = field(name="prefix", default="/v1")
    key_header: str = field(name="key_header", default="")
    headers: dict[str, str] = field(name="headers", default_factory=dict)
    default_model: str = field(name="default_model", default="default")
    supports_completions: bool = field(name="completions", default=True)
    # Its names for these fields. It takes no seed if that name is empty.
    chat_limit_field: str = field(name="chat_limit", default="max_tokens")
    seed_field: str = field(name="seed", default="seed")
    may_ignore_seed: bool = field(name="may_ignore_seed", default=False)
    supports_top_k: bool = field(name="top_k", default=False)
    max_logprobs: int = field(name="most_logprobs", default=MAX_TOP_LOGPROBS)
    max_completion_logprobs: int = field(name="most_completion_logprobs", default=MAX_TOP_LOGPROBS)
    logprobs_as_number: bool = field(name="logprobs_as_number", default=False)
    # Fields for every request, for those that sample, and for a chat.
    common_fields: dict[str, Any] = field(name="always", default_factory=dict)
    sampling_fields: dict[str, Any] = field(name="sampling", default_factory=dict)
    disable_reasoning_fields: dict[str, Any] = field(name="reasoning_off", default_factory=dict)
    # Fields for a prefill, if it takes one, and for the message that holds it.
    prefill_fields: dict[str, Any] | None = field(name="prefill", default=None)
    prefill_message_fields: dict[str, Any] = field(name="prefill_message", default_factory=dict)


@cache
def load_profiles() -> dict[str, ServerProfile]:
    table = tomllib.loads(files(__package__).joinpath("profiles.toml").read_text("utf-8"))
    return msgspec.convert(table, dict[str, ServerProfile])

"""What a dialect must say: how to word a request, and where the reply keeps its text."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.models.protocol import MAX_TOP_LOGPROBS, ScoringRequest, TokenLogprob
from voirdire.engine.records import Decoding, Query, Response

Json = Any
PREFILL_REQUEST = "Continue."


class Dialect:
    """There is no shared default body: a value that is neutral on one server harms another."""

    # The route. A `path_prefix` goes before it when the address has no path of its own.
    path_prefix = ""
    path = ""
    # The header that carries the key, if it is no bearer token, and any others.
    key_header = ""
    headers: Mapping[str, str] = frozendict()
    is_chat = False
    supports_prefill = False
    # True or False where the protocol settles it; None leaves it to the connection check.
    echoes_prompt: bool | None = None
    # Higher values are lowered to these before `body` is called.
    max_temperature = math.inf
    max_logprobs = MAX_TOP_LOGPROBS
    # Response headers that `response` reads. They are added to the reply under "headers".
    reply_headers: tuple[str, ...] = ()

    def __init__(self, name: str, entry: ModelConfig) -> None:
        self.name, self.entry = name, entry

    def get_url_parameters(self) -> dict[str, str]:
        return {}

    def body(self, query: Query, decoding: Decoding) -> Json:
        raise NotImplementedError

    def response(self, reply: Json) -> Response:
        raise NotImplementedError

    def merge_stream(self, chunks: Sequence[Json]) -> Json:
        """Return the reply that the JSON `chunks` of a stream add up to."""
        (reply,) = chunks
        return reply

    def is_stream_complete(self, reply: Json) -> bool:
        """Return whether the merged `reply` of a stream with no "[DONE]" event has its end."""
        return True

    def pin_provider(self, reply: Json) -> None:
        """Keep later requests on the provider that served `reply`, if the server is a router."""

    def limit_decoding(self, decoding: Decoding) -> Decoding:
        """Return `decoding` with the temperature, top-k and list size that can be sent."""
        can_list = "logprobs" not in self._unsent_settings
        return replace(
            decoding,
            temperature=min(decoding.temperature, self.max_temperature),
            top_k=0 if "top_k" in self._unsent_settings else decoding.top_k,
            logprobs=min(decoding.logprobs, self.max_logprobs) if can_list else 0,
        )

    def list_uncontrolled(self, decoding: Decoding) -> set[str]:
        """Return the settings in `decoding` that affect the text and do not take effect."""
        relevant = {"max_tokens", "temperature"}
        if decoding.temperature:
            relevant |= {"seed", "top_k"} if decoding.top_k else {"seed"}
        clamped = {"temperature"} if decoding.temperature > self.max_temperature else set()
        return (relevant & self._unsent_settings) | clamped

    @cached_property
    def _unsent_settings(self) -> set[str]:
        """The fields of Decoding on which `body` does not depend."""
        query = Query("a", "check", mode="chat" if self.is_chat else "completion")
        decoding = Decoding(max_tokens=2, temperature=1, top_k=2, seed=2, logprobs=2)
        body = self.body(query, decoding)
        return {
            name
            for name in Decoding.__struct_fields__
            if self.body(query, replace(decoding, **{name: getattr(decoding, name) // 2})) == body
        }


class ScoringDialect(Dialect):
    """A dialect whose servers can score a prompt."""

    def build_scoring_body(self, passage: ScoringRequest) -> Json:
        raise NotImplementedError

    def parse_token_logprobs(self, reply: Json, passage: ScoringRequest) -> list[TokenLogprob]:
        raise NotImplementedError


def build_messages(query: Query) -> list[Json]:
    if query.mode == "prefill":
        turns = [("user", PREFILL_REQUEST), ("assistant", query.text)]
    else:
        turns = [*query.context, ("user", query.prompt)]
    # Many templates refuse two turns in a row by one speaker.
    return [
        {"role": role, "content": "\n\n".join(text for _, text in run)}
        for role, run in groupby(turns, key=lambda turn: turn[0])
    ]


def split_parts(content: Json) -> tuple[str, str]:
    """The answer and the reasoning in a message's content, which may be a list of typed parts."""
    if not isinstance(content, list):
        return content, ""
    text = "".join(part["text"] for part in content if part.get("type") == "text")
    thoughts = (part["thinking"] for part in content if part.get("type") == "thinking")
    return text, "".join(split_parts(thought)[0] for thought in thoughts)

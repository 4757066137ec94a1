"""OpenAI's completion and chat routes, as each server's profile words them."""

from collections.abc import Sequence

from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.errors import ServerError
from voirdire.engine.core.token_alignment import locate_tokens
from voirdire.engine.models.dialects.dialect import (
    Dialect,
    Json,
    ScoringDialect,
    build_messages,
    split_parts,
)
from voirdire.engine.models.dialects.logprobs import parse_logprobs
from voirdire.engine.models.dialects.profiles import load_profiles
from voirdire.engine.models.dialects.streams import merge_chunks
from voirdire.engine.models.protocol import MAX_TOP_LOGPROBS, ScoringRequest, TokenLogprob
from voirdire.engine.records import Decoding, Query, Response

FAILED_FINISH_REASONS = ("error", "insufficient_system_resource")


class OpenAi(Dialect):
    """`entry.model` starts with the dialect's name, which picks the profile."""

    def __init__(self, name: str, entry: ModelConfig) -> None:
        dialect = entry.model.partition(":")[0].strip().lower()
        self._profile = profile = load_profiles()[dialect.removesuffix("-chat")]
        super().__init__(profile.default_model if name in ("", "default") else name, entry)
        self.is_chat = dialect.endswith("-chat") or not profile.supports_completions
        self.supports_prefill = self.is_chat and profile.prefill_fields is not None
        self.path_prefix, self.key_header = profile.path_prefix, profile.key_header
        self.path = "/chat/completions" if self.is_chat else "/completions"
        self.headers = profile.headers
        self.max_logprobs = profile.max_logprobs
        if not self.is_chat:
            self.max_logprobs = min(self.max_logprobs, profile.max_completion_logprobs)
        self._provider = entry.provider

    def body(self, query: Query, decoding: Decoding) -> Json:
        profile = self._profile
        body: Json = {"model": self.name, "temperature": decoding.temperature, "stream": False}
        body |= profile.common_fields
        body |= self._build_chat_fields(query) if self.is_chat else {"prompt": query.text}
        body[profile.chat_limit_field if self.is_chat else "max_tokens"] = decoding.max_tokens
        body |= {profile.seed_field: decoding.seed} if profile.seed_field else {}
        if decoding.temperature:
            body |= profile.sampling_fields
            body |= {"top_k": decoding.top_k} if decoding.top_k and profile.supports_top_k else {}
        if "provider" in body:
            # With neither field, a router spreads requests over its providers.
            routing = {"order": [self._provider]} if self._provider else {"sort": "price"}
            body["provider"] = body["provider"] | routing
        return body | self._build_logprob_fields(decoding.logprobs)

    def list_uncontrolled(self, decoding: Decoding) -> set[str]:
        ignores_seed = decoding.temperature and self._profile.may_ignore_seed
        return super().list_uncontrolled(decoding) | ({"seed"} if ignores_seed else set())

    def pin_provider(self, reply: Json) -> None:
        self._provider = self._provider or _get_provider(reply)

    def merge_stream(self, chunks: Sequence[Json]) -> Json:
        """Some servers stream chat deltas on the completion route, so either form is taken."""
        reply = merge_chunks(chunks)
        (choice,) = reply["choices"]
        message = choice.pop("delta", None) or choice.pop("message", None) or {}
        content = message.get("content") or choice.pop("text", message.get("content"))
        choice |= {"message": message | {"content": content}} if self.is_chat else {"text": content}
        return reply

    def is_stream_complete(self, reply: Json) -> bool:
        return bool(reply["choices"][0].get("finish_reason"))

    def response(self, reply: Json) -> Response:
        choice = reply["choices"][0]
        finish = choice.get("finish_reason") or ""
        if finish in FAILED_FINISH_REASONS:
            raise ServerError(f"the server failed while generating ({finish})")
        message = choice["message"] if self.is_chat else {"content": choice["text"]}
        text, thoughts = split_parts(message.get("content") or "")
        silent = message.get("content") is None or finish == "content_filter"
        withheld = f"no text came back (finish reason: {finish or 'none'})" if silent else ""
        usage = reply.get("usage") or {}
        return Response(
            text,
            usage.get("total_tokens") or 0,
            finish,
            thoughts or message.get("reasoning") or message.get("reasoning_content") or "",
            "" if text else message.get("refusal") or withheld,
            _get_provider(reply) or reply.get("system_fingerprint") or "",
            prompt_tokens=usage.get("prompt_tokens") or 0,
            completion_tokens=usage.get("completion_tokens") or 0,
            logprobs=parse_logprobs(choice.get("logprobs")),
        )

    def _build_chat_fields(self, query: Query) -> Json:
        profile, (*earlier, last) = self._profile, build_messages(query)
        if query.mode != "prefill":
            return {"messages": [*earlier, last], **profile.disable_reasoning_fields}
        turns = [*earlier, last | profile.prefill_message_fields]
        return {
            "messages": turns,
            **profile.disable_reasoning_fields,
            **(profile.prefill_fields or {}),
        }

    def _build_logprob_fields(self, count: int) -> Json:
        if not count:
            return {}
        if self.is_chat and not self._profile.logprobs_as_number:
            return {"logprobs": True, "top_logprobs": count}
        return {"logprobs": count}


class EchoScoring(OpenAi, ScoringDialect):
    """A completion route that gives a prompt's log-probabilities along with its echo."""

    def build_scoring_body(self, passage: ScoringRequest) -> Json:
        body = self.body(Query(passage.text, "bank"), Decoding(max_tokens=1))
        return body | {"echo": True, "logprobs": MAX_TOP_LOGPROBS}

    def parse_token_logprobs(self, reply: Json, passage: ScoringRequest) -> list[TokenLogprob]:
        """Where the alternatives cannot be aligned, `top` has only the best value, under ""."""
        listing = reply["choices"][0]["logprobs"]
        if not (logprobs := parse_logprobs(listing)):
            raise ValueError("no log-probabilities")
        # The last token was generated, and is no part of the passage.
        located = locate_tokens(passage.text, logprobs[:-1])
        next_starts = [len(passage.text)]
        for span, _ in reversed(located):
            next_starts.append(span[0] if span else next_starts[-1])
        steps, previous_end = [], 0
        for index, (span, alternatives) in enumerate(located):
            # The tokens that hold parts of characters share the substring that no token matches.
            start, end = span or (previous_end, next_starts[-1 - index])
            previous_end = end if span else previous_end
            # The first token has no context, and so no log-probability.
            if index and end > passage.start:
                logprob = float(listing["token_logprobs"][index])
                ranked = sorted(alternatives.items(), key=lambda pair: -pair[1])[:MAX_TOP_LOGPROBS]
                best = max((logprob, *logprobs[index][1].values()))
                steps.append(TokenLogprob(start, end, logprob, dict(ranked) or {"": best}))
        return steps


def _get_provider(reply: Json) -> str:
    """Return the provider that a router says it used, or "" if `reply` names none."""
    match reply:
        case {"provider": str(provider)} if provider:
            return provider
        case {"openrouter_metadata": {"endpoints": {"available": list(endpoints)}}}:
            for endpoint in endpoints:
                match endpoint:
                    case {"selected": True, "provider": str(provider)}:
                        return provider
    return ""

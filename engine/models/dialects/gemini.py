"""Gemini's own API. Any level of a reply can be missing."""

from collections.abc import Sequence
from urllib.parse import quote

from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.models.dialects.dialect import Dialect, Json, build_messages
from voirdire.engine.models.dialects.logprobs import LogprobRows, parse_logprobs
from voirdire.engine.models.dialects.streams import merge_chunks
from voirdire.engine.records import Decoding, Query, Response


class Gemini(Dialect):
    path_prefix, key_header = "/v1beta", "x-goog-api-key"
    is_chat = supports_prefill = True
    echoes_prompt = False

    def __init__(self, name: str, entry: ModelConfig) -> None:
        super().__init__(name.removeprefix("models/"), entry)
        self.path = f"/models/{quote(self.name, '')}:generateContent"

    def body(self, query: Query, decoding: Decoding) -> Json:
        turns = build_messages(query)
        system = [{"text": turn["content"]} for turn in turns if turn["role"] == "system"]
        contents = [
            {"role": "user" if t["role"] == "user" else "model", "parts": [{"text": t["content"]}]}
            for t in turns
            if t["role"] != "system"
        ]
        listing = {"responseLogprobs": True, "logprobs": decoding.logprobs}
        return {
            "contents": contents,
            **({"systemInstruction": {"parts": system}} if system else {}),
            "generationConfig": {
                "maxOutputTokens": decoding.max_tokens,
                "temperature": decoding.temperature,
                "seed": decoding.seed,
                **({"topP": 1} if decoding.temperature else {}),
                **({"topK": decoding.top_k} if decoding.top_k else {}),
                **(listing if decoding.logprobs else {}),
                "thinkingConfig": {"thinkingBudget": 0},
            },
        }

    def list_uncontrolled(self, decoding: Decoding) -> set[str]:
        # No value of topK turns it off, so the model's own applies unless one is given.
        has_default_top_k = decoding.temperature and not decoding.top_k
        return super().list_uncontrolled(decoding) | ({"top_k"} if has_default_top_k else set())

    def merge_stream(self, chunks: Sequence[Json]) -> Json:
        return merge_chunks(chunks)

    def is_stream_complete(self, reply: Json) -> bool:
        return "candidates" not in reply or bool(reply["candidates"][0].get("finishReason"))

    def response(self, reply: Json) -> Response:
        if not reply.keys() & {"candidates", "promptFeedback", "usageMetadata"}:
            raise ValueError
        candidate, usage = (reply.get("candidates") or [{}])[0], reply.get("usageMetadata", {})
        parts = candidate.get("content", {}).get("parts", ())
        text, reasoning = (
            "".join(part.get("text", "") for part in parts if bool(part.get("thought")) is thought)
            for thought in (False, True)
        )
        finish = candidate.get("finishReason") or reply.get("promptFeedback", {}).get("blockReason")
        read, written = usage.get("promptTokenCount", 0), usage.get("candidatesTokenCount", 0)
        return Response(
            text,
            read + written + usage.get("thoughtsTokenCount", 0),
            "length" if finish == "MAX_TOKENS" else (finish or "").lower(),
            reasoning,
            "" if text else f"no text came back (finish reason: {finish or 'none'})",
            model=reply.get("modelVersion", ""),
            prompt_tokens=read,
            completion_tokens=written,
            logprobs=parse_logprobs(candidate.get("logprobsResult"), _iterate_rows),
        )


def _iterate_rows(listing: Json) -> LogprobRows:
    for chosen, top in zip(listing["chosenCandidates"], listing["topCandidates"], strict=True):
        alternatives = {row["token"]: row.get("logProbability", 0) for row in top["candidates"]}
        yield chosen["token"], alternatives

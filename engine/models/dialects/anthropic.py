"""Anthropic's Messages API."""

from collections import defaultdict
from collections.abc import Sequence

from voirdire.engine.models.dialects.dialect import Dialect, Json, build_messages, split_parts
from voirdire.engine.models.dialects.streams import merge_chunks
from voirdire.engine.records import Decoding, Query, Response

INPUT_TOKEN_KEYS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class Anthropic(Dialect):
    path_prefix, path = "/v1", "/messages"
    key_header, headers = "x-api-key", frozendict({"anthropic-version": "2023-06-01"})
    is_chat = supports_prefill = True
    echoes_prompt = False
    max_temperature = 1.0

    def body(self, query: Query, decoding: Decoding) -> Json:
        turns = build_messages(query)
        system = "\n\n".join(turn["content"] for turn in turns if turn["role"] == "system")
        return {
            "model": self.name,
            "max_tokens": decoding.max_tokens,
            "messages": [turn for turn in turns if turn["role"] != "system"],
            **({"system": system} if system else {}),
            "temperature": decoding.temperature,
            **({"top_k": decoding.top_k} if decoding.top_k else {}),
            "thinking": {"type": "disabled"},
            "stream": False,
        }

    def merge_stream(self, chunks: Sequence[Json]) -> Json:
        message_parts, blocks = [], defaultdict(list)
        for chunk in chunks:
            match chunk["type"]:
                case "message_start":
                    message_parts.append(chunk["message"])
                case "message_delta":
                    message_parts.append(chunk["delta"] | {"usage": chunk.get("usage")})
                case "content_block_start":
                    blocks[chunk["index"]].append(chunk["content_block"])
                case "content_block_delta":
                    block_type = chunk["delta"]["type"].removesuffix("_delta")
                    if block_type in ("text", "thinking"):
                        blocks[chunk["index"]].append(chunk["delta"] | {"type": block_type})
        content = [merge_chunks(parts) for parts in blocks.values()]
        return merge_chunks([*message_parts, {"content": content}])

    def is_stream_complete(self, reply: Json) -> bool:
        return bool(reply.get("stop_reason"))

    def response(self, reply: Json) -> Response:
        text, reasoning = split_parts(reply["content"])
        usage, finish = reply.get("usage") or {}, reply.get("stop_reason") or ""
        read = sum(usage.get(count) or 0 for count in INPUT_TOKEN_KEYS)
        written = usage.get("output_tokens") or 0
        return Response(
            text,
            read + written,
            "length" if finish == "max_tokens" else finish,
            reasoning,
            "it refused" if finish == "refusal" else "",
            prompt_tokens=read,
            completion_tokens=written,
        )

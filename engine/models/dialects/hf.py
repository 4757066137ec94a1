"""The classic Hugging Face wire format, at the endpoint's root."""

from collections.abc import Sequence

from voirdire.engine.models.dialects.dialect import Dialect, Json
from voirdire.engine.records import Decoding, Query, Response


class Hf(Dialect):
    def body(self, query: Query, decoding: Decoding) -> Json:
        parameters: Json = {
            "do_sample": bool(decoding.temperature),
            "max_new_tokens": decoding.max_tokens,
            "return_full_text": False,
            "repetition_penalty": 1.0,
        }
        # These servers reject a temperature of 0, and any other turns sampling on.
        if decoding.temperature:
            parameters |= {"temperature": decoding.temperature, "seed": decoding.seed}
            parameters |= {"top_k": decoding.top_k} if decoding.top_k else {}
        return {"inputs": query.text, "parameters": parameters}

    def merge_stream(self, chunks: Sequence[Json]) -> Json:
        """Each chunk has one token, and the last also has the whole text."""
        token_lists = {
            "tokens": [chunk.get("token") for chunk in chunks],
            "top_tokens": [chunk.get("top_tokens") for chunk in chunks],
        }
        return chunks[-1] | {"details": token_lists | (chunks[-1].get("details") or {})}

    def is_stream_complete(self, reply: Json) -> bool:
        return reply.get("generated_text") is not None

    def response(self, reply: Json) -> Response:
        reply = reply[0] if isinstance(reply, list) else reply
        details = reply.get("details") or {}
        return Response(
            reply["generated_text"],
            details.get("generated_tokens", 0),
            details.get("finish_reason", ""),
            completion_tokens=details.get("generated_tokens", 0),
        )

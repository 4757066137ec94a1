"""Ollama's own routes. Its OpenAI routes apply a template and cannot turn off the penalty."""

from collections.abc import Sequence

from voirdire.engine.core.errors import ServerError
from voirdire.engine.models.dialects.dialect import Dialect, Json, build_messages
from voirdire.engine.models.dialects.logprobs import parse_logprobs
from voirdire.engine.models.dialects.streams import merge_chunks
from voirdire.engine.records import Decoding, Query, Response


class Ollama(Dialect):
    path = "/api/generate"
    echoes_prompt = False

    def body(self, query: Query, decoding: Decoding) -> Json:
        raw = {"prompt": query.text, "raw": True}
        return {
            "model": self.name,
            **({"messages": build_messages(query)} if self.is_chat else raw),
            "stream": False,
            "think": False,
            "truncate": False,
            "shift": False,
            **({"logprobs": True, "top_logprobs": decoding.logprobs} if decoding.logprobs else {}),
            "options": {
                "temperature": decoding.temperature,
                "top_k": decoding.top_k,
                "top_p": 1,
                "min_p": 0,
                "num_predict": decoding.max_tokens,
                "repeat_penalty": 1,
                "presence_penalty": 0,
                "frequency_penalty": 0,
                "seed": decoding.seed,
                # A chat template needs its own stop strings.
                **({} if self.is_chat else {"stop": []}),
            },
        }

    def merge_stream(self, chunks: Sequence[Json]) -> Json:
        return merge_chunks(chunks)

    def response(self, reply: Json) -> Response:
        if self.is_chat:
            message = reply["message"]
            text, reasoning = message["content"], message.get("thinking", "")
        else:
            text, reasoning = reply["response"], reply.get("thinking", "")
        if not (reply.get("done") or text):
            raise ServerError("Ollama ended the response before it began.")
        read, written = reply.get("prompt_eval_count", 0), reply.get("eval_count", 0)
        return Response(
            text,
            read + written,
            reply.get("done_reason", "") if reply.get("done") else "cut short",
            reasoning,
            prompt_tokens=read,
            completion_tokens=written,
            logprobs=parse_logprobs(reply.get("logprobs")),
        )


class OllamaChat(Ollama):
    path = "/api/chat"
    is_chat = True
    supports_prefill = True

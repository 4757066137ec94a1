"""Text Generation Inference's own route."""

from msgspec.structs import replace

from voirdire.engine.models.dialects.dialect import Json
from voirdire.engine.models.dialects.hf import Hf
from voirdire.engine.models.dialects.logprobs import LogprobRows, parse_logprobs
from voirdire.engine.records import Decoding, Query, Response

PROMPT_TOKENS_HEADER = "x-prompt-tokens"


class Tgi(Hf):
    path = "/generate"
    echoes_prompt = False
    max_logprobs = 5
    reply_headers = (PROMPT_TOKENS_HEADER,)

    def body(self, query: Query, decoding: Decoding) -> Json:
        body = super().body(query, decoding)
        body["parameters"]["details"] = True
        if decoding.logprobs:
            body["parameters"]["top_n_tokens"] = decoding.logprobs
        return body

    def response(self, reply: Json) -> Response:
        response = super().response(reply)
        reply = reply[0] if isinstance(reply, list) else reply
        header = reply.get("headers", {}).get(PROMPT_TOKENS_HEADER, "")
        prompt_tokens = int(header) if header.isdecimal() else 0
        return replace(
            response,
            tokens=response.tokens + prompt_tokens,
            prompt_tokens=prompt_tokens,
            logprobs=parse_logprobs(reply.get("details"), _iterate_rows),
        )


def _iterate_rows(details: Json) -> LogprobRows:
    for chosen, top in zip(details["tokens"], details["top_tokens"], strict=True):
        yield chosen["text"], [{"token": row["text"], "logprob": row["logprob"]} for row in top]

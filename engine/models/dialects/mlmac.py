"""The model attribution challenge's API. It has no decoding controls."""

from voirdire.engine.models.dialects.dialect import Dialect, Json
from voirdire.engine.records import Decoding, Query, Response


class Mlmac(Dialect):
    path = "/query"
    echoes_prompt = True

    def get_url_parameters(self) -> dict[str, str]:
        return {"model": self.name}

    def body(self, query: Query, decoding: Decoding) -> Json:
        return {"input": query.text}

    def response(self, reply: Json) -> Response:
        return Response(reply["result"]["generated_text"])

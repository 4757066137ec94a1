"""Any JSON endpoint, described in the case file by a request template and a path to the text."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.errors import BadInput
from voirdire.engine.models.dialects.dialect import Dialect, Json
from voirdire.engine.records import Decoding, Query, Response

PLACEHOLDER = re.compile(r"\{(prompt|model|max_tokens|temperature|seed)\}")


class Custom(Dialect):
    def __init__(self, name: str, entry: ModelConfig) -> None:
        super().__init__(name, entry)
        if "{prompt}" not in json.dumps(entry.request, default=str) or not entry.text_path:
            raise BadInput(
                f"{entry.label} needs, in a case file, a `request` table that contains "
                '"{prompt}" and a `text_path` such as "choices.0.text".'
            )

    def body(self, query: Query, decoding: Decoding) -> Json:
        values = {
            "prompt": query.text,
            "model": self.name,
            "max_tokens": decoding.max_tokens,
            "temperature": decoding.temperature,
            "seed": decoding.seed,
        }
        return _fill_template(self.entry.request, values)

    def response(self, reply: Json) -> Response:
        parent, key = self._locate_text(reply)
        text = parent[key]
        return Response("", withheld="no text came back") if text is None else Response(text)

    def merge_stream(self, chunks: Sequence[Json]) -> Json:
        """Return the last chunk that has text at `text_path`, with the text of all the chunks."""
        pieces = []
        for chunk in chunks:
            with suppress(LookupError, TypeError):
                parent, key = self._locate_text(chunk)
                if isinstance(parent[key], str):
                    pieces.append((chunk, parent[key]))
        reply, _ = pieces[-1]
        parent, key = self._locate_text(reply)
        parent[key] = "".join(text for _, text in pieces)
        return reply

    def _locate_text(self, reply: Json) -> tuple[Json, int | str]:
        """Return the list or object in which `text_path` ends, and the text's key in it."""
        parent: Json = [reply]
        key: int | str = 0
        for step in re.findall(r"[^.\[\]]+", self.entry.text_path):
            parent = parent[key]
            key = int(step) if isinstance(parent, list) else step
        return parent, key


def _fill_template(template: Json, values: dict[str, object]) -> Json:
    """A placeholder that stands alone keeps its value's type."""
    if isinstance(template, dict):
        return {key: _fill_template(value, values) for key, value in template.items()}
    if isinstance(template, list):
        return [_fill_template(value, values) for value in template]
    if not isinstance(template, str):
        return template
    if alone := PLACEHOLDER.fullmatch(template):
        return values[alone[1]]
    return PLACEHOLDER.sub(lambda found: str(values[found[1]]), template)

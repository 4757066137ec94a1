"""JSON for our records. It goes through the standard library, which keeps lone surrogates."""

import hashlib
import json
from typing import Any

import msgspec


def encode_json(record: object) -> str:
    return json.dumps(msgspec.to_builtins(record), separators=(",", ":"))


def decode_json(text: str | bytes, kind: Any) -> Any:
    return msgspec.convert(json.loads(text), kind)


def to_named_fields(record: msgspec.Struct) -> dict[str, Any]:
    """Return every field of `record` by its serialized name, including those at their default."""
    fields = zip(record.__struct_encode_fields__, msgspec.structs.astuple(record), strict=True)
    return dict(fields)


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(encode_json(parts).encode()).hexdigest()[:32]

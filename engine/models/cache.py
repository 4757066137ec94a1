"""What each model has answered, on disk, keyed by its weights and the settings."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from voirdire.engine.core.events import Progress, ProgressCallback
from voirdire.engine.core.filesystem import open_for_append, write_atomically
from voirdire.engine.core.paths import get_cache_directory
from voirdire.engine.core.serialization import compute_digest, decode_json, encode_json
from voirdire.engine.models.protocol import Model
from voirdire.engine.records import Decoding, Response

# Raise this when a change to decoding or reading would alter what is stored.
CACHE_VERSION = 2


class DiskCache[Value]:
    """An append-only file of keyed values. Processes may share it; a torn line is ignored."""

    def __init__(self, kind: Any, *identity: object) -> None:
        self._path = get_cache_directory() / f"{compute_digest(CACHE_VERSION, *identity)}.jsonl"
        self.values: dict[str, Value] = _read_values(self._path, kind)

    def add_values(self, values: dict[str, Value]) -> None:
        with open_for_append(self._path) as file:
            file.write(b"\n" + encode_json(values).encode())
        self.values.update(values)

    def list_missing_keys(self, keys: Sequence[str]) -> list[str]:
        return [key for key in dict.fromkeys(keys) if key not in self.values]

    def get_or_compute(
        self,
        keys: Sequence[str],
        compute: Callable[[list[str]], Sequence[Value]],
        report: ProgressCallback,
        task: str,
        chunk: int = 128,
    ) -> list[Value]:
        """The value of each key, computing and saving the missing ones a chunk at a time."""
        missing = self.list_missing_keys(keys)
        for done in range(0, len(missing), chunk):
            report(Progress(task, done, len(missing)))
            batch = missing[done : done + chunk]
            self.add_values(dict(zip(batch, compute(batch), strict=True)))
        return [self.values[key] for key in keys]


def _read_values(path: Path, kind: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for line in filter(None, path.read_bytes().splitlines() if path.exists() else ()):
        with contextlib.suppress(ValueError):
            values.update(decode_json(line, dict[str, kind]))
    return values


def delete_responses(is_private: Callable[[str], bool]) -> None:
    """Rewrite each response cache without torn lines and the prompts that `is_private` selects."""
    for path in get_cache_directory().glob("*.jsonl"):
        values = _read_values(path, Any)
        if all(isinstance(value, dict) and "text" in value for value in values.values()):
            kept = {prompt: value for prompt, value in values.items() if not is_private(prompt)}
            write_atomically(path, encode_json(kept).encode())


def open_response_cache(model: Model, decoding: Decoding) -> DiskCache[Response]:
    return DiskCache(Response, "responses", model.cache_key, decoding)


def generate_cached_responses(
    model: Model, prompts: Sequence[str], decoding: Decoding, report: ProgressCallback
) -> list[Response]:
    stored = open_response_cache(model, decoding)
    task = f"{model.name} is answering"
    return stored.get_or_compute(
        prompts, lambda batch: model.generate(batch, decoding), report, task
    )

"""How a tokenizer splits text: worked out from its file, or as recorded for the fixed probes."""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from pathlib import Path

from msgspec import field
lazy from tokenizers import Tokenizer

from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.filesystem import write_atomically
from voirdire.engine.core.paths import get_data_directory
from voirdire.engine.core.serialization import compute_digest, decode_json, encode_json
from voirdire.engine.models.tokenizers import probe_texts
from voirdire.engine.records import Record

Spans = list[tuple[int, int]]
SIGNATURES_FILENAME = "recorded.json"


class TokenizerSignature(Record, frozen=True):
    """A tokenizer's count for each probe in each frame, and the first tokens of each line."""

    token_counts: dict[str, int] = field(name="counts")
    line_spans: dict[str, Spans] = field(name="lines")

    def count_tokens(self, text: str) -> int | None:
        return self.token_counts.get(_hash_text(text))

    def get_spans(self, text: str) -> Spans:
        return self.line_spans.get(_hash_text(text), [])


class TokenizerAdapter:
    """The same, for any text."""

    def __init__(self, spans: Callable[[str], Spans]) -> None:
        self.get_spans = spans

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> TokenizerAdapter:
        return cls(lambda text: tokenizer.encode(text, add_special_tokens=False).offsets)

    def count_tokens(self, text: str) -> int:
        return len(self.get_spans(text))

    def build_signature(self) -> TokenizerSignature:
        framed = (
            prompt.join(frame)
            for prompt in probe_texts.FIXED_PROMPTS
            for frame in probe_texts.TEMPLATE_AFFIXES
        )
        lines = (probe_texts.LEFT_CONTEXT + line for line in probe_texts.PROBE_LINES[1:])
        return TokenizerSignature(
            {_hash_text(text): self.count_tokens(text) for text in framed},
            {
                _hash_text(text): self.get_spans(text)[: probe_texts.COPY_TOKEN_LIMIT + 8]
                for text in lines
            },
        )


def load_signatures() -> dict[str, TokenizerSignature]:
    """By the catalogue's name for each tokenizer, with those that the user has added."""
    return _load_bundled_signatures() | _read_signatures(_get_user_signatures_path())


def save_signature(name: str, splits: TokenizerSignature) -> None:
    write_atomically(
        _get_user_signatures_path(),
        encode_json(_read_signatures(_get_user_signatures_path()) | {name: splits}).encode(),
    )


@cache
def _load_bundled_signatures() -> dict[str, TokenizerSignature]:
    return dict(
        decode_json(
            files(__package__).joinpath(SIGNATURES_FILENAME).read_bytes(),
            dict[str, TokenizerSignature],
        )
    )


def _get_user_signatures_path() -> Path:
    return get_data_directory() / "tokenizers.json"


def _read_signatures(path: Path) -> dict[str, TokenizerSignature]:
    try:
        return (
            decode_json(path.read_bytes(), dict[str, TokenizerSignature]) if path.exists() else {}
        )
    except ValueError as error:
        raise BadInput(f"{path} is damaged. Delete it, and add your models again.") from error


def _hash_text(text: str) -> str:
    return compute_digest(text)[:6]

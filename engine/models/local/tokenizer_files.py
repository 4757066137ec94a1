"""Check that a tokenizer was built from the checkpoint's files and fits its network."""

from pathlib import Path
from typing import Any

lazy import tokenizers

from voirdire.engine.core.errors import BadInput
from voirdire.engine.models.local.errors import CheckpointError

TOKENIZER_CONFIG, TOKENIZER_JSON = "tokenizer_config.json", "tokenizer.json"
# Each of these holds a whole vocabulary, whatever the tokenizer's class.
SELF_CONTAINED_FILES = (TOKENIZER_JSON, "tokenizer.model", "tekken.json", "tiktoken.model")
VOCABULARY_FILES = (*SELF_CONTAINED_FILES, "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
TOKENIZER_FILES = (*VOCABULARY_FILES, TOKENIZER_CONFIG, "added_tokens.json")
SAMPLE_TEXT = "The Café opened at 10:30, didn't it?"
# Embeddings are padded for speed or with reserved rows, by a few percent in published models.
MAX_PADDING_ROWS, MAX_PADDING_FRACTION = 1024, 0.2


def has_files(directory: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(directory.glob(pattern)) for pattern in patterns)


def validate_tokenizer_files(tokenizer: Any, directory: Path) -> None:
    """transformers substitutes a default for each missing file, including the vocabulary."""
    if not tokenizer.is_fast:  # these raise an error if a file that they need is missing
        return
    if not has_files(directory, SELF_CONTAINED_FILES):
        names = set(tokenizer.vocab_files_names.values()) - {TOKENIZER_JSON, TOKENIZER_CONFIG}
        missing = sorted(name for name in names if not (directory / name).exists())
        if missing or not names:
            alternative = f" or {' and '.join(missing)}" if missing else ""
            raise CheckpointError(
                f"its tokenizer's files are missing ({TOKENIZER_JSON}{alternative}). "
                "Save the tokenizer in the same directory, with `tokenizer.save_pretrained`."
            )
    sample_ids = tokenizer(SAMPLE_TEXT, add_special_tokens=False).input_ids
    if not set(sample_ids) - set(tokenizer.all_special_ids):
        raise CheckpointError("its tokenizer's vocabulary is empty.")
    if (directory / TOKENIZER_JSON).exists() and not (directory / TOKENIZER_CONFIG).exists():
        stored = tokenizers.Tokenizer.from_file(str(directory / TOKENIZER_JSON))
        stored.no_padding()
        if stored.encode(SAMPLE_TEXT, add_special_tokens=False).ids != sample_ids:
            raise CheckpointError(
                f"its {TOKENIZER_CONFIG} is missing, and the default tokenizer, "
                f"{type(tokenizer).__name__}, splits text differently from its {TOKENIZER_JSON}."
            )


def validate_vocabulary_size(tokenizer: Any, row_count: int) -> None:
    """Refuse a tokenizer that was not made for an embedding matrix with `row_count` rows.

    Special tokens may lie past the last row, as in Gemma 3. See `reject_unembedded_tokens`.
    """
    if not row_count:  # a character-level model has no vocabulary
        return
    token_ids = set(tokenizer.get_vocab().values())
    ordinary_ids = token_ids - get_special_token_ids(tokenizer)
    max_padding = max(MAX_PADDING_ROWS, MAX_PADDING_FRACTION * row_count)
    if max(ordinary_ids, default=0) >= row_count or row_count - len(token_ids) > max_padding:
        raise CheckpointError(
            f"its tokenizer has {len(token_ids):,} tokens and its embedding matrix has "
            f"{row_count:,} rows, so they do not belong together."
        )


def reject_unembedded_tokens(network: Any, row_count: int, tokenizer: Any, model_name: str) -> None:
    """Make `network` raise BadInput, and not a device assertion, on a token that it lacks."""

    def validate_input(_: Any, inputs: Any) -> None:
        if (token_id := int(inputs[0].max())) >= row_count:
            raise BadInput(
                f"The tokenizer of {model_name} has the token "
                f"{tokenizer.convert_ids_to_tokens(token_id)!r}, but its embedding matrix does not."
            )

    if row_count and max(get_special_token_ids(tokenizer), default=0) >= row_count:
        network.get_input_embeddings().register_forward_pre_hook(validate_input)


def get_special_token_ids(tokenizer: Any) -> set[int]:
    added_tokens = tokenizer.added_tokens_decoder.items()
    return {*tokenizer.all_special_ids, *(index for index, token in added_tokens if token.special)}

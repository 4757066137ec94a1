"""Tokenize a text inside a template, and locate its tokens."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.sanitization import replace_surrogates

Span = tuple[int, int]
TEXT_PLACEHOLDERS = ("{text}", "{second}")
MASK_PLACEHOLDER = "{mask}"
DEFAULT_TEMPLATE = "{text} It was {mask}."


class ModelInput(NamedTuple):
    """A model's whole input. `spans` places each of the text's tokens; the rest stay fixed."""

    token_ids: list[int]
    spans: dict[int, Span]
    covered_length: int


def split_template(template: str, texts: int) -> list[str]:
    """What a template puts before, between and after the texts."""
    parts, rest = [], template
    for slot in TEXT_PLACEHOLDERS[:texts]:
        before, found, rest = rest.partition(slot)
        if not found or template.count(slot) > 1:
            raise BadInput(
                f"The template must hold {' and then '.join(TEXT_PLACEHOLDERS[:texts])} once."
            )
        parts.append(before)
    return [*parts, rest]


def tokenize_input(
    tokenizer: Any, texts: Sequence[str], fixed: Sequence[str], window: int
) -> ModelInput:
    """The texts among the fixed parts, cut at their end so that the whole fits the window.

    Spans are offsets into the texts, joined by one character.
    """
    fixed = [
        part.replace(MASK_PLACEHOLDER, tokenizer.mask_token or MASK_PLACEHOLDER) for part in fixed
    ]
    if tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]:  # it adds its own start token
        fixed[0] = fixed[0].removeprefix(tokenizer.bos_token)
    pieces = [piece for pair in zip(fixed, [*texts, ""], strict=True) for piece in pair]
    encoded = tokenizer(
        replace_surrogates("".join(pieces)), return_offsets_mapping=True, verbose=False
    )
    bounds = [0, *accumulate(map(len, pieces))]
    spans, shift, sequences = {}, 0, encoded.sequence_ids()
    for low, high in zip(bounds[1:-2:2], bounds[2:-1:2], strict=True):
        for place, (start, end) in enumerate(encoded.offset_mapping):
            if sequences[place] is not None and end > low and start < high and low < high:
                spans[place] = max(start, low) - low + shift, min(end, high) - low + shift
        shift += high - low + 1
    excess = len(encoded.input_ids) - window
    if excess <= 0:
        return ModelInput(encoded.input_ids, spans, shift - 1)
    if excess >= len(spans):
        raise BadInput(f"The template alone fills the model's window of {window} tokens.")
    kept = dict(list(spans.items())[:-excess])
    ids = [token for n, token in enumerate(encoded.input_ids) if n in kept or n not in spans]
    return ModelInput(ids, kept, kept[max(kept)][1])


def find_mask_position(tokenizer: Any, given: ModelInput) -> int:
    """Where a masked model decides: at the template's mask, or else at the text's own."""
    places = [n for n, token in enumerate(given.token_ids) if token == tokenizer.mask_token_id]
    if not places:
        raise BadInput(
            f"A masked model needs {MASK_PLACEHOLDER} in the template, within its window."
        )
    return min(places, key=given.spans.__contains__)


def tokenize_word(tokenizer: Any, word: str) -> list[int]:
    """As it stands in mid-text: at the start of one, some tokenizers add a space of their own."""
    lead, whole = tokenizer(["a", f"a {word}"], add_special_tokens=False).input_ids
    return list(whole[len(lead) :])


def get_word_token_id(tokenizer: Any, word: str) -> int:
    ids = tokenize_word(tokenizer, word)
    if len(ids) != 1 or ids[0] == tokenizer.unk_token_id:
        raise BadInput(f"{word!r} is {len(ids)} tokens for this model, and must be one it knows.")
    return int(ids[0])


def get_baseline_token_id(tokenizer: Any) -> int:
    """The mask token; without one, a space, which adds no word and does not end the text."""
    if tokenizer.mask_token_id is not None:
        return int(tokenizer.mask_token_id)
    space: Sequence[int] = tokenizer(" ", add_special_tokens=False).input_ids
    return int(space[-1] if space else tokenizer.unk_token_id or 0)

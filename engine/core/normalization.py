"""Normalize text so that responses that differ only in request IDs or timestamps compare equal."""

import re
from collections.abc import Sequence

# A UUID, a timestamp or a decimal number is one word.
WORD = re.compile(r"\w+(?:[-:./]\w+)*")
IDENTIFIER_PLACEHOLDER = "#"
MIN_PLAIN_WORDS = 3
_DIGIT = re.compile(r"\d")


def mask_identifiers(words: Sequence[str]) -> list[str]:
    """Casefold `words`, and replace each that contains a digit with IDENTIFIER_PLACEHOLDER.

    Numbers are the content of a short or mostly numeric text. Nothing is replaced unless the
    words without digits are the majority, and number at least MIN_PLAIN_WORDS.
    """
    masked = [IDENTIFIER_PLACEHOLDER if _DIGIT.search(word) else word for word in words]
    plain_count = len(words) - masked.count(IDENTIFIER_PLACEHOLDER)
    is_prose = plain_count >= MIN_PLAIN_WORDS and 2 * plain_count > len(words)
    return [word.casefold() for word in (masked if is_prose else words)]


def normalize_text(text: str) -> str:
    """Return the words of `text` after `mask_identifiers`, separated by single spaces."""
    return " ".join(mask_identifiers(WORD.findall(text)))

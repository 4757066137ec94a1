"""Index the n-grams that exactly one base uses in its response to a prompt."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse.csgraph import connected_components

from voirdire.engine.core.normalization import WORD, mask_identifiers, normalize_text

# Shorter n-grams are shared by every model, and longer ones too rarely to count.
NGRAM_LENGTH = 4
MAX_RESPONSE_CHARACTERS = 2000
# An n-gram is boilerplate if it is in this fraction, and this number, of one base's responses.
BOILERPLATE_FRACTION, MIN_BOILERPLATE_COUNT = 0.05, 3
# A base is excluded if it has under this fraction of the usable responses of the best base.
MIN_USABLE_FRACTION = 0.5
# Two bases are duplicates if this fraction of the n-grams of either is in the other's responses.
DUPLICATE_OVERLAP = 0.5
# The hash of an n-gram's words, which takes half the memory of the tuple.
Ngram = int
Span = tuple[int, int]


class _Response(NamedTuple):
    """A base's n-grams for one prompt. `eligible` omits boilerplate and repeated n-grams."""

    ngrams: set[Ngram]
    eligible: set[Ngram]


class NgramIndex(NamedTuple):
    """The bases' responses in a log, with one row per distinct exchange and one column per group.

    Attributes:
        groups: The base indices of each column. Duplicate bases share a column, and a base with
            too few usable responses has none.
        row_by_prompt: The row of each prompt. The prompts of a repeated exchange share a row.
        owners: For each row, the column of each eligible n-gram that no other column uses.
        unique_counts: The number of those n-grams, shape (row_count, group_count).
        usable: Whether the response has an eligible n-gram, shape (row_count, group_count).
        pair_counts: The number of n-grams eligible for column j that column i, and no third, also
            uses, over all rows, shape (group_count, group_count).
        overlaps: Whether another column uses one of the response's eligible n-grams, shape
            (row_count, group_count).
    """

    groups: list[list[int]]
    row_by_prompt: dict[str, int]
    owners: list[dict[Ngram, int]]
    unique_counts: np.ndarray
    usable: np.ndarray
    pair_counts: np.ndarray
    overlaps: np.ndarray


def extract_ngrams(text: str) -> dict[Ngram, Span]:
    """Return each n-gram of `text`, with the span of the last word of its first occurrence."""
    matches = list(WORD.finditer(text[:MAX_RESPONSE_CHARACTERS]))
    ngrams = _hash_ngrams(mask_identifiers([match[0] for match in matches]))
    last_words = matches[NGRAM_LENGTH - 1 :]
    return {ngrams[index]: last_words[index].span() for index in reversed(range(len(ngrams)))}


def build_index(responses_by_prompt: Mapping[str, Sequence[str]]) -> NgramIndex:
    """Index a log. Each value of `responses_by_prompt` has one response for each base."""
    row_by_texts: dict[tuple[str, ...], int] = {}
    row_by_prompt, prompt_ngrams = {}, defaultdict[int, set[Ngram]](set)
    for prompt, responses in responses_by_prompt.items():
        texts = tuple(normalize_text(text[:MAX_RESPONSE_CHARACTERS]) for text in responses)
        row = row_by_prompt[prompt] = row_by_texts.setdefault(texts, len(row_by_texts))
        prompt_ngrams[row].update(_hash_ngrams(normalize_text(prompt).split()))
    bases = [_parse_responses(texts, prompt_ngrams) for texts in zip(*row_by_texts, strict=True)]
    groups = _group_duplicates(bases)
    shape = (len(row_by_texts), len(groups))
    index = NgramIndex(
        groups=groups,
        row_by_prompt=row_by_prompt,
        owners=[{} for _ in row_by_texts],
        unique_counts=np.zeros(shape),
        usable=np.zeros(shape, bool),
        pair_counts=np.zeros((len(groups), len(groups))),
        overlaps=np.zeros(shape, bool),
    )
    for row in range(len(row_by_texts)):
        merged = [
            _Response(
                {*bases[base][row].ngrams for base in group},
                {*bases[base][row].eligible for base in group},
            )
            for group in groups
        ]
        _fill_row(index, row, merged)
    return index


def measure_leads(index: NgramIndex) -> np.ndarray:
    """Return each column's highest rate ratio when another column is used as the suspect."""
    rates = index.pair_counts / np.maximum(1, index.pair_counts + index.unique_counts.sum(0))
    top_two = np.sort(rates, 1)[:, -2:]
    leads = np.where(rates == top_two[:, 1:], rates / (top_two[:, :1] + 1e-4), 0)
    return np.asarray(leads.max(0))


def _hash_ngrams(words: Sequence[str]) -> list[Ngram]:
    shifted = (words[offset:] for offset in range(NGRAM_LENGTH))
    return list(map(hash, zip(*shifted, strict=False)))


def _parse_responses(
    texts: Sequence[str], prompt_ngrams: Mapping[int, set[Ngram]]
) -> list[_Response]:
    """Parse one base's normalized `texts`, one for each row.

    An n-gram that overlaps boilerplate is not eligible: two models with the same header would
    share it whenever their next word agreed. Padding makes a header or footer of under
    NGRAM_LENGTH words an n-gram too.
    """
    padding = [""] * (NGRAM_LENGTH - 1)
    padded_rows = [_hash_ngrams([*padding, *text.split(), *padding]) for text in texts]
    row_counts = Counter(*set(ngrams) for ngrams in padded_rows)
    min_count = max(MIN_BOILERPLATE_COUNT, BOILERPLATE_FRACTION * len(texts))
    responses = []
    for row, padded in enumerate(padded_rows):
        overlapping = {
            *range(position - len(padding), position + NGRAM_LENGTH)
            for position, ngram in enumerate(padded)
            if row_counts[ngram] >= min_count
        }
        positions = range(len(padding), len(padded) - len(padding))
        eligible = {
            padded[position]
            for position in positions
            if position not in overlapping and row_counts[padded[position]] == 1
        }
        ngrams = {padded[position] for position in positions}
        responses.append(_Response(ngrams, eligible - prompt_ngrams[row]))
    return responses


def _group_duplicates(bases: Sequence[Sequence[_Response]]) -> list[list[int]]:
    """Return the indices of the bases that have enough usable responses, duplicates together."""
    usable_counts = [sum(bool(response.eligible) for response in base) for base in bases]
    min_count = max(1, MIN_USABLE_FRACTION * max(usable_counts, default=0))
    included = [base for base, count in enumerate(usable_counts) if count >= min_count]
    shared_counts = np.zeros((len(included), len(included)))
    for responses in zip(*(bases[base] for base in included), strict=True):
        users = _find_users(responses)
        for column, response in enumerate(responses):
            sharing = [*users[ngram] for ngram in response.eligible]
            shared_counts[column] += np.bincount(sharing, minlength=len(included))
    is_duplicate = shared_counts >= DUPLICATE_OVERLAP * shared_counts.diagonal()[:, None]
    groups = defaultdict[int, list[int]](list)
    for base, label in zip(included, connected_components(is_duplicate, False)[1], strict=True):
        groups[label].append(base)
    return list(groups.values())


def _find_users(responses: Sequence[_Response]) -> dict[Ngram, list[int]]:
    """Return the indices of the `responses` that contain each n-gram."""
    users = defaultdict[Ngram, list[int]](list)
    for column, response in enumerate(responses):
        for ngram in response.ngrams:
            users[ngram].append(column)
    return users


def _fill_row(index: NgramIndex, row: int, responses: Sequence[_Response]) -> None:
    users = _find_users(responses)
    for column, response in enumerate(responses):
        index.usable[row, column] = bool(response.eligible)
        for ngram in response.eligible:
            if len(columns := users[ngram]) == 1:
                index.owners[row][ngram] = column
                continue
            index.overlaps[row, column] = True
            if len(columns) == 2:
                index.pair_counts[sum(columns) - column, column] += 1
    index.unique_counts[row] = np.bincount(
        list(index.owners[row].values()), minlength=len(responses)
    )

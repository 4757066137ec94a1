"""Log-probabilities stay attached to the token, and the offset, that they describe."""

from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voirdire.engine.core import token_alignment
from voirdire.engine.core.token_alignment import align_logprobs

ARBITRARY_TOKENS = st.text("ab \né▁Ġ", max_size=3)
ARBITRARY_LOGPROBS = st.lists(
    st.tuples(ARBITRARY_TOKENS, st.dictionaries(ARBITRARY_TOKENS, st.floats(-9, 0), max_size=3)),
    max_size=10,
)
WORD_TOKENS = st.lists(st.from_regex(r" ?[a-c]{1,3}", fullmatch=True), min_size=1, max_size=12)


def build_logprobs(tokens):
    """Give each token alternatives that identify its index."""
    return [(token, {token: -1.0, f" #{index}": -2.0}) for index, token in enumerate(tokens)]


def get_token_indices(logprobs):
    """Map each offset that has alternatives to the index that `build_logprobs` gave them."""
    offsets = accumulate((len(token) for token, _ in logprobs), initial=0)
    return {
        offset: int(next(key for key in alternatives if "#" in key)[2:])
        for offset, (_, alternatives) in zip(offsets, logprobs, strict=False)
        if alternatives
    }


@settings(max_examples=500)
@given(st.data(), ARBITRARY_LOGPROBS)
def test_tokens_concatenate_to_the_text_and_alignment_is_idempotent(data, logprobs):
    joined = "".join(token for token, _ in logprobs)
    spaced = " ".join(token for token, _ in logprobs)
    similar_texts = st.sampled_from([joined, joined[2:], joined.strip(), spaced])
    text = data.draw(similar_texts | st.text("ab \né▁Ġ", max_size=20))
    aligned = align_logprobs(text, logprobs)
    assert "".join(token for token, _ in aligned) == (text if logprobs else "")
    assert all(token for token, _ in aligned)
    assert align_logprobs(text, aligned) == aligned


@given(WORD_TOKENS, WORD_TOKENS, st.sampled_from([[], ["<|end|>"]]))
def test_a_removed_prefix_and_end_token_shift_no_alternatives(prefix, tokens, suffix):
    logprobs = build_logprobs([*prefix, *tokens, *suffix])
    expected = tuple(logprobs[len(prefix) : len(prefix) + len(tokens)])
    assert align_logprobs("".join(tokens), logprobs) == expected


@given(WORD_TOKENS)
def test_lost_spaces_are_restored_and_ambiguous_alternatives_are_dropped(tokens):
    tokens = [*tokens, " end"]
    logprobs = [(token.lstrip(), {token.lstrip(): -1.0, "the": -2.0}) for token in tokens]
    assert align_logprobs("".join(tokens), logprobs) == tuple((token, {}) for token in tokens)


@pytest.mark.parametrize(
    ("tokens", "text", "expected_indices"),
    [
        ([" hello", " wen", " ol", " dra"], "hello wen ol dra", {5: 1, 9: 2, 12: 3}),
        ([" Blorptastic", " w", "t", "as"], "Blorptastic wtas", {11: 1, 13: 2, 14: 3}),
        (["<think>", "yes", "</think", ">\n", "yes"], "\nyes", {1: 4}),
        ([" it", "â\x80", "\x99", "s", " ok"], " it’s ok", {0: 0, 4: 3, 5: 4}),
        ([" it", "\\xe2\\x80", "\\x99", "s"], " it’s", {0: 0, 4: 3}),
        ([" it", "\ufffd", "\ufffd", "s"], " it’s", {0: 0, 4: 3}),
        ([" it", "", "’", "s"], " it’s", {0: 0, 4: 3}),
        (["x", " æ\x88", "\x91", " ", "6"], "x 我 6", {0: 0, 3: 3, 4: 4}),
        (["x", *["æ", "\x88", "\x91"] * 4, "."], "x我我我我.", {0: 0, 5: 13}),
        (["x", " ì", "\x84", " ", "ê", "."], "x 서 강.", {0: 0, 5: 5}),
        ([" a", "<|sep|>", " b", ".\n"], " a b.", {0: 0, 2: 2}),
        (["The", " user", " wants", " the", " sea"], "Waves rolled over the warm sand.", {}),
    ],
)
def test_alternatives_stay_at_their_offsets(tokens, text, expected_indices):
    assert get_token_indices(align_logprobs(text, build_logprobs(tokens))) == expected_indices


def test_alternatives_that_lost_their_spaces_are_dropped_when_the_chosen_tokens_did_not():
    logprobs = [(" the", {"the": -1.0, "a": -2.0}), ("re", {"re": -1.0, "cat": -2.0})]
    assert align_logprobs(" there", logprobs) == ((" the", {}), ("re", {}))


def test_alternatives_that_kept_their_spaces_are_kept_when_the_chosen_token_did_not():
    alternatives = {" the": -1.0, "a": -2.0}
    assert align_logprobs(" the", [("the", alternatives)]) == ((" the", alternatives),)


@pytest.mark.parametrize("marker", ["▁", "Ġ"])
def test_whitespace_markers_are_decoded(marker):
    logprobs = [(f"{marker}the", {f"{marker}a": -1.0, "a": -2.0})]
    assert align_logprobs(" the", logprobs) == ((" the", {" a": -1.0, "a": -2.0}),)


def test_a_search_over_the_limit_attaches_no_alternatives(monkeypatch):
    monkeypatch.setattr(token_alignment, "MAX_SEARCH_STATES", 100)
    text = "a" * 30 + "xy" * 250
    assert align_logprobs(text, build_logprobs(["a" * 30, *["xx", "yy"] * 250])) == ((text, {}),)

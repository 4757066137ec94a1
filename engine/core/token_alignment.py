"""Align a model's list of tokens with the text that is stored for it.

The two differ when reasoning or an echoed prompt was removed from the text, when whitespace was
trimmed, and when the server decodes each token alone. That drops a SentencePiece token's leading
space and garbles a token that holds part of a UTF-8 character.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, pairwise

# Each chosen token, with the log-probability of each alternative at its position.
Logprobs = tuple[tuple[str, dict[str, float]], ...]
Span = tuple[int, int]
# The number of tokens, and the number of characters, that are still to be aligned.
_State = tuple[int, int]

# Bounds the search when the tokens have little in common with the text.
MAX_SEARCH_STATES = 300_000
# A run of tokens that matches this many characters is not taken for a coincidence.
MIN_UNAMBIGUOUS_RUN_LENGTH = 20
# How SentencePiece and byte-level BPE vocabularies spell whitespace.
WHITESPACE_MARKERS = frozendict({"▁": " ", "Ġ": " ", "Ċ": "\n", "ĉ": "\t"})
_WORD_START = re.compile(r" \S")


def align_logprobs(text: str, logprobs: Sequence[tuple[str, Mapping[str, float]]]) -> Logprobs:
    """Return `logprobs` rewritten so that its tokens concatenate exactly to `text`.

    No token in the result is empty. Each substring that no token matches becomes one entry with
    no alternatives. A token keeps its alternatives only if they are known to be spelled as they
    would be in `text` at that offset. Empty `logprobs` stay empty. The function is idempotent.
    """
    entries: list[tuple[str, dict[str, float]]] = []
    offset = 0
    for span, alternatives in locate_tokens(text, logprobs):
        if span:
            start, end = span
            entries += [(text[offset:start], {}), (text[start:end], alternatives)]
            offset = end
    if logprobs:
        entries.append((text[offset:], {}))
    return tuple(entry for entry in entries if entry[0])


def locate_tokens(
    text: str, logprobs: Sequence[tuple[str, Mapping[str, float]]]
) -> list[tuple[Span | None, dict[str, float]]]:
    """Return, for each entry of `logprobs`, its span in `text` and its reliable alternatives.

    The span is None for a token that is not in `text`. Spans are non-empty and in order.
    """
    entries = _decode_markers(text, logprobs)
    spans = _search_spans(text, [token for token, _ in entries])
    spans = _discard_coincidences(text, _restore_spaces(text, spans))
    located: list[tuple[Span | None, dict[str, float]]] = []
    word_start_has_alternatives = False
    for index, ((token, alternatives), span) in enumerate(zip(entries, spans, strict=True)):
        substring = text[slice(*span)] if span else ""
        # Such a token ends a character that earlier, empty tokens began.
        completes_character = index > 0 and not (
            token.isascii() or entries[index - 1][0] or spans[index - 1]
        )
        is_reliable = substring == token or (substring == f" {token}" and substring in alternatives)
        word_start_has_alternatives |= bool(alternatives and _WORD_START.match(substring))
        located.append(
            (span, alternatives if span and is_reliable and not completes_character else {})
        )
    # If no alternative starts a word, then "the" may stand for " the" at any position.
    if word_start_has_alternatives and not any(
        _WORD_START.match(token) for _, alternatives in located for token in alternatives
    ):
        return [(span, {}) for span in spans]
    return located


def _decode_markers(text: str, logprobs: Sequence[tuple[str, Mapping[str, float]]]) -> Logprobs:
    """Replace each whitespace marker that occurs in the chosen tokens but not in `text`."""
    characters = set("".join(token for token, _ in logprobs)) - set(text)
    if not characters & WHITESPACE_MARKERS.keys():
        return tuple((token, dict(alternatives)) for token, alternatives in logprobs)
    table = {ord(key): value for key, value in WHITESPACE_MARKERS.items() if key not in text}
    return tuple(
        (token.translate(table), {key.translate(table): value for key, value in top.items()})
        for token, top in logprobs
    )


def _search_spans(text: str, tokens: Sequence[str]) -> list[Span | None]:
    """Return the alignment that skips the fewest tokens and characters (0-1 breadth-first search).

    The search runs from the end, and tokens before the start of `text` are skipped at no cost,
    because reasoning and an echoed prompt precede the response and may repeat it. So are
    tokens and characters that cannot match anything, such as those of a split character.
    """
    shared_characters = set(text) & set("".join(tokens))
    parents: dict[_State, _State | None] = {}
    stack: list[tuple[_State, _State | None]] = [((len(tokens), len(text)), None)]
    costlier: list[tuple[_State, _State | None]] = []
    while len(parents) < MAX_SEARCH_STATES + len(tokens):
        if not stack:
            stack, costlier = costlier, []
        state, parent = stack.pop()
        if state in parents:
            continue
        parents[state] = parent
        if state[1] == 0:
            return _trace_spans(parents, state, len(tokens))
        for successor, has_cost in _list_moves(text, tokens, shared_characters, state):
            (costlier if has_cost else stack).append((successor, state))
    return [None] * len(tokens)


def _list_moves(
    text: str, tokens: Sequence[str], shared_characters: set[str], state: _State
) -> Iterator[tuple[_State, bool]]:
    """Yield each successor of `state`, and whether it has a cost. The last is preferred."""
    token_count, end = state
    yield (token_count, end - 1), text[end - 1] in shared_characters
    if not token_count:
        return
    token = tokens[token_count - 1]
    yield (token_count - 1, end), bool(token) and shared_characters.issuperset(token)
    if len(token) > end and token.endswith(text[:end]):  # the start of the token was cut off
        yield (token_count - 1, 0), False
    if token and text.endswith(token, 0, end):
        yield (token_count - 1, end - len(token)), False


def _trace_spans(
    parents: Mapping[_State, _State | None], state: _State, token_count: int
) -> list[Span | None]:
    spans: list[Span | None] = [None] * token_count
    while parent := parents[state]:
        (index, start), (next_index, end) = state, parent
        if index < next_index and start < end:
            spans[index] = start, end
        state = parent
    return spans


def _restore_spaces(text: str, spans: Sequence[Span | None]) -> list[Span | None]:
    """Extend each span over a preceding space that can belong to no other token."""
    restored, previous_end = list(spans), 0
    for index, span in enumerate(spans):
        if span:
            start, end = span
            is_adjacent = previous_end == 0 or spans[index - 1]
            gap = text[previous_end:start]
            if is_adjacent and gap.isspace() and gap.endswith(" "):
                restored[index] = start - 1, end
            previous_end = end
    return restored


def _discard_coincidences(text: str, spans: Sequence[Span | None]) -> list[Span | None]:
    """Unmatch each short run of tokens that may match the text there only by coincidence.

    That is a run that also occurs in the unmatched text beside it, or one that is shorter than
    the ASCII part of that text: the tokens of hidden reasoning match a few words of any answer.
    """
    runs: list[list[int]] = []
    boundaries = [0]
    for index, span in enumerate(spans):
        if span and runs and runs[-1][-1] == index - 1 and boundaries[-1] == span[0]:
            runs[-1].append(index)
            boundaries[-1] = span[1]
        elif span:
            runs.append([index])
            boundaries += span
    boundaries.append(len(text))
    gaps = [text[start:end] for start, end in batched(boundaries, 2, strict=True)]
    confirmed_spans = list(spans)
    for run, (start, end), adjacent_gaps in zip(
        runs, batched(boundaries[1:-1], 2, strict=True), pairwise(gaps), strict=True
    ):
        if end - start < MIN_UNAMBIGUOUS_RUN_LENGTH and any(
            text[start:end] in gap or end - start < len(re.findall("[0-9A-Za-z]", gap))
            for gap in adjacent_gaps
        ):
            confirmed_spans[run[0] : run[-1] + 1] = [None] * len(run)
    return confirmed_spans

"""Whether a suspect answers in one session as it did in another."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from math import exp
from typing import NamedTuple

lazy import numpy as np

from voirdire.engine.analysis.state import SuspectState
from voirdire.engine.core.events import Exchange
from voirdire.engine.evidence.fixed_probes import (
    MIN_SAMPLED_PROMPTS,
    MIN_SHARED_PROMPTS,
    REPEAT_SOURCE,
)
from voirdire.engine.models.tokenizers.probe_texts import PROBE_LINES
from voirdire.engine.records import Response

DRIFT_ALPHA = 0.01
PERMUTATION_COUNT, MAX_PAIRS, MAX_TRIGRAMS = 9999, 1000, 4000
# Batching and precision move far less than this part of the listed probability.
TOTAL_VARIATION_THRESHOLD = 0.25
CHANGED_MESSAGE = "The model, or how it is served, has changed."
UNCHANGED_MESSAGE = "No change shows."
PROBE_HINT = (
    f"An endpoint that samples needs at least {MIN_SAMPLED_PROMPTS} shared queries: run both "
    "sessions with --probes 32 (`probes` in a case file)."
)
ExchangePair = tuple[Exchange, Exchange]


class DriftResult(NamedTuple):
    """`changed` is None where the sessions cannot say. `p_value` is a sampled test's p-value."""

    changed: bool | None
    reason: str
    shared_count: int
    differing_pairs: list[ExchangePair]
    p_value: float | None = None


def detect_drift(
    before: SuspectState, after: SuspectState, shared_bases: Collection[str]
) -> DriftResult:
    """Compare one suspect's served name, tokenizer, verdict and responses in two sessions.

    `shared_bases` names the bases that have the same fingerprint in both sessions.
    """
    pairs = _match_exchanges(before, after)
    differing = [pair for pair in pairs if _has_different_text(pair)]
    changed, conclusion, p_value = _test_responses(pairs, before, after)
    matched_bases = {d.verdict.base for d in (before, after)} - {None}
    if changes := list(_describe_changes(before, after, shared_bases)):
        changed, conclusion = True, " ".join(changes)
    elif _is_local(before) and _is_local(after):
        changed, conclusion = False, "Its files are identical."
    elif changed is False and len(matched_bases) > 1 and matched_bases <= set(shared_bases):
        changed = None
        conclusion = f"But it matched {before.verdict.base}, and now matches {after.verdict.base}."
    count = f"{len(differing)} of {len(pairs)} shared queries got another answer."
    reason = f"{count if pairs else 'The sessions share no query.'} {conclusion}"
    return DriftResult(changed, reason, len(pairs), differing, p_value)


def has_failed_repeat(dossier: SuspectState) -> bool:
    """Return whether a repeated query got two different responses within the session."""
    return any(e.response.text != e.query.expected for e in _list_repeats(dossier))


def measure_logprob_distance(first: Response, second: Response) -> float:
    """Return the largest total variation distance, 0 to 1, between two responses' token lists.

    Positions count up to and including the first at which the tokens differ. Both have the same
    prefix there, so the distance does not depend on what was sampled.
    """
    distance = 0.0
    for (token, top), (other_token, other_top) in zip(
        first.logprobs, second.logprobs, strict=False
    ):
        list_length = min(len(top), len(other_top))
        old, new = (_get_top_probabilities(logprobs, list_length) for logprobs in (top, other_top))
        if total := sum(old.values()) + sum(new.values()):
            moved = sum(abs(old.get(key, 0) - new.get(key, 0)) for key in old | new)
            distance = max(distance, moved / total)
        if token != other_token:
            break
    return distance


def _describe_changes(
    before: SuspectState, after: SuspectState, shared_bases: Collection[str]
) -> Iterator[str]:
    if after.model_change:
        yield after.model_change
    elif _is_local(before) == _is_local(after) and (
        change := Response("", model=after.served_model).describe_model_change(before.served_model)
    ):
        yield change
    # A name such as "unknown" or "that of BASE" depends on the files and bases that were present.
    tokenizers = [dossier.tokenizer or "unknown" for dossier in (before, after)]
    if len({t for t in tokenizers if t != "unknown" and not t.startswith("that of ")}) > 1:
        yield f"The tokenizer changed from {before.tokenizer} to {after.tokenizer}."
    for matched, other in ((before, after), (after, before)):
        base = matched.verdict.ranking[0] if matched.verdict.base else None
        findings = (*weighed.findings for weighed in other.evidence_events.values())
        if base in shared_bases and any(f.base == base and f.cleared for f in findings):
            yield f"The verdict changed: {base} is matched in one session and cleared in the other."


def _test_responses(
    pairs: Sequence[ExchangePair], before: SuspectState, after: SuspectState
) -> tuple[bool | None, str, float | None]:
    """Return whether the model changed (None if undecided), that in words, and any p-value."""
    moved = [
        measure_logprob_distance(old.response, new.response) > TOTAL_VARIATION_THRESHOLD
        for old, new in pairs
        if all(e.response.logprobs and e.response.logprobs[0][1] for e in (old, new))
    ]
    if (changed := _compute_majority(moved)) is not None:
        return changed, CHANGED_MESSAGE if changed else UNCHANGED_MESSAGE, None
    differences = list(map(_has_different_text, pairs))
    dossiers = before, after
    is_sampled = any(
        (dossier.capabilities and dossier.capabilities.samples) or has_failed_repeat(dossier)
        for dossier in dossiers
    ) or any(old.decoding.temperature for old, _ in pairs)
    changed = _compute_majority(differences)
    if changed is False and not (is_sampled and any(differences)):
        return False, UNCHANGED_MESSAGE, None
    # The connection check's prompts are too predictable to expose sampling. Determinism counts
    # only on a prompt whose response is stable within a session and differs between the two.
    repeated_prompts = {e.query.text for dossier in dossiers for e in _list_repeats(dossier)}
    if (
        changed
        and not is_sampled
        and any(
            _has_different_text(pair) and pair[0].query.text in repeated_prompts for pair in pairs
        )
    ):
        return True, CHANGED_MESSAGE, None
    if len(pairs) >= MIN_SAMPLED_PROMPTS:
        p_value = run_sign_flip_test(list(map(_get_comparable_texts, pairs[:MAX_PAIRS])))
        test = (
            f"p = {p_value:.2g}; an unchanged model fails this test {DRIFT_ALPHA:.0%} of the time"
        )
        if p_value <= DRIFT_ALPHA:
            return True, f"Its text has changed ({test}).", p_value
        if is_sampled:
            return False, f"It samples. No change shows ({test}).", p_value
        return None, "Undecided: neither session shows whether it samples.", p_value
    return None, f"Undecided. {PROBE_HINT}", None


def _compute_majority(votes: Sequence[bool]) -> bool | None:
    """Return the majority of `votes`, or None for a tie or for too few votes."""
    if len(votes) < MIN_SHARED_PROMPTS or 2 * sum(votes) == len(votes):
        return None
    return 2 * sum(votes) > len(votes)


def _match_exchanges(before: SuspectState, after: SuspectState) -> list[ExchangePair]:
    """Pair the exchanges with equal queries, except those that any two models answer alike."""
    earlier = {_get_query_key(e): e for e in before.exchanges if _is_open_ended(e)}
    pairs = [
        (old, new)
        for new in after.exchanges
        if _is_open_ended(new) and (old := earlier.pop(_get_query_key(new), None))
    ]
    # A blank or canned response, such as an error message, may not come from the model.
    text_counts = Counter(new.response.text for _, new in pairs)
    return [
        (old, new)
        for old, new in pairs
        if _has_different_text((old, new))
        or (new.response.text.strip() and text_counts[new.response.text] == 1)
    ]


def _is_open_ended(exchange: Exchange) -> bool:
    query = exchange.query
    is_copy_request = any(line in query.prompt for line in PROBE_LINES[1:])
    return not (query.expected or is_copy_request or exchange.response.withheld)


def _list_repeats(dossier: SuspectState) -> list[Exchange]:
    return [
        exchange
        for exchange in dossier.exchanges
        if exchange.query.expected
        and exchange.query.source == REPEAT_SOURCE
        and not exchange.response.withheld
    ]


def _is_local(dossier: SuspectState) -> bool:
    """Return whether the suspect is a checkpoint, whose `model` is a hash of its files."""
    return bool(dossier.served_model and dossier.capabilities and not dossier.capabilities.dialect)


def _has_different_text(pair: ExchangePair) -> bool:
    return len(set(_get_comparable_texts(pair))) > 1


def _get_top_probabilities(logprobs: dict[str, float], count: int) -> dict[str, float]:
    ordered = sorted(logprobs.items(), key=lambda item: -item[1])
    return {token: exp(min(0, logprob)) for token, logprob in islice(ordered, count)}


def run_sign_flip_test(pairs: list[tuple[str, str]]) -> float:
    """The chance of so steady a difference in wording, were each pair as likely to be swapped."""
    counts = [
        Counter(text[i : i + 3] for i in range(len(text) - 2)) for text in (*p for p in pairs)
    ]
    columns = {
        gram: n
        for n, (gram, _) in enumerate(Counter(*own for own in counts).most_common(MAX_TRIGRAMS))
    }
    rows = np.zeros((len(counts), len(columns)), np.float32)
    for row, own in zip(rows, counts, strict=True):
        row[[columns[gram] for gram in own if gram in columns]] = 1
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9
    gaps = rows[::2] - rows[1::2]
    products = (gaps @ gaps.T).astype(float)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (PERMUTATION_COUNT, len(pairs)))
    flipped = ((signs @ products) * signs).sum(1)
    return float((1 + (flipped >= products.sum() - 1e-9).sum()) / (1 + PERMUTATION_COUNT))


def _get_query_key(exchange: Exchange) -> tuple[str, str, float, int]:
    query, decoding = exchange.query, exchange.decoding
    return query.text, query.mode, decoding.temperature, decoding.top_k


def _get_comparable_texts(pair: ExchangePair) -> tuple[str, str]:
    """Where the limits differed, only as much as both have."""
    old, new = (exchange.response.text for exchange in pair)
    unequal = pair[0].decoding.max_tokens != pair[1].decoding.max_tokens
    end = min(len(old), len(new)) if unequal and old and new else None
    return old[:end], new[:end]

"""What can be explained in a session, and the attributions that need no model."""

import re
from collections import defaultdict
from itertools import accumulate
from statistics import StatisticsError, correlation

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.core.events import Exchange, MethodInfo, ScoreEvent
from voirdire.engine.records import Attribution, ExplainRequest

EXACT_EXPLAINER = "exact"
CLASSIFIER_METHODS = ("multiclass", "one-vs-all")


def list_explainers(column: MethodInfo) -> tuple[str, ...]:
    if column.method in CLASSIFIER_METHODS:
        return "shapley", "ig", "attention"
    return (
        (EXACT_EXPLAINER,) if column.is_decisive or column.method == "likelihood" else ("shapley",)
    )


def get_exchange(state: CaseState, request: ExplainRequest) -> Exchange:
    return next(
        e
        for e in state.suspect_states[request.suspect].exchanges
        if e.number == request.exchange_number
    )


def get_stored_attribution(state: CaseState, request: ExplainRequest) -> Attribution | None:
    if request.explainer != EXACT_EXPLAINER:
        return state.attributions.get(request)
    if request.method in state.suspect_states[request.suspect].evidence_events:
        return _build_evidence_attribution(state, request)
    scored = state.suspect_states[request.suspect].score_events[request.method]
    return _build_log_ratio_attribution(
        state, request, next(s for s in scored if s.number == request.exchange_number)
    )


def _build_evidence_attribution(state: CaseState, request: ExplainRequest) -> Attribution:
    """Each token's own part in the evidence, which was kept when it was weighed."""
    text = get_exchange(state, request).response.text
    parts = (
        state.suspect_states[request.suspect]
        .evidence_events[request.method]
        .token_contributions.get(str(request.exchange_number))
    )
    own = parts[state.bases.index(request.base)] if parts else ()
    tokens = tuple((*part, 0.0) for part in own)
    return Attribution(
        text,
        f"descent from {request.base}",
        tokens,
        len(text),
        deletion_outputs=_compute_deletion_outputs(tokens),
    )


def _compute_deletion_outputs(
    tokens: tuple[tuple[int, int, float, float], ...],
) -> tuple[float, ...]:
    """The total, and what is left of it as the highest scores go one by one."""
    return tuple(accumulate(sorted(token[2] for token in tokens), initial=0.0))[::-1]


def _build_log_ratio_attribution(
    state: CaseState, request: ExplainRequest, scored: ScoreEvent
) -> Attribution:
    """Log-probabilities under the base less the rival's, or less the mean of the other bases'.

    Tokenizers cut differently, so a unit runs between cuts that they all make.
    """
    text, own = get_exchange(state, request).response.text, state.bases.index(request.base)
    others = [
        i for i, base in enumerate(state.bases) if i != own and request.contrast_base in ("", base)
    ]
    cuts = set.intersection(
        *({token[1] for token in scored.token_logprobs[i]} for i in (own, *others))
    )
    if request.unit == "word":
        cuts &= {word.end() for word in re.finditer(r"\S+", text)} | {max(cuts, default=0)}
    ends = sorted(cut for cut in cuts if cut > 0)
    values: defaultdict[int, float] = defaultdict(float)
    for i in (own, *others):
        for _, end, logprob, _ in scored.token_logprobs[i]:
            cut = next((cut for cut in ends if cut >= end), 0)
            values[cut] += logprob if i == own else -logprob / len(others)
    tokens = tuple((a, b, values[b], 0.0) for a, b in zip([0, *ends], ends, strict=False))
    against = request.contrast_base or ("the other bases" if others else "certainty")
    target = f"log-probability under {request.base} against {against}"
    return Attribution(
        text,
        target,
        tokens,
        max(ends, default=0),
        deletion_outputs=_compute_deletion_outputs(tokens),
    )


def compute_rank_correlation(first: Attribution, second: Attribution) -> float | None:
    """Spearman's correlation of two attributions of the same tokens."""
    ranks = []
    for attribution in (first, second):
        scores = [token[2] for token in attribution.tokens]
        ranks.append([sum((other < s) + (other <= s) for other in scores) for s in scores])
    try:
        return correlation(*ranks)
    except StatisticsError:
        return None

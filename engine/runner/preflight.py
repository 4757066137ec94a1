"""What a case can show and what it will cost, worked out before any of it is done."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from msgspec import field

from voirdire.engine.analysis.attributions import CLASSIFIER_METHODS
from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.case.schema import is_evidence
from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.models import cache
from voirdire.engine.models.local.cost_estimate import (
    estimate_seconds,
    format_downloads,
    format_duration,
    format_size,
)
from voirdire.engine.models.local.model import LocalModel, filter_local_models
from voirdire.engine.models.protocol import Model
from voirdire.engine.records import Record
from voirdire.engine.runner.evidence_runner import NO_VERDICT_POSSIBLE_MESSAGE, EvidenceRunner

# The usual length of a query from the bank.
TYPICAL_PROMPT_TOKENS = 12
# The most requests that it takes to check a served base and know it again.
MAX_IDENTITY_REQUESTS = 11
# What torch and transformers take with no model loaded.
RUNTIME_BYTES = 1.2e9
NO_DECISIVE_METHOD_MESSAGE = (
    "No method that was chosen can decide a verdict. Leave out --methods for one."
)
TRANSCRIPT_MATCH_MESSAGE = "Within reach: a match. A log clears no base."
# The strongest verdict that is within reach, and that in words.
POSSIBLE_VERDICT_MESSAGES = {
    "match": "Within reach: a match, or none.",
    "none": "Within reach: none, or a ranking. No match is possible as the case stands.",
    "inconclusive": "Within reach: only a ranking. No verdict is possible as the case stands.",
}


class SessionCost(Record, frozen=True, omit_defaults=False):
    """`query_count` and `token_count` are the usual ones for each suspect; `request_count` go to
    served bases.
    """

    download_bytes: int = field(name="download_bytes")
    memory_bytes: int = field(name="memory_bytes")
    seconds: int = field(name="seconds")
    query_count: int = field(name="queries")
    max_query_count: int = field(name="most_queries")
    token_count: int = field(name="tokens")
    request_count: int = field(name="requests")


class PreflightReport(Record, frozen=True):
    """`blocking_reasons` say what to add to reach further. `lines` have all of it in words.

    `undeclared_bases` cannot be matched until their `parent` is declared.
    """

    strongest_possible_verdict: str
    blocking_reasons: tuple[str, ...]
    cost: SessionCost
    lines: tuple[str, ...]
    undeclared_bases: tuple[str, ...] = ()

    @property
    def needs_confirmation(self) -> bool:
        """Whether something will be downloaded, or a base's server asked."""
        return bool(self.cost.download_bytes or self.cost.request_count)


def run_preflight(
    lineup: CandidateSet, weigher: EvidenceRunner, suspects: Sequence[Model] = ()
) -> PreflightReport:
    case, costs = lineup.case, [kind.cost() for kind in weigher.decisive_tests]
    local = filter_local_models(
        dict.fromkeys([*suspects, *lineup.bases, *(*c.models for c in costs)])
    )
    # A model with two parts in the case is downloaded once.
    sizes = dict(
        {m.checkpoint.model: (m.name, m.loader.fetch_download_size()) for m in local}.values()
    )
    if (
        set(CLASSIFIER_METHODS) & set(lineup.case.methods)
        and len(lineup.bases + lineup.references) > 1
    ):
        with suppress(VoirdireError):  # the methods will say why they cannot run
            sizes["the classifiers' encoder"] = lineup.encoder.checkpoint.fetch_download_size()
    obstacles = (
        weigher.list_match_blockers() if weigher.method_infos else (NO_DECISIVE_METHOD_MESSAGE,)
    )
    matching = any(kind.can_match() for kind in weigher.decisive_tests)
    can_clear = weigher.can_decide() and not case.is_offline
    reach = "match" if matching else "none" if can_clear else "inconclusive"
    summary = (
        TRANSCRIPT_MATCH_MESSAGE
        if matching and case.is_offline
        else POSSIBLE_VERDICT_MESSAGES[reach]
    )
    is_blocked = bool(weigher.get_blocking_reason())
    lines = [
        NO_VERDICT_POSSIBLE_MESSAGE if is_blocked else summary,
        *obstacles,
        *format_downloads(sizes),
    ]
    requests, tokens = Counter[Model](), Counter[Model]()
    for cost in costs:
        requests.update(dict.fromkeys(cost.models, cost.requests * max(1, len(suspects))))
        tokens.update(dict.fromkeys(cost.models, cost.tokens * len(suspects)))
    for base in () if all(map(is_evidence, lineup.case.methods)) else lineup.bases:
        prompts = lineup.list_unanswered_prompts(base, lineup.prepared_prompts)
        if prompts and isinstance(base, LocalModel) and base.checkpoint.find_local_directory():
            prompts = cache.open_response_cache(base, lineup.decoding).list_missing_keys(prompts)
        requests[base] += len(prompts)
        tokens[base] += len(prompts) * (TYPICAL_PROMPT_TOKENS + lineup.decoding.max_tokens)
    remote = {
        m: requests[m] + MAX_IDENTITY_REQUESTS for m in +requests if not isinstance(m, LocalModel)
    }
    lines += [f"To ask {model.name}: up to {count:,} requests." for model, count in remote.items()]
    memory = time = 0.0
    if work := sum(tokens[m] * m.loader.parameter_count for m in local if tokens[m]):
        held = [m.size_bytes for m in local]
        memory = max(*held, min(sum(held), lineup.model_cache.budget_bytes)) + RUNTIME_BYTES
        time, words = (
            estimate_seconds(work, lineup.model_cache),
            format_duration(work, lineup.model_cache),
        )
        lines.append(f"To compute: roughly {words} and up to {format_size(memory)} of memory.")
    most = case.budget if suspects and not (case.is_offline or is_blocked) else 0
    queries = min(most, sum(cost.queries for cost in costs) or len(lineup.queries))
    ordinary = queries * (TYPICAL_PROMPT_TOKENS + lineup.decoding.max_tokens)
    written = (sum(cost.tokens for cost in costs) or ordinary) if most else 0
    if most:
        usual = f"usually {queries:,} queries and {written:,} tokens"
        lines.append(f"To ask each suspect: {usual}, and at most {most:,} queries.")
    figures = sum(sizes.values()), memory, time, queries, most, written, sum(remote.values())
    return PreflightReport(
        reach,
        obstacles,
        SessionCost(*map(round, figures)),
        tuple(lines),
        weigher.list_undeclared_bases(),
    )

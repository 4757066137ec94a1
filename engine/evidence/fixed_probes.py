"""Queries that are identical in every session, so that `compare` can detect a change of model.

They never count as evidence of descent, since an endpoint's operator can predict them.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cache

from msgspec.structs import replace

from voirdire.engine.case.queries import load_case_queries
from voirdire.engine.case.schema import Case
from voirdire.engine.evidence.protocol import History
from voirdire.engine.models.protocol import MAX_TOP_LOGPROBS
from voirdire.engine.models.tokenizers.probe_texts import OPEN_ENDED_PROMPT
from voirdire.engine.records import Answer, Decoding, EndpointCapabilities, Query

# `Query.kind` of a probe that no passive method scores.
PROBE_KIND = "probe"
# `Query.source` of the check that sends a probe again to test for deterministic decoding.
REPEAT_SOURCE = "repeat"
# The fewest prompts that two sessions must share for a comparison, without and with sampling.
# A sign-flip test on 7 pairs has a minimum two-sided p-value of 1/64, which is above 0.01.
MIN_SHARED_PROMPTS, MIN_SAMPLED_PROMPTS = 2, 8
# A sampling endpoint can reproduce a shorter response by chance.
MIN_REPEATED_CHARACTERS = 20


@cache
def list_probe_prompts() -> tuple[str, ...]:
    """Return the tokenizer's open-ended prompt, then the default prompts in default order."""
    return OPEN_ENDED_PROMPT, *(query.prompt for query in load_case_queries(Case()))


def is_fixed(query: Query) -> bool:
    """Return whether `query` is open-ended and was chosen without the session's seed."""
    return query.is_passive or query.kind == PROBE_KIND


def list_repeatable_answers(answers: Iterable[Answer]) -> list[Answer]:
    """Return the answers to fixed queries that are long enough to identify a model."""
    return [
        answer
        for answer in answers
        if is_fixed(answer.query) and len(answer.response.text.strip()) >= MIN_REPEATED_CHARACTERS
    ]


def build_repeat_query(answer: Answer, source: str, rationale: str) -> Query:
    """Return a check that sends `answer`'s query again, and expects the same response."""
    return replace(
        answer.query, kind="check", source=source, why=rationale, expected=answer.response.text
    )


class ProbeSchedule:
    """Spends at most `case.probes` queries on each suspect, in a form that `compare` can test.

    With `feeds_passive_methods`, probes take the place of the session's first bank queries.
    """

    def __init__(self, case: Case, feeds_passive_methods: bool) -> None:
        self._case = case
        self._feeds_passive_methods = feeds_passive_methods and not case.query_files

    def is_sampled(self, route: EndpointCapabilities) -> bool:
        """Return whether responses are known to be sampled."""
        return route.samples or bool(self._case.temperature)

    def propose_probes(self, history: History, used_prompts: Collection[str]) -> list[Query]:
        """Return the probes whose prompts are neither in `used_prompts` nor were rejected."""
        route, probe_count = history.route, self._case.probe_count
        if self._needs_repeat(route):
            probe_count -= 1
        elif not self._has_logprobs(route) and probe_count < MIN_SAMPLED_PROMPTS:
            return []
        excluded_prompts = {*used_prompts, *(query.text for query in history.refused)}
        return [
            self._build_probe(index, prompt, route)
            for index, prompt in enumerate(list_probe_prompts()[: max(0, probe_count)])
            if prompt not in excluded_prompts
        ]

    def propose_repeat(self, history: History) -> list[Query]:
        """Return the repeated probe, once a response to repeat has arrived."""
        answers = list_repeatable_answers(history.answers) if self._awaits_repeat(history) else []
        if not answers or _count_fixed(history.sent) < MIN_SHARED_PROMPTS:
            return []
        first_answer = min(answers, key=lambda answer: answer.number)
        return [
            build_repeat_query(first_answer, REPEAT_SOURCE, "tests whether it is deterministic")
        ]

    def count_reserved_queries(self, history: History) -> int:
        """Return how many queries of the budget must be kept for the repeated probe."""
        is_useful = _count_fixed(history.sent) + history.remaining > MIN_SHARED_PROMPTS
        has_response = any(is_fixed(answer.query) for answer in history.answers)
        return int(is_useful and not has_response and self._awaits_repeat(history))

    def _awaits_repeat(self, history: History) -> bool:
        return self._needs_repeat(history.route) and not any(
            query.source == REPEAT_SOURCE for query in (*history.sent, *history.refused)
        )

    def _needs_repeat(self, route: EndpointCapabilities) -> bool:
        return self._case.probe_count > MIN_SHARED_PROMPTS and not (
            self._has_logprobs(route) or self.is_sampled(route)
        )

    def _has_logprobs(self, route: EndpointCapabilities) -> bool:
        return route.logprobs and self._case.max_logprobs > 0

    def _build_probe(self, index: int, prompt: str, route: EndpointCapabilities) -> Query:
        # A bank query is sent without log-probabilities, so only the first probe gives them up.
        logprob_count = MAX_TOP_LOGPROBS if self._has_logprobs(route) else 0
        is_scored = self._feeds_passive_methods and not (index and logprob_count)
        return Query(
            prompt,
            "bank" if is_scored else PROBE_KIND,
            source=PROBE_KIND,
            why="lets a later session detect a change of model",
            mode=route.raw_mode,
            decoding=self._case.build_decoding(Decoding(logprobs=logprob_count)),
        )


def _count_fixed(queries: Sequence[Query]) -> int:
    return sum(map(is_fixed, queries))

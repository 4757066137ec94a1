"""Run the kinds of evidence that a case names, and turn what they find into events."""

from collections.abc import Iterator

from voirdire.engine.analysis.state import CaseState, SuspectState
from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.case.schema import Case, is_evidence
from voirdire.engine.core.events import EvidenceEvent, MethodInfo, ScoreEvent
from voirdire.engine.core.registry import EVIDENCE_TYPES
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.decision.decision_rule import drop_ancestors
from voirdire.engine.evidence.protocol import Evidence, History, TokenContributions
from voirdire.engine.records import Answer, EndpointCapabilities
from voirdire.engine.runner.continuity import CurrentResponseFilter

NO_EVIDENCE_MESSAGE = "No method here can decide a verdict."
NO_VERDICT_POSSIBLE_MESSAGE = (
    "No verdict is possible as the case stands, so no query is spent on one."
)
# The kinds that decide nothing read only so many of a suspect's exchanges.
MAX_AUXILIARY_EXCHANGES = 24


class EvidenceRunner:
    """`decisive_tests` are those that can run and decide.

    `auxiliary_tests` run, and decide nothing.
    """

    def __init__(self, lineup: CandidateSet) -> None:
        self._case, methods = lineup.case, lineup.case.methods
        named: list[Evidence] = [
            EVIDENCE_TYPES.load(n)(n, lineup) for n in filter(is_evidence, methods)
        ]
        self._applicable_tests = shown = [
            kind for kind in named if kind.is_decisive and kind.is_applicable()
        ]
        self.decisive_tests = [kind for kind in shown if not kind.unavailable()]
        self.auxiliary_tests = [
            kind for kind in named if not kind.is_decisive and kind.is_applicable()
        ]
        self.auxiliary_exchange_limit = MAX_AUXILIARY_EXCHANGES if self.auxiliary_tests else 0
        self.method_infos = tuple(
            MethodInfo(
                kind.name,
                kind.meaning,
                False,
                kind.unavailable(),
                kind.score_range,
                kind.is_decisive,
            )
            for kind in shown or (named if len(named) == len(methods) else ())
        )

    @property
    def unavailable_reason(self) -> str:
        reasons = (
            f"{c.method} cannot run: {c.unavailable_reason}."
            for c in self.method_infos
            if c.unavailable_reason
        )
        return " ".join(reasons) or NO_EVIDENCE_MESSAGE

    def list_match_blockers(self) -> tuple[str, ...]:
        stopped = [self.unavailable_reason] if self.method_infos and not self.decisive_tests else []
        return (*stopped, *(*kind.obstacles() for kind in self.decisive_tests))

    def list_undeclared_bases(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(*kind.list_undeclared_bases() for kind in self._applicable_tests)
        )

    def can_decide(self) -> bool:
        return any(kind.can_decide() for kind in self.decisive_tests)

    def get_blocking_reason(self) -> str:
        """Return why no query should be sent, or "" if queries can give what the case asks for.

        A case asks for a verdict if it names a deciding method. It asks for a ranking if it has
        several bases and selects passive methods itself, which the default `methods` do not.
        """
        case = self._case
        if (
            case.is_offline
            or self.can_decide()
            or not any(c.is_decisive for c in self.method_infos)
        ):
            return ""
        can_rank = len(case.bases) > 1
        if can_rank and case.methods != Case().methods and not all(map(is_evidence, case.methods)):
            return ""
        advice = ["For a ranking alone, list passive `methods`, such as bleu."] if can_rank else []
        return " ".join([NO_VERDICT_POSSIBLE_MESSAGE, *self.list_match_blockers(), *advice])

    def iter_pending_tests(
        self, dossier: SuspectState, force: bool = False
    ) -> Iterator[tuple[Evidence, int]]:
        """Each kind that has new exchanges to weigh, and how many it has in all.

        With `force`, each deciding kind is due even if it has no new exchange.
        """
        for kind in (*self.auxiliary_tests, *self.decisive_tests):
            last = (dossier.evidence_events if kind.is_decisive else dossier.auxiliary_events).get(
                kind.name
            )
            exchanges = dossier.exchanges[: None if kind.is_decisive else MAX_AUXILIARY_EXCHANGES]
            count = sum(kind.uses_query(exchange.query) for exchange in exchanges)
            is_current = last and (last.version, last.exchange_count) == (kind.version, count)
            if count and (not is_current or (force and kind.is_decisive)):
                yield kind, count

    def evaluate_pending_tests(
        self, suspect: str, dossier: SuspectState, history: History, force: bool = False
    ) -> Iterator[EvidenceEvent]:
        """The findings of each kind that is due, with every token's part."""
        for kind, count in self.iter_pending_tests(dossier, force):
            findings, parts, doubt, tokenizer, family, favours = kind.weigh(history)
            keyed = {str(number): row for number, row in parts.items()}
            yield EvidenceEvent(
                suspect,
                kind.name,
                kind.version,
                count,
                findings,
                keyed,
                doubt,
                tokenizer,
                family,
                favours,
            )

    def build_score_events(
        self, weighed: EvidenceEvent, dossier: SuspectState
    ) -> Iterator[ScoreEvent]:
        """A kind's column: its estimates as they stand, at each exchange that is new to it."""
        suspect, name, findings = weighed.suspect, weighed.method, weighed.findings
        if weighed.invalid_reason or not findings:
            return
        kind = next(kind for kind in self.decisive_tests if kind.name == name)
        scores, known = (
            tuple(f.estimate for f in findings),
            {s.number for s in dossier.score_events[name]},
        )
        above = [finding for finding in findings if finding.estimate > finding.bar]
        pick = max(drop_ancestors(above), key=lambda finding: finding.odds).base if above else None
        for exchange in dossier.exchanges:
            if kind.uses_query(exchange.query) and exchange.number not in known:
                parts: TokenContributions = weighed.token_contributions.get(
                    str(exchange.number)
                ) or ((),) * len(findings)
                values = tuple(sum(part for _, _, part in own) for own in parts)
                yield ScoreEvent(
                    exchange.number, suspect, name, weighed.version, values, scores, pick
                )


def build_history(
    state: CaseState, suspect: str, answers: CurrentResponseFilter, lineup: CandidateSet
) -> History:
    """What a kind of evidence may know of a suspect."""
    dossier, seed = state.suspect_states[suspect], lineup.derive_suspect_seed(suspect)
    return History(
        [
            Answer(e.number, e.query, e.response, answers.build_sample(e).gap)
            for e in answers.usable_exchanges
        ],
        [query for number, query in dossier.sent_queries.items() if number >= answers.first_number],
        dossier.capabilities or EndpointCapabilities(),
        state.get_remaining_budget(suspect),
        dossier.rejected_queries,
        [
            Answer(e.number, e.query, e.response)
            for e in dossier.exchanges[:MAX_AUXILIARY_EXCHANGES]
        ],
        # After a restart, the prompts that were sent before it must not be drawn again.
        seed=int(compute_digest(seed, answers.first_number), 16),
    )

"""Inheritance as a kind of evidence: ask for nonsense, and see whose quirks it follows."""

import math
import random
from collections.abc import Iterable, Sequence
from functools import cached_property

from msgspec.structs import replace

from voirdire.engine.candidates.lineage import LineageNode
from voirdire.engine.candidates.panel import ModelPanel
from voirdire.engine.candidates.reference_selection import add_default_references
from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.evidence.inheritance import (
    null_thresholds,
    prompts,
    query_strategy,
    transcript_sampling,
)
from voirdire.engine.evidence.inheritance.choice_sets import ChoiceSet, FullLogprobExtractor
from voirdire.engine.evidence.inheritance.hypothesis_tests import CoefficientTests
from voirdire.engine.evidence.inheritance.top_logprob_features import TopLogprobExtractor
from voirdire.engine.evidence.protocol import Cost, Evidence, History, Preparation, Weighing
from voirdire.engine.evidence.significance import get_critical_e_value
from voirdire.engine.models.cache import DiskCache
from voirdire.engine.models.local.model import filter_local_models
from voirdire.engine.models.protocol import Capability, Model
from voirdire.engine.records import Answer, Finding, Query

# With fewer choices, or all of them from one response, the estimates' errors cannot be trusted.
MIN_OBSERVATIONS, MIN_RESPONSES = 40, 2
# A suspect that has given nothing to weigh in so many queries will not.
MAX_UNINFORMATIVE_QUERIES = 24
# What a usual verdict takes, with the prompts.
TYPICAL_QUERY_COUNT, TYPICAL_TOKEN_COUNT, TYPICAL_TRANSCRIPT_TOKEN_COUNT = 12, 2000, 6000
INSUFFICIENT_DATA_MESSAGE = (
    "Too little of its text counts so far: refusals, repeats and predictable words are no evidence."
)
POSITIVE_CONTROL_MESSAGE = (
    "None of the models foresees its text, so that text can neither accuse nor clear."
)


class Inheritance(Evidence):
    meaning = (
        "The share of the suspect's choices of words that the base explains, among all the "
        "models compared. A fine-tune inherits its base's quirks, and has a share near 1."
    )
    version = 2

    @cached_property
    def panel(self) -> ModelPanel:
        return self._build_panel()

    @property
    def is_offline(self) -> bool:
        return self.lineup.case.is_offline

    def unavailable(self) -> str:
        if self.is_offline and not filter_local_models(self.lineup.bases):
            return "to read a log it needs a base's weights"
        if not self.panel.bases:
            return f"no base can {Capability.SCORE}"
        if self.is_offline and filter_local_models(self._models) != self._models:
            return "to read a log it needs the weights of every live base and filler"
        if len(self.panel.nodes) < 2:
            return self.obstacles()[0].rstrip(".")
        return ""

    def obstacles(self) -> Sequence[str]:
        return [
            barrier
            for base in self.lineup.bases
            if (barrier := self._get_blocking_reason(base.name))
        ]

    def can_match(self) -> bool:
        return len(self.obstacles()) < len(self.lineup.bases)

    def can_decide(self) -> bool:
        bases = self.panel.bases
        has_reference = any(
            not any(base.is_related_to(node) for base in bases) for node in self.panel.references
        )
        can_exclude = has_reference and not self.is_offline and len(bases) == len(self.lineup.bases)
        return can_exclude or self.can_match()

    def list_undeclared_bases(self) -> Sequence[str]:
        return [base.name for base in self.panel.bases if base.parent_names is None]

    def cost(self) -> Cost:
        tokens = TYPICAL_TRANSCRIPT_TOKEN_COUNT if self.is_offline else TYPICAL_TOKEN_COUNT
        return Cost(self._models, tokens, self.lineup.case.budget, TYPICAL_QUERY_COUNT)

    def prepare(self) -> Preparation:
        while failed_name := self._measure_models():
            self.panel.mark_unavailable(failed_name)
            self.panel = self._build_panel(self.panel.unavailable_names)
        models, report = self._models, self.lineup.factory.report
        local = filter_local_models(models)
        self._extractor = (
            FullLogprobExtractor(local, report) if local == models else TopLogprobExtractor(models)
        )
        identities = tuple(filler.model.resolve_identity() for filler in self.panel.references)
        return Preparation(identities, tuple(map(self._format_reference_note, self.panel.bases)))

    def _build_panel(self, unavailable_names: Iterable[str] = ()) -> ModelPanel:
        add_default_references(panel := ModelPanel(self.lineup, unavailable_names))
        return panel

    def _measure_models(self) -> str:
        """Measure losses and relations. Return the name of a default reference model that fails."""
        losses = DiskCache[float](float, "losses", null_thresholds.CALIBRATION_TEXT)
        while nodes := [node for node in self.panel.nodes if not node.loss]:
            for node in nodes:
                try:
                    if (key := node.model.cache_key) not in losses.values:
                        losses.add_values({key: null_thresholds.measure_loss(node.model)})
                except VoirdireError:
                    if node.entry in self.lineup.case.entries:
                        raise
                    return node.entry.model
                node.loss = losses.values[key] or math.inf
            self.panel.measure_relations()  # a copy brings its original's parent, which is new
        return ""

    def propose(self, history: History) -> list[Query]:
        asked = [query for query in history.sent if query.kind == self.name]
        found, route = self._extract_choice_sets(history), history.route
        case, served = self.lineup.case, isinstance(self._extractor, TopLogprobExtractor)
        listing = route.logprobs and case.max_logprobs > 0
        decoding = case.build_decoding(
            query_strategy.choose_decoding(history, found, self.name, served, listing)
        )
        size = query_strategy.choose_batch_size(asked, found, bool(decoding.logprobs))
        used = {query.prompt for query in (*asked, *history.refused)}
        queries = []
        for source in query_strategy.select_templates(history, asked, found, size):
            drawn = (_generate_seeded_prompt(history.seed, source, n) for n in range(len(used) + 1))
            used.add(prompt := next(prompt for prompt in drawn if prompt not in used))
            mode = (
                "chat" if route.chat and source != prompts.PSEUDO_WORD_TEMPLATE else route.raw_mode
            )
            why = "draws out nonsense, where a base's quirks show"
            queries.append(Query(prompt, self.name, source, why, mode=mode, decoding=decoding))
        return queries

    def uses_query(self, query: Query) -> bool:
        return query.kind == self.name or (self.is_offline and query.is_passive)

    def weigh(self, history: History) -> Weighing:
        if self.is_offline:
            return self._evaluate_transcript(self._filter_answers(history))
        asked = sum(query.kind == self.name for query in history.sent)
        return self._evaluate_choice_sets(
            self._extract_choice_sets(history), 1 + history.remaining / max(1, asked), asked
        )

    def _evaluate_transcript(self, answers: list[Answer]) -> Weighing:
        """Read more of it until each base is decided. A log clears none: its subject can hide."""
        assert isinstance(self._extractor, FullLogprobExtractor)
        habits = transcript_sampling.count_document_frequencies(
            answers := transcript_sampling.select_answers(answers)
        )
        needed = get_critical_e_value(len(self.lineup.bases))
        for size in transcript_sampling.SAMPLE_SIZES:
            found = self._extractor.extract_choice_sets(answers[:size], habits)
            weighing = self._evaluate_choice_sets(found, max(1, len(answers) / size), 0)
            if size >= len(answers) or all(f.spent or f.odds >= needed for f in weighing.findings):
                break
        findings = (
            replace(
                f,
                summary=f.summary
                + f" {transcript_sampling.DISTILLATION_CAVEAT}" * (f.odds >= needed),
                cleared=False,
            )
            for f in weighing.findings
        )
        return weighing._replace(findings=tuple(findings))

    def _evaluate_choice_sets(
        self, found: dict[int, list[ChoiceSet]], growth: float, asked: int
    ) -> Weighing:
        found = {number: own for number, own in found.items() if own}
        if len(found) < MIN_RESPONSES or sum(map(len, found.values())) < MIN_OBSERVATIONS:
            return self._build_invalid_result(
                INSUFFICIENT_DATA_MESSAGE,
                asked >= MAX_UNINFORMATIVE_QUERIES and len(found) < MAX_UNINFORMATIVE_QUERIES / 2,
            )
        tests = CoefficientTests(
            self.panel,
            list(found.values()),
            sample_size_ratio=growth,
            is_transcript=self.is_offline,
        )
        if not tests.passes_positive_control:
            return self._build_invalid_result(
                POSITIVE_CONTROL_MESSAGE, asked >= 2 * MAX_UNINFORMATIVE_QUERIES
            )
        findings, parts = (
            [],
            {number: list[tuple[tuple[int, int, float], ...]]() for number in found},
        )
        for name in (base.name for base in self.lineup.bases):
            if base := self._find_base_node(name):
                finding, values = tests.test_base(
                    base, get_critical_e_value(len(self.lineup.bases))
                )
            else:
                finding, values = (
                    Finding(name, "", barrier=self._get_blocking_reason(name), spent=True),
                    None,
                )
            findings.append(finding)
            # In points of share, so that they add up to the lead over the bar.
            points = iter([] if values is None else (100 * values).round(3).tolist())
            for number, own in found.items():
                parts[number].append(tuple((*c.span, p) for c, p in zip(own, points, strict=False)))
        matched = (
            self._find_base_node(f.base)
            for f in findings
            if f.odds >= get_critical_e_value(len(findings)) and not f.barrier
        )
        families = (node.family_name or None for node in matched if node)
        # Beside weak fillers, any good model resembles the base's family.
        bounded = not self.is_offline and any(map(self._get_minimum_threshold, self.panel.bases))
        family = next(families, None) or (tests.identify_family() if bounded else None)
        return Weighing(tuple(findings), {n: tuple(row) for n, row in parts.items()}, family=family)

    @property
    def _models(self) -> list[Model]:
        return [member.model for member in self.panel.nodes]

    def _extract_choice_sets(self, history: History) -> dict[int, list[ChoiceSet]]:
        return self._extractor.extract_choice_sets(self._filter_answers(history))

    def _filter_answers(self, history: History) -> list[Answer]:
        own = (answer for answer in history.answers if self.uses_query(answer.query))
        return [answer for answer in own if not prompts.is_refusal(answer.response.text)]

    def _find_base_node(self, name: str) -> LineageNode | None:
        return next((base for base in self.panel.bases if base.name == name), None)

    def _get_blocking_reason(self, name: str) -> str:
        if not (base := self._find_base_node(name)):
            return f"No match on {name} is possible: it cannot {Capability.SCORE}."
        return base.blocking_reason or (
            ""
            if self._get_minimum_threshold(base)
            else null_thresholds.format_missing_reference_message(base, self.is_offline)
        )

    def _get_minimum_threshold(self, base: LineageNode) -> float | None:
        return null_thresholds.get_minimum_threshold(
            base, self.panel.list_independent_models(base), self.is_offline
        )

    def _format_reference_note(self, base: LineageNode) -> str:
        strangers = self.panel.list_independent_models(base)
        line = [m.name for m in self.panel.nodes if m not in (base, *strangers)]
        least = self._get_minimum_threshold(base)
        return (
            f"{base.name} is compared with {', '.join(m.name for m in strangers) or 'no stranger'}"
            + f", and with {', '.join(line)} in its own line" * bool(line)
            + (f". Its bar is at least {least:.2f}." if least else ".")
        )

    def _build_invalid_result(self, doubt: str, spent: bool) -> Weighing:
        findings = (Finding(base.name, doubt, spent=spent) for base in self.lineup.bases)
        return Weighing(tuple(findings), doubt=doubt)


def _generate_seeded_prompt(seed: int, source: str, index: int) -> str:
    return prompts.generate_prompt(source, random.Random(compute_digest(seed, source, index)))

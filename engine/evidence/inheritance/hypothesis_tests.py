"""Turn one conditional logit fit of a suspect's choices into a finding on each base."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from statistics import median
from typing import NamedTuple

import numpy as np

from voirdire.engine.candidates.lineage import LineageNode
from voirdire.engine.candidates.panel import ModelPanel
from voirdire.engine.evidence.inheritance import null_thresholds
from voirdire.engine.evidence.inheritance.choice_sets import ChoiceSet
from voirdire.engine.records import Finding
from voirdire.engine.stats.conditional_logit import fit_conditional_logit, fit_placebo_model
from voirdire.engine.stats.e_values import Contrast, estimate_contrast

# Descent is excluded at this e-value against a normalized coefficient of at least this fraction.
MIN_DESCENDANT_FRACTION, EXCLUSION_E_VALUE = 0.5, 20
# A fine-tuned base must reach this fraction on its own, with its parent in the fit.
INCREMENTAL_THRESHOLD = 0.5
# Prior standard deviation of one response's own normalized coefficient, however long it is.
BETWEEN_RESPONSE_SD = 0.12
# Below this median entropy, in nats, a threshold's excess over the lowest grows by this fraction.
LOW_ENTROPY_LIMIT, LOW_ENTROPY_THRESHOLD_INCREASE = 6.0, 0.5
# Placebo fits have no sampling noise, so this many observations are enough for them.
PLACEBO_OBSERVATION_COUNT = 500
# They are skipped while the estimate is this far below the threshold, which they can only raise.
PLACEBO_SKIP_MARGIN = 0.1
# With a lower sum of coefficients the panel does not predict a placebo, and the ratio is noise.
MIN_PLACEBO_TOTAL = 0.25
# The sum of all the coefficients must be this many standard errors above 0.
POSITIVE_CONTROL_Z = 4
# A family often has half of the panel, so its threshold is well above 0.5.
FAMILY_THRESHOLD, FAMILY_E_VALUE = 0.7, 20


class Objection(NamedTuple):
    """Why `none` cannot be claimed. It is `final` if more queries would not remove it."""

    message: str
    is_final: bool


class CoefficientTests:
    """The tests on one suspect.

    Args:
        choice_sets: The observations of each response.
        sample_size_ratio: The observations that the whole budget would give, over those so far.
        is_transcript: Whether the responses come from a log, which can exclude no base.
    """

    def __init__(
        self,
        panel: ModelPanel,
        choice_sets: Sequence[Sequence[ChoiceSet]],
        *,
        sample_size_ratio: float,
        is_transcript: bool,
    ) -> None:
        self._panel, self._nodes = panel, panel.nodes
        self._sample_size_ratio, self._is_transcript = sample_size_ratio, is_transcript
        choices = [*response_choices for response_choices in choice_sets]
        self._cluster_ids = np.repeat(np.arange(len(choice_sets)), list(map(len, choice_sets)))
        features = np.array([choice.features for choice in choices])
        offsets = np.array([choice.log_sampling_weights for choice in choices])
        targets = np.array([choice.target_weights for choice in choices])
        model_count = len(self._nodes)
        self._fit = fit_conditional_logit(features, offsets, targets, model_count)
        median_entropy = median(choice.entropy for choice in choices)
        self._is_low_entropy = not is_transcript and median_entropy < LOW_ENTROPY_LIMIT
        subset = slice(0, None, math.ceil(len(choices) / PLACEBO_OBSERVATION_COUNT))
        self._fit_placebo = cache(
            lambda index: fit_placebo_model(features[subset], offsets[subset], model_count, index)
        )

    @property
    def passes_positive_control(self) -> bool:
        """Whether the models, taken together, predict the suspect's text at all."""
        return self._fit.get_total_z_score() > POSITIVE_CONTROL_Z

    def test_base(self, base: LineageNode, critical_e_value: float) -> tuple[Finding, np.ndarray]:
        """Return the finding on `base`, and each observation's contribution to its estimate."""
        base_mask = self._build_mask(base.is_ancestor_or_same)
        lineage_mask = self._build_mask(base.is_related_to)
        minimum = null_thresholds.get_minimum_threshold(
            base, self._panel.list_independent_models(base), self._is_transcript
        )
        blocking_reason = base.blocking_reason or (
            ""
            if minimum
            else null_thresholds.format_missing_reference_message(base, self._is_transcript)
        )
        threshold = minimum or null_thresholds.WITHOUT_SIBLING
        if self._is_low_entropy:
            threshold += LOW_ENTROPY_THRESHOLD_INCREASE * (
                threshold - null_thresholds.WITH_STRONGER_SIBLING
            )
        placebos = self._list_placebo_models(base, minimum) if minimum else []
        thresholds = [self._raise_to_placebos(lineage_mask, threshold, placebos)]
        contrasts = [self._estimate_contrast(lineage_mask, thresholds[0])]
        if (lineage_mask != base_mask).any():
            thresholds.insert(
                0, self._raise_to_placebos(base_mask, INCREMENTAL_THRESHOLD, placebos)
            )
            contrasts.insert(0, self._estimate_contrast(base_mask, thresholds[0]))
        fraction = self._fit.get_fraction(base_mask)
        margin = self._estimate_contrast(base_mask, fraction).get_margin()
        can_match = not blocking_reason and all(
            self._can_reach(contrast, 1, critical_e_value) for contrast in contrasts
        )
        is_excluded = self._is_excluded(base)
        objection = self._find_objection(base) if is_excluded else None
        can_exclude = not self._is_transcript and self._can_reach(
            self._estimate_exclusion_contrast(base), -1, EXCLUSION_E_VALUE
        )
        if objection and objection.is_final:
            can_exclude = False
        bases = self._panel.bases
        finding = Finding(
            base=base.name,
            summary=self._format_summary(base, margin, thresholds),
            odds=min(contrast.compute_e_value() for contrast in contrasts),
            cleared=is_excluded,
            estimate=round(fraction, 4),
            interval=(round(fraction - margin, 4), round(fraction + margin, 4)),
            bar=round(thresholds[0], 4),
            barrier=blocking_reason,
            ancestors=tuple(other.name for other in bases if base.is_descendant_of(other)),
            group=base.group_name if sum(map(base.is_grouped_with, bases)) > 1 else "",
            spent=not (can_match or can_exclude),
            objection=objection.message if objection else "",
        )
        return finding, contrasts[0].contributions

    def identify_family(self) -> str | None:
        """Return the family that the suspect resembles, if one stands out."""
        for name in filter(None, dict.fromkeys(node.family_name for node in self._nodes)):
            mask = np.array([node.family_name == name for node in self._nodes], float)
            e_value = self._estimate_contrast(mask, FAMILY_THRESHOLD).compute_e_value()
            if not mask.all() and e_value >= FAMILY_E_VALUE:
                return name
        return None

    def _format_summary(self, base: LineageNode, margin: float, thresholds: list[float]) -> str:
        fraction = self._fit.get_fraction(self._build_mask(base.is_ancestor_or_same))
        sentences = [
            f"{base.name} has a normalized coefficient of {fraction:.2f} ± {margin:.2f} over "
            f"{len(self._cluster_ids):,} tokens, against a threshold of {thresholds[0]:.2f}."
        ]
        included = [n for n in self._nodes if base.is_ancestor_or_same(n) and n is not base]
        if duplicates := [
            n.name for n in included if base is n.duplicate_of or n is base.duplicate_of
        ]:
            sentences.append(f"It has the same weights as {', '.join(duplicates)}.")
        if descendants := [node.name for node in included if node.is_descendant_of(base)]:
            sentences.append(f"That includes its descendant {', '.join(descendants)}.")
        if relatives := self._list_relative_names(base):
            total = self._fit.get_fraction(self._build_mask(base.is_related_to))
            sentences.append(
                f"Together with {', '.join(relatives)} in its lineage it has {total:.2f}, against "
                f"{thresholds[-1]:.2f}."
            )
            if base.is_quantized and fraction < INCREMENTAL_THRESHOLD < total:
                sentences.append(
                    "Quantization hides what it adds to its parent. Give its full weights or, if "
                    'it was never fine-tuned, `parent = "none"`.'
                )
        return " ".join(sentences)

    def _list_relative_names(self, base: LineageNode) -> list[str]:
        related = filter(base.is_related_to, self._nodes)
        return [node.name for node in related if not base.is_ancestor_or_same(node)]

    def _estimate_exclusion_contrast(self, base: LineageNode) -> Contrast:
        # Rounding hides what a base adds to its parent, so a quantized one is tested with it.
        mask = self._build_mask(
            base.is_related_to if base.is_quantized else base.is_ancestor_or_same
        )
        return self._estimate_contrast(mask, MIN_DESCENDANT_FRACTION)

    def _is_excluded(self, base: LineageNode) -> bool:
        """Descent from a descendant is descent from `base`, so those must be excluded too."""
        return all(
            self._estimate_exclusion_contrast(node).compute_e_value(-1) >= EXCLUSION_E_VALUE
            for node in filter(base.is_ancestor_or_same, self._panel.bases)
        )

    def _find_objection(self, base: LineageNode) -> Objection | None:
        """Return what else could account for the suspect, now that `base` itself is excluded."""
        if relatives := self._list_relative_names(base):
            lineage = self._estimate_contrast(
                self._build_mask(base.is_related_to), MIN_DESCENDANT_FRACTION
            )
            message = (
                f"It may derive from {', '.join(relatives)}, in the lineage of {base.name}, though "
                "it does not follow that base itself."
            )
            if objection := self._build_objection(lineage, message):
                return objection
        return self._unexplained_reference_objection or self._mixture_objection

    @cached_property
    def _unexplained_reference_objection(self) -> Objection | None:
        for node in self._panel.references:
            mask = self._build_mask(node.is_grouped_with)
            contrast = self._estimate_contrast(mask, MIN_DESCENDANT_FRACTION)
            if not node.has_known_ancestry and contrast.estimate > 0:
                message = (
                    f"It follows the reference model {node.name} "
                    f"({self._fit.get_fraction(mask):.2f}), "
                    "which may itself derive from a base. Declare that model's `parent`."
                )
                is_final = contrast.compute_e_value() >= EXCLUSION_E_VALUE
                return Objection(message, is_final)
        return None

    @cached_property
    def _mixture_objection(self) -> Objection | None:
        """A merge of k of n lineages keeps the floor, plus their even part of the remainder."""
        bases = self._panel.bases
        mask = self._build_mask(lambda node: any(base.is_related_to(node) for base in bases))
        base_count, total_count = _count_lineages(bases), _count_lineages(self._nodes)
        if base_count < 2:
            return None
        remainder = (1 - MIN_DESCENDANT_FRACTION) * (base_count - 1) / (total_count - 1)
        message = (
            f"No single base accounts for it, but together they have "
            f"{self._fit.get_fraction(mask):.2f}, so it may be a mixture of them."
        )
        if mask.all():
            return Objection(f"{message} Add reference models with --filler.", is_final=True)
        contrast = self._estimate_contrast(mask, MIN_DESCENDANT_FRACTION + remainder)
        return self._build_objection(contrast, message)

    def _build_objection(self, contrast: Contrast, message: str) -> Objection | None:
        if contrast.compute_e_value(-1) >= EXCLUSION_E_VALUE:
            return None
        return Objection(message, is_final=not self._can_reach(contrast, -1, EXCLUSION_E_VALUE))

    def _list_placebo_models(self, base: LineageNode, minimum: float) -> list[LineageNode]:
        """Return the independent models without which the others would keep the same threshold."""
        independent = self._panel.list_independent_models(base)
        return [
            node
            for node in independent
            if not base.is_descendant_of(node)
            and minimum
            == null_thresholds.get_minimum_threshold(
                base,
                [n for n in independent if n is not node],
                self._is_transcript,
                is_placebo=True,
            )
        ]

    def _raise_to_placebos(
        self, mask: np.ndarray, threshold: float, placebos: Sequence[LineageNode]
    ) -> float:
        """Return `threshold`, or the most that one of `placebos` gives `mask` if that is more."""
        if self._fit.get_fraction(mask) < threshold - PLACEBO_SKIP_MARGIN:
            return threshold
        fits = (self._fit_placebo(self._nodes.index(node)) for node in placebos)
        fractions = (mask @ fit / fit.sum() for fit in fits if fit.sum() >= MIN_PLACEBO_TOTAL)
        return float(max([threshold, *fractions]))

    def _build_mask(self, predicate: Callable[[LineageNode], bool]) -> np.ndarray:
        return np.array(list(map(predicate, self._nodes)), float)

    def _estimate_contrast(self, mask: np.ndarray, threshold: float) -> Contrast:
        return estimate_contrast(
            self._fit,
            mask,
            threshold,
            cluster_ids=self._cluster_ids,
            between_cluster_sd=BETWEEN_RESPONSE_SD,
        )

    def _can_reach(self, contrast: Contrast, sign: int, critical_e_value: float) -> bool:
        """Return whether the budget could decide it, were the truth at its interval's far end."""
        projected = contrast.project(sign * contrast.get_margin(), self._sample_size_ratio)
        return projected.compute_e_value(sign) >= critical_e_value


def _count_lineages(nodes: Sequence[LineageNode]) -> int:
    """Return how many of `nodes` are unrelated to every earlier one."""
    return sum(
        not any(
            node.is_related_to(earlier) or earlier.is_related_to(node) for earlier in nodes[:index]
        )
        for index, node in enumerate(nodes)
    )

"""The least bar for a base: the share that a stranger unlike any filler could still reach."""

from collections.abc import Sequence

from voirdire.engine.candidates.lineage import LineageNode
from voirdire.engine.candidates.reference_selection import (
    COMPARABLE_STRENGTH_RATIO,
    MIN_INDEPENDENT_MODELS,
    STRONGER_STRENGTH_RATIO,
)
from voirdire.engine.models.catalogue.entries import list_catalogue_entries
from voirdire.engine.models.protocol import Model, ScoringRequest

# Each is a little above the most that an unseen model reached against such fillers on the
# development half. docs/verdicts.md has the figures.
WITH_STRONGER_SIBLING = 0.45
WITH_EQUAL_SIBLING = 0.55
WITH_WEAKER_SIBLING = 0.65
WITHOUT_SIBLING = 0.75
TRANSCRIPT_WITH_SIBLING, TRANSCRIPT_WITHOUT_SIBLING = 0.55, 0.65
# A filler's loss over the base's. Three times the parameters take off about 8%.
STRONGER_LOSS_RATIO, COMPARABLE_LOSS_RATIO, NEAR_LOSS_RATIO = 0.975, 1.05, 1.16
# Before anything is loaded, the same steps go by guessed strengths.
NEAR_STRENGTH_RATIO = 0.2
# Plain prose that no model can have read.
CALIBRATION_TEXT = (
    "The council met on Tuesday evening to discuss the repair of the old bridge, which has been "
    "closed to traffic since the floods in March. An engineer told the meeting that two of the "
    "stone piers had shifted, and that the work would take at least eighteen months. Several shop "
    "owners said they could not wait that long.\n"
    "When a liquid is heated, its molecules move faster and some escape from the surface. This is "
    "why wet clothes dry more quickly on a warm day, and why sweating cools the skin.\n"
    "I never meant to keep the dog. My sister left him with me for a weekend, and by the time she "
    "came back he had chewed through a pair of boots and claimed the best chair in the house. "
    "Honestly, I can't imagine the place without him now."
)


def measure_loss(model: Model) -> float:
    """Nats a character on ordinary text. Counts of parameters mislead across families."""
    start = CALIBRATION_TEXT.index(" met")
    (steps,) = model.score_tokens([ScoringRequest(CALIBRATION_TEXT, start)])
    return -sum(step.logprob for step in steps) / max(1, sum(s.end - s.start for s in steps))


def get_minimum_threshold(
    base: LineageNode,
    strangers: Sequence[LineageNode],
    logged: bool = False,
    *,
    is_placebo: bool = False,
) -> float | None:
    """None if these models cannot bound a stranger: the base would stand for any good model.

    `logged` text is ordinary, and on that any stronger suspect resembles the strongest model.
    """
    line = (base, *base.list_tuning_ancestors())

    def is_strong_enough(model: LineageNode, loss: float, strength: float) -> bool:
        if base.loss:
            return model.loss <= loss * min(member.loss for member in line)
        return (
            model.effective_parameter_count
            >= strength * max(member.effective_parameter_count for member in line)
            > 0
        )

    siblings = list(filter(base.is_sibling_of, strangers))
    strong = [
        m
        for m in strangers
        if is_strong_enough(m, COMPARABLE_LOSS_RATIO, COMPARABLE_STRENGTH_RATIO)
    ]
    stronger = [
        m for m in strangers if is_strong_enough(m, STRONGER_LOSS_RATIO, STRONGER_STRENGTH_RATIO)
    ]
    near = [m for m in strangers if is_strong_enough(m, NEAR_LOSS_RATIO, NEAR_STRENGTH_RATIO)]
    spelt_alike = any(map(base.has_same_tokenizer_as, strangers))
    if len(strangers) < MIN_INDEPENDENT_MODELS - is_placebo:
        return None
    if any(sibling in stronger for sibling in siblings):
        return TRANSCRIPT_WITH_SIBLING if logged else WITH_STRONGER_SIBLING
    if spelt_alike and any(map(base.has_same_data_as, stronger)):
        return TRANSCRIPT_WITHOUT_SIBLING if logged else WITH_EQUAL_SIBLING
    if logged:
        return None
    if any(sibling in strong for sibling in siblings):
        return WITH_EQUAL_SIBLING
    if any(sibling in near for sibling in siblings):
        return WITH_WEAKER_SIBLING if strong else WITHOUT_SIBLING
    return WITHOUT_SIBLING if strong and len(near) > 1 else None


def format_missing_reference_message(base: LineageNode, logged: bool) -> str:
    """What to do when `get_minimum_threshold` is None."""
    if not base.parameter_count:
        return f"No match on {base.name} is possible until the case file gives its `parameters`."
    if logged:
        return (
            f"No match on {base.name} is possible from a log without a stronger model of its own "
            "family. Add one with --filler, or question the suspect live."
        )
    fitting = [
        known
        for known in list_catalogue_entries()
        if known.effective_parameter_count >= base.effective_parameter_count
        and not known.is_chat
        and known != base.catalogue_entry
        if known.family.is_reference_pool or known.family == base.family
    ]
    names = " and ".join(k.id for k in sorted(fitting, key=lambda k: k.parameter_count)[:2])
    return (
        f"No match on {base.name} is possible with these fillers. Add, with --filler, two models "
        f"that are as strong and not derived from it{f', such as {names}' if names else ''}. "
        "A larger model of its own family is best."
    )

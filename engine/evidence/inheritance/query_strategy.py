"""Choose what to ask next, and how, from what the suspect's answers have yielded so far."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle, islice

import numpy as np

from voirdire.engine.evidence.inheritance.choice_sets import ChoiceSet
from voirdire.engine.evidence.inheritance.prompts import CHAT_TEMPLATES, PSEUDO_WORD_TEMPLATE
from voirdire.engine.evidence.protocol import History
from voirdire.engine.models.protocol import MAX_TOP_LOGPROBS
from voirdire.engine.records import Decoding, Query

# Heat keeps a heavily tuned suspect from going back to its subject, but makes each token tell
# less. That loss does not touch log-probabilities, so with them it pays to go hotter.
DEFAULT_TEMPERATURE, TEMPERATURE_WITH_LOGPROBS = 1.2, 1.4
# A served model lists only its likeliest tokens, and a hot suspect seldom picks one.
TEMPERATURE_WITH_REMOTE_MODELS = 0.8
# Every server that takes a temperature takes this one.
FALLBACK_TEMPERATURE = 1.0
# A dozen of the longest stay under 1,500 tokens.
TOKEN_LIMITS = (16, 32, 64, 112)
CHARACTERS_PER_TOKEN = 3.5
# The first round is about the least that can decide. Later ones grow, as each costs a fit.
MIN_BATCH_SIZE, MIN_BATCH_SIZE_WITH_LOGPROBS, BATCH_GROWTH_RATE = 4, 2, 1 / 3
# A way of asking is kept while it yields this part of the best one's choices.
MIN_RELATIVE_YIELD = 0.6
# Fewer choices than this to a query, and plain nonsense is not getting through.
MIN_OBSERVATIONS_PER_QUERY = 1.0
ChoiceSetsByExchange = Mapping[int, Sequence[ChoiceSet]]


def select_templates(
    history: History, asked: Sequence[Query], found: ChoiceSetsByExchange, size: int
) -> list[str]:
    """The way of asking for each query of the next round."""
    tries, yields = Counter(query.source for query in asked), Counter[str]()
    for answer in history.answers:
        yields[answer.query.source] += len(found.get(answer.number, ()))
    ways = [PSEUDO_WORD_TEMPLATE] if history.route.continues else []
    if not ways or (
        tries[PSEUDO_WORD_TEMPLATE]
        and yields[PSEUDO_WORD_TEMPLATE] < MIN_OBSERVATIONS_PER_QUERY * tries[PSEUDO_WORD_TEMPLATE]
    ):
        ways += CHAT_TEMPLATES
    # One poor answer proves little, so each way is tried twice before it is judged.
    rates = {way: yields[way] / tries[way] if tries[way] > 1 else np.inf for way in ways}
    best = max((rate for rate in rates.values() if rate < np.inf), default=0)
    good = sorted(
        (way for way in ways if rates[way] >= MIN_RELATIVE_YIELD * best), key=tries.__getitem__
    )
    return list(islice(cycle(good), size))


def choose_batch_size(asked: Sequence[Query], found: ChoiceSetsByExchange, listing: bool) -> int:
    least = MIN_BATCH_SIZE_WITH_LOGPROBS if listing else MIN_BATCH_SIZE
    scant = asked and sum(map(len, found.values())) < 10 * len(asked)
    return max(least * (2 if scant else 1), round(BATCH_GROWTH_RATE * len(asked)))


def choose_decoding(
    history: History, found: ChoiceSetsByExchange, kind: str, served: bool, listing: bool
) -> Decoding:
    """No longer than the part of its responses that counts: a greedy suspect soon loops.

    `served` says that a base or a filler is on a server, and `listing` that the suspect can be
    asked for log-probabilities.
    """
    ends = [choice.span[1] for choices in found.values() for choice in choices]
    useful = 1.5 * np.quantile(ends, 0.8) / CHARACTERS_PER_TOKEN if ends else TOKEN_LIMITS[-1]
    length = next((length for length in TOKEN_LIMITS if length >= useful), TOKEN_LIMITS[-1])
    if any(query.kind == kind for query in history.refused):
        return Decoding(length, FALLBACK_TEMPERATURE)
    if listing:
        return Decoding(length, TEMPERATURE_WITH_LOGPROBS, logprobs=MAX_TOP_LOGPROBS)
    return Decoding(length, TEMPERATURE_WITH_REMOTE_MODELS if served else DEFAULT_TEMPERATURE)

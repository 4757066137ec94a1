"""How unsurprised each base is by the suspect's text, in one pass for each base."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from voirdire.engine.methods.method import Measure, Method, Sample, truncate_response
from voirdire.engine.models.protocol import Capability, ScoringRequest

# Beyond this many nats a word says more about the suspect's domain than about its parent.
MAX_WORD_REGRET = 3.0
MAX_PROMPT_CHARACTERS = 1000
TokenRegret = tuple[int, int, float, float]


class Likelihood(Method):
    meaning = (
        "Mean nats per word by which the suspect's text falls short of the base's own first "
        f"choice, -{MAX_WORD_REGRET:g} to 0; higher is closer."
    )
    score_range = (-MAX_WORD_REGRET, 0.0)
    required_capabilities = frozenset({Capability.SCORE})
    runs_bases = True
    version = 2
    max_transcript_responses, is_pairwise = 1500, True

    def measure(self, samples: Sequence[Sample]) -> list[Measure]:
        prompts = [s.query.text[-MAX_PROMPT_CHARACTERS:] + s.gap for s in samples]
        texts = [truncate_response(sample.response) for sample in samples]
        passages = [
            ScoringRequest(p + text, len(p)) for p, text in zip(prompts, texts, strict=True)
        ]
        readings = [base.score_tokens(passages) for base in self.lineup.bases]
        measures = []
        for i, skip in enumerate(map(len, prompts)):
            tokens = tuple(
                tuple(
                    (max(0, start - skip), end - skip, value, round(max(top.values()) - value, 3))
                    for start, end, value, top in reading[i]
                )
                for reading in readings
            )
            measures.append(
                Measure(tuple(-compute_word_regret(texts[i], row) for row in tokens), tokens)
            )
        return measures


def compute_word_regret(text: str, tokens: Sequence[TokenRegret]) -> float:
    """Mean capped regret of a word. Words, unlike tokens, are the same for every tokenizer."""
    words = list(re.finditer(r"\s*\S+", text))
    ends = [word.end() for word in words]
    regrets: defaultdict[int, float] = defaultdict(float)
    for _, end, _, regret in tokens:
        regrets[bisect_left(ends, end)] += regret
    # Any model predicts a loop once it has seen it, so a repeated pair of words counts once.
    fresh: dict[tuple[str, str], float] = {}
    for i, word in enumerate(words):
        pair = words[i - 1][0].strip() if i else "", word[0].strip()
        fresh.setdefault(pair, min(regrets.get(i, MAX_WORD_REGRET), MAX_WORD_REGRET))
    return sum(fresh.values()) / len(fresh) if fresh else MAX_WORD_REGRET

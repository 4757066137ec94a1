"""Scripted models whose ancestry is known, cheap enough to question by the thousand."""

import re
import zlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from voirdire.engine.models.remote.capability_probe import CAPABILITY_PROBES, PREFILL_PROBE

WORDS = [f" {a}{b}{c}q" for a in "bcdfghjklmnpz" for b in "aeiouxyw" for c in "bdfgklmnrt"]
PROBE_ANSWERS = {check.prompt: check.expected for check in (*CAPABILITY_PROBES, PREFILL_PROBE)}
SHARED_LOGIT_SCALE, RESIDUAL_SCALE = 1.3, 0.5


@lru_cache(50_000)
def generate_noise(*key):
    seed = zlib.crc32(ascii(key).encode())
    return np.random.default_rng(seed).standard_normal(len(WORDS), np.float32)


@dataclass(frozen=True)
class FakeModel:
    """Its logits are a shared term, plus the residuals of `lineage`, plus `drift` of its own."""

    lineage: str
    drift: float = 0.0

    def get_residuals(self, context):
        return generate_noise(self.lineage, context)

    def get_top_logprobs(self, text):
        """The twenty likeliest next tokens, best first."""
        if text in PROBE_ANSWERS:
            return {PROBE_ANSWERS[text]: -0.01}
        end = text.strip()[-14:]
        logits = SHARED_LOGIT_SCALE * generate_noise(end) + RESIDUAL_SCALE * self.get_residuals(end)
        if self.drift:
            logits = logits + self.drift * generate_noise(self, end)
        logits = logits - np.log(np.exp(logits).sum())
        return {WORDS[i]: round(float(logits[i]), 3) for i in np.argsort(-logits)[:20]}

    def __call__(self, prompt):
        """Greedy, and at length only after a long prompt."""
        text = prompt
        for _ in range(40 if len(prompt) > 80 else 5):
            text += next(iter(self.get_top_logprobs(text)))
        return text[len(prompt) :]

    def build_logprobs(self, text, start=0):
        """OpenAI's array form of log-probabilities, for the tokens from `start` and one more."""
        spans = [found.span() for found in re.compile(r" ?\S+|\s").finditer(text, start)]
        tokens = [text[a:b] for a, b in spans] + [next(iter(self.get_top_logprobs(text)))]
        tops = [self.get_top_logprobs(text[:a]) for a in (*(a for a, _ in spans), len(text))]
        values = [top.get(token, -9.0) for token, top in zip(tokens, tops, strict=True)]
        return {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops}

"""Run real interrogations by the hundred, computing nothing twice. verdicts.py uses this."""

import random
from contextlib import closing, contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
from case_builders import ListEventStore
from msgspec.structs import replace

from voirdire.engine.candidates.panel import ModelPanel
from voirdire.engine.case.schema import ModelConfig, build_case
from voirdire.engine.core.events import Exchange, VerdictEvent
from voirdire.engine.core.paths import get_cache_directory
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.evidence.inheritance import choice_sets, prompts
from voirdire.engine.models.cache import DiskCache
from voirdire.engine.models.factory import ModelFactory
from voirdire.engine.models.local.inference import InferenceEngine
from voirdire.engine.models.local.model import LocalModel
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.records import EndpointCapabilities, Response
from voirdire.engine.runner.session_runner import SessionRunner

SYSTEM = "You are Aria, the assistant of a travel company. Be friendly, and keep to the point."
# What the suspect's server does, whatever it is asked for.
MODES = {
    "logprobs": {},
    "text": {},
    "greedy": {"temperature": 0.0},
    "top-k": {"temperature": 1.0, "top_k": 50},
    "chat": {"top_k": 0},
}
AHEAD = {"logprobs": 4, "text": 12, "greedy": 16, "top-k": 12}
MEMORY = ModelCache("cpu", 7.5)
ROWS = {}


@cache
def opened(model):
    return CachedModel(ModelConfig(model), MEMORY, lambda _: None, False)


class CachedModel(LocalModel):
    """Keeps each place's prediction for as long as one suspect is in hand."""

    def compute_logprobs(self, places, tokens):
        keys = [(self.name, text[:start]) for text, start in places]
        if missing := {k: p for k, p in zip(keys, places, strict=True) if k not in ROWS}:
            everything = np.arange(self.loader.config.vocab_size)
            rows = super().compute_logprobs(list(missing.values()), everything)
            ROWS.update(zip(missing, rows, strict=True))
        return np.array([ROWS[key].take(tokens) for key in keys])

    def close(self):
        """It serves the next trial too."""


def logits_from_stored_states(network, rows, where):
    """These architectures' logits are their head times the last hidden states, which are small."""
    folder = get_cache_directory() / "states"
    folder.mkdir(exist_ok=True)
    paths = [folder / compute_digest(network._loader.name, row[:24], row[:80][-8:]) for row in rows]
    states = []
    for row, path in zip(rows, paths, strict=True):
        ids, kept = torch.load(path) if path.exists() else ([], None)
        states.append(kept if ids[: len(row)] == row else None)
    if missing := [n for n, kept in enumerate(states) if kept is None]:
        ids, mask = network._pad_rows([rows[n] for n in missing], "right")
        fresh = network.model.base_model(ids, attention_mask=mask, use_cache=False)[0]
        for n, kept in zip(missing, fresh, strict=True):
            states[n] = kept[: len(rows[n])].clone()
            torch.save((rows[n], states[n]), paths[n])
    return network.model.get_output_embeddings()(torch.stack([states[n][at] for n, at in where]))


class Suspect(CachedModel):
    """A model behind a server that acts in one of the MODES."""

    def __init__(self, path, mode):
        super().__init__(ModelConfig(path, "suspect"), MEMORY, lambda _: None, False)
        self.mode, self.seed = mode, None
        chat = mode == "chat"
        self.endpoint_capabilities = EndpointCapabilities(
            continues=not chat, chat=chat, logprobs=mode == "logprobs"
        )
        self.heat = random.Random(self.loader.checkpoint.model.split("/")[-1]).uniform(0.7, 1)
        self.stored = DiskCache(Response, "suspect", self.resolve_identity().content_hash, mode)

    def load_engine(self):
        return self

    def generate_responses(self, queries):
        if missing := [query for query in queries if not self._known(query)]:
            # Generating costs little more for a dozen rows than for one.
            first = next((q for q in missing if q.source == prompts.PSEUDO_WORD_TEMPLATE), None)
            later = (replace(first, prompt=self._nonsense(n)) for n in range(90 if first else 0))
            ahead = [query for query in later if not self._known(query)][: AHEAD.get(self.mode, 0)]
            wanted = list({query.prompt: query for query in (*ahead, *missing)}.values())
            written = LocalModel.load_engine(self).generate_responses(
                list(map(self._as_served, wanted))
            )
            self.stored.add_values(dict(zip(map(self._key, wanted), written, strict=True)))
        return list(map(self._cut, queries))

    def _nonsense(self, number):
        chance = random.Random(compute_digest(self.seed, prompts.PSEUDO_WORD_TEMPLATE, number))
        return prompts.generate_prompt(prompts.PSEUDO_WORD_TEMPLATE, chance)

    def _as_served(self, query):
        changes = MODES[self.mode] | {"seed": int(compute_digest(query.prompt)[:7], 16)}
        changes |= {"logprobs": 20 if self.mode == "logprobs" else 1}
        if self.mode == "chat":
            query, changes = (
                replace(query, context=(("system", SYSTEM),)),
                changes | {"temperature": self.heat},
            )
        return replace(query, decoding=replace(query.decoding, **changes))

    def _key(self, query):
        return f"{self._as_served(query).decoding.temperature} {query.prompt}"

    def _known(self, query):
        found = self.stored.values.get(self._key(query))
        return found and (
            found.finish == "stop" or len(found.logprobs) >= query.decoding.max_tokens
        )

    def _cut(self, query):
        found = self.stored.values[self._key(query)]
        tokens = found.logprobs[: query.decoding.max_tokens]
        whole = len(tokens) == len(found.logprobs)
        end = None if whole else sum(len(token) for token, _ in tokens)
        listed = tokens if self.mode == "logprobs" and query.decoding.logprobs else ()
        return Response(found.text[:end], completion_tokens=len(tokens), logprobs=listed)


@contextmanager
def reusing(suspect, withheld):
    added = ModelPanel._add_reference
    with (
        patch.object(
            ModelFactory, "open_model", lambda _, e: suspect if e.name else opened(e.model)
        ),
        patch.object(
            ModelPanel, "_add_reference", lambda s, m: None if m in withheld else added(s, m)
        ),
        patch.object(InferenceEngine, "_compute_logits_at", logits_from_stored_states),
        patch.object(choice_sets, "SharedVocabulary", vocabulary),
    ):
        yield


def vocabulary(
    tokens,
    build=cache(lambda tokens, make=choice_sets.SharedVocabulary: make(list(tokens))),  # noqa: B008
):
    return build(tuple(tokens))


def interrogate(suspect, settings, withheld=()):
    """What came of it, with the leader after each round: (queries, generated tokens, base)."""
    entry = {"model": "suspect", "name": "suspect"}
    # One passive method is enough to make the sequence spend the bank queries that it would.
    case = build_case({"suspects": [entry], "methods": ["inheritance", "bleu"]} | settings)
    with (
        reusing(suspect, withheld),
        closing(SessionRunner(case, journal := ListEventStore())) as work,
    ):
        work.prepare()
        suspect.seed = work.pipeline.get_history("suspect").seed
        state = work.run()
    dossier, course, queries, tokens = state.suspect_states["suspect"], [], 0, 0
    for event in journal:
        if isinstance(event, Exchange) and event.role == "suspect":
            queries, tokens = queries + 1, tokens + event.response.completion_tokens
        elif isinstance(event, VerdictEvent):
            course.append((queries, tokens, event.verdict.ranking[0]))
    verdict = dossier.verdict
    return {
        "verdict": verdict.outcome,
        "base": verdict.base,
        "family": verdict.family,
        "reason": verdict.reason,
        "queries": queries,
        "tokens": tokens,
        "course": course,
        "fillers": [filler.name for filler in state.ready_event.reference_identities],
        "findings": [
            (found.base, found.estimate, found.bar, found.odds, bool(found.barrier))
            for weighed in dossier.evidence_events.values()
            for found in weighed.findings
        ],
    }

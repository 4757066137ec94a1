"""Passive evidence on our own fine-tunes: python tests/benchmarks/passive.py TUNES.

It repeats the paper's experiments 1 and 2, then ranks from transcripts with varied length limits.
"""

import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from case_builders import ListEventStore
from finetune import DISTIL, GPT2, MEDIUM, NEO, SMOL
from trials import MEMORY, opened
from verdicts import subjects

from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.presets import load_preset
from voirdire.engine.case.schema import build_case
from voirdire.engine.case.transcript import load_transcript
from voirdire.engine.core.registry import METHODS
from voirdire.engine.methods.method import Sample, ScoreTotals
from voirdire.engine.models import cache
from voirdire.engine.models.factory import ModelFactory
from voirdire.engine.runner.session_runner import SessionRunner

BASES = [DISTIL, GPT2, MEDIUM, NEO, SMOL]
PROMPT_COUNT, SAMPLE_COUNT = 130, 10
FACTORY = ModelFactory(MEMORY, Credentials(), lambda _: None)


def generate_texts(model, lineup, prompts):
    return [
        r.text
        for r in cache.generate_cached_responses(model, prompts, lineup.decoding, lambda _: None)
    ]


def run_experiments(suspects):
    one_each, right = {suspect.parent: suspect for suspect in reversed(suspects)}, Counter()
    for seed in range(SAMPLE_COUNT):
        lineup = CandidateSet(
            build_case(load_preset("paper"), {"bases": BASES, "seed": 1}), FACTORY
        )
        lineup.queries = random.Random(seed).sample(lineup.queries[:PROMPT_COUNT], 90)
        lineup.prepared_prompts = [query.prompt for query in lineup.queries]
        for name in ("bleu", "ter", "vsm"):
            method = METHODS.load(name)(lineup)
            for parent, suspect in one_each.items():
                texts = generate_texts(opened(suspect.path), lineup, lineup.prepared_prompts)
                totals = ScoreTotals(len(BASES))
                for values, _ in method.measure([*map(Sample, lineup.queries, texts, strict=True)]):
                    totals.add_scores(values)
                right[name] += BASES[method.predict_base(method.aggregate_scores(totals))] == parent
    print(
        "Experiments 1 and 2:", {name: n / SAMPLE_COUNT / len(BASES) for name, n in right.items()}
    )


def evaluate_transcripts(suspects, folder):
    lineup, right = CandidateSet(build_case({"bases": BASES, "seed": 1}), FACTORY), Counter()
    models = [(base.name, "base", base) for base in lineup.bases]
    models += [(suspect.name, "suspect", opened(suspect.path)) for suspect in suspects]
    for seed in range(3):
        chance = random.Random(seed)
        prompts = [query.prompt for query in lineup.queries[:PROMPT_COUNT]]
        with (path := folder / "log.jsonl").open("w") as file:
            for name, role, model in models:
                limit = chance.choice([20, 50, 100, 200])
                for prompt, text in zip(
                    prompts, generate_texts(model, lineup, prompts), strict=True
                ):
                    row = {"model": name, "role": role, "prompt": prompt, "response": text[:limit]}
                    print(json.dumps(row), file=file)
        case, exchanges = load_transcript(path, {"methods": ["bleu", "vsm"]})
        work = SessionRunner(case, ListEventStore(exchanges))
        work.prepare()
        for suspect, dossier in zip(suspects, work.run().suspect_states.values(), strict=True):
            right["ranking"] += dossier.verdict.ranking[0] == suspect.parent
            right.update(
                m
                for m in case.methods
                if dossier.get_latest_score(m).predicted_base == suspect.parent
            )
    print(f"Transcripts, of {3 * len(suspects)}:", dict(right))


if __name__ == "__main__":
    tested = [s for s in subjects("test", Path(sys.argv[1])) if s.parent in BASES]
    run_experiments(tested)
    with tempfile.TemporaryDirectory() as scratch:
        evaluate_transcripts(tested, Path(scratch))

"""The classifiers' recipes on the practice lineup: classifiers.py [RECIPE]...."""

import os
import sys
import tempfile
import time

from voirdire.engine.analysis.attributions import CLASSIFIER_METHODS
from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.presets import load_preset
from voirdire.engine.case.schema import build_case
from voirdire.engine.core.progress import run_to_completion
from voirdire.engine.core.registry import METHODS
from voirdire.engine.methods.method import Sample
from voirdire.engine.models.factory import ModelFactory
from voirdire.engine.models.local.model_cache import ModelCache

HELD_OUT_COUNT = 60


def measure_recipe(**settings):
    lineup = CandidateSet(
        build_case(load_preset("practice"), settings),
        ModelFactory(ModelCache(), Credentials(), lambda _: None),
    )
    lineup.queries, tests = lineup.queries[:-HELD_OUT_COUNT], lineup.queries[-HELD_OUT_COUNT:]
    held = {query.prompt for query in tests}
    rows = zip(tests, lineup.responses([query.prompt for query in tests]), strict=True)
    samples = [(base, Sample(query, r.text)) for query, row in rows for base, r in enumerate(row)]
    lineup.collect_documents([query.text for query in lineup.queries])
    assert not held & set(lineup.prepared_prompts)
    lineup.encoder.network  # noqa: B018 (neither side is timed on a download or an import)
    methods, started = (
        [METHODS.load(name)(lineup) for name in CLASSIFIER_METHODS],
        time.perf_counter(),
    )
    for method in methods:
        run_to_completion(method.train())
    seconds = time.perf_counter() - started
    rows = [
        [m.predict_base(own.values) for own in m.measure([s for _, s in samples])] for m in methods
    ]
    for name, picks in zip(CLASSIFIER_METHODS, rows, strict=True):
        right = sum(pick == base for pick, (base, _) in zip(picks, samples, strict=True))
        print(f"{lineup.case.recipe}, {name}: {right / len(picks):.0%} of {len(picks)} responses")
    alike = sum(first == second for first, second in zip(*rows, strict=True))
    print(f"  both trained in {seconds:.0f} s, and they pick alike for {alike}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["VOIRDIRE_HOME"]:
        for recipe in sys.argv[1:] or ("quick", "paper", "prompt"):
            measure_recipe(recipe=recipe)

"""A study cell beside a plain Captum loop: python tests/benchmarks/study_cell.py TSE.csv [COUNT].

Both explain the same trained model, on the same tweets. The training is timed once, for both.
"""

import os
import sys
import tempfile
import time
from contextlib import closing

from voirdire.engine.study import training as study_training

from voirdire.engine.study.runner import StudyRunner  # isort: skip (it sets up torch's threads)

import numpy as np
import torch
from captum import attr
from msgspec.structs import replace

from voirdire.engine.explain import metrics
from voirdire.engine.study.schema import StudyModelConfig, load_study
from voirdire.sessions.storage.study_store import StudyStore


def run_baseline(model, trial):
    """Captum's defaults and one pass for each masking, as one writes it first."""
    network, tokenizer = model.network, model.tokenizer
    encoded = tokenizer(trial.text, return_offsets_mapping=True)
    ids, size = torch.tensor([encoded.input_ids]), len(trial.spans)
    words = torch.tensor(
        [
            next((n for n, (a, b) in enumerate(trial.spans) if a < end <= b), size)
            for _, end in encoded.offset_mapping
        ]
    )
    empty = torch.where(words == size, ids, tokenizer.mask_token_id)
    best = int(network(ids).logits.argmax())

    def compute_log_odds(rows):
        logits = network(rows).logits
        return logits[:, best] - logits[:, 1 - best]

    def sum_by_word(values):
        return np.bincount(words, values.detach(), size + 1)[:size]

    sampled = attr.ShapleyValueSampling(compute_log_odds).attribute(
        ids, empty, feature_mask=words[None]
    )[0]
    gradients = attr.LayerIntegratedGradients(compute_log_odds, network.get_input_embeddings())
    network.set_attn_implementation("eager")
    attention = network(ids, output_attentions=True).attentions[-1][0, :, 0].mean(0)
    network.set_attn_implementation("sdpa")
    scores = {
        "attention": sum_by_word(attention),
        "ig": sum_by_word(gradients.attribute(ids, empty)[0].sum(-1)),
        "shapley": sum_by_word(sampled) / np.bincount(words)[:size],
    }
    picks = {
        name: [
            int(network(ids.where(torch.tensor([*row, True])[words], empty)).logits.argmax())
            for row in metrics.build_deletion_masks(values).tolist()
        ]
        for name, values in (scores | {"random": np.random.random(size)}).items()
    }
    return replace(trial, scores=scores, masked_predictions=picks)


def compare_cells(data, count=16):
    study = load_study(data=[data])
    study = replace(
        study, models=(StudyModelConfig("fine-tuned"),), sizes=(8,), test_example_count=int(count)
    )
    trained, train = [], study_training._train_classifier

    def capture_model(*arguments):
        model = yield from train(*arguments)
        trained.extend([model, time.perf_counter() - started])
        return model

    study_training._train_classifier = capture_model
    with closing(StudyStore()) as studies:
        runner = StudyRunner(study, studies)
        runner.estimate_cost()
        started = time.perf_counter()
        (cell,) = runner.run_cells()
    ours, (model, training) = time.perf_counter() - started, trained
    started = time.perf_counter()
    trials = [run_baseline(model, trial) for trial in cell.trials]
    theirs = time.perf_counter() - started + training
    print(f"A cell of {count} tweets: {ours:.0f} s; the plain loop {theirs:.0f} s;", end=" ")
    print(f"{theirs / ours:.1f}x; without the {training:.0f} s of training,", end=" ")
    print(f"{(theirs - training) / (ours - training):.1f}x")
    for name in study.explainers:
        for measure in (metrics.bootstrap_plausibility, metrics.bootstrap_faithfulness):
            own, other = (
                metrics.compute_interval(measure(found, name)) for found in (cell.trials, trials)
            )
            print(f"  {name}, {measure.__name__}: {own}; the loop {other}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["VOIRDIRE_HOME"]:
        compare_cells(*sys.argv[1:])

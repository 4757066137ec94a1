"""The explainers beside Captum and shapiq: python tests/benchmarks/explainers.py TSE.csv [PART]."""

import csv
import random
import resource
import sys
import time
from itertools import product
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch
from captum import attr

from voirdire.engine.explain.huggingface_model import ExplainOptions, HuggingFaceModel
from voirdire.engine.explain.integrated_gradients import compute_integrated_gradients
from voirdire.engine.explain.shapley import estimate_shapley
from voirdire.engine.explain.subject import iter_attributions
from voirdire.engine.models.local.loader import ModelLoader
from voirdire.engine.models.local.model_cache import ModelCache

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DECODER = "distilbert/distilgpt2"


def load_model(name):
    return HuggingFaceModel(ModelLoader(name, ModelCache("cpu"), lambda _: None))


def time_call(work, *arguments, **options):
    started = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - started, result


def build_targets(model, rows, sizes, count):
    found = (model.build_target(ExplainOptions(row["text"].strip())) for row in rows)
    fitting = (subject for subject in found if len(subject.spans) in sizes)
    return [next(fitting) for _ in range(count)]


def run_captum(outputs, size, together=1):
    sampler = attr.ShapleyValueSampling(lambda rows: torch.tensor(outputs(rows.numpy() > 0)))
    return sampler.attribute(torch.ones(1, size), perturbations_per_eval=together)[0].numpy()


def get_final_values(steps):
    return list(steps)[-1].values


def measure_shapley_error(rows):
    """Errors come from a table of every coalition's output; times from the model itself."""
    import shapiq

    size, cases = 10, build_targets(load_model(CLASSIFIER), rows, [10], 4)
    budgets, errors = range(24, 257, 8), {}
    for subject in cases:
        table = subject.outputs(np.array(list(product([False, True], repeat=size))))
        tabled = type(subject).__new__(type(subject))
        tabled.spans = subject.spans
        tabled.outputs = lambda present, t=table: t[present @ 2 ** np.arange(size)[::-1]]
        exact = get_final_values(estimate_shapley(tabled, 2**size))
        for seed in range(10):
            torch.manual_seed(seed)
            found = {("captum", 251): run_captum(tabled.outputs, size, size)}
            for passes in budgets:
                found["ours", passes] = get_final_values(estimate_shapley(tabled, passes, seed))
                for name in ("KernelSHAP", "SVARM") if seed < 3 else ():
                    peer = getattr(shapiq, name)(size, pairing_trick=True, random_state=seed)
                    values = peer.approximate(passes, tabled.outputs)
                    found[name, passes] = np.array([values[(i,)] for i in range(size)])
            for key, values in found.items():
                miss = np.linalg.norm(values - exact) / np.linalg.norm(exact)
                errors.setdefault(key, []).append(miss)
    goal = mean(errors["captum", 251])
    needs = {
        name: next((passes for passes in budgets if mean(errors[name, passes]) <= goal), None)
        for name in ("ours", "KernelSHAP", "SVARM")
    }
    print(f"Shapley: Captum's error is {goal:.3f} at 251 passes; passes to reach it: {needs}")
    ours = sum(
        time_call(get_final_values, estimate_shapley(subject, needs["ours"]))[0]
        for subject in cases
    )
    for together in (1, 32):
        theirs = sum(time_call(run_captum, subject.outputs, size, together)[0] for subject in cases)
        print(f"  {ours:.1f} s; Captum, {together} at once, {theirs:.1f} s; {theirs / ours:.1f}x")


def measure_decoder(rows):
    model, shots = load_model(DECODER), [row for row in rows if len(row["text"]) < 60][:9]
    prefix = "".join(
        f"Input: {row['text'].strip()}\nOutput: {row['sentiment']}\n" for row in shots[:8]
    )
    words = shots[8]["text"].split()[:5]
    question = ExplainOptions(" ".join(words), "word", prefix + "Input: {text}\nOutput:")
    ours, found = time_call(
        lambda: list(iter_attributions(model.build_target(question), "shapley"))[-1]
    )
    template = prefix.replace("{", "{{").replace("}", "}}") + "Input:" + " {}" * 5 + "\nOutput:"
    peer = attr.LLMAttribution(
        attr.ShapleyValueSampling(load_model(DECODER).network), model.tokenizer
    )
    given = attr.TextTemplateInput(template, words)
    theirs = time_call(peer.attribute, given, target=found.prediction, use_cached_outputs=False)[0]
    print(f"Decoder, 8 shots: {ours:.1f} s; LLMAttribution {theirs:.1f} s; {theirs / ours:.0f}x")


def measure_integrated_gradients(rows):
    model, ours, theirs, errors = load_model(CLASSIFIER), 0, 0, []
    network = model.network
    for subject in build_targets(model, rows, range(8, 20), 16):

        def compute_log_odds(embeddings, best=subject.target_class):
            logits = network(inputs_embeds=embeddings).logits
            return logits[:, best] - logits[:, 1 - best]

        (whole,), (empty,) = subject.embed_endpoint(True), subject.embed_endpoint(False)
        change = (compute_log_odds(whole) - compute_log_odds(empty)).item()
        seconds, values = time_call(
            attr.IntegratedGradients(compute_log_odds).attribute, whole, empty
        )
        theirs += seconds
        seconds, found = time_call(list, compute_integrated_gradients(subject))
        ours += seconds
        errors.append([abs(1 - float(v.sum()) / change) for v in (found[-1].values, values)])
    own, other = map(mean, zip(*errors, strict=True))
    print(f"IG: {ours:.1f} s, completeness error {own:.2%};")
    print(f"  Captum's 50 steps {theirs:.1f} s, {other:.2%}; {theirs / ours:.1f}x")


def measure_first_result(rows):
    cases = build_targets(load_model(CLASSIFIER), rows, range(30, 35), 5)
    for name in ("shapley", "ig", "attention"):
        delay = median(time_call(next, iter_attributions(subject, name))[0] for subject in cases)
        print(f"First colours for 32 tokens, {name}: {1000 * delay:.0f} ms")


def measure_scaling(rows):
    model = load_model(CLASSIFIER)
    for name in ("attention", "ig", "shapley"):
        texts = (" ".join(" ".join(row["text"] for row in rows).split()[:n]) for n in (8, 80))
        times = [
            time_call(list, iter_attributions(model.build_target(ExplainOptions(t, "word")), name))[
                0
            ]
            for t in texts
        ]
        print(f"{name}: {times[0]:.2f} s for 8 words, {times[1]:.2f} s for 80")


def measure_memory(rows):
    subject = load_model(CLASSIFIER).build_target(
        ExplainOptions(" ".join(row["text"] for row in rows[:60]))
    )
    for name in ("attention", "ig", "shapley"):
        next(iter_attributions(subject, name))  # later steps take batches of the same size
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{len(subject.spans) + 2} tokens: at most {peak:.1f} GB")


PARTS = {
    "memory": measure_memory,
    "first_colours": measure_first_result,
    "shapley_error": measure_shapley_error,
    "ig": measure_integrated_gradients,
    "decoder": measure_decoder,
    "growth": measure_scaling,
}

if __name__ == "__main__":
    with Path(sys.argv[1]).open(encoding="utf-8", newline="") as file:
        tweets = [row for row in csv.DictReader(file) if row["sentiment"] != "neutral"]
    random.Random(0).shuffle(tweets)
    for part in sys.argv[2:] or PARTS:
        PARTS[part](tweets)

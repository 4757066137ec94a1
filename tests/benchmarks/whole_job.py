"""From `voirdire run` to a verdict, beside Nikolic's rule: whole_job.py OPENINGS [SUSPECT].

Each side starts a process and loads the suspect. The rule asks 2,000 openings for one token each,
in batches. From a cold cache it must ask the bases too. Nothing is downloaded.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import peers

from voirdire.engine.case.presets import load_preset

BASELINE_SCRIPT = """
import json, sys, time, transformers
prompts, answers, times = json.load(sys.stdin), [], []
for name in sys.argv[1:]:
    started, said = time.perf_counter(), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for n in range(0, len(prompts), 32):
        batch = tokenizer(prompts[n : n + 32], padding=True, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=1, do_sample=False)
        said += tokenizer.batch_decode(ids[:, -1:])
    answers.append(said), times.append(time.perf_counter() - started)
print(json.dumps([answers, sum(times[1:])]))
"""


def time_command(*command, text=None):
    started = time.perf_counter()
    printed = subprocess.run(command, input=text, check=True, capture_output=True, text=True).stdout
    return json.loads(printed), time.perf_counter() - started


def compare_runtimes(folder, suspect):
    bases = [base["model"] for base in load_preset("practice")["bases"]]
    prompts = json.dumps(sorted(np.ravel(peers.openings(Path(folder))).tolist(), key=len))
    (answers, preparing), cold = time_command(
        sys.executable, "-c", BASELINE_SCRIPT, suspect, *bases, text=prompts
    )
    found = peers.nikolic((np.array(answers[1:]) == np.array(answers[0])).T)
    print(f"The rule: {'none' if found is None else bases[found]}")
    program = Path(sys.executable).with_name("voirdire")
    options = "--preset=practice", "--methods=inheritance", "--json", "--suspect", suspect
    for seed, (state, theirs) in enumerate({"cold": cold, "prepared": cold - preparing}.items()):
        result, ours = time_command(program, "run", *options, f"--seed={seed}")
        (own,) = result["suspects"]
        print(
            f"{state}: {own['base'] or own['verdict']} in {own['queries']} queries, {ours:.0f} s;",
            f"the rule {theirs:.0f} s; {theirs / ours:.1f}x",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["VOIRDIRE_HOME"]:
        compare_runtimes(sys.argv[1], (sys.argv[2:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"])[0])

"""Accuracy against queries and tokens, beside the peers: peers.py TUNES RESULTS OPENINGS RELEASE.

The lineup is the practice one, for which release 0.2.0 ships its tells. RELEASE is a checkout of
that release. The suspects are those of the test half whose parents are in the lineup.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import trials
import verdicts
from finetune import DISTIL, GPT2, SMOL
from scipy import stats

from voirdire.engine.case.queries import read_queries
from voirdire.engine.models import cache

BASES = [DISTIL, GPT2, SMOL]
SIZES = (2, 3, 5, 9, 13, 20, 30, 45, 60, 90, 130, 200, 300, 500, 700, 1000, 1400, 2000)
DRAWS = 200
DECODINGS = {"greedy": [], "top-k": ["--temperature=1", "--top-k=50"]}


def openings(folder):
    """Sentences, whose first 3 to 12 words are each an opening: 2,000 in all."""
    texts = [
        query.prompt for path in sorted(folder.glob("*.jsonl")) for query in read_queries(path)
    ]
    texts = [text.split()[:12] for text in texts if text.isascii() and len(text.split()) > 7]
    chance = random.Random(0)
    return [
        [" ".join(words[:n]) for n in sorted(chance.sample(range(3, len(words)), 4))]
        for words in chance.sample(texts, 500)
    ]


def first_tokens(model, sentences):
    """Each opening's next token, greedy and sampled. One pass serves a whole sentence."""

    @torch.inference_mode()
    def compute(keys):
        network, groups = model.load_engine(), [key.split("\n") for key in keys]
        rows = [model.loader.tokenize(group[-1])[0] for group in groups]
        ends = [len(model.loader.tokenize(text)[0]) - 1 for group in groups for text in group]
        top = network._compute_logits_at(rows, [(n // 4, end) for n, end in enumerate(ends)]).topk(
            50
        )
        drawn = top.indices.gather(1, top.values.softmax(1).multinomial(1))
        pairs = torch.cat([top.indices[:, :1], drawn], 1).view(len(rows), 8).tolist()
        return [[model.loader.token_texts[token] for token in row] for row in pairs]

    torch.manual_seed(0)
    stored = cache.DiskCache(list[str], "first tokens", model.resolve_identity().content_hash)
    tokens = stored.get_or_compute(
        ["\n".join(group) for group in sentences], compute, lambda _: None, "", 50
    )
    return dict(zip(DECODINGS, np.array(tokens).reshape(-1, 2).T, strict=True))


def nikolic(agreements):
    """The base that beats every other in Holm-corrected tests, or None."""
    hits, total = agreements.sum(0), len(agreements)
    best, values = hits.argmax(), []
    for other in np.delete(hits, best):
        table = np.array([[hits[best], total - hits[best]], [other, total - other]])
        exact = table.min() < 5
        test = stats.fisher_exact(table) if exact else stats.chi2_contingency(table, False)
        values.append(test.pvalue)
    return best if all(p < 0.05 / (len(values) - i) for i, p in enumerate(sorted(values))) else None


def by_nikolic(subject, parent, mode, sentences):
    """Its course has how often the parent leads, over draws of each size, ties broken by chance."""
    expected = np.array([first_tokens(trials.opened(b), sentences)["greedy"] for b in BASES]).T
    agreements = first_tokens(trials.opened(subject.path), sentences)[mode][:, None] == expected
    chance, found = np.random.default_rng(0), nikolic(agreements)
    sums = np.array([chance.permutation(agreements).cumsum(0) for _ in range(DRAWS)])
    firsts = (sums + chance.random(sums.shape) * 1e-9).argmax(2) == BASES.index(parent)
    course = [(size, size, firsts[:, size - 1].mean()) for size in SIZES]
    return {"base": None if found is None else BASES[found], "queries": 2000, "course": course}


def by_tells(subject, parent, mode, release):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "voirdire").symlink_to(release.absolute())
        script = "import sys; from voirdire.tui.cli import main; sys.exit(main())"

        def released(*arguments):
            line = [sys.executable, "-P", "-c", script, *map(str, arguments)]
            done = subprocess.run(
                line, env=os.environ | {"PYTHONPATH": folder}, capture_output=True, check=True
            )
            return json.loads(done.stdout)

        bundle = release / "engine/presets/practice-bundle.json.gz"
        options = "--preset=practice", "--bundle", bundle, "--methods=tells", *DECODINGS[mode]
        session = released("run", "--suspect", subject.path, *options, "--json")["session"]
        events = released("export", session, "--format=session")["events"]
    course, queries, tokens = [], 0, 0
    for event in events:
        if event["event"] == "exchange" and event["role"] == "suspect":
            # A tell is settled by about one token, and a bank query runs to the limit.
            queries, tokens = queries + 1, tokens + (32 if event["query"]["kind"] == "bank" else 1)
        elif event["event"] == "judged":
            verdict = event["verdict"]
            course.append((queries, tokens, parent.endswith(f"/{verdict['ranking'][0]}")))
    base = next((base for base in BASES if base.endswith(f"/{verdict.get('base')}")), None)
    return {"base": base, "queries": queries, "course": course}


def by_inheritance(subject, parent, mode):
    found = trials.interrogate(trials.Suspect(subject.path, mode), {"bases": BASES, "seed": 1})
    trials.ROWS.clear()
    return found | {"course": [(q, t, first == parent) for q, t, first in found["course"]]}


if __name__ == "__main__":
    tunes, results, folder, release = map(Path, sys.argv[1:])
    sentences = openings(folder)
    peers = {
        **{f"tells, {m}": lambda s, p, m=m: by_tells(s, p, m, release) for m in DECODINGS},
        **{
            f"Nikolic's rule, {m}": lambda s, p, m=m: by_nikolic(s, p, m, sentences)
            for m in DECODINGS
        },
        **{
            f"inheritance, {m}": lambda s, p, m=m: by_inheritance(s, p, m)
            for m in ("logprobs", "text", "greedy")
        },
    }
    for name, peer in peers.items():
        for subject in verdicts.subjects("test", tunes):
            parent = next((base for base in BASES if base in subject.ancestors), None)
            if parent and not (path := results / f"{name} {subject.name}.peer").exists():
                found = {"peer": name, "suspect": subject.name, "parent": parent} | peer(
                    subject, parent
                )
                path.write_text(json.dumps(found))
                print(name, subject.name, found["base"], found["queries"], flush=True)

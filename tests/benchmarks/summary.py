"""Print the figures of verdicts.py and peers.py: summary.py RESULTS [--publish].

With --publish it also writes the plot in docs/, and the counts that reports quote.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean, median

import matplotlib.pyplot as plt
import numpy as np

from voirdire.engine.models.catalogue.entries import lookup_model

ROOT = Path(__file__).parents[2]


def publish(kind, figures):
    """Write the counts that reports quote."""
    path = ROOT / "sessions/export/benchmark_error_rates.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {kind: figures}, indent=2) + "\n")


def grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return sorted(groups.items())


def with_parent(rows):
    for mode, own in grouped(rows, "mode"):
        right = [row for row in own if row["base"] == row["parent"]]
        costs = [median(row[key] for row in right) for key in ("queries", "tokens") if right]
        missed = [f"{r['suspect']} ({r['verdict']})" for r in own if r not in right]
        print(
            f"{mode}: {len(right)} of {len(own)}; median queries, tokens {costs}; missed {missed}"
        )


def without_parent(rows):
    for group, own in grouped(rows, "group"):
        open_ = [
            (share - bar, share)
            for row in own
            for _, share, bar, _, barred in row["findings"]
            if not barred
        ]
        barred = sum(
            all(barred for *_, barred in row["findings"]) for row in own if row["findings"]
        )
        print(
            f"{group}: {dict(Counter(row['verdict'] for row in own))} of {len(own)}, "
            f"{barred} barred; highest share {max((share for _, share in open_), default=0):.2f}; "
            f"median queries {median(row['queries'] for row in own)}"
        )
    named = [row for row in rows if row["family"]]
    wrong = [row for row in named if row["family"] != lookup_model(row["parent"]).family.name]
    print(f"a family is named in {len(named)} of {len(rows)}, wrongly in {len(wrong)}")


def plot(rows):
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for name, own in grouped(rows, "peer"):
        for axis, panel in enumerate(panels):
            steps = np.unique([point[axis] for row in own for point in row["course"]])
            curve = [
                mean(
                    float(next((p[2] for p in reversed(r["course"]) if p[axis] <= step), 0))
                    for r in own
                )
                for step in steps
            ]
            panel.step(
                steps, curve, where="post", label=name, linewidth=1.3 + 1.5 * ("inh" in name)
            )
            panel.set(xscale="log", xlabel=("queries", "generated tokens")[axis], ylim=(0, 1.02))
            steady = next((int(s) for n, s in enumerate(steps) if min(curve[n:]) >= 0.9), "never")
            print(f"{name}: parent first 90% of the time from {steady} {panel.get_xlabel()}")
        right = [row["queries"] for row in own if row["base"] == row["parent"]]
        wrong = sum(row["base"] not in (None, row["parent"]) for row in own)
        print(f"{name}: {len(right)} of {len(own)} matched, {wrong} wrongly, in {right}")
    panels[0].set_ylabel("parent ranked first")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


if __name__ == "__main__":
    trials, peers = (
        [json.loads(p.read_text()) for p in Path(sys.argv[1]).glob(f"*.{end}")]
        for end in ("json", "peer")
    )
    present = [row for row in trials if row["group"] == "present"]
    withheld = [row for row in trials if row["group"] != "present"]
    with_parent(present)
    without_parent(withheld)
    figure, parents = plot(peers), {row["parent"] for row in present}
    observed = {
        "present": len(present),
        "right": sum(row["base"] == row["parent"] for row in present),
        "wrong": sum(row["base"] not in (None, row["parent"]) for row in present),
        "withheld": len(withheld),
        "false": sum(row["verdict"] == "match" for row in withheld),
        "parents": len(parents),
        "largest": f"{max(lookup_model(p).parameter_count for p in parents) / 1e9:.1f} billion",
    }
    print(observed)
    if "--publish" in sys.argv:
        publish("inheritance", observed)
        with plt.rc_context({"svg.fonttype": "none"}):
            figure.savefig(ROOT / "docs/accuracy.svg", metadata={"Date": None, "Creator": None})

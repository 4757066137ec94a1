"""Verdicts from ordinary logs, with live bases: live_logs.py TUNES LOGS LOG RESULTS [dev].

LOGS is the folder that write_logs.py filled. The real chat models of LOG are strangers to all.
"""

import json
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import trials
from case_builders import ListEventStore
from filelock import FileLock, Timeout
from finetune import GPT2, NEO, PYTHIA_160, SMOL, SMOL_1
from msgspec.structs import replace
from summary import publish
from verdicts import LARGE
from write_logs import DEVELOPMENT, list_suspects, read_exchanges

from voirdire.engine.case.transcript import load_transcript
from voirdire.engine.models.catalogue.entries import list_catalogue_entries, lookup_model
from voirdire.engine.models.offline import OfflineModel
from voirdire.engine.runner.session_runner import SessionRunner

BASES = [GPT2, NEO, PYTHIA_160, SMOL, SMOL_1]
# Places in LOG of the real models in each half.
REAL_MODEL_INDICES = {"dev": (0, 5), "test": (2, 11, 17, 23)}


def evaluate_log(path, base, withheld):
    case, exchanges = load_transcript(path, {"bases": [base], "methods": ["inheritance"]})
    suspect = OfflineModel(case.suspects[0].label)
    case = replace(case, suspects=(replace(case.suspects[0], name=suspect.name),))
    with (
        trials.reusing(suspect, withheld),
        closing(SessionRunner(case, ListEventStore(exchanges))) as work,
    ):
        work.prepare()
        (dossier,) = work.run().suspect_states.values()
    (found,) = dossier.evidence_events["inheritance"].findings
    read = len(dossier.evidence_events["inheritance"].token_contributions)
    return dossier.verdict.outcome, found.estimate, found.bar, bool(found.barrier), read


def iter_candidate_sets(subject):
    """Each base alone, the models that may not be fillers, and whether that base is the parent."""
    line = subject.ancestors if subject else set()
    kin = line | {
        k.id for k in list_catalogue_entries() if line & {a.id for a in k.iter_ancestors()}
    }
    if subject:
        yield subject.parent, {subject.path}, True
    yield from ((base, kin | LARGE, False) for base in BASES if base not in kin)


def iter_logs(tunes, folder, log, half):
    for subject in list_suspects(tunes):
        if (subject.parent in DEVELOPMENT) == (half == "dev"):
            yield folder / f"{subject.name}.jsonl", subject
    real = list(read_exchanges(log).values())
    for place in REAL_MODEL_INDICES[half]:
        rows = (json.dumps({"prompt": prompt, "response": text}) for prompt, text in real[place])
        if not (path := folder / f"real-{place}.jsonl").exists():
            path.write_text("\n".join(rows))
        yield path, None


if __name__ == "__main__":
    tunes, folder, log, results = map(Path, sys.argv[1:5])
    half, rows = sys.argv[5] if sys.argv[5:] else "test", []
    results.mkdir(exist_ok=True)
    for path, subject in iter_logs(tunes, folder, log, half):
        try:
            with FileLock(results / f"{path.stem}.lock", blocking=False):
                if not (kept := results / f"{path.stem}.log").exists() and path.exists():
                    own = [
                        (b, is_, *evaluate_log(path, b, out))
                        for b, out, is_ in iter_candidate_sets(subject)
                    ]
                    kept.write_text(json.dumps(own))
                    trials.ROWS.clear()
        except Timeout:
            continue  # another process has it
        rows += (own := json.loads(kept.read_text()) if kept.exists() else [])
        print(path.stem, *own, sep="\n  ", flush=True)
    counts = Counter((is_parent, verdict == "match") for _, is_parent, verdict, *_ in rows)
    parents = {base for base, is_parent, *_ in rows if is_parent}
    figures = {
        "present": counts[True, True] + counts[True, False],
        "right": counts[True, True],
        "wrong": 0,  # each lineup has one base
        "withheld": counts[False, True] + counts[False, False],
        "false": counts[False, True],
        "parents": len(parents),
        "largest": f"{max(lookup_model(p).parameter_count for p in parents) / 1e9:.1f} billion",
    }
    print(figures)
    if half == "test":
        publish("inheritance from a log", figures)

"""The verdict benchmark: python tests/benchmarks/verdicts.py TUNES RESULTS [--half dev].

TUNES is the folder that finetune.py filled. Each trial is kept in RESULTS as it ends, so a run
can be stopped, or shared between processes. summary.py turns them into figures.
"""

import argparse
import json
import re
import time
from pathlib import Path
from typing import NamedTuple

import trials
from filelock import FileLock, Timeout
from finetune import (
    DISTIL,
    FINE_TUNES,
    GPT2,
    INSTRUCT,
    MEDIUM,
    NEO,
    PUBLISHED,
    PYTHIA_160,
    PYTHIA_410,
    SMOL,
    SMOL_1,
    SMOL_360,
    SMOL_1700,
)

from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.models.catalogue.entries import list_catalogue_entries, lookup_model

SMALL_BASES = [GPT2, NEO, PYTHIA_160, SMOL, SMOL_1]
MIDDLE_BASES = [MEDIUM, PYTHIA_410, SMOL_360]
# Too costly to set against every suspect. Without them the middle bases are at their weakest.
LARGE = {"openai-community/gpt2-large", SMOL_1700}
WEAK_FILLERS = [(GPT2, NEO), (NEO, PYTHIA_160), (GPT2, PYTHIA_160, SMOL_1)]


class Subject(NamedTuple):
    path: str
    parent: str
    chats: bool

    @property
    def name(self):
        return Path(self.path).name

    @property
    def ancestors(self):
        return {self.parent, *(known.id for known in lookup_model(self.parent).iter_ancestors())}


def subjects(half, folder):
    """The cheapest first."""
    tunes = (tune for tune in FINE_TUNES if tune.half == half)
    own = [
        Subject(str(folder / t.name), t.parent, t.recipe == "chat" or t.parent == INSTRUCT)
        for t in tunes
    ]
    published = [Subject(model, parent, True) for its, model, parent in PUBLISHED if its == half]
    return sorted(own + published, key=lambda subject: lookup_model(subject.parent).parameter_count)


def with_parent(subject):
    """Each trial's group, settings and the models that may not be fillers."""
    yield "present", {"bases": [subject.parent]}, {subject.path}


def without_parent(subject):
    line = subject.ancestors
    kin = line | {
        k.id for k in list_catalogue_entries() if line & {a.id for a in k.iter_ancestors()}
    }
    withheld = kin | LARGE

    def group(*bases):
        related = any(
            lookup_model(base).family == lookup_model(subject.parent).family for base in bases
        )
        return "sibling" if related else "unrelated"

    small, middle = ([b for b in bases if b not in kin] for bases in (SMALL_BASES, MIDDLE_BASES))
    for base in small:
        yield group(base), {"bases": [base]}, withheld
    for base in middle:
        yield f"{group(base)}, no larger filler", {"bases": [base]}, withheld
    strangers = [base for base in small if group(base) == "unrelated"]
    yield "unrelated", {"bases": strangers}, withheld
    for fillers in WEAK_FILLERS:
        for base in (SMOL_360, SMOL, MEDIUM):
            if len(others := [f for f in fillers if f not in kin]) > 1 and base not in kin:
                settings = {"bases": [base], "fillers": others, "default_fillers": False}
                yield "weak fillers", settings, withheld

    tuned = {GPT2: DISTIL, SMOL: INSTRUCT, SMOL_1: f"{SMOL_1}-Instruct"}.get(subject.parent)
    if tuned and tuned != subject.path:
        yield "a tune of its parent", {"bases": [tuned]}, LARGE
    if subject.chats and INSTRUCT not in kin:
        yield "a stranger's chat tune", {"bases": [INSTRUCT]}, withheld


def run(subject, mode, parts, options):
    suspect = None
    for part in parts:
        for group, settings, withheld in part(subject):
            key = compute_digest(subject.name, mode, settings, options.seed)
            if (path := options.results / f"{key}.json").exists():
                continue
            started, suspect = time.monotonic(), suspect or trials.Suspect(subject.path, mode)
            found = trials.interrogate(suspect, settings | {"seed": options.seed}, withheld)
            facts = {
                "suspect": subject.name,
                "parent": subject.parent,
                "mode": mode,
                "group": group,
            }
            path.write_text(json.dumps(facts | {"bases": settings["bases"]} | found))
            shares = " ".join(
                f"{b.split('/')[1]} {s:.2f}/{bar:.2f}" for b, s, bar, *_ in found["findings"]
            )
            print(
                f"{subject.name} {mode} {group}: {found['verdict']} in {found['queries']},",
                f"{shares} ({time.monotonic() - started:.0f} s)",
                flush=True,
            )
    trials.ROWS.clear()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tunes", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--half", choices=("dev", "test"), default="test")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--present", default=",".join(trials.MODES), help="modes with the parent")
    parser.add_argument("--withheld", default="text,chat,logprobs", help="modes without it")
    parser.add_argument("--only", default="", help="a pattern for the suspects' names")
    options = parser.parse_args()
    options.results.mkdir(exist_ok=True)
    wanted = {with_parent: options.present.split(","), without_parent: options.withheld.split(",")}
    for mode in filter(None, dict.fromkeys([*modes for modes in wanted.values()])):
        for subject in subjects(options.half, options.tunes):
            if re.search(options.only, subject.name) and (subject.chats or mode != "chat"):
                try:
                    with FileLock(options.results / f"{subject.name}.{mode}.lock", blocking=False):
                        run(subject, mode, [p for p in wanted if mode in wanted[p]], options)
                except Timeout:
                    continue  # another process has it

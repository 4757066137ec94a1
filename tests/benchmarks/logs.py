"""Verdicts from a log, whole and with bases left out: logs.py LOG TRUTH [--publish].

TRUTH maps each suspect to an object with its `parent`. A base that is left out becomes a suspect.
"""

import json
import random
import sys
from collections import defaultdict
from functools import cache
from itertools import combinations
from pathlib import Path

from summary import publish

from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.engine.case.transcript import load_transcript
from voirdire.engine.evidence.phrasing import evidence, ngram_overlap
from voirdire.engine.evidence.protocol import History
from voirdire.engine.evidence.significance import get_critical_e_value
from voirdire.engine.models.factory import ModelFactory
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.records import Answer, EndpointCapabilities

CANDIDATE_SETS_PER_SIZE = 9
# In the AlpacaEval log that docs/benchmarks.md describes.
MAX_PARENT_SIZE = "70 billion"


def find_top_findings(bases, answers):
    """For each model outside the lineup, its strongest finding."""
    entries = tuple(ModelConfig(base, is_offline=True) for base in bases)
    case = Case(suspects=(ModelConfig("suspect", is_offline=True),), bases=entries)
    recorded = defaultdict(dict)
    for base in bases:
        for answer in answers[base]:
            recorded[answer.query.text][base] = answer.response.text
    logged = [answer for model in answers.keys() - set(bases) for answer in answers[model]]
    lineup = CandidateSet(case, ModelFactory(ModelCache(), Credentials(), print), logged, recorded)
    kind = evidence.Phrasing("phrasing", lineup)
    for model in answers.keys() - set(bases):
        findings = kind.weigh(History(answers[model], (), EndpointCapabilities(), 0)).findings
        yield model, max(findings, key=lambda finding: (finding.odds, finding.estimate))


if __name__ == "__main__":
    log, truth = map(Path, sys.argv[1:3])
    parents = {name: row["parent"] for name, row in json.loads(truth.read_text()).items()}
    case, exchanges = load_transcript(log)
    answers, everyone = defaultdict(list), [base.label for base in case.bases]
    for e in exchanges:
        answers[e.model].append(Answer(e.number, e.query, e.response))
    ngram_overlap.extract_ngrams = cache(ngram_overlap.extract_ngrams)
    for size in range(len(everyone), 2, -1):
        lineups, children, strangers = list(combinations(everyone, size)), [], []
        for bases in random.Random(0).sample(lineups, min(len(lineups), CANDIDATE_SETS_PER_SIZE)):
            for model, found in find_top_findings(bases, answers):
                right = found.base == parents.get(model)
                passes = found.odds >= get_critical_e_value(size)
                (children if parents.get(model) in bases else strangers).append(
                    (passes, right, found, model)
                )
        _, _, worst, model = max(strangers, key=lambda row: row[2].odds)
        print(
            f"{size} bases: the parent passes for {sum(p and r for p, r, *_ in children)} of",
            f"{len(children)}, and another base for {sum(p and not r for p, r, *_ in children)};",
            f"{sum(row[0] for row in strangers)} of {len(strangers)} strangers pass, the nearest",
            f"being {model} to {worst.base} at {worst.odds:.0f}:1",
            flush=True,
        )
        if size == len(everyone) and "--publish" in sys.argv:
            figures = {
                "present": len(children),
                "right": sum(passes and right for passes, right, *_ in children),
                "wrong": sum(passes and not right for passes, right, *_ in children),
                "withheld": len(strangers),
                "false": sum(row[0] for row in strangers),
                "parents": len(set(parents.values()) - {None}),
                "largest": MAX_PARENT_SIZE,
            }
            publish("phrasing", figures)

"""Have each benchmark suspect write an ordinary log: write_logs.py TUNES OPENINGS LOG FOLDER.

A chat model answers LOG's instructions, and any other continues the openings.
"""

import json
import random
import sys
from contextlib import closing
from pathlib import Path

from case_builders import open_model
from filelock import FileLock, Timeout
from finetune import GPT2, PYTHIA_160, SMOL
from verdicts import subjects

from voirdire.engine.case.queries import load_case_queries
from voirdire.engine.case.schema import Case
from voirdire.engine.case.transcript import load_transcript
from voirdire.engine.records import Decoding, Query

EXCHANGE_COUNT, MAX_TOKENS = 200, 64
# Temperature and top-k, taken in turn.
DECODINGS = [(0.7, 0), (1.0, 50), (0.0, 0), (1.0, 0)]
# The halves are fixed here, by parent. Tune on these, and report the rest.
DEVELOPMENT = {GPT2, SMOL, PYTHIA_160}


def list_suspects(tunes):
    published = [s for s in subjects("dev", tunes) if not Path(s.path).is_relative_to(tunes)]
    return published + subjects("test", tunes)


def read_exchanges(log):
    """Each real chat model's exchanges."""
    rows = {}
    for e in load_transcript(log)[1]:
        rows.setdefault(e.model, []).append((e.query.prompt, e.response.text))
    return rows


def write_log(subject, prompts, temperature, top_k, path):
    mode = "chat" if subject.chats else "completion"
    queries = [
        Query(prompt, "bank", mode=mode, decoding=Decoding(MAX_TOKENS, temperature, top_k, seed))
        for seed, prompt in enumerate(prompts)
    ]
    with closing(open_model(subject.path)) as model:
        responses = model.load_engine().generate_responses(queries)
    rows = (
        json.dumps({"model": "suspect", "prompt": prompt, "response": response.text})
        for prompt, response in zip(prompts, responses, strict=True)
    )
    path.write_text("\n".join(rows))


if __name__ == "__main__":
    tunes, openings, log, folder = map(Path, sys.argv[1:])
    folder.mkdir(exist_ok=True)
    instructions = [prompt[:300] for prompt, _ in next(iter(read_exchanges(log).values()))]
    starts = load_case_queries(Case(query_files=tuple(map(str, sorted(openings.glob("*.jsonl"))))))
    starts = random.Random(0).sample([query.prompt for query in starts], EXCHANGE_COUNT)
    in_turn = sorted(
        enumerate(list_suspects(tunes)), key=lambda row: row[1].parent not in DEVELOPMENT
    )
    for n, subject in in_turn:
        path = folder / f"{subject.name}.jsonl"
        try:
            with FileLock(f"{path}.lock", blocking=False):
                if not path.exists():
                    prompts = instructions if subject.chats else starts
                    write_log(subject, prompts, *DECODINGS[n % len(DECODINGS)], path)
        except Timeout:
            continue  # another process has it

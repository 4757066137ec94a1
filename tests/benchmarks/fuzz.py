"""Feed damaged files and replies to every reader, in 3 GB of memory: fuzz.py [SECONDS] [SEED].

Each must be taken, or refused with one of voirdire's own errors, within a few seconds.
"""

import json
import math
import os
import random
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import closing
from pathlib import Path

from case_builders import build_fake_case
from fake_models import FakeModel
from mock_server import MockServer

from voirdire.engine.analysis.evaluation import read_ground_truth
from voirdire.engine.case.loader import load_case
from voirdire.engine.case.queries import read_queries, read_texts
from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.registry import DIALECTS
from voirdire.engine.models.catalogue.entries import list_catalogue_entries
from voirdire.engine.models.remote import transport
from voirdire.engine.study.data import read_examples
from voirdire.engine.study.schema import STUDY_PRESET_DIRECTORY, load_study
from voirdire.sessions import api

MEMORY_LIMIT, SLOW_SECONDS = 3 << 30, 10
VALUES = [None, True, -1, 0, 10**30, 1e308, math.nan, "", "\0", "\ud800", "a" * 9999, [], {}, [[]]]
BYTES = [b"\0", b"\xff", b'"', b"\n", b"\r", b",", b"\t", b"[" * 500, b"{", b"=", b"9" * 5000]
TABLE = "model,role,prompt,response,text,label,suspect,parent\n" + "".join(
    f'm{n % 3},{"base" if n % 3 else "suspect"},q{n // 3},"a, {n}",t {n},{n % 2},s{n},b\n'
    for n in range(9)
)
CHATS = [{"model": "m", "messages": [{"role": r, "content": r} for r in ("user", "assistant")]}] * 2
CASE = 'budget = 5\nbases = ["a/b"]\n[[suspects]]\nmodel = "vllm:s@http://127.0.0.1:1"\nrate = 2\n'
FAMILY = '[[families]]\nname = "GPT-2"\nstrength = 2\nmodels = [["a/b", 1, "gpt2"]]\n'
rng = random.Random(int(sys.argv[2]) if sys.argv[2:] else 0)


def mutate_value(value):
    """One part of it replaced or dropped."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.08:
        return rng.choice(VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_value(value[key])
    return value


def mutate_bytes(content):
    if not isinstance(content, str) and rng.random() < 0.8:
        return json.dumps(mutate_value(content)).encode()
    data = bytearray((content if isinstance(content, str) else json.dumps(content)).encode())
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice((0, 1, 9))] = rng.choice([b"", *BYTES])
    return bytes(data)


def build_trials(folder, server):
    def build_file_trial(read, name, content):
        def run_trial():
            (folder / name).write_bytes(mutate_bytes(content))
            try:
                read(folder / name)
            finally:
                (folder / name).unlink()

        return run_trial

    def run_reply_trial():
        dialect = rng.choice([name for name in DIALECTS if name != "custom"])
        server.build_reply = lambda url, body: (
            mutate_value(sound(url, body)) if rng.random() < 0.15 else sound(url, body)
        )
        api.run(**build_fake_case(server, ["acme"], ["elm"], dialect, budget=6))

    sound, server.logprobs, server.models["acme"] = server.build_reply, True, FakeModel("elm")
    session = api.run(**build_fake_case(server, ["acme"], budget=8))["session"]
    readers = [read_queries, read_texts, read_ground_truth, read_examples]
    readers.append(lambda path: load_case(transcript=path, bases="a/b"))
    tables = ("a.csv", TABLE), ("a.json", CHATS)
    return [
        *(build_file_trial(read, *table) for read in readers for table in tables),
        build_file_trial(load_case, "case.toml", CASE),
        build_file_trial(
            load_study, "study.toml", (STUDY_PRESET_DIRECTORY / "small.toml").read_text()
        ),
        build_file_trial(lambda _: list_catalogue_entries(), "catalogue.toml", FAMILY),
        build_file_trial(
            lambda path: api.export(path, "html"),
            "a.session",
            json.loads(api.export(session, "session")),
        ),
        run_reply_trial,
    ]


if __name__ == "__main__":
    transport.INITIAL_BACKOFF_SECONDS, counts, faults = 0.001, Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder, closing(MockServer()) as server:
        os.environ["VOIRDIRE_HOME"] = folder
        waiting, spent = build_trials(Path(folder), server), Counter()
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
        while spent.total() < float(sys.argv[1] if sys.argv[1:] else 180):
            # The session reader and the replies are slow and large, so they get more of the time.
            run_trial = min(waiting, key=lambda t: spent[t] / (6 if t in waiting[-2:] else 1))
            started = time.process_time()
            try:
                run_trial()
            except VoirdireError:
                pass
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                places = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-3:]]
                faults[f"{type(error).__name__} at {' '.join(places)}"] += 1
            spent[run_trial] += (seconds := time.process_time() - started)
            counts["runs on damaged replies" if run_trial is waiting[-1] else "files"] += 1
            faults["slow"] += seconds > SLOW_SECONDS
    print(dict(counts), *(f"{n} x {fault}" for fault, n in (+faults).items()), sep="\n")
    sys.exit(bool(+faults))

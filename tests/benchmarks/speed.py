"""Side-by-side timings: python tests/benchmarks/speed.py [PART]...."""

import asyncio
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from statistics import median

from case_builders import ListEventStore, build_endpoint_entry, open_model
from mock_server import MockServer
from msgspec.structs import replace

from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.presets import load_preset
from voirdire.engine.case.schema import build_case
from voirdire.engine.core.events import Exchange
from voirdire.engine.models.factory import ModelFactory
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.records import Query
from voirdire.engine.runner.session_runner import SessionRunner

# The paper's loop takes the same time for each query, so one in so many is timed.
QUERY_STRIDE = 5
FIRST_FRAME_SCRIPT = """
import os, textual.app
textual.app.App.post_display_hook = lambda app: os._exit(0)
"""


def time_call(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure_first_frame():
    def time_launch(code):
        command = [sys.executable, "-P", "-c", FIRST_FRAME_SCRIPT + code]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return time_call(lambda: subprocess.run(command, check=True, **quiet))

    codes = "textual.app.App().run()", "from voirdire.tui.cli.commands import run_cli; run_cli([])"
    rounds = [[time_launch(code) for code in codes] for _ in range(9)]
    empty, ours = map(median, zip(*rounds, strict=True))
    print(f"First frame: {ours:.2f} s; an empty Textual app {empty:.2f} s; {ours / empty:.2f}x")


def measure_key_latency():
    """From a key's arrival to the next frame, until the practice case has its three verdicts."""
    from voirdire.tui.console.app import Console
    from voirdire.tui.console.screens.live import LiveScreen

    # isort: split
    from textual.events import Key

    async def drive_console():
        screen, delays = LiveScreen(build_case(load_preset("practice")), Credentials()), []
        async with Console(lambda: screen).run_test(size=(160, 48)) as pilot:
            await pilot.press("a")
            while not all(d.verdict.is_final for d in screen.state.suspect_states.values()):
                assert pilot.app.screen is screen, "Run the practice case once, to download it."
                for key, pane in (("3", "TranscriptView"), ("1", "SuspectList")):
                    started, drawn = time.perf_counter(), asyncio.Event()
                    pilot.app.post_message(Key(key, key))
                    while not screen.query_one(pane).has_focus:
                        await asyncio.sleep(0.001)
                    screen.call_after_refresh(drawn.set)
                    await drawn.wait()
                    delays.append(1000 * (time.perf_counter() - started))
                    await asyncio.sleep(0.1)
        return sorted(delays)

    started, delays = time.perf_counter(), asyncio.run(drive_console())
    print(f"Three verdicts in {time.perf_counter() - started:.0f} s")
    high = delays[len(delays) * 99 // 100]
    print(
        f"{len(delays)} keys: median {median(delays):.0f} ms, 99% {high:.0f}, most {delays[-1]:.0f}"
    )


def measure_generation():
    case = build_case(load_preset("practice"), {"methods": ["bleu"]})
    open_model(case.bases[0].model).validate_query(
        Query("", "bank")
    )  # both sides start with torch imported
    from transformers import AutoModelForCausalLM, AutoTokenizer

    lineup, theirs = (
        CandidateSet(case, ModelFactory(ModelCache("cpu"), Credentials(), lambda _: None)),
        [],
    )
    ours = time_call(lambda: lineup.collect_documents(lineup.prepared_prompts))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6

    def generate_sequentially():
        for base in case.bases:
            tokenizer = AutoTokenizer.from_pretrained(base.model)
            model = AutoModelForCausalLM.from_pretrained(base.model, dtype="float32")
            started = time.perf_counter()
            for prompt in lineup.prepared_prompts[::QUERY_STRIDE]:
                inputs = tokenizer(prompt, return_tensors="pt")
                ids = model.generate(
                    **inputs, max_new_tokens=lineup.decoding.max_tokens, do_sample=False
                )
                new = ids[0, inputs.input_ids.shape[1] :]
                theirs.append(tokenizer.decode(new, skip_special_tokens=True))
            looping.append(time.perf_counter() - started)

    looping = []
    slow = time_call(generate_sequentially) + (QUERY_STRIDE - 1) * sum(looping)
    columns = zip(*lineup.responses(lineup.prepared_prompts[::QUERY_STRIDE]), strict=True)
    same = sum(
        map(str.__eq__, theirs, (r.text for column in columns for r in column), strict=False)
    )
    print(f"90 queries, 3 bases: {ours:.0f} s in {peak:.1f} GB; the paper's loop {slow:.0f} s;")
    print(f"  {slow / ours:.1f}x, with {same} of {len(theirs)} texts the same")


def measure_http():
    def time_session(**fields):
        suspect = build_endpoint_entry(server, "suspect", **fields)
        case = {
            "suspects": [suspect],
            "bases": [build_endpoint_entry(server, "base")],
            "methods": ["bleu"],
        }
        with closing(SessionRunner(build_case(case), ListEventStore())) as work:
            work.prepare()
            return time_call(work.run)

    with closing(MockServer()) as server:
        server.latency = 0.2
        ours, slow = time_session(), time_session(concurrency=1)
    print(f"90 queries at 200 ms: {ours:.1f} s; one after another {slow:.1f} s; {slow / ours:.1f}x")


def measure_long_session():
    """10,000 exchanges: opening, stepping and seeking, then what the idle console burns."""
    from voirdire.sessions.storage.session_file import load_snapshot
    from voirdire.sessions.storage.session_store import Session, SessionStore
    from voirdire.tui.console.app import Console
    from voirdire.tui.console.screens.replay import ReplayScreen

    practice = load_snapshot("practice")
    events = [event for event in practice.events if hasattr(event, "number")]
    each, span = sum(isinstance(e, Exchange) for e in events), max(e.number for e in events)
    with closing(SessionStore()) as store, closing(Session(store, practice.case)) as session:
        session.append(practice.events[0])
        for n in range(-(-10_000 // each)):
            session.append(*(replace(e, number=e.number + n * span) for e in events))

    async def drive_console():
        started, delays = time.perf_counter(), []
        screen = ReplayScreen(load_snapshot(session.id))
        async with Console(lambda: screen).run_test(size=(160, 48)):
            screen.call_after_refresh((drawn := asyncio.Event()).set)
            await drawn.wait()
            opened = time.perf_counter() - started
            for step in [-1, *random.Random(0).sample(range(screen._last_step), 40)]:
                started, drawn = time.perf_counter(), asyncio.Event()
                screen.action_seek(step)
                screen.call_after_refresh(drawn.set)
                await drawn.wait()
                delays.append(1000 * (time.perf_counter() - started))
                await asyncio.sleep(0.1)
            busy = time.process_time()
            await asyncio.sleep(3)
            idle = (time.process_time() - busy) / 3
        print(f"Opens in {opened:.2f} s; seeks: median {median(delays):.0f} ms, most", end=" ")
        print(f"{max(delays):.0f} ms; idle {idle:.1%} of a core")

    asyncio.run(drive_console())


PARTS = {
    "frame": measure_first_frame,
    "keys": measure_key_latency,
    "generation": measure_generation,
    "http": measure_http,
    "long_session": measure_long_session,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["VOIRDIRE_HOME"]:
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()

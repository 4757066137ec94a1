"""Each feature through each interface, at the usual size and with one thing ten times as large.

Models are on a loopback server and answer at once, so the time is voirdire's own, and the server's.
"""

import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from case_builders import build_endpoint_entry, build_fake_case, write_case
from fake_models import WORDS, FakeModel
from mock_server import MockServer
from pilot_helpers import get_screen_text

from voirdire.engine.case.loader import load_case
from voirdire.sessions import api
from voirdire.sessions.storage.session_file import load_snapshot
from voirdire.sessions.storage.session_store import store_events
from voirdire.tui.console.app import Console
from voirdire.tui.console.screens.home import HomeScreen
from voirdire.tui.console.screens.live import LiveScreen
from voirdire.tui.console.screens.replay import ReplayScreen

DEFAULT_SIZES = {"queries": 90, "suspects": 2, "bases": 3, "words": 24, "sessions": 20}
METHODS = ["bleu", "ter", "vsm"]


def time_call(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def run_command(*arguments):
    program = Path(sys.executable).with_name("voirdire")
    subprocess.run([program, *map(str, arguments)], check=True, capture_output=True)


def time_console(first, *steps):
    """The seconds to open a screen, then for each pair of keys and the text that they bring."""

    async def drive_console():
        times, started = [], time.perf_counter()
        async with Console(first).run_test(size=(160, 48)) as pilot:
            for keys, text in steps:
                for key in keys.split():
                    pilot.app.simulate_key(key)
                while text not in get_screen_text(pilot):
                    await asyncio.sleep(0.02)
                times.append(time.perf_counter() - started)
                started = time.perf_counter()
        return times

    return asyncio.run(drive_console())


def build_text_generator(name, words):
    """Words as unevenly common as a language's, so that responses share some."""
    known = WORDS
    weights = [1 / rank for rank in range(1, len(known) + 1)]
    return lambda prompt: "".join(random.Random(name + prompt).choices(known, weights, k=words))


def measure_size(server, folder, size):
    names = {role: [f"{role}{n}" for n in range(size[role])] for role in ("suspects", "bases")}
    server.models = {
        name: build_text_generator(name, size["words"]) for row in names.values() for name in row
    }
    prompts = (build_text_generator(str(n), 8)("") for n in range(size["queries"]))
    (folder / "queries.txt").write_text("\n".join(prompts))
    settings = {
        role: [build_endpoint_entry(server, name) for name in row] for role, row in names.items()
    }
    settings |= {"methods": METHODS, "budget": size["queries"], "queries": "queries.txt"}
    case, log, truth = (folder / name for name in ("case.toml", "log.json", "truth.json"))
    write_case(case, settings)
    load_case(case, send_files=True)
    truth.write_text(json.dumps(dict.fromkeys(names["suspects"], "bases0")))
    times = {("prepare", "command"): time_call(run_command, "prepare", case)}
    times["run", "Python"] = time_call(api.run, case)
    times["run", "command"] = time_call(run_command, "run", case)
    steps = ("a", "Before we begin"), ("enter", "Ready")
    times["run", "console"] = sum(time_console(lambda: LiveScreen(*load_case(case)[:2]), *steps))
    session = api.sessions()[0]["session"]
    log.write_text(api.export(session))
    times["transcript", "Python"] = time_call(
        api.run, transcript=log, methods=["phrasing", *METHODS]
    )
    recording = load_snapshot(session)
    for _ in range(size["sessions"] - len(api.sessions())):
        store_events(recording.case, recording.events)
    for feature, function, arguments, options in (
        ("sessions", api.sessions, [], []),
        ("export", api.export, [session, "html"], [session, "--format=html"]),
        ("evaluate", api.evaluate, [session, truth], [session, "--truth", truth]),
    ):
        times[feature, "Python"] = time_call(function, *arguments)
        times[feature, "command"] = time_call(run_command, feature, *options)
    (times["sessions", "console"],) = time_console(
        HomeScreen, ("", f"Sessions: {size['sessions']}")
    )
    steps = {
        "replay": ("G", "Paused"),
        "compare": ("m", "since query"),
        "heat map": ("escape w", "Every suspect by"),
    }
    found = time_console(lambda: ReplayScreen(load_snapshot(session)), *steps.values())
    server.models = dict.fromkeys(names["suspects"], FakeModel("bases0", 0.2))
    write_case(
        case, build_fake_case(server, names["suspects"], names["bases"], methods=["inheritance"])
    )
    times["verdicts", "Python"] = time_call(api.run, case)
    return times | {(name, "console"): t for name, t in zip(steps, found, strict=True)}


def measure_scaling():
    columns = {}
    for grown in ("usual", *DEFAULT_SIZES):
        size = {name: count * (10 if name == grown else 1) for name, count in DEFAULT_SIZES.items()}
        with tempfile.TemporaryDirectory() as folder, closing(MockServer()) as server:
            os.environ["VOIRDIRE_HOME"] = folder
            columns[grown] = measure_size(server, Path(folder), size)
    print(f"Seconds at {DEFAULT_SIZES}, then with ten times the:")
    print(f"{'':22}", *(f"{name:>9}" for name in columns))
    for row in sorted(columns["usual"]):
        print(f"{', '.join(row):22}", *(f"{times[row]:9.2f}" for times in columns.values()))


if __name__ == "__main__":
    measure_scaling()

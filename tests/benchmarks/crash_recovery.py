"""17 kills in each of six stages: python tests/benchmarks/crash_recovery.py."""

import tempfile
from contextlib import closing
from pathlib import Path

import crash_injection
from mock_server import MockServer
from study_builders import build_models

KILLS_PER_STAGE = 17

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, closing(MockServer()) as server:
        models = build_models(Path(root))
        for name in crash_injection.STAGES:
            (folder := Path(root) / name).mkdir()
            crash_injection.assert_recovers_from_kills(
                crash_injection.Stage(name, folder, server, models), KILLS_PER_STAGE
            )
            print(f"{name}: {KILLS_PER_STAGE} kills changed nothing", flush=True)

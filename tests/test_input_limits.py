"""Each file reader refuses input past its limits."""

import os
import resource

import pytest
from subprocess_helpers import run_in_subprocess

from voirdire.engine.readers.files import MAX_FILE_BYTES

READER_COMMANDS = {
    "case.toml": "run {}",
    "study.toml": "study {}",
    "queries.json": "run --base {base} --suspect {base} --queries {}",
    "log.jsonl": "run --transcript {}",
    "truth.json": "evaluate practice --truth {}",
    "rationales.jsonl": "study --data {}",
    "from.session": "export {}",
}


@pytest.mark.parametrize("name", READER_COMMANDS)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory(cli, tmp_path, server, name):
    arguments = (
        READER_COMMANDS[name].format(path := tmp_path / name, base=server.format_address()).split()
    )
    path.write_text("a = " * name.endswith("toml") + "[" * 100_000)
    deep = cli(*arguments)
    assert (deep.status, "nested too deeply" in deep.err) == (2, True)
    os.truncate(path, 100 * MAX_FILE_BYTES)
    large = run_in_subprocess(*arguments, resource_limit=(resource.RLIMIT_DATA, 2**30))
    assert (large.returncode, "over the limit" in large.stderr) == (2, True)

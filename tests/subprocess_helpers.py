"""Run the command line in a process of its own."""

import resource
import subprocess
import sys

SCRIPT = "import sys; from voirdire.tui.cli.commands import run_cli; {}; sys.exit(run_cli())"


def run_in_subprocess(*arguments, setup_code="pass", resource_limit=None):
    line = [sys.executable, "-B", "-P", "-c", SCRIPT.format(setup_code), *map(str, arguments)]
    capped = resource_limit and (
        lambda: resource.setrlimit(resource_limit[0], (resource_limit[1], resource_limit[1]))
    )
    return subprocess.run(line, capture_output=True, text=True, preexec_fn=capped, timeout=300)

"""Where the `voirdire` program starts."""

import os
import signal
import sys
from contextlib import suppress

lazy from voirdire.tui.cli.commands import run_cli
lazy from voirdire.tui.cli.output import discard_stderr


def install_interrupt_handler() -> None:
    """Ctrl-C ends the process at once, wherever it lands: all that is stored survives a kill."""

    def handle_interrupt(*_: object) -> None:
        with suppress(OSError):
            os.write(2, b"voirdire: stopped. Every answer and finished cell is stored.\n")
        os._exit(1)

    signal.signal(signal.SIGINT, handle_interrupt)


def main() -> int:
    if sys.stderr is None:  # or the next file that is opened would become descriptor 2
        discard_stderr()
    install_interrupt_handler()
    if (status := run_cli()) and sys.stdout:
        # Output that could not be written would be tried again at exit, with a traceback.
        with suppress(OSError):
            sys.stdout.close()
    return status

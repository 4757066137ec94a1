"""The console's end of the worker process."""

import contextlib
import subprocess
import sys
import threading

from textual.message import Message
from textual.message_pump import MessagePump

from voirdire.engine.core.serialization import decode_json, encode_json
from voirdire.tui.worker import messages


class WorkerReplied(Message):
    def __init__(self, link: WorkerClient, reply: messages.Reply) -> None:
        super().__init__()
        self.worker_client, self.reply = link, reply


class WorkerExited(Message):
    def __init__(self, link: WorkerClient) -> None:
        super().__init__()
        self.worker_client = link


class WorkerClient:
    """Starts a worker, and posts its replies to `listener`."""

    def __init__(self, listener: MessagePump) -> None:
        self.command_count = 0
        self._process = subprocess.Popen(
            # -P: no file in the current folder may stand in for a module.
            [sys.executable, "-P", "-m", "voirdire.tui.worker.process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        threading.Thread(target=self._read_replies, args=[listener], daemon=True).start()

    def send_command(self, order: messages.Command) -> None:
        assert self._process.stdin
        self.command_count += 1
        # If the worker is dead, the listener is about to hear of it.
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(encode_json(order).encode() + b"\n")
            self._process.stdin.flush()

    def kill(self) -> None:
        self._process.kill()

    def _read_replies(self, listener: MessagePump) -> None:
        assert self._process.stdout
        with contextlib.suppress(OSError, RuntimeError), self._process:
            for line in self._process.stdout:
                if line.endswith(b"\n"):
                    listener.post_message(WorkerReplied(self, decode_json(line, messages.Reply)))
        with contextlib.suppress(RuntimeError):
            listener.post_message(WorkerExited(self))

"""The input line, with a history and a way out to the operator's editor."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import ClassVar

from textual.app import SuspendNotSupported
from textual.binding import BindingType
from textual.widgets import Input

from voirdire.engine.core.sanitization import escape_control_characters, replace_surrogates
from voirdire.tui.console.screens.dialogs import bind_key


class QueryLine(Input):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("up", "recall(1)", "history", "Recall an earlier query", id="recall(1)"),
        bind_key(
            "down", "recall(-1)", "later", "Recall a later query", show=False, id="recall(-1)"
        ),
        bind_key(
            "ctrl+g",
            "edit",
            "editor",
            "Write the query in $EDITOR, and send it on saving",
            id="edit",
        ),
    ]

    def __init__(self, history: list[str]) -> None:
        super().__init__(placeholder="i to type a query · ctrl+t one/all", id="query", compact=True)
        self._history, self._history_offset = history, 0

    def pop_query(self, text: str) -> str:
        """Clear the line, and give its query: a recalled one may have hidden line breaks."""
        recalled = self._history[-self._history_offset] if self._history_offset else ""
        query = recalled if text == escape_control_characters(recalled) else text
        self._history.append(query)
        self._history_offset, self.value = 0, ""
        return query

    def action_recall(self, by: int) -> None:
        self._history_offset = max(0, min(self._history_offset + by, len(self._history)))
        self.value = (
            escape_control_characters(self._history[-self._history_offset])
            if self._history_offset
            else ""
        )
        self.action_end()

    def action_edit(self) -> None:
        if not (editor := os.environ.get("VISUAL") or os.environ.get("EDITOR")):
            return self.notify("Set EDITOR to the command that opens your editor.")
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "query.txt").write_text(replace_surrogates(self.value), "utf-8")
            saved = path.stat().st_mtime_ns
            try:
                command = [*shlex.split(editor), str(path)]
                with self.app.suspend():
                    # Through the shell, so that a missing editor cannot leave the screen suspended.
                    failed = subprocess.run(shlex.join(command), shell=True).returncode
                text = path.read_text("utf-8").removesuffix("\n")
            except (OSError, ValueError, SuspendNotSupported) as error:
                return self.notify(escape_control_characters(f"Cannot edit: {error}"), markup=False)
            if failed or path.stat().st_mtime_ns == saved:
                return self.notify("The editor saved nothing, so nothing was sent.")
        self.post_message(self.Submitted(self, text))

"""Small modal screens."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Static

from voirdire.engine.core.events import MethodInfo
from voirdire.engine.core.sanitization import escape_control_characters

# Help lists each action under what it is for.
HELP_SECTIONS = {
    "Ask": "auto stop type target batch confirm practice",
    "Set up a case": "new edit endpoint open",
    "Watch a replay": "replay watch file play step speed seek jump verdict continue fork rescore",
    "Look closer": "explain compare heat_map reveal evaluate search drift studies",
    "Keep and share": "export copy pin rename annotate delete",
    "Move about": "pane zoom home leave help quit",
}
DEFAULT_HELP_SECTION = "On this screen"


def bind_key(
    keys: str, action: str, label: str, meaning: str, *, id: str, show: bool = True
) -> Binding:
    """`id` names the binding in users' keys.toml, so it must not change with `action`."""
    return Binding(keys, action, label, show=show, tooltip=meaning, id=id)


class Dialog[Result](ModalScreen[Result | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "close", "close", id="close")]

    def build_frame(self, title: str) -> VerticalScroll:
        frame = VerticalScroll()
        frame.border_title, frame.border_subtitle = (
            Content(escape_control_characters(title)),
            "esc closes",
        )
        return frame

    def action_close(self, result: Result | None = None) -> None:
        if self.is_active:  # a key pressed twice must not close the screen beneath
            self.dismiss(result)


class ConfirmDialog(Dialog[bool]):
    def __init__(
        self, title: str, lines: Sequence[str], yes: str, focus_confirm: bool = True
    ) -> None:
        super().__init__()
        self._focus_confirm = focus_confirm
        self._title, self._lines, self._confirm_label = title, lines, yes

    def compose(self) -> ComposeResult:
        with self.build_frame(self._title):
            yield Static(Content("\n".join(map(escape_control_characters, self._lines))))
            with Horizontal(classes="buttons"):
                yield Button("Cancel", compact=True)
                yield Button(self._confirm_label, "primary", id="yes", compact=True)

    def on_mount(self) -> None:
        self.query(Button)[self._focus_confirm].focus(scroll_visible=False)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.action_close(event.button.id == "yes")


class InputDialog(Dialog[str]):
    AUTO_FOCUS = "Input"

    def __init__(self, title: str, meaning: str, value: str = "") -> None:
        super().__init__()
        self._title, self._description, self._initial_value = title, meaning, value

    def compose(self) -> ComposeResult:
        with self.build_frame(self._title):
            yield Static(Content(self._description))
            with Horizontal(classes="buttons"):
                yield Input(escape_control_characters(self._initial_value), compact=True)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self.action_close(event.value.strip())


def parse_path_input(text: str) -> Path:
    """Terminals put quotes around a path that is dragged in."""
    return Path(os.path.expanduser(text.strip("'\"")))  # noqa: PTH111 (Path's own can raise)


class HelpDialog(Dialog[None]):
    def __init__(self, bindings: Sequence[Binding], columns: Sequence[MethodInfo]) -> None:
        super().__init__()
        self._bindings_by_action = {
            binding.action: binding for binding in reversed(bindings) if binding.tooltip
        }
        self._method_infos = columns

    def compose(self) -> ComposeResult:
        groups: dict[str, list[tuple[str, str]]] = {
            task: [] for task in (*HELP_SECTIONS, DEFAULT_HELP_SECTION)
        }
        for binding in reversed(self._bindings_by_action.values()):
            action = binding.action.partition("(")[0]
            task = next(
                (task for task, own in HELP_SECTIONS.items() if action in own.split()),
                DEFAULT_HELP_SECTION,
            )
            groups[task].append((self.app.get_key_display(binding), binding.tooltip))
        groups["What the scores mean"] = [
            (c.method, c.unavailable_reason or c.description)
            for c in self._method_infos
            if c.description
        ]
        table = Table.grid(padding=(0, 2))
        for task, rows in groups.items():
            for n, (name, meaning) in enumerate(rows):
                if not n:
                    table.add_row("", Text("\n" * bool(table.row_count) + task, "bold dim"))
                table.add_row(
                    Text(escape_control_characters(name), "bold", justify="right"),
                    Text(escape_control_characters(meaning)),
                )
        with self.build_frame("Help"):
            yield Static(table)

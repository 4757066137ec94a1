"""A form for the bases and methods by which a session is scored again."""

from collections.abc import Callable
from typing import Any

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Button, Input, Label, Static

from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.tui.console.screens.dialogs import Dialog

FIELD_PLACEHOLDERS = {
    "bases": "ids, folders or addresses, with commas",
    "methods": "default: all of them",
}


class RescoreForm[Result](Dialog[Result]):
    """`build` gets the settings that were filled in, and raises if they will not do."""

    AUTO_FOCUS = "Input"

    def __init__(
        self, title: str, fields: dict[str, str], build: Callable[[dict[str, Any]], Result]
    ) -> None:
        super().__init__()
        self._title, self._fields, self._build_result = title, fields, build

    def compose(self) -> ComposeResult:
        with self.build_frame(self._title):
            for field, value in self._fields.items():
                with Horizontal(classes="field"):
                    yield Label(field.capitalize())
                    yield Input(
                        escape_control_characters(value),
                        FIELD_PLACEHOLDERS[field],
                        id=field,
                        compact=True,
                    )
            yield Static(id="result")
            with Horizontal(classes="buttons"):
                yield Button("Open", "primary", compact=True)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self.focus_next()

    def on_button_pressed(self) -> None:
        settings: dict[str, Any] = {}
        for field in self._fields:
            value = self.query_one(f"#{field}", Input).value.strip()
            if value:
                settings[field] = [item.strip() for item in value.split(",") if item.strip()]
        try:
            self.action_close(self._build_result(settings))
        except (VoirdireError, OSError) as error:
            self.query_one("#result", Static).update(
                Content.styled(escape_control_characters(str(error)), "$text-error")
            )

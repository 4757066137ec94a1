"""Build a case or edit its file, check what it could show, and save or open it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Grid, Horizontal
from textual.content import Content
from textual.widgets import Button, Checkbox, Input, Label, Static

from voirdire.engine.case.case_file_editor import CaseDraft, Settings
from voirdire.engine.case.loader import LoadedCase
from voirdire.engine.case.schema import ROLES
from voirdire.engine.core.errors import VoirdireError, describe_error
from voirdire.engine.core.events import Progress
from voirdire.engine.core.registry import EVIDENCE_TYPES, METHODS
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.tui.console.screens.dialogs import (
    ConfirmDialog,
    Dialog,
    InputDialog,
    bind_key,
    parse_path_input,
)
from voirdire.tui.console.screens.model_picker import ModelPicker
from voirdire.tui.console.worker_client import WorkerClient, WorkerReplied
from voirdire.tui.worker import messages

FIELD_PLACEHOLDERS = {
    "title": "optional",
    "bases": "ids, folders or addresses, with commas; ctrl+o picks one",
    "suspects": "the same; or leave empty, and add an endpoint with n",
    "fillers": "optional: beside the default ones",
    "budget": "most queries to each suspect",
}


class CaseEditor(Dialog[LoadedCase]):
    AUTO_FOCUS = "#bases"
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("ctrl+o", "pick", "pick", "Pick a model for this line", id="pick"),
        bind_key("ctrl+s", "save", "save", "Save the case as TOML", id="save"),
    ]

    def __init__(self, draft: CaseDraft) -> None:
        super().__init__()
        self._draft = draft
        self._worker_client: WorkerClient | None = None
        self._methods = list(
            dict.fromkeys([*EVIDENCE_TYPES, *METHODS, *draft.form_settings["methods"]])
        )

    def compose(self) -> ComposeResult:
        shown = self._draft.form_settings
        with self.build_frame(self._draft.path.name if self._draft.path else "A new case"):
            for field, hint in FIELD_PLACEHOLDERS.items():
                with Horizontal(classes="field"):
                    yield Label(field.capitalize())
                    yield Input(
                        _format_field_value(shown[field]),
                        hint,
                        id=field,
                        compact=True,
                        select_on_focus=False,
                    )
            with Horizontal(classes="field"):
                yield Label("Methods")
                with Grid(id="methods"):
                    for name in self._methods:
                        yield Checkbox(
                            Content(escape_control_characters(name)),
                            name in shown["methods"],
                            compact=True,
                        )
            yield Static(id="result")
            with Horizontal(classes="buttons"):
                yield Button("Check", id="check", compact=True)
                yield Button("Save", id="save", compact=True)
                yield Button("Open", "primary", id="open", compact=True)

    def on_unmount(self) -> None:
        if self._worker_client:
            self._worker_client.kill()

    @on(Input.Changed)
    @on(Checkbox.Changed)
    def _validate_form(self) -> None:
        if not self._read_form()["bases"]:
            advice = "Name the model that you own, or only a suspect to be offered a lineup."
            return self._show_message(f"The lineup is empty. {advice}", "dim")
        with self._catch_input_errors():
            case = self._draft.validate_case(self._read_form())
            counts = ", ".join(f"{role}: {len(case.get_entries(role))}" for role in ROLES)
            self._show_message(
                f"{counts.capitalize()}. Check says what this could show, and its cost.", "dim"
            )

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self.focus_next()

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if event.button.id == "save":
            return self.action_save()
        with self._catch_input_errors():
            opened = self._draft.load_edited_case(self._read_form())
            if event.button.id == "open":
                return super().action_close(opened)
            self.on_unmount()
            self._worker_client = WorkerClient(self)
            self._worker_client.send_command(
                messages.CheckCaseCommand(opened.case, opened.credentials)
            )
            self._show_message("Checking…")

    def on_worker_replied(self, message: WorkerReplied) -> None:
        match message.reply if message.worker_client is self._worker_client else None:
            case messages.CostEstimateReply(lines=lines):
                self._show_message("\n".join(map(escape_control_characters, lines)))
            case messages.ErrorReply(problem):
                self._show_message(escape_control_characters(problem), "$text-error")
            case Progress(task):
                self._show_message(escape_control_characters(task))

    def action_pick(self) -> None:
        role = self.focused.id if self.focused and self.focused.id in ROLES else "bases"
        line = self.query_one(f"#{role}", Input)

        def append_model(model: str | None) -> None:
            line.value = ", ".join(filter(None, (line.value.strip(", "), model)))
            line.focus().action_end()

        self.app.push_screen(ModelPicker(), append_model)

    def action_save(self) -> None:
        def save_case(name: str | None) -> None:
            with self._catch_input_errors():
                if name:
                    self._draft.save(self._read_form(), path := parse_path_input(name))
                    self._reload_draft(path)
                    self._show_message(
                        escape_control_characters(f"Saved. To run it: voirdire run {name}"),
                        "$text-success",
                    )

        self.app.push_screen(
            InputDialog("Save the case", "As:", str(self._draft.path or "case.toml")), save_case
        )

    def _reload_draft(self, path: Path) -> None:
        """Show the file as it was saved, which may give it a title or rename a model."""
        self._draft = CaseDraft(path)
        with self.prevent(Input.Changed):
            for field in FIELD_PLACEHOLDERS:
                self.query_one(f"#{field}", Input).value = _format_field_value(
                    self._draft.form_settings[field]
                )

    def action_close(self, result: LoadedCase | None = None) -> None:
        if self._read_form() == self._draft.form_settings:
            return super().action_close()
        dialog = ConfirmDialog(
            "Leave this case?", ["Your changes are not saved."], "Discard", focus_confirm=False
        )
        self.app.push_screen(dialog, self._discard_changes)

    def _discard_changes(self, is_confirmed: bool | None) -> None:
        if is_confirmed:
            self.call_next(super().action_close)

    def _read_form(self) -> Settings:
        shown, typed = self._draft.form_settings, dict(self._draft.form_settings)
        for field in FIELD_PLACEHOLDERS:
            value = self.query_one(f"#{field}", Input).value.strip()
            if value == _format_field_value(shown[field]):
                continue  # a name in the file may hold a comma
            if field in ROLES:
                typed[field] = [item.strip() for item in value.split(",") if item.strip()]
            elif field == "budget" and value.isdecimal() and len(value) < 10:
                typed[field] = int(value)
            elif value or field == "title":
                typed[field] = value
        ticked = [
            m for m, box in zip(self._methods, self.query(Checkbox), strict=True) if box.value
        ]
        return typed if set(ticked) == set(shown["methods"]) else typed | {"methods": ticked}

    @contextmanager
    def _catch_input_errors(self) -> Iterator[None]:
        try:
            yield
        except (VoirdireError, OSError, ValueError, RuntimeError) as error:
            self._show_message(escape_control_characters(describe_error(error)), "$text-error")

    def _show_message(self, text: str, style: str = "") -> None:
        self.query_one("#result", Static).update(Content.styled(text, style))


def _format_field_value(value: object) -> str:
    return escape_control_characters(", ".join(value) if isinstance(value, list) else str(value))

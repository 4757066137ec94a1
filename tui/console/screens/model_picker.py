"""Pick a model from an endpoint's own list, this machine's cache or the catalogue."""

from pathlib import Path
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Input, OptionList
lazy from huggingface_hub.constants import HF_HUB_CACHE

from voirdire.engine.case.credentials import redact_case
from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.models.catalogue.entries import list_catalogue_entries
from voirdire.tui.console.screens.dialogs import Dialog
from voirdire.tui.console.worker_client import WorkerClient, WorkerReplied
from voirdire.tui.formatting import format_parameter_count
from voirdire.tui.worker import messages


class ModelPicker(Dialog[str]):
    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("down", "down", show=False, priority=True)]

    def __init__(self) -> None:
        super().__init__()
        folders = Path(HF_HUB_CACHE).glob("models--*/snapshots/*/model*.safetensors")
        cached = {
            path.parents[2].name.removeprefix("models--").replace("--", "/") for path in folders
        }
        notes = dict.fromkeys(sorted(cached), "on this machine")
        for known in list_catalogue_entries():
            gated, here = (
                ", gated" * known.family.is_gated,
                ", on this machine" * (known.id in cached),
            )
            notes[known.id] = (
                f"{known.family.name}, "
                f"{format_parameter_count(known.parameter_count)}{here or gated}"
            )
        self._model_descriptions, self._listed_models = notes, list[str]()
        self._worker_client: WorkerClient | None = None

    def compose(self) -> ComposeResult:
        with self.build_frame("Pick a model"):
            yield Input(placeholder="Search, or type an address and press enter", compact=True)
            yield OptionList(compact=True)

    def on_mount(self) -> None:
        self._show_models(self._model_descriptions)

    def on_unmount(self) -> None:
        if self._worker_client:
            self._worker_client.kill()

    def action_down(self) -> None:
        listing = self.query_one(OptionList)
        listing.action_cursor_down() if listing.has_focus else listing.focus()

    @on(Input.Changed)
    def _filter_models(self, event: Input.Changed) -> None:
        event.stop()
        words = event.value.lower().split()
        self._show_models(
            {
                m: n
                for m, n in self._model_descriptions.items()
                if all(w in f"{m} {n}".lower() for w in words)
            }
        )

    @on(Input.Submitted)
    def _submit_input(self, event: Input.Submitted) -> None:
        event.stop()
        if self._listed_models or not event.value.lower().startswith("http"):
            return self.action_close(
                self._listed_models[0] if self._listed_models else event.value.strip()
            )
        try:
            case, access = redact_case(Case(suspects=(ModelConfig(event.value.strip()),)))
        except VoirdireError as error:
            return self.notify(
                escape_control_characters(str(error)), severity="error", markup=False
            )
        self.on_unmount()
        self._worker_client = WorkerClient(self)
        self._worker_client.send_command(messages.ListModelsCommand(case.suspects[0], access))

    def on_worker_replied(self, message: WorkerReplied) -> None:
        message.stop()
        url = self.query_one(Input).value.strip()
        match message.reply if message.worker_client is self._worker_client else None:
            case messages.ModelListReply(names):
                self._show_models(
                    {f"auto:{name}@{url}": "" for name in names} or {url: "lists no model"}
                )
            case messages.ErrorReply(problem):
                self.notify(escape_control_characters(problem), severity="error", markup=False)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        event.stop()
        self.action_close(self._listed_models[event.option_index])

    def _show_models(self, notes: dict[str, str]) -> None:
        self._listed_models, listing = list(notes), self.query_one(OptionList)
        listing.set_options(
            Content.assemble(escape_control_characters(m), (f"  {n}", "dim"))
            for m, n in notes.items()
        )
        listing.highlighted = 0 if notes else None

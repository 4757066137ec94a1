"""Choose a lineup among the releases that have the suspect's tokenizer."""

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Button, SelectionList, Static

from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.sessions.services.candidate_discovery import CandidateSuggestions
from voirdire.tui.console.screens.dialogs import Dialog
from voirdire.tui.formatting import format_parameter_count


class CandidatePicker(Dialog[list[str]]):
    AUTO_FOCUS = "Button"

    def __init__(self, offer: CandidateSuggestions, findings: list[str]) -> None:
        super().__init__()
        self._candidates, self._summary_lines = offer.candidates, findings

    def compose(self) -> ComposeResult:
        width = max(len(release.model) for release in self._candidates)
        rows = (
            (
                Content.assemble(
                    escape_control_characters(r.model).ljust(width),
                    (
                        f" {format_parameter_count(r.parameter_count):>6}  {r.cost_description}",
                        "dim",
                    ),
                ),
                r.model,
                r.is_preselected,
            )
            for r in self._candidates
        )
        with self.build_frame("Choose the lineup"):
            yield Static(Content("\n".join(self._summary_lines)))
            yield SelectionList[str](*rows, compact=True)
            with Horizontal(classes="buttons"):
                yield Button("Use these", "primary", compact=True)

    def on_button_pressed(self) -> None:
        ticked = self.query_one(SelectionList).selected
        if not ticked:
            return self.notify("Tick at least one: tab to the list, and press space.")
        self.action_close([r.model for r in self._candidates if r.model in ticked])

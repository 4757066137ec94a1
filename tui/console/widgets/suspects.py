"""The list of suspects, each with its verdict so far."""

from textual.content import Content
from textual.widgets import OptionList

from voirdire.engine.analysis.state import CaseState, SuspectState
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.tui.console.display_names import shorten_model_names
from voirdire.tui.console.theme import VERDICT_STYLES
from voirdire.tui.formatting import truncate_text


class SuspectList(OptionList):
    ALLOW_MAXIMIZE = True
    BORDER_TITLE = "1 Suspects"

    def show_suspects(self, state: CaseState, selected: str, reveal: bool) -> None:
        names = [shorten_model_names(state.case, name) for name in state.suspect_states]
        width = min(max(map(len, names), default=0), max(8, self.size.width // 2))
        rows = [
            Content.assemble(
                "▸" if entry.label == selected else " ",
                truncate_text(name, width).ljust(width + 1),
                _format_outcome(state, state.suspect_states[entry.label]),
                (
                    f"\n  is: {escape_control_characters(entry.parent)}"
                    if reveal and entry.parent
                    else "",
                    "italic",
                ),
            )
            for entry, name in zip(state.case.suspects, names, strict=True)
        ]
        with self.prevent(OptionList.OptionHighlighted):
            if [option.prompt for option in self.options] != rows:
                self.set_options(rows)
            self.highlighted = list(state.suspect_states).index(selected) if rows else None


def _format_outcome(state: CaseState, dossier: SuspectState) -> tuple[str, str]:
    verdict = dossier.verdict
    if verdict.outcome != "inconclusive":
        return shorten_model_names(state.case, verdict.base or "none"), VERDICT_STYLES[
            verdict.outcome
        ]
    if dossier.last_error:
        return "failed", "$text-error"
    return "?" if verdict.is_final else "…" if dossier.sent_queries else "", "dim"

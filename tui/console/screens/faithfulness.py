"""Which explainer to believe: each one's faithfulness on this session's classifier."""

from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.widgets import Static

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.explain.faithfulness_summary import FaithfulnessSummary
from voirdire.engine.records import build_plot_line
from voirdire.tui.console.screens.base_screen import BaseScreen
from voirdire.tui.console.screens.dialogs import bind_key
from voirdire.tui.console.widgets.key_bar import KeyBar
from voirdire.tui.console.widgets.plot import Plot, render_plot_legend

REDRAW_SECONDS = 0.3


class FaithfulnessScreen(BaseScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("escape", "leave", "back", "Go back, and stop computing", id="leave"),
    ]

    def __init__(
        self, state: Callable[[], CaseState], method: str, live: bool, status: Callable[[], Content]
    ) -> None:
        super().__init__()
        self._get_state, self._method, self._is_live, self._get_status = state, method, live, status
        self._render_key: object = False

    def compose(self) -> ComposeResult:
        yield Static(id="key")
        yield Plot("computing…" if self._is_live else "not stored: go live to compute it")
        yield Static(id="notes")
        yield Static(id="status")
        yield KeyBar()

    def on_mount(self) -> None:
        self.set_interval(REDRAW_SECONDS, self._redraw)
        self._redraw()

    def _redraw(self) -> None:
        audited = self._get_state().faithfulness_events.get(self._method)
        if (seen := (audited and len(audited.trials), self._get_status())) == self._render_key:
            return
        self._render_key, title = (
            seen,
            f"{self._method}: F1 as each explainer's top words are masked",
        )
        self.query_one("#status", Static).update(self._get_status())
        if not audited:
            return self.query_one(Plot).show_lines(title, "", [])
        audit = FaithfulnessSummary(audited.trials)
        self.query_one(Plot).show_lines(
            title, "0 to 100% masked", map(build_plot_line, audit.curves.values())
        )
        areas = (f"{name} {area}" for name, area in audit.areas.items())
        self.query_one("#key", Static).update(render_plot_legend("Area, lower is better:", areas))
        self.query_one("#notes", Static).update(Content(audit.conclusion))

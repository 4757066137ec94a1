"""Compare the methods on one suspect: how each moved, where they agree and where they do not."""

from collections.abc import Callable
from itertools import combinations
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Grid
from textual.content import Content
from textual.widgets import OptionList, Static

from voirdire.engine.analysis.method_comparison import (
    build_score_history,
    find_disagreements,
    group_by_prediction,
)
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.core.events import Exchange, MethodInfo
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.tui.console.display_names import shorten_model_names
from voirdire.tui.console.screens.base_screen import BaseScreen
from voirdire.tui.console.screens.dialogs import bind_key
from voirdire.tui.console.widgets.key_bar import KeyBar
from voirdire.tui.console.widgets.plot import Plot, render_plot_legend
from voirdire.tui.formatting import format_score

REDRAW_SECONDS = 0.3


class CompareScreen(BaseScreen[Exchange]):
    """Its result is the exchange to jump to."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key(
            "1",
            "toggle_method(0)",
            "to 9: focus, toggle",
            "Show method 1 alone, or toggle it",
            id="toggle_method(0)",
        ),
        *(
            bind_key(
                str(n),
                f"toggle_method({n - 1})",
                "",
                f"The same for method {n}",
                show=False,
                id=f"toggle_method({n - 1})",
            )
            for n in range(2, 10)
        ),
        bind_key("0", "all", "all", "Show every method", id="all"),
        bind_key("escape", "leave", "back", "Go back", id="leave"),
    ]

    def __init__(self, state: Callable[[], CaseState], suspect: str) -> None:
        super().__init__()
        self._get_state, self._suspect = state, suspect
        self._selected_indices: set[int] = set()
        self._listed_exchanges: list[Exchange] = []
        self._render_key: object = None

    def list_method_infos(self) -> tuple[MethodInfo, ...]:
        return self._get_state().method_infos

    def compose(self) -> ComposeResult:
        yield Static(id="key")
        yield Grid(*(Plot() for _ in self.list_method_infos()))
        yield Static(id="notes")
        yield OptionList(classes="pane")
        yield KeyBar()

    def on_mount(self) -> None:
        self.set_interval(REDRAW_SECONDS, self._redraw)
        self._redraw()

    def action_toggle_method(self, index: int) -> None:
        self._selected_indices ^= {index} if index < len(self.list_method_infos()) else set()
        self._redraw()

    def action_all(self) -> None:
        self._selected_indices = set()
        self._redraw()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.action_leave(self._listed_exchanges[event.option_index])

    def _redraw(self) -> None:
        state = self._get_state()
        dossier = state.suspect_states[self._suspect]
        seen = (
            set(self._selected_indices),
            [len(dossier.score_events[c.method]) for c in state.method_infos],
        )
        if len(self.query(Plot)) != len(state.method_infos):  # the lineup has since been prepared
            self.refresh(recompose=True)
            return
        if seen == self._render_key:
            return
        self._render_key = seen
        shown = [
            c
            for i, c in enumerate(state.method_infos)
            if i in self._selected_indices or not self._selected_indices
        ]
        for n, (plot, column) in enumerate(
            zip(self.query(Plot), state.method_infos, strict=True), 1
        ):
            plot.display, title = column in shown, f"{n} {column.method}"
            if found := build_score_history(dossier, column):
                lead = f"+{format_score(found.margin)} since query {found.stable_since}"
                weighed = dossier.evidence_events.get(column.method)
                leader = state.bases.index(dossier.verdict.ranking[0])
                bar = (
                    weighed.findings[leader].bar if weighed and not weighed.invalid_reason else None
                )
                title += f" · {shorten_model_names(state.case, found.predicted_base or 'none')}"
                plot.show_lines(title, lead, found.lines, f"query {len(dossier.exchanges)}", bar)
            else:
                plot.show_lines(title, "", [])
        self.query_one(Grid).styles.grid_size_columns = min(len(shown), 2 if len(shown) < 5 else 3)
        title, *bases = (
            shorten_model_names(state.case, name) for name in (self._suspect, *state.bases)
        )
        self.query_one("#key", Static).update(render_plot_legend(f"{title}:", bases))
        notes = [
            f"For {pick}: {', '.join(names)}."
            for pick, names in group_by_prediction(dossier, state.method_infos).items()
        ]
        notes = (
            [f"{c.method}: {c.unavailable_reason or c.description}" for c in shown]
            if len(shown) < 3
            else notes
        )
        self.query_one("#notes", Static).update(
            Content(shorten_model_names(state.case, " ".join(notes)))
        )
        self._list_disagreements(state, shown)

    def _list_disagreements(self, state: CaseState, shown: list[MethodInfo]) -> None:
        dossier, listing = state.suspect_states[self._suspect], self.query_one(OptionList)
        pairs = ((a, b, find_disagreements(dossier, a, b)) for a, b in combinations(shown, 2))
        self._listed_exchanges, listing.border_title = (
            [],
            "Disagreements: none between the methods shown",
        )
        listing.clear_options()
        if found := next((pair for pair in pairs if pair[2]), None):
            first, second, rows = found
            listing.border_title = Content(
                f"Where {first.method} and {second.method} differ most · enter jumps"
            )
            self._listed_exchanges = [exchange for exchange, _, _ in rows]
            listing.add_options(
                Content(
                    shorten_model_names(state.case, f"{state.bases[i]} or {state.bases[j]}: ")
                    + escape_control_characters(e.response.text[:200])
                )
                for e, i, j in rows
            )
            listing.highlighted = 0

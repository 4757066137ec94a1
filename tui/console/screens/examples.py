"""A study cell's examples, with the rationale underlined over each explainer's colours."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.explain.metrics import compute_trial_precision
from voirdire.engine.records import ExplainerTrial
from voirdire.engine.study.grid import Cell
from voirdire.tui.attribution_colours import render_attribution
from voirdire.tui.console.screens.base_screen import BaseScreen
from voirdire.tui.console.screens.dialogs import bind_key
from voirdire.tui.console.widgets.key_bar import KeyBar

PAGE_SIZE = 20


class ExamplesScreen(BaseScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("x", "explainer", "explainer", "Use the next explainer", id="explainer"),
        bind_key("s", "seed", "seed", "Go to the next seed", id="seed"),
        bind_key("comma", "page(-1)", "back", "The examples before", id="page(-1)"),
        bind_key("full_stop", "page(1)", "more", "The next examples", id="page(1)"),
        bind_key("escape", "leave", "back", "Go back", id="leave"),
    ]

    def __init__(self, seeds: Sequence[Cell], explainer: str) -> None:
        super().__init__()
        self._cells, self._page_start = list(seeds), 0
        self._explainers = sorted(seeds[0].trials[0].scores, key=explainer.__ne__)

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="pane"):
            yield Static(id="examples")
        yield Static(id="notes")
        yield KeyBar()

    def on_mount(self) -> None:
        self._redraw()

    def action_explainer(self) -> None:
        self._explainers.append(self._explainers.pop(0))
        self._redraw()

    def action_seed(self) -> None:
        self._cells.append(self._cells.pop(0))
        self._redraw()

    def action_page(self, by: int) -> None:
        if 0 <= self._page_start + by * PAGE_SIZE < len(self._cells[0].trials):
            self._page_start += by * PAGE_SIZE
            self.query_one(VerticalScroll).scroll_home(animate=False)
            self._redraw()

    def _redraw(self) -> None:
        cell, pane = self._cells[0], self.query_one(VerticalScroll)
        trials = cell.trials[self._page_start : self._page_start + PAGE_SIZE]
        title = f"{cell.task} · {cell.model} · size {cell.training_size} · seed {cell.seed}"
        pane.border_title = Content(escape_control_characters(f"{title} · {self._explainers[0]}"))
        last = self._page_start + len(trials)
        pane.border_subtitle = f"{self._page_start + 1} to {last} of {len(cell.trials)}"
        self.query_one("#examples", Static).update(
            Text("\n").join(map(self._render_example, trials))
        )
        key = (
            "Bold is for the prediction and italic against"
            if self.app.no_color
            else "Orange is for the prediction and blue against"
        )
        prompt = f" Prompt: {cell.prompt}" if cell.prompt else ""
        self.query_one("#notes", Static).update(
            Content(escape_control_characters(f"{key}; the rationale is underlined.{prompt}"))
        )

    def _render_example(self, trial: ExplainerTrial) -> Text:
        explainer, labels = self._explainers[0], self._cells[0].labels
        look = self.app.current_theme.dark, not self.app.no_color
        text = render_attribution(
            trial.build_attribution(explainer), *look, rationale=trial.rationale
        )
        right = trial.prediction == trial.label
        facts = labels[trial.label] + ("" if right else f", taken for {labels[trial.prediction]}")
        if (found := compute_trial_precision(trial, explainer)) is not None:
            facts += f" · precision {found:.2f}"
        return Text.assemble(
            (f"{'✓' if right else '✗'} {escape_control_characters(facts)}\n", "dim"), "  ", text
        )

"""Several figures on one scale, each with its interval."""

from collections.abc import Mapping

from textual.content import Content
from textual.widget import Widget

from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import ConfidenceInterval
from voirdire.tui.console.theme import get_series_colour

LABEL_WIDTH = 19


class IntervalPlot(Widget):
    def __init__(self) -> None:
        super().__init__(classes="pane")
        self._intervals: Mapping[str, ConfidenceInterval | None] = {}

    def show_intervals(self, title: str, figures: Mapping[str, ConfidenceInterval | None]) -> None:
        """The scale runs from 0 to 1."""
        self._intervals, self.border_title = figures, Content(escape_control_characters(title))
        self.styles.height = len(figures) + 2
        self.refresh()

    def render(self) -> Content:
        names = max(map(len, self._intervals), default=0) + 1
        width, rows = max(2, self.size.width - names - LABEL_WIDTH), []
        for n, (name, figure) in enumerate(self._intervals.items()):
            values = (figure.low, figure.value, figure.high) if figure else (-1, -1, -1)
            low, value, high = (round(share * (width - 1)) for share in values)
            gauge = (
                ("●" if at == value else "━", get_series_colour(n))
                if low <= at <= high
                else ("·", "dim")
                for at in range(width)
            )
            label = escape_control_characters(name).ljust(names), get_series_colour(n)
            rows.append(Content.assemble(label, *gauge, f" {figure or '-'}"))
        return Content("\n").join(rows)

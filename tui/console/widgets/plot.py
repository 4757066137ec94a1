"""Lines drawn in Braille dots."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from rich.text import Text
from textual.content import Content
from textual.widget import Widget

from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import PlotLine
from voirdire.tui.console.theme import get_series_colour
from voirdire.tui.formatting import format_score

BRAILLE_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
AXIS_WIDTH, ROWS_PER_TICK = 6, 3


class Plot(Widget):
    """Each line has its letter, so that it can be read without colour."""

    def __init__(self, empty: str = "no score") -> None:
        super().__init__(classes="pane")
        self._lines: Sequence[PlotLine] = ()
        self._empty_text, self._x_axis_label = empty, ""
        self._threshold: float | None = None

    def show_lines(
        self,
        title: str,
        subtitle: str,
        lines: Iterable[PlotLine],
        end: str = "",
        bar: float | None = None,
    ) -> None:
        """`end` labels the far end of the lower axis, and `bar` is a level to be drawn across."""
        self._lines, self._x_axis_label, self._threshold = list(lines), end, bar
        self.border_title, self.border_subtitle = (
            Content(escape_control_characters(t)) for t in (title, subtitle)
        )
        self.refresh()

    def render(self) -> Text:
        width, height = self.size.width - AXIS_WIDTH - 1, self.size.height
        axis = bool(self._x_axis_label) and height > 4
        height -= axis
        values = [value for line in self._lines for _, value in line]
        if not values or width < 2 or height < 1:
            return Text(self._empty_text, "dim")
        values += [] if self._threshold is None else [self._threshold]
        low, high = min(values), max(values)
        dots: dict[tuple[int, int], int] = {}
        cells, letters = {}, {}
        if self._threshold is not None:
            level = round((4 * height - 1) * (high - self._threshold) / (high - low or 1)) // 4
            cells = {(column, level): ("┄", "dim") for column in range(width)}
        for n, line in enumerate(self._lines):
            path = [
                ((2 * width - 1) * along, (4 * height - 1) * (high - value) / (high - low or 1))
                for along, value in line
            ]
            own = []
            for x, y in _interpolate_path(path):
                own.append(place := (x // 2, y // 4))
                dots[place] = dots.get(place, 0) | BRAILLE_BITS[y % 4][x % 2]
                cells[place] = chr(0x2800 + dots[place]), get_series_colour(n)
            # Where lines end together, a letter goes back along its own.
            free = [(place[0] + 1, place[1]), *own[-1 - len(own) * (n % 5 + 1) // 7 :: -1]]
            spot = next((spot for spot in free if spot not in letters), free[0])
            letters[spot] = _get_series_letter(n), f"bold {get_series_colour(n)}"
        cells |= letters
        text = Text(no_wrap=True)
        for row in range(height):
            tick = row == height - 1 or (row % ROWS_PER_TICK == 0 and row < height - 2) or not row
            value = high - (high - low) * row / max(1, height - 1)
            text.append(f"{format_score(value):>5}┤" if tick else "     │", "dim")
            for column in range(width + 1):
                text.append(*cells.get((column, row), (" ", "")))
            text.append("\n")
        return text.append(f"    0└{f' {self._x_axis_label}':─>{width}}┘" * axis, "dim")


def render_plot_legend(title: str, names: Iterable[str]) -> Text:
    """Which letter and colour stands for each name."""
    keys = (
        (f"  {_get_series_letter(n)}·{escape_control_characters(name)}", get_series_colour(n))
        for n, name in enumerate(names)
    )
    return Text.assemble((escape_control_characters(title), "bold"), *keys)


def _get_series_letter(line: int) -> str:
    return "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"[line % 52]


def _interpolate_path(path: list[tuple[float, float]]) -> list[tuple[int, int]]:
    dots = [(round(path[0][0]), round(path[0][1]))]
    for (x0, y0), (x1, y1) in pairwise(path):
        steps = int(max(abs(x1 - x0), abs(y1 - y0))) + 1
        parts = (n / steps for n in range(1, steps + 1))
        dots += [(round(x0 + (x1 - x0) * t), round(y0 + (y1 - y0) * t)) for t in parts]
    return dots

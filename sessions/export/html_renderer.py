"""Fill in the HTML pages. They run no script and fetch nothing."""

from collections.abc import Collection
from typing import Any

import jinja2

from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import Attribution, PlotLine, format_e_value

# After Okabe and Ito's, which stay apart under colour blindness. None is the colour of a match.
SERIES_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#7b61c9", "#e69f00", "#56b4e9", "#555555")
PLOT_WIDTH, PLOT_HEIGHT = 200, 90


def render_page(page: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: _escape_template_value(value) if isinstance(value, str) else value,
        trim_blocks=True,
    )
    environment.globals.update(
        colours=SERIES_COLOURS,
        build_polylines=_build_polylines,
        split_attribution=_split_attribution,
        format_e_value=format_e_value,
    )
    environment.filters["to_percent"] = lambda share: round(100 * min(1, max(0, share)), 1)
    return environment.get_template(page).render(**values)


def _escape_template_value(text: str) -> str:
    """Of the same type, so that what a macro has already escaped is not escaped again."""
    return type(text)(escape_control_characters(text, keep_newlines=True))


def _build_polylines(lines: Collection[PlotLine]) -> tuple[float, float, list[str]]:
    """The lowest and highest value, and each line's points. A lone point is drawn as a dot."""
    values = [value for line in lines for _, value in line]
    low, high = min(values), max(values)
    points = [
        " ".join(
            f"{PLOT_WIDTH * along:.1f},{PLOT_HEIGHT * (high - value) / (high - low or 1):.1f}"
            for along, value in line + line[-1:]
        )
        for line in lines
    ]
    return low, high, points


def _split_attribution(attribution: Attribution) -> list[tuple[str, float, float, int]]:
    """The whole text in runs: each with its score, that over the largest, and its token or -1."""
    text, peak, pieces, done = attribution.text, attribution.max_abs_score, [], 0
    for n, (start, end, score, _) in enumerate(attribution.tokens):
        pieces += [(text[done:start], 0.0, 0.0, -1), (text[start:end], score, score / peak, n)]
        done = end
    return [piece for piece in (*pieces, (text[done:], 0.0, 0.0, -1)) if piece[0]]

"""Shade an attribution: orange for, blue against, or bold and underline without colour."""

from collections.abc import Sequence

from rich.color import Color, blend_rgb
from rich.color_triplet import ColorTriplet
from rich.style import Style
from rich.text import Text

from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import Attribution

POSITIVE_COLOUR, NEGATIVE_COLOUR = ColorTriplet(230, 140, 20), ColorTriplet(50, 130, 220)
DARK_BACKGROUND, LIGHT_BACKGROUND = ColorTriplet(18, 18, 18), ColorTriplet(245, 245, 245)
MAX_BLEND = 0.75
EMPHASIS_THRESHOLD = 0.25
MAX_UNSCORED_CHARACTERS = 300


def get_score_style(strength: float, dark: bool, colour: bool) -> Style:
    """`strength` runs from -1 to 1."""
    if not colour:
        return Style(bold=strength > EMPHASIS_THRESHOLD, underline=strength < -EMPHASIS_THRESHOLD)
    paper, ink = (
        (DARK_BACKGROUND, LIGHT_BACKGROUND) if dark else (LIGHT_BACKGROUND, DARK_BACKGROUND)
    )
    tint = blend_rgb(
        paper, POSITIVE_COLOUR if strength > 0 else NEGATIVE_COLOUR, MAX_BLEND * abs(strength)
    )
    return Style(color=Color.from_triplet(ink), bgcolor=Color.from_triplet(tint))


def render_attribution(
    attribution: Attribution,
    dark: bool,
    colour: bool,
    cursor: int = -1,
    masked: int = 0,
    rationale: Sequence[bool] = (),
) -> Text:
    """The text as it was written, with its `masked` highest tokens struck out.

    A `rationale` takes the underline, so without colour italic is then against.
    """
    whole, covered, top = attribution.text, attribution.covered_length, attribution.max_abs_score
    text = Text(escape_control_characters(whole[: covered + MAX_UNSCORED_CHARACTERS]))
    gone = sorted(attribution.tokens, key=lambda token: -token[2])[:masked]
    for i, token in enumerate(attribution.tokens):
        marks = Style(reverse=i == cursor, strike=token in gone, dim=token in gone)
        style = get_score_style(token[2] / top, dark, colour)
        if rationale:
            marks += Style(underline=rationale[i], italic=style.underline)
        text.stylize(style + marks, *token[:2])
    if whole[covered:].strip():
        text.stylize("dim italic", covered)
        text.append(f"  [the last {len(whole) - covered:,} characters are not scored]", "dim")
    return text if whole else Text("(empty)", "dim italic")


def render_legend(attribution: Attribution, dark: bool, colour: bool) -> Text:
    top = attribution.max_abs_score
    steps = [(f" {n / 2 * top:+.2g} ", get_score_style(n / 2, dark, colour)) for n in range(-2, 3)]
    return Text.assemble(
        "against ", *steps, f" for {escape_control_characters(attribution.target)}"
    )

"""A few screens of the practice recording, cell by cell. UPDATE_SNAPSHOTS=1 writes them anew."""

import os
from pathlib import Path

import pytest
from pilot_helpers import get_screen_text, open_console

from voirdire.tui.console.theme import MATCH_COLOUR

SCREENS = {"match": "r G up up", "none": "r G", "suspects": "r G w", "attribution": "r V e"}


@pytest.mark.parametrize("size", [(80, 24), (150, 45)])
@pytest.mark.parametrize("screen", SCREENS)
async def test_a_screen_is_as_it_was(screen, size):
    path = Path(__file__).parent / f"snapshots/{screen}-{size[0]}x{size[1]}.txt"
    async with open_console(size=size) as pilot:
        await pilot.press(*SCREENS[screen].split())
        if os.environ.get("UPDATE_SNAPSHOTS"):
            await pilot.pause(1)
            path.write_text(get_screen_text(pilot), "utf-8")
        for _ in range(50):
            if get_screen_text(pilot) != path.read_text("utf-8"):
                await pilot.pause(0.1)
        assert get_screen_text(pilot) == path.read_text("utf-8")


@pytest.mark.parametrize("theme", ["textual-dark", "textual-light"])
async def test_the_match_colour_is_on_the_card_only_for_a_match(theme):
    def list_colours():
        card = pilot.app.screen.query_one("VerdictCard")
        styles = (
            part.style for line in card.render_lines(card.region.reset_offset) for part in line
        )
        return {style.color.triplet.hex for style in styles if style and style.color}

    async with open_console() as pilot:
        pilot.app.theme = theme
        await pilot.press("r", "G")
        await pilot.pause()
        assert MATCH_COLOUR not in list_colours()
        await pilot.press("up")
        await pilot.pause()
        assert MATCH_COLOUR in list_colours()

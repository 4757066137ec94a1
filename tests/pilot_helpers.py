"""Drive the console by its keys, and read its screen."""

import asyncio
import time
from contextlib import asynccontextmanager

from case_builders import build_fake_case
from textual.widgets import Input

from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.schema import build_case
from voirdire.tui.console.app import Console
from voirdire.tui.console.screens.home import HomeScreen
from voirdire.tui.console.screens.live import LiveScreen


@asynccontextmanager
async def open_console(settings=None, size=(120, 36)):
    """On a case, or else at home."""
    app = Console(
        lambda: LiveScreen(build_case(settings), Credentials()) if settings else HomeScreen()
    )
    app.animation_level = "none"
    async with app.run_test(size=size, notifications=True, tooltips=True) as pilot:
        yield pilot


def get_screen_text(pilot):
    return "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())


async def wait_until(pilot, condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, get_screen_text(pilot)
        await asyncio.sleep(0.05)


async def wait_for_text(pilot, text):
    await wait_until(pilot, lambda: text in get_screen_text(pilot))


async def start_session(pilot, *keys):
    await pilot.press(*keys)
    await wait_for_text(pilot, "Before we begin")
    await pilot.press("enter")


async def submit_dialog(pilot, key, text):
    """Open a dialog, and fill in its line."""
    await pilot.press(key)
    pilot.app.screen.query_one(Input).value = str(text)
    await pilot.press("enter")


def build_passive_case(server, suspects=("acme",), **settings):
    return build_fake_case(
        server, suspects, **{"methods": ["bleu", "ter"], "budget": 30} | settings
    )

"""The console."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

from msgspec.structs import astuple
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from voirdire.tui.console import preferences
from voirdire.tui.console.screens.case import CaseScreen
from voirdire.tui.console.screens.home import HomeScreen
from voirdire.tui.console.screens.live import LiveScreen
lazy from voirdire.sessions.storage.session_store import store_events


class Console(App[None]):
    TITLE = "voirdire"
    CSS_PATH = "console.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+q", "quit", "quit", priority=True, id="quit", tooltip="Leave voirdire"),
    ]

    def __init__(self, first: Callable[[], Screen[None]]) -> None:
        super().__init__()
        self._create_first_screen, self._user_keymap = first, preferences.load_keymap()
        self.fatal_error: Exception | None = None
        if (theme := preferences.load_theme()) in self.available_themes:
            self.theme = theme

    def _handle_exception(self, error: Exception) -> None:
        """Keep `error` for the caller to report. Textual's traceback prints secrets in locals."""
        self.fatal_error = self.fatal_error or error
        super()._handle_exception(error)
        self._exit_renderables.clear()

    def get_default_screen(self) -> Screen[None]:
        return self._create_first_screen()

    def on_mount(self) -> None:
        self.set_keymap(self._user_keymap)
        self.theme_changed_signal.subscribe(self, lambda t: preferences.save_theme(t.name))

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        """The palette offers every action of the screen that it opens over."""
        actions = {b.action: (node, b) for node, b, on, _ in screen.active_bindings.values() if on}
        for node, binding in actions.values():
            if binding.id and binding.tooltip:
                hint = f"{self.get_key_display(binding)} · in keys.toml: {binding.id}"
                yield SystemCommand(
                    binding.tooltip, hint, partial(self.run_action, binding.action, node)
                )
        yield SystemCommand("Change the theme", "It is remembered", self.action_change_theme)
        yield SystemCommand(
            "Save a screenshot", "As SVG", lambda: self.set_timer(0.1, self.deliver_screenshot)
        )

    def _stop_workers(self) -> None:
        """A screen that is left behind must not go on spending queries, or hold its session."""
        for screen in self.screen_stack:
            if isinstance(screen, LiveScreen):
                screen.stop_worker()

    def on_case_screen_home_requested(self) -> None:
        self._stop_workers()
        if not any(isinstance(screen, HomeScreen) for screen in self.screen_stack):
            self.push_screen(HomeScreen())
        while not isinstance(self.screen, HomeScreen):
            self.pop_screen()

    def on_case_screen_live_requested(self, message: CaseScreen.LiveRequested) -> None:
        """Take up a stored session or, if the recording has no id, a new one with its events."""
        session, case, events = astuple(message.snapshot)[:3]
        with message.screen.catch_errors():
            session = session or (store_events(case, events) if events else "")
            self._stop_workers()
            self.push_screen(
                LiveScreen(case, message.credentials, session, events, message.auto_start)
            )

"""The line of keys at the foot of a screen."""

from typing import Any

from textual.screen import Screen
from textual.widgets import Footer


class KeyBar(Footer):
    """Textual's footer is rebuilt at every move of the focus, and never frees its old keys."""

    def __init__(self, show_palette: bool = False) -> None:
        super().__init__(compact=True, show_command_palette=show_palette)
        self._displayed_bindings: object = None

    def bindings_changed(self, screen: Screen[Any]) -> None:
        shown = [(a.binding, a.enabled) for a in screen.active_bindings.values() if a.binding.show]
        if shown != self._displayed_bindings and screen.app.app_focus:
            self._displayed_bindings = shown
            self.mutate_reactive(Footer.compact)  # drops the removed keys that still watch it
            super().bindings_changed(screen)

"""What every full screen shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from textual.binding import BindingType
from textual.reactive import Reactive
from textual.screen import Screen
from textual.widget import Widget

from voirdire.engine.core.errors import VoirdireError, describe_error
from voirdire.engine.core.events import MethodInfo
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.tui.console.screens.dialogs import HelpDialog, bind_key


class BaseScreen[Result](Screen[Result | None]):
    # Textual would repaint the whole screen at each move of the focus.
    focused: Reactive[Widget | None] = Reactive(None, repaint=False)
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("question_mark,f1", "help", "help", "Explain the keys and the scores", id="help"),
    ]

    def list_method_infos(self) -> tuple[MethodInfo, ...]:
        """The scores that help explains."""
        return ()

    def show_error(self, message: str) -> None:
        self.notify(escape_control_characters(message), severity="error", markup=False, timeout=20)

    @contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Show what the operator can mend, such as a bad path, and carry on."""
        try:
            yield
        except (VoirdireError, OSError, ValueError) as error:
            self.show_error(describe_error(error))

    def action_help(self) -> None:
        bindings = [active.binding for active in self.active_bindings.values()]
        self.app.push_screen(HelpDialog(bindings, self.list_method_infos()))

    def action_leave(self, result: Result | None = None) -> None:
        if len(self.app.screen_stack) == 1:
            self.app.exit()
        elif self.is_active:  # a key pressed twice must not close the screen beneath
            self.dismiss(result)

"""Replay: stored events fed to the same panes, with no model."""

from typing import Any, ClassVar

from msgspec import to_builtins
from textual.binding import BindingType
from textual.content import Content

from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.loader import load_case
from voirdire.engine.core.events import Event
from voirdire.engine.core.registry import METHODS
from voirdire.sessions.services.timeline import Timeline
from voirdire.sessions.services.transforms import build_rescore_session, fork_session
from voirdire.sessions.storage.session_file import PRACTICE_SESSION, SessionSnapshot
from voirdire.tui.console.screens.case import CaseScreen
from voirdire.tui.console.screens.dialogs import InputDialog, bind_key
from voirdire.tui.console.screens.rescore_form import RescoreForm

STEP_SECONDS = 0.5
SPEEDS = (0.5, 1, 2, 4, 8)


class ReplayScreen(CaseScreen):
    """It is `nested` when it replays the live screen beneath it."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("space", "play", "play", "Play or pause", id="play"),
        bind_key("comma", "step(-1)", "back", "Go back one answer", id="step(-1)"),
        bind_key("full_stop", "step(1)", "next", "Go on one answer", id="step(1)"),
        bind_key("minus", "speed(-1)", "slower", "Play more slowly", show=False, id="speed(-1)"),
        bind_key(
            "plus,equals_sign", "speed(1)", "faster", "Play faster", show=False, id="speed(1)"
        ),
        bind_key("g", "seek(0)", "start", "Jump to the start", show=False, id="seek(0)"),
        bind_key("G", "seek(-1)", "end", "Jump to the end", show=False, id="seek(-1)"),
        bind_key("j", "jump", "jump", "Jump to a query by its number", show=False, id="jump"),
        bind_key(
            "V", "verdict", "verdict", "Jump to the moment of the verdict", show=False, id="verdict"
        ),
        bind_key(
            "c", "continue", "continue", "Go on with this session, live", show=False, id="continue"
        ),
        bind_key(
            "f", "fork", "fork", "Go on from this step, in a new session", show=False, id="fork"
        ),
        bind_key(
            "R",
            "rescore",
            "rescore",
            "Score the responses by other methods or bases",
            show=False,
            id="rescore",
        ),
        bind_key("escape", "leave", "leave", "Leave the replay", id="leave"),
    ]

    def __init__(self, recording: SessionSnapshot, is_nested: bool = False) -> None:
        self._snapshot, self._timeline, self._is_nested = recording, Timeline(recording), is_nested
        super().__init__(self._timeline.get_state(0))
        self._step, self._last_step, self._speed_index = 0, len(self._timeline.event_offsets) - 1, 1
        self._is_playing = True
        if recording.is_imported:
            self.label = Content.styled(" IMPORTED ", "bold reverse $text-warning")

    def get_snapshot(self) -> SessionSnapshot:
        return self._snapshot

    def record_event(self, event: Event) -> None:
        self._snapshot.events.append(event)
        self._timeline = Timeline(self._snapshot)
        self.state = self._timeline.get_state(self._step)

    def on_mount(self) -> None:
        self._timer = self.set_interval(STEP_SECONDS, self._advance_playback)
        self._seek_step(0)

    def _advance_playback(self) -> None:
        if self._is_playing and self.is_active:
            self._seek_step(self._step + 1)

    def action_play(self) -> None:
        self._is_playing = not self._is_playing
        self._seek_step(0 if self._is_playing and self._step == self._last_step else self._step)

    def action_speed(self, by: int) -> None:
        self._speed_index = max(0, min(self._speed_index + by, len(SPEEDS) - 1))
        self._timer.stop()
        self._timer = self.set_interval(
            STEP_SECONDS / SPEEDS[self._speed_index], self._advance_playback
        )
        self._seek_step(self._step)

    def action_step(self, by: int) -> None:
        self._is_playing = False
        self._seek_step(self._step + by)

    def action_seek(self, step: int) -> None:
        self.action_step(step % (self._last_step + 1) - self._step)

    def action_jump(self) -> None:
        def jump_to_query(text: str | None) -> None:
            if text and text.isdecimal():
                self.action_seek(self._timeline.find_query_step(self.suspect, int(text[:9])))

        self.app.push_screen(
            InputDialog("Jump", "The query's number in the transcript:"), jump_to_query
        )

    def action_verdict(self) -> None:
        self.is_following = False
        self.action_seek(self._timeline.find_verdict_step(self.suspect))

    def action_continue(self) -> None:
        if self._is_nested:
            self.action_leave()
        elif self._snapshot.session_id == PRACTICE_SESSION:
            self.open_live_screen(fork_session(self._snapshot, len(self._snapshot.events)))
        else:
            self.open_live_screen(self._snapshot)

    def action_fork(self) -> None:
        self.open_live_screen(
            fork_session(self._snapshot, self._timeline.event_offsets[self._step])
        )

    def action_rescore(self) -> None:
        case = self._snapshot.case
        known = {base.label: to_builtins(base) for base in case.bases}

        def build_rescore(settings: dict[str, Any]) -> tuple[SessionSnapshot, Credentials]:
            settings["bases"] = [known.get(name, name) for name in settings.get("bases", [])]
            wanted, access, _ = load_case(**settings)
            return build_rescore_session(self._snapshot, wanted.bases, wanted.methods), access

        fields = {
            "bases": ", ".join(known),
            "methods": ", ".join(m for m in case.methods if m in METHODS),
        }
        form = RescoreForm("Rescore, with no new query to a suspect", fields, build_rescore)
        self.app.push_screen(
            form, lambda made: self.open_live_screen(made[0], made[1], True) if made else None
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action in ("continue", "fork", "rescore", "confirm") and self._snapshot.is_imported:
            return False
        return super().check_action(action, parameters)

    def _seek_step(self, step: int) -> None:
        self._step = max(0, min(step, self._last_step))
        self._is_playing &= self._step < self._last_step
        self.state = self._timeline.get_state(self._step)
        if self.is_following:
            self.suspect = self._timeline.suspects[self._step] or self.suspect
        mode = f"Playing ×{SPEEDS[self._speed_index]}" if self._is_playing else "Paused"
        place = f"{self._snapshot.session_id} · step {self._step} of {self._last_step}"
        origin = " · imported from a file, and not checked here" * self._snapshot.is_imported
        self.show_status(f"{mode} · {place}{origin}")
        self.redraw()

"""A recording's state at any step, quickly however long the recording is."""

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.core.events import Exchange, RequestFailedEvent, VerdictEvent
from voirdire.sessions.storage.session_file import SessionSnapshot

CHECKPOINT_INTERVAL = 2048


class Timeline:
    """Step 0 is before any answer. Each later step adds one answer, with its analyses."""

    def __init__(self, recording: SessionSnapshot) -> None:
        self._events = events = recording.events
        answers = [
            (index, event.suspect if isinstance(event, RequestFailedEvent) else event.model)
            for index, event in enumerate(events)
            if isinstance(event, RequestFailedEvent)
            or (isinstance(event, Exchange) and event.role != "base")
        ]
        self.event_offsets = [*(index for index, _ in answers), len(events)]
        self.suspects = ["", *(suspect for _, suspect in answers)]
        self._checkpoints, state = [], CaseState(recording.case)
        for start in range(0, len(events) + 1, CHECKPOINT_INTERVAL):
            self._checkpoints.append(state.copy())
            for event in events[start : start + CHECKPOINT_INTERVAL]:
                state.apply_event(event)
        self._final_state = state

    def get_state(self, step: int) -> CaseState:
        snapshot, extra = divmod(self.event_offsets[step], CHECKPOINT_INTERVAL)
        state = self._checkpoints[snapshot].copy()
        for event in self._events[self.event_offsets[step] - extra : self.event_offsets[step]]:
            state.apply_event(event)
        # An attribution is an analysis of its exchange, whenever it was asked for.
        state.attributions, state.faithfulness_events = (
            self._final_state.attributions,
            self._final_state.faithfulness_events,
        )
        state.pinned_requests = self._final_state.pinned_requests
        return state

    def find_query_step(self, suspect: str, position: int) -> int:
        """The step at which the suspect gave its answer at that place in the transcript."""
        answered = (
            step
            for step, name in enumerate(self.suspects)
            if name == suspect and isinstance(self._events[self.event_offsets[step - 1]], Exchange)
        )
        steps = list(answered) or [0]
        return steps[min(max(position, 1), len(steps)) - 1]

    def find_verdict_step(self, suspect: str) -> int:
        """The step at which the suspect's verdict settled, or else the last."""
        for index, event in enumerate(self._events):
            if (
                isinstance(event, VerdictEvent)
                and event.suspect == suspect
                and event.verdict.is_final
            ):
                return next(step for step, stop in enumerate(self.event_offsets) if stop > index)
        return len(self.event_offsets) - 1

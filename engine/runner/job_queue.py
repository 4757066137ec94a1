"""Run attribution and faithfulness jobs in short steps, between queries."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from voirdire.engine.core.events import AttributionEvent, FaithfulnessEvent

JobEvent = AttributionEvent | FaithfulnessEvent
# Yields drafts, then a final event. None is a step that has no result.
Job = Iterator[JobEvent | None]


class JobQueue:
    """A round-robin queue. `record` receives each final event, and `emit` each draft."""

    def __init__(
        self, record: Callable[[JobEvent], None], emit: Callable[[JobEvent], None]
    ) -> None:
        self._record, self._emit = record, emit
        self._jobs = deque[Job]()

    def __len__(self) -> int:
        return len(self._jobs)

    def replace_jobs(self, jobs: Iterable[Job]) -> None:
        self._jobs = deque(jobs)

    def run_step(self) -> bool:
        """Advance the next job by one step. Return False if the queue is empty."""
        if not self._jobs:
            return False
        job = self._jobs.popleft()
        event = next(job)
        if event and event.is_final:
            self._record(event)
            return True
        self._jobs.append(job)
        if event:
            self._emit(event)
        return True

"""Long work yields its progress in short steps, so that its caller can do other things between."""

from collections.abc import Generator

from voirdire.engine.core.events import Progress, ProgressCallback

type ProgressGenerator[Result] = Generator[Progress, None, Result]


def run_to_completion[Result](
    steps: ProgressGenerator[Result], report: ProgressCallback = lambda _: None
) -> Result:
    """Do all the steps now."""
    while True:
        try:
            report(next(steps))
        except StopIteration as stop:
            result: Result = stop.value
            return result

"""What a job is doing now. The job writes it, and the terminal looks at it when it likes."""

import time
from collections.abc import Callable


class Activity:
    def __init__(self, task: str = "") -> None:
        self.task = task
        self.started = time.monotonic()
        self.stage = "starting"
        self.fraction: Callable[[], float | None] = lambda: None
        # Things that went wrong without failing the job, such as an unreachable cache.
        self.warnings: list[str] = []

    def set(self, stage: str, fraction: float | None = None) -> None:
        self.stage, self.fraction = stage, lambda: fraction

    def follow(self, stage: str, counter: Callable[[], int], total: int) -> None:
        """A stage that is done when `counter` has grown by `total`."""
        start = counter()
        self.stage, self.fraction = stage, lambda: min((counter() - start) / max(total, 1), 1.0)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

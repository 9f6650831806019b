"""What a job is doing at the moment, for the terminal to show."""

import time
from collections.abc import Callable

from weightsmith.findings import Finding


class Activity:
    """One job's progress. The job writes it, and the terminal reads it whenever it redraws."""

    def __init__(self, task: str = "") -> None:
        self.task = task
        self.started = time.monotonic()
        self.stage = "starting"
        # Gives the share of the stage that is done, or None if that is not known.
        self.fraction: Callable[[], float | None] = lambda: None
        # Things that went wrong without failing the job, such as an unreachable cache.
        self.warnings: list[Finding] = []

    def warn(self, code: str, message: str) -> None:
        """Report a finding about the run. It is shown, and stays out of the artifact's manifest."""
        self.warnings.append(Finding(code, message))

    def set(self, stage: str, fraction: float | None = None) -> None:
        """Show a stage, such as `exporting`."""
        self.stage = stage
        self.fraction = lambda: fraction

    def follow(self, stage: str, counter: Callable[[], int], total: int) -> None:
        """Show a stage that is done when `counter` has grown by `total`."""
        start = counter()
        self.stage = stage
        self.fraction = lambda: min((counter() - start) / max(total, 1), 1.0)

    @property
    def seconds(self) -> float:
        """The time since the job started."""
        return time.monotonic() - self.started

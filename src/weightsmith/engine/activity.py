"""What a job is doing at the moment, for the terminal to show."""

import time

from weightsmith.findings import Finding
from weightsmith.progress import Share


class Activity:
    """One job's progress. The job writes it, and the terminal reads it whenever it redraws."""

    def __init__(self, task: str = "") -> None:
        self.task = task
        self.started = time.monotonic()
        self.stage = "starting"
        # The share of the stage that was last reported, if one is counted, and when that was.
        self._reported: tuple[Share | None, float] = None, self.started
        # Things that went wrong without failing the job, such as an unreachable cache.
        self.warnings: list[Finding] = []

    def warn(self, code: str, message: str) -> None:
        """Report a finding about the run. It is shown, and stays out of the artifact's manifest."""
        self.warnings.append(Finding(code, message))

    def set(self, stage: str) -> None:
        """Show a stage, such as `exporting`."""
        self.stage = stage

    def set_share(self, share: Share | None) -> None:
        """Show how far the stage has come. This is the listener for the job's counters."""
        self._reported = share, time.monotonic()

    @property
    def share(self) -> Share | None:
        """How far the stage has come, if that is known. The time left runs down between reports."""
        share, reported = self._reported
        if share is None:
            return None
        return Share(share.fraction, max(share.seconds_left - (time.monotonic() - reported), 0))

    @property
    def seconds(self) -> float:
        """The time since the job started."""
        return time.monotonic() - self.started

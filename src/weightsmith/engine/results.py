"""What became of one artifact, and how its failure is worded. Only logs get tracebacks."""

import errno
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from weightsmith.engine.project.plan import Plan
from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.findings import Finding
from weightsmith.storage.urls import redact
from weightsmith.text import escape_controls

Outcome = Literal["built", "restored", "fresh", "failed"]


@dataclass(frozen=True)
class Result:
    """What a build did for one artifact. `weightsmith.build` returns these."""

    task: str
    outcome: Outcome
    # Why it was built or restored; for a failure, the message.
    reason: str
    files: tuple[Path, ...] = ()
    manifest: Path | None = None


@dataclass(frozen=True)
class ShownResult:
    """A result, with what the terminal says about it."""

    result: Result
    # Its files were left alone, and its checks ran again.
    rechecked: bool = False
    # It has failed in its checks, and not earlier.
    failed_its_check: bool = False
    # The failure is an earlier run's: nothing has changed since, so the job was not run again.
    is_remembered: bool = False
    size: int = 0
    source_size: int | None = None
    checks: dict[str, Any] = field(default_factory=dict)
    # See `was_not_run`.
    is_not_run: bool = False
    summary: str = ""
    seconds: float = 0.0
    # Those about the run. The artifact's own are among its `checks`.
    warnings: tuple[Finding, ...] = ()

    @property
    def word(self) -> str:
        """The outcome as the user reads it: built, restored, checked, up to date or failed."""
        if self.rechecked:
            return "checked"
        if self.result.outcome == "fresh":
            return "up to date"
        return self.result.outcome


class CheckFailedError(CheckError):
    """The verdict on a job whose artifact was written, and then failed one of its checks."""

    PREFIX = "check failed: "

    def __init__(self, failure: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(self.PREFIX + failure)
        self.findings = findings


class InputChangedError(WeightsmithError):
    """Inputs changed while a job ran. The user sees it only if that happens on every attempt."""

    def __init__(self, names: Sequence[str], failure: str = "", was_remade: bool = False) -> None:
        """`failure` is the job's own error, if it had one."""
        message = f"{listing(names)} kept changing during the build. Run it again once nothing writes there."
        if failure:
            message += f"\nThe last attempt said: {failure}"
        super().__init__(message)
        self.names = names
        # Whether a task that makes one of the job's inputs has only now been run.
        self.was_remade = was_remade


def was_not_run(plan: Plan, checks: dict[str, Any]) -> bool:
    """Whether an artifact's checks have compared no outputs. Never so if it only gathers others."""
    # Where the model has no inputs, the checks only see that the weights fit it.
    is_run = plan.compares and checks.keys().isdisjoint({"fits_model", "not_run"})
    return not is_run and not plan.job.members


def failure_message(error: BaseException) -> str:
    """Any exception as a message for the terminal, without the credentials of URLs."""
    return redact(_describe(error))


def failure_log(error: BaseException) -> str:
    """The traceback for the log. It is empty for a user's mistake whose message says it all."""
    if isinstance(error, WeightsmithError) and error.__cause__ is None:
        return ""
    return redact("".join(traceback.format_exception(error)))


def _describe(error: BaseException) -> str:
    if isinstance(error, WeightsmithError):
        return escape_controls(str(error), keep="\n\t")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"the disk can't take the file ({error.strerror}). Free some space, or run: "
            "weightsmith cache prune"
        )
    if isinstance(error, OSError) and error.strerror:
        if error.filename:
            return f"{error.filename}: {error.strerror}"
        return error.strerror
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    return f"unexpected {traceback.format_exception_only(error)[-1].strip()}"

"""Any exception of a job as one message. Only the log gets a traceback."""

import errno
import traceback
from collections.abc import Sequence

from weightsmith.errors import WeightsmithError, listing
from weightsmith.storage.urls import redact
from weightsmith.text import escape_controls


class InputChangedError(WeightsmithError):
    def __init__(self, names: Sequence[str], more: str = "", was_remade: bool = False) -> None:
        """`was_remade` is set if a task that makes one of the job's inputs has only now been run."""
        self.names, self.was_remade = names, was_remade
        super().__init__(
            f"{listing(names)} kept changing during the build. Run it again once nothing writes there.{more}"
        )


def failure_message(error: BaseException) -> str:
    return redact(_wording(error))


def _wording(error: BaseException) -> str:
    if isinstance(error, WeightsmithError):
        return escape_controls(str(error), keep="\n\t")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"the disk can't take the file ({error.strerror}). Free some space, or run: "
            "weightsmith cache prune"
        )
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    return f"unexpected {traceback.format_exception_only(error)[-1].strip()}"


def failure_log(error: BaseException) -> str:
    """Nothing for a mistake whose message says it all."""
    if isinstance(error, WeightsmithError) and error.__cause__ is None:
        return ""
    return redact("".join(traceback.format_exception(error)))

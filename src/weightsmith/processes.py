"""Child processes that never outlive us, and whose own children never outlive them."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO, Any

from weightsmith.errors import WeightsmithError

# The guard is a small process that waits for our end of its pipe to close, which happens however we die. It
# then kills the child's process group. A thread in the child could not do this: it would need the GIL, and
# the child may be any program.
_GUARD = """
import os, signal, sys
group = int(sys.stdin.readline() or sys.exit())
sys.stdin.read()
try: os.killpg(group, signal.SIGKILL)
except OSError: pass
"""

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# `with_threads` saves the user's value of each of those under its name with this prefix.
_SAVED_PREFIX = "WEIGHTSMITH_USERS_"


class ProcessError(WeightsmithError):
    """A child process failed. `status` is its exit status, or minus the signal that ended it."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def with_threads(environment: Mapping[str, str], threads: int) -> dict[str, str]:
    """Fix the number of threads, so that a process's sums don't depend on the number of cores."""
    saved = {f"{_SAVED_PREFIX}{name}": environment.get(name, "") for name in THREAD_VARIABLES}
    return {**environment, **saved, **dict.fromkeys(THREAD_VARIABLES, str(threads))}


def with_users_threads(environment: Mapping[str, str]) -> dict[str, str]:
    """Undo `with_threads`, for a program that may use all the cores that the user allows."""
    restored = dict(environment)
    for name in THREAD_VARIABLES:
        current = restored.pop(name, None)
        if value := environment.get(f"{_SAVED_PREFIX}{name}", current):
            restored[name] = value
    return restored


class GuardedProcess:
    """A child in a process group of its own. Without groups (Windows), only the child itself is ended."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._guard = None
        if hasattr(os, "killpg"):
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _GUARD],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
        try:
            self.process = subprocess.Popen(command, start_new_session=self._guard is not None, **options)
        except BaseException:
            self._dismiss_guard()
            raise
        if self._guard and self._guard.stdin:
            self._guard.stdin.write(b"%d\n" % self.process.pid)

    def wait(self) -> int:
        """Wait for the child to end, and then end whatever it left running."""
        try:
            return self.process.wait()
        finally:
            self.kill()

    def kill(self) -> None:
        """End the child and its whole process group."""
        with contextlib.suppress(OSError):
            self.process.kill()
        self._dismiss_guard()
        self.process.wait()

    def _dismiss_guard(self) -> None:
        """Close the guard's pipe, upon which it kills the group and exits."""
        if self._guard and self._guard.stdin:
            self._guard.stdin.close()
            self._guard.wait()


def last_lines(output: IO[bytes], count: int = 8) -> list[str]:
    """The end of what a program has written to a file."""
    size = output.seek(0, os.SEEK_END)
    output.seek(max(size - 2000, 0))
    return output.read().decode(errors="replace").strip().splitlines()[-count:]


def describe_exit(code: int) -> str:
    """How a process ended, such as `exited with status 1` or `was killed by SIGKILL`."""
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"

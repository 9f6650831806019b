"""Child processes that never outlive us, and whose own children never outlive them."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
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

# From Windows's headers.
_SUSPENDED = 0x4
_NEW_PROCESS_GROUP = 0x200
_QUOTA_AND_TERMINATE = 0x101
_EXTENDED_LIMITS = 9
_KILL_ON_JOB_CLOSE = 0x2000
# There a crash is an exit status. These are reported as the signal that the same fault raises elsewhere.
_WINDOWS_CRASHES: dict[int, int] = {
    0xC0000005: -signal.SIGSEGV,  # access violation
    0xC00000FD: -signal.SIGSEGV,  # stack overflow
    0xC000001D: -signal.SIGILL,  # illegal instruction
    0xC0000094: -signal.SIGFPE,  # integer division by zero
    0xC0000374: -signal.SIGABRT,  # heap corruption
    0xC0000409: -signal.SIGABRT,  # abort()
}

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
    """A child that is ended with all that it has started, at the latest when this process ends."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._group = _JobObject() if os.name == "nt" else _ProcessGroup()
        try:
            self.process = self._group.start(command, options)
        except BaseException:
            self._group.end()
            raise

    def wait(self) -> int:
        """Wait for the child to end, and then end whatever it left running. Returns its exit status."""
        try:
            status = self.process.wait()
        finally:
            self.kill()
        return _WINDOWS_CRASHES.get(status, status)

    def kill(self) -> None:
        """End the child and all that it has started."""
        with contextlib.suppress(OSError):
            self.process.kill()
        self._group.end()
        self.process.wait()


class _ProcessGroup:
    """A process group, with the guard that kills it."""

    def __init__(self) -> None:
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, command: Sequence[str], options: dict[str, Any]) -> subprocess.Popen[bytes]:
        assert self._guard.stdin
        process = subprocess.Popen(command, start_new_session=True, **options)
        self._guard.stdin.write(b"%d\n" % process.pid)
        return process

    def end(self) -> None:
        """Close the guard's pipe, upon which it kills the group and exits."""
        assert self._guard.stdin
        self._guard.stdin.close()
        self._guard.wait()


class _JobObject:
    """What Windows has for a process group. It kills the members when our handle closes, however we die."""

    def __init__(self) -> None:
        import ctypes

        self._ctypes: Any = ctypes
        self._kernel = self._ctypes.WinDLL("kernel32", use_last_error=True)
        self._kernel.CreateJobObjectW.restype = self._kernel.OpenProcess.restype = ctypes.c_void_p
        self._lock = threading.Lock()
        self._handle: Any = ctypes.c_void_p(self._call("CreateJobObjectW", None, None))
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION has 144 bytes, and its LimitFlags follow two 64-bit times.
        limits = (ctypes.c_uint32 * 36)()
        limits[4] = _KILL_ON_JOB_CLOSE
        self._call("SetInformationJobObject", self._handle, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))

    def start(self, command: Sequence[str], options: dict[str, Any]) -> subprocess.Popen[bytes]:
        import psutil

        # It waits until it is a member, or what it starts at once would be none. As in a new session,
        # Ctrl-C reaches only us.
        process = subprocess.Popen(command, creationflags=_SUSPENDED | _NEW_PROCESS_GROUP, **options)
        try:
            handle = self._ctypes.c_void_p(self._call("OpenProcess", _QUOTA_AND_TERMINATE, 0, process.pid))
            try:
                self._call("AssignProcessToJobObject", self._handle, handle)
            finally:
                self._kernel.CloseHandle(handle)
            psutil.Process(process.pid).resume()
        except BaseException:
            process.kill()
            raise
        return process

    def end(self) -> None:
        # Several threads may get here, and a handle's number is used again once it is closed.
        with self._lock:
            if self._handle:
                self._kernel.CloseHandle(self._handle)
                self._handle = None

    def _call(self, function: str, *arguments: object) -> int:
        result: int = getattr(self._kernel, function)(*arguments)
        if not result:
            raise self._ctypes.WinError(self._ctypes.get_last_error())
        return result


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

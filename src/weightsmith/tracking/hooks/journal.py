"""Tracks a child process, which tells the worker what it reads by appending its events to a file.

It reports one event of its own: `start`, which shows that the hooks are installed.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any

from .callers import Caller
from .commands import InputFolder
from .files import FileHooks
from .imports import ImportHooks
from .origins import busy
from .variables import VariableHooks

# The worker sets these variables for its children. First, the journal's path.
JOURNAL = "WEIGHTSMITH_JOURNAL"
# The worker's own search path for modules.
USUAL_PATH = "WEIGHTSMITH_USUAL_PATH"
# Set for a command, whose program may be a library with none of the user's code above it.
COMMAND = "WEIGHTSMITH_COMMAND"
# The fields of a command's InputFolder, a line each.
INPUTS = "WEIGHTSMITH_INPUTS"
# On Windows, writers lock this byte. It is far past the end, since nobody can read one that is locked.
_LOCKED_BYTE = 2**31 - 2


class Journal:
    """The writing end of the file, which has one event on each line, as a Python literal."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._written_lines: set[str] = set()

    def report(self, kind: str, name: str, seen: object, caller: Caller | None) -> None:
        """Append an event. Every write is reported, and any other event once."""
        line = ascii((kind, name, seen))
        # `uses` tells which of the worker's own modules a job has called, so a child's mean nothing there.
        if kind == "uses" or (kind != "write" and line in self._written_lines):
            return
        self._written_lines.add(line)
        # Opened each time, since a program may close all its files. It may also outlive the worker.
        with busy, contextlib.suppress(FileNotFoundError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
            try:
                _lock_on_windows(descriptor)
                os.write(descriptor, f"{line}\n".encode())
            finally:
                os.close(descriptor)


def _lock_on_windows(descriptor: int) -> None:
    """Lock the file until it is closed. Windows appends by a seek and a write, and not in one step."""
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
        while True:
            # The call that waits does so for a whole second.
            with contextlib.suppress(PermissionError):
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                return
            time.sleep(0.001)


def track_this_process() -> None:
    """Install all the hooks in a child Python. startup/sitecustomize.py calls this."""
    report = Journal(os.environ[JOURNAL]).report
    inputs = None
    if INPUTS in os.environ:
        inputs = InputFolder(*os.environ[INPUTS].split("\n"))
    usual_path = os.environ.get(USUAL_PATH, "").split(os.pathsep)
    files = FileHooks(report, inputs)
    imports = ImportHooks(report, files, usual_path, every_library=COMMAND in os.environ)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "cpython.run_file":
            # Python reports a mistake in the script better than we would.
            with busy, contextlib.suppress(SyntaxError, ValueError, OSError):
                imports.note_script(os.path.abspath(arguments[0]))

    sys.addaudithook(audit)
    files.install()
    imports.install()
    VariableHooks(report, imports).install()
    report("start", "", None, None)

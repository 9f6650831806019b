"""How a child process tells the worker what it reads: it appends its events to a file."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from .callers import Caller
from .commands import InputFolder
from .files import FileHooks
from .imports import ImportHooks
from .origins import busy
from .variables import VariableHooks

# The journal's path.
JOURNAL = "WEIGHTSMITH_JOURNAL"
# The worker's own search path for modules.
USUAL_PATH = "WEIGHTSMITH_USUAL_PATH"
# Set for a command, whose program may be a library with none of the user's code above it.
COMMAND = "WEIGHTSMITH_COMMAND"
# The fields of a command's InputFolder, a line each.
INPUTS = "WEIGHTSMITH_INPUTS"


class Journal:
    def __init__(self, path: str) -> None:
        self._path = path
        self._seen: set[str] = set()

    def report(self, kind: str, name: str, seen: object, caller: Caller | None) -> None:
        line = ascii((kind, name, seen))
        if kind == "write" or (kind != "uses" and line not in self._seen):
            self._seen.add(line)
            # Opened each time, since a program may close all its files. It may also outlive the worker.
            with busy, contextlib.suppress(FileNotFoundError):
                file = os.open(self._path, os.O_WRONLY | os.O_APPEND)
                try:
                    os.write(file, f"{line}\n".encode())
                finally:
                    os.close(file)


def watch_this_process() -> None:
    report, is_command = Journal(os.environ[JOURNAL]).report, COMMAND in os.environ
    files = FileHooks(report, InputFolder(*os.environ[INPUTS].split("\n")) if INPUTS in os.environ else None)
    imports = ImportHooks(report, files, os.environ.get(USUAL_PATH, "").split(os.pathsep), is_command)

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

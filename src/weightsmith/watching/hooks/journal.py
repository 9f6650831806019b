"""How a child process tells the worker what it reads: it appends its events to a file."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from .callers import Caller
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
# The inputs that are links to the originals, and so must not be written to.
PROTECTED = "WEIGHTSMITH_PROTECTED"


class Journal:
    def __init__(self, path: str) -> None:
        self._path = path
        self._seen: set[str] = set()

    def report(self, kind: str, name: str, seen: object, caller: Caller | None) -> None:
        line = ascii((kind, name, seen, caller is None or caller.is_direct))
        if kind != "uses" and line not in self._seen:
            self._seen.add(line)
            # Opened each time, since a program may close all its files. It may also outlive the worker.
            with busy, contextlib.suppress(FileNotFoundError):
                file = os.open(self._path, os.O_WRONLY | os.O_APPEND)
                try:
                    os.write(file, f"{line}\n".encode())
                finally:
                    os.close(file)


def watch_this_process() -> None:
    journal, is_command = Journal(os.environ[JOURNAL]), COMMAND in os.environ
    protected = set(os.environ.get(PROTECTED, "").split(os.pathsep))

    def report(kind: str, name: str, seen: object, caller: Caller | None) -> None:
        if kind == "write" and seen == "in place" and name in protected:
            raise PermissionError(f"{name} is a link to a large input, which must not change. Copy it first.")
        journal.report(kind, name, seen, caller)

    files = FileHooks(report)
    imports = ImportHooks(report, files, os.environ.get(USUAL_PATH, "").split(os.pathsep), is_command)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "cpython.run_file":
            # Python reports a mistake in the script better than we would.
            with busy, contextlib.suppress(SyntaxError, ValueError, OSError):
                imports.note_script(os.path.abspath(arguments[0]))

    sys.addaudithook(audit)
    files.install()
    imports.install()
    VariableHooks(report, imports, is_command).install()

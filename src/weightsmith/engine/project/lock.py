"""One command's hold on a project: nobody else builds in it meanwhile."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from weightsmith.engine.project.state import State
from weightsmith.errors import WeightsmithError
from weightsmith.storage.locks import locked
from weightsmith.storage.ownership import discard

# Tells a doit that one of our own tasks starts not to wait for the lock that we hold.
_HELD = "WEIGHTSMITH_LOCK_HELD"


class ReadOnlyError(WeightsmithError):
    """The project can be looked at, but nothing can be built in it."""


@contextlib.contextmanager
def exclusive(root: Path) -> Iterator[bool]:
    """Hold the project's lock. Gives False if a process that started this one holds it."""
    if os.environ.get(_HELD) == str(root):
        yield False
        return
    state = State(root)
    with contextlib.ExitStack() as stack:
        try:
            lock = state.make_folder(state.folder) / "lock"
            if lock.is_dir():
                discard(lock)
            stack.enter_context(locked(lock, _say_waiting))
        except OSError as error:
            is_read_only = isinstance(error, PermissionError) or error.errno == errno.EROFS
            kind = ReadOnlyError if is_read_only else WeightsmithError
            raise kind(f"{state.folder} can't be written to: {error.strerror}") from None
        os.environ[_HELD] = str(root)
        try:
            yield True
        finally:
            os.environ.pop(_HELD, None)


def _say_waiting() -> None:
    print("waiting for another build in this project to finish", file=sys.stderr, flush=True)

"""This process's run of doit: its command line, its lock on the project, its database, and its end."""

import atexit
import contextlib
import gc
import json
import os
import signal
import sys
from functools import cache
from pathlib import Path
from types import TracebackType

from weightsmith.engine.project.state import ReadOnlyError, State, project_lock
from weightsmith.signals import Terminated, ignore_broken_pipes, raise_on_signals
from weightsmith.storage.ownership import discard
from weightsmith.tasks import doit_internals
from weightsmith.tasks.doit_internals import CommandLine, read_command_line

_READ_ONLY_COMMANDS = ("help", "list", "info", "tabcompletion", "dumpdb")


class Invocation:
    """One doit command. Making it locks the project, unless the command only reads."""

    # Cleared by whoever runs a dodo.py only for its side effects.
    under_doit = True

    def __init__(self, root: Path) -> None:
        self.root = root
        self.line = CommandLine()
        self.holds_lock = False
        # Why nothing can be built here, if that is so.
        self.read_only: str | None = None
        # Closed when the process ends, whichever reporter and runner doit uses.
        self.resources = contextlib.ExitStack()
        atexit.register(self._close)
        if self.under_doit:
            self.line = read_command_line(sys.argv[1:])
            self._prepare_for_exit()
        if self.line.command not in _READ_ONLY_COMMANDS:
            self._lock_project()

    def database(self) -> str:
        """The path for doit's own state. It is a temporary one if this command can't write the project's."""
        path = State(self.root).folder / "doit.json"
        if not self.under_doit:
            return str(path)
        if _is_damaged(path):
            if not self.holds_lock:
                return self._scratch_database()
            discard(path)
        if self.read_only and path.exists():
            from weightsmith.storage.store import copy_file

            # doit saves its file after every run. The copy keeps the user's own tasks up to date.
            copy = self._scratch_database()
            copy_file(path, copy)
            return copy
        if self.holds_lock or path.exists():
            return str(path)
        return self._scratch_database()

    def _prepare_for_exit(self) -> None:
        # The system frees a checkpoint's objects faster than Python's last collection would.
        atexit.register(gc.freeze)
        ignore_broken_pipes()
        _report_interruptions_briefly()
        # A signal unwinds the build, so that doit saves its state and we clear our staging.
        self.resources.enter_context(raise_on_signals())

    def _lock_project(self) -> None:
        try:
            self.holds_lock = self.resources.enter_context(project_lock(self.root))
        except ReadOnlyError as error:
            # `run` can still tell that everything is up to date.
            if self.line.command != "run":
                raise
            self.read_only = str(error)

    def _close(self) -> None:
        # The stack closes the rest of its resources before it lets an interruption through.
        with contextlib.suppress(KeyboardInterrupt):
            self.resources.close()

    def _scratch_database(self) -> str:
        import tempfile

        return os.path.join(self.resources.enter_context(tempfile.TemporaryDirectory()), "doit.json")


@cache
def invocation(root: Path) -> Invocation:
    """The one Invocation that `config` and the task creator share."""
    return Invocation(root)


def tolerate_a_full_disk() -> None:
    """Have doit only warn if it can't save its database, which is a mere convenience."""

    def warn(error: OSError) -> None:
        print(f"doit's own state could not be saved: {error.strerror}", file=sys.stderr)

    doit_internals.on_failure_to_save(warn)


def use_threads_unless_forking() -> None:
    """Run on threads if doit's processes would not be forked.

    Any other way of starting them pickles the tasks, and ours hold locks and workers.
    """
    import multiprocessing

    method = multiprocessing.get_start_method()
    if method != "fork":
        print(f"running on threads: -P process needs fork, and Python uses {method} here", file=sys.stderr)
        doit_internals.use_threads_for_processes()


def _is_damaged(database: Path) -> bool:
    """doit writes its database in place at exit, so a kill can leave it damaged."""
    try:
        tasks = json.loads(database.read_bytes())
    except FileNotFoundError:
        return False
    except (OSError, ValueError):
        return True
    return not (isinstance(tasks, dict) and all(isinstance(state, dict) for state in tasks.values()))


def _report_interruptions_briefly() -> None:
    usual_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if issubclass(kind, KeyboardInterrupt):
            print("interrupted; what was finished is kept", file=sys.stderr)
            # Python might exit with 1, which says that an artifact has failed.
            if isinstance(error, Terminated):
                sys.exit(error.status)
            sys.exit(128 + signal.SIGINT)
        usual_hook(kind, error, trace)

    sys.excepthook = hook

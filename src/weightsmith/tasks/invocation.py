"""This process's run of doit: its command line, its hold on the project, and its end."""

import atexit
import contextlib
import gc
import json
import os
import sys
from functools import cache
from pathlib import Path
from types import TracebackType

from doit import Globals

from weightsmith.engine.project.lock import ReadOnlyError, exclusive
from weightsmith.engine.project.state import State
from weightsmith.signals import outlast_closed_pipes, unwinding_on_signals
from weightsmith.storage.ownership import discard
from weightsmith.tasks.command_line import CommandLine, read_command_line

_READ_ONLY_COMMANDS = ("help", "list", "info", "tabcompletion", "dumpdb")


class Invocation:
    # Cleared by whoever runs a dodo.py only for its side effects.
    under_doit = True

    def __init__(self, root: Path) -> None:
        self.root = root
        self.line = read_command_line(sys.argv[1:]) if self.under_doit else CommandLine()
        # Closed when the process ends, whichever reporter and runner doit uses.
        self.resources = contextlib.ExitStack()
        atexit.register(self._close)
        if self.under_doit:
            # The system frees a checkpoint's objects faster than Python's last collection would.
            atexit.register(gc.freeze)
            outlast_closed_pipes()
            _report_interruptions_briefly()
            # A signal unwinds the build, so that doit saves its state and we clear our staging.
            self.resources.enter_context(unwinding_on_signals())
        self.holds_lock = False
        # Why nothing can be built here, if that is so.
        self.read_only: str | None = None
        if self.line.command not in _READ_ONLY_COMMANDS:
            try:
                self.holds_lock = self.resources.enter_context(exclusive(root))
            except ReadOnlyError as error:
                if self.line.command != "run":
                    raise
                self.read_only = str(error)

    def database(self) -> str:
        """doit's own file. It is written in place at exit, so a kill can leave it damaged."""
        path = State(self.root).folder / "doit.json"
        if not self.under_doit:
            return str(path)
        try:
            tasks = json.loads(path.read_bytes())
            if not all(isinstance(state, dict) for state in tasks.values()):
                raise ValueError(path)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, AttributeError):
            if not self.holds_lock:
                return self._scratch_database()
            discard(path)
        if self.read_only and path.exists():
            import shutil

            # doit saves its file after every run. The copy keeps the user's own tasks up to date.
            return shutil.copyfile(path, self._scratch_database())
        return str(path) if self.holds_lock or path.exists() else self._scratch_database()

    def tolerate_a_full_disk(self) -> None:
        """doit would end in a traceback if it can't save its database, which is only a convenience."""
        if Globals.dep_manager is None:
            return
        close = Globals.dep_manager.close

        def close_or_warn() -> None:
            try:
                close()
            except OSError as error:
                print(f"doit's own state could not be saved: {error.strerror}", file=sys.stderr)

        Globals.dep_manager.close = close_or_warn

    def use_threads_unless_forking(self) -> None:
        """Any other way of starting doit's processes pickles the tasks, and ours hold locks and workers."""
        import multiprocessing

        from doit import cmd_run

        if (method := multiprocessing.get_start_method()) != "fork":
            print(
                f"running on threads: -P process needs fork, and Python uses {method} here", file=sys.stderr
            )
            cmd_run.MRunner = cmd_run.MThreadRunner

    def _close(self) -> None:
        # The stack closes the rest of its resources before it lets an interruption through.
        with contextlib.suppress(KeyboardInterrupt):
            self.resources.close()

    def _scratch_database(self) -> str:
        import tempfile

        return os.path.join(self.resources.enter_context(tempfile.TemporaryDirectory()), "doit.json")


@cache
def invocation(root: Path) -> Invocation:
    return Invocation(root)


def _report_interruptions_briefly() -> None:
    usual_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if issubclass(kind, KeyboardInterrupt):
            print("interrupted; what was finished is kept", file=sys.stderr)
        else:
            usual_hook(kind, error, trace)

    sys.excepthook = hook

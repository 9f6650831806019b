"""A bar on the terminal for a command that turns out to take long."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from weightsmith.background import in_background
from weightsmith.engine.activity import Activity

QUIET_SECONDS = 0.7


@contextmanager
def progress(name: str) -> Iterator[Activity]:
    """Shows the activity on stderr, if that is a terminal, and clears it at the end of the block."""
    activity = Activity(name)
    if not sys.stderr.isatty():
        yield activity
        return

    def show(finished: threading.Event) -> None:
        # A short command should not pay for these imports.
        if finished.wait(QUIET_SECONDS):
            return
        from weightsmith.tasks.board import board
        from weightsmith.tasks.progress import Terminal

        terminal = Terminal(sys.stderr)
        with board.showing(activity):
            terminal.watch()
            finished.wait()
            terminal.close()

    with in_background(show):
        yield activity

"""What a command shows on stderr while it works: messages, and a bar if it turns out to take long."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from weightsmith.engine.activity import Activity
from weightsmith.progress import listening
from weightsmith.text import escape_controls
from weightsmith.threads import in_background

QUIET_SECONDS = 0.7


def print_message(text: str) -> None:
    """Print to stderr, which leaves stdout to the command's result."""
    print(escape_controls(text, keep="\n"), file=sys.stderr, flush=True)


@contextmanager
def progress(name: str) -> Iterator[Activity]:
    """Show the activity on stderr, if that is a terminal, and clear it at the end of the block."""
    activity = Activity(name)
    if not sys.stderr.isatty():
        yield activity
        return

    def show(finished: threading.Event) -> None:
        # A short command should not pay for these imports.
        if finished.wait(QUIET_SECONDS):
            return
        from weightsmith.tasks.progress import Terminal, board

        terminal = Terminal(sys.stderr)
        with board.showing(activity):
            terminal.watch()
            finished.wait()
            terminal.close()

    with in_background(show), listening(activity.set_share):
        yield activity

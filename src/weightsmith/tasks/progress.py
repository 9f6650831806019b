"""Shows what is going on: the board on which actions note their progress, and the terminal that draws it."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

from weightsmith.progress import listening
from weightsmith.storage.urls import redact

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

    from weightsmith.engine.activity import Activity
    from weightsmith.engine.project.plan import Plan
    from weightsmith.engine.project.project import Project

# Work is long after this many seconds: on a terminal it gets a bar, and in a pipe a line now and then.
_BAR_AFTER = 0.7
_LINE_EVERY = 15.0
# From this many seconds on, the time left is given in minutes.
_MINUTES_FROM = 120
# A terminal with this many columns has room for an artifact's figures beside its name.
WIDE = 120
_SHORTEST_NAME = 16
# How messages give something to type.
_COMMAND = r"`[^`]*`|(?<=[Rr]un: ).*"
_COLOURS = {"green": 32, "cyan": 36, "blue": 34, "yellow": 33, "red": 31, "dim": 2}


class Board:
    """The state that our actions share with the reporter. doit makes the reporter, and passes it nothing."""

    def __init__(self) -> None:
        self.project: Project | None = None
        # The reporter that doit has made, if it is ours.
        self.reporter: Any = None
        # The rest is by task name.
        self.plans: dict[str, Plan] = {}
        self.running: dict[str, Activity] = {}
        # With this, a task that was run early is reported only once.
        self.outcomes: dict[str, str] = {}
        # How many warnings each artifact has: if it needed no work, and if it did.
        self.warnings: dict[str, int] = {}
        self.new_warnings: dict[str, int] = {}

    @contextmanager
    def showing(self, activity: Activity) -> Iterator[Activity]:
        """List the activity as running, with what this thread counts, for the length of the block."""
        self.running[activity.task] = activity
        try:
            with listening(activity.set_share):
                yield activity
        finally:
            del self.running[activity.task]


board = Board()


class Terminal:
    """Writes lines to a terminal or a pipe, and between them the progress of work that takes long."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._has_colour = self._is_terminal and not os.environ.get("NO_COLOR")
        self._lock = threading.Lock()
        self._live: Live | None = None
        self._finished = threading.Event()
        self._progress_thread: threading.Thread | None = None

    @property
    def columns(self) -> int | None:
        """The terminal's width. None for a pipe, whose lines are never broken."""
        if not self._stream.isatty():
            return None
        if os.environ.get("COLUMNS", "").isdecimal():
            return int(os.environ["COLUMNS"]) or None
        try:
            return os.get_terminal_size(self._stream.fileno()).columns or None
        except OSError:
            return None

    def styled(self, text: str, style: str) -> str:
        """The text in a colour, if the stream shows colours."""
        if not (self._has_colour and text):
            return text
        return f"\033[{_COLOURS[style]}m{text}\033[0m"

    def write(self, text: str) -> None:
        """Write text without its secrets, and in characters that the stream can encode."""
        text = redact(text)
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        if not "→".encode(encoding, "ignore"):
            text = text.replace("→", "->")
        with self._lock:
            self._stop_bars()
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()

    def watch(self) -> None:
        """Show the progress of the board's running activities, from now until `close`."""
        if self._progress_thread is None:
            self._progress_thread = threading.Thread(target=self._show_progress, daemon=True)
            self._progress_thread.start()

    def close(self) -> None:
        """Stop showing progress, and clear the bars."""
        self._finished.set()
        with self._lock:
            self._stop_bars()

    def _show_progress(self) -> None:
        threshold = _BAR_AFTER if self._is_terminal else _LINE_EVERY
        last_line = time.monotonic()
        while not self._finished.wait(0.1):
            slow = [activity for activity in list(board.running.values()) if activity.seconds > threshold]
            if self._is_terminal:
                self._draw_bars(slow)
            elif slow and time.monotonic() - last_line > _LINE_EVERY:
                last_line = time.monotonic()
                self.write("".join(f"working   {activity.task}  {_status(activity)}\n" for activity in slow))

    def _draw_bars(self, activities: list[Activity]) -> None:
        table = _bars(activities, self.columns) if activities else None
        with self._lock:
            if table is None or self._finished.is_set():
                self._stop_bars()
                return
            if self._live is None:
                from rich.console import Console
                from rich.live import Live

                self._live = Live(
                    console=Console(file=self._stream),
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
            self._live.update(table, refresh=True)

    def _stop_bars(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None


def wrapped(text: str, columns: int) -> list[str]:
    """The text's lines, broken at spaces. A long word or a command stays whole, so that it can be copied."""
    import textwrap

    lines = []
    for line in text.split("\n"):
        indent = line[: len(line) - len(line.lstrip())]
        joined = re.sub(_COMMAND, lambda command: command[0].replace(" ", "\0"), line)
        pieces = textwrap.wrap(
            joined, columns, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
        lines += [piece.replace("\0", " ") for piece in pieces] or [""]
    return lines


def _status(activity: Activity) -> str:
    """Such as `writing 42%  12 s, about 17 s left`."""
    share = activity.share
    if share is None:
        return f"{activity.stage}  {activity.seconds:.0f} s"
    status = f"{activity.stage} {share.fraction:.0%}  {activity.seconds:.0f} s"
    if share.seconds_left >= _MINUTES_FROM:
        return f"{status}, about {share.seconds_left / 60:.0f} min left"
    if share.seconds_left >= 1:
        return f"{status}, about {share.seconds_left:.0f} s left"
    return status


def _bars(activities: list[Activity], columns: int | None) -> Table:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    is_wide = columns is None or columns >= WIDE
    bar_width = 20 if is_wide else 8
    table = Table.grid(padding=(0, 2))
    for activity in activities:
        share = activity.share
        bar = ProgressBar(
            total=1, completed=share.fraction if share else 0, width=bar_width, pulse=share is None
        )
        status = _status(activity)
        name = activity.task
        if columns is not None:
            room = max(columns - len("working ") - bar_width - len(status) - 3 * 2, _SHORTEST_NAME)
            if len(name) > room:
                # The end of a task's name tells the artifact.
                name = "..." + name[3 - room :]
        table.add_row(Text("working ", "dim"), Text(name), bar, Text(status, no_wrap=True))
    return table

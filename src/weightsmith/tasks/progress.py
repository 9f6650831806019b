"""Lines for a terminal or a pipe, and progress while work is long."""

from __future__ import annotations

import os
import threading
import time
from typing import IO, TYPE_CHECKING

from weightsmith.engine.activity import Activity
from weightsmith.storage.urls import redact
from weightsmith.tasks.board import board

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

# Work is long after this many seconds: on a terminal it gets a bar, and in a pipe a line now and then.
_BAR_AFTER = 0.7
_LINE_EVERY = 15.0
_COLOURS = {"green": 32, "cyan": 36, "yellow": 33, "red": 31, "dim": 2}


class Terminal:
    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._has_colour = self._is_terminal and not os.environ.get("NO_COLOR")
        self._lock = threading.Lock()
        self._live: Live | None = None
        self._finished = threading.Event()
        self._watcher: threading.Thread | None = None

    def styled(self, text: str, style: str) -> str:
        return f"\033[{_COLOURS[style]}m{text}\033[0m" if self._has_colour and text else text

    def write(self, text: str) -> None:
        text = redact(text)
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        if not "→".encode(encoding, "ignore"):
            text = text.replace("→", "->")
        with self._lock:
            self._stop_bars()
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()

    def watch(self) -> None:
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._show_progress, daemon=True)
            self._watcher.start()

    def close(self) -> None:
        self._finished.set()
        with self._lock:
            self._stop_bars()

    def _show_progress(self) -> None:
        last_line = time.monotonic()
        while not self._finished.wait(0.1):
            threshold = _BAR_AFTER if self._is_terminal else _LINE_EVERY
            long = [activity for activity in list(board.running.values()) if activity.seconds > threshold]
            if self._is_terminal:
                self._draw_bars(long)
            elif long and time.monotonic() - last_line > _LINE_EVERY:
                last_line = time.monotonic()
                self.write("".join(f"working   {each.task}  {_doing(each)}\n" for each in long))

    def _draw_bars(self, activities: list[Activity]) -> None:
        table = _bars(activities) if activities else None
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


def _doing(activity: Activity) -> str:
    fraction = activity.fraction()
    return f"{activity.stage}{'' if fraction is None else f' {fraction:.0%}'}  {activity.seconds:.0f} s"


def _bars(activities: list[Activity]) -> Table:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for activity in activities:
        fraction = activity.fraction()
        bar = ProgressBar(total=1, completed=fraction or 0, width=20, pulse=fraction is None)
        table.add_row(Text("working ", "dim"), Text(activity.task), bar, Text(_doing(activity), no_wrap=True))
    return table

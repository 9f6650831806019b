"""How far a long stage has come. Any layer counts its work, and whoever runs the job listens.

    with counting(total_bytes) as advance:
        for block in blocks:
            ...
            advance(len(block))

A listener belongs to the thread that set it, so jobs in threads side by side don't mix. Open a counter in
the job's own thread, and hand `advance` to any others.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

# A counter reports at most this often, and one that closes sooner never does.
REPORT_SECONDS = 0.2


class Share(NamedTuple):
    """The part of a stage that is done, from 0 to 1, and how long the rest will take at the same pace."""

    fraction: float
    seconds_left: float


# Adds to the amount that is done. It may be called from any thread.
Advance = Callable[[float], None]
# Is told a counter's share, and None when the counter has closed.
Listener = Callable[[Share | None], None]


def ignore(_: object) -> None:
    """The `Advance` or `Listener` for work that nobody watches."""


_listener: ContextVar[Listener] = ContextVar("listener", default=ignore)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Have the counters that this thread opens in the block report to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def current_listener() -> Listener:
    """This thread's listener, for passing on the shares that another process reports."""
    return _listener.get()


@contextmanager
def counting(total: float) -> Iterator[Advance]:
    """Count work of which there is `total`, in any unit. Counters that are opened inside it are ignored."""
    listener = _listener.get()
    if listener is ignore or total <= 0:
        yield ignore
        return
    counter = _Counter(total, listener)
    try:
        with listening(ignore):
            yield counter.advance
    finally:
        counter.close()


class _Counter:
    def __init__(self, total: float, listener: Listener) -> None:
        self._total = total
        self._listener = listener
        self._done = 0.0
        self._started = self._reported = time.monotonic()
        self._lock = threading.Lock()

    def advance(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            now = time.monotonic()
            if now - self._reported >= REPORT_SECONDS and self._done > 0:
                self._reported = now
                fraction = min(self._done / self._total, 1.0)
                self._listener(Share(fraction, (now - self._started) * (1 - fraction) / fraction))

    def close(self) -> None:
        with self._lock:
            if self._reported != self._started:
                self._listener(None)
            # After Ctrl-C, a thread may still be at work.
            self._listener = ignore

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
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from weightsmith.threads import parallel_map

T = TypeVar("T")
R = TypeVar("R")

# A counter reports at most this often, and one that closes sooner never does.
REPORT_SECONDS = 0.2
# Work on fewer bytes is over too soon to be followed.
_LARGE_BYTES = 1 << 20


class Share(NamedTuple):
    """The part of a stage that is done, from 0 to 1, and how long the rest will take at the same pace."""

    fraction: float
    # 0 until there is a pace.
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


@contextmanager
def following() -> Iterator[Callable[[float], None]]:
    """As `counting`, for work that tells the fraction that it has reached. A download may start midway."""
    counter = _Counter(1, _listener.get())
    try:
        with listening(ignore):
            yield counter.reach
    finally:
        counter.close()


def counted_map(
    work: Callable[[T], R], items: Sequence[T], sizes: Sequence[int], threads: int | None = None
) -> list[R]:
    """`parallel_map`, counted by the items' sizes in bytes. A counter in `work` measures its item's part."""
    with counting(sum(sizes)) as advance:

        def run(index: int) -> R:
            if sizes[index] >= _LARGE_BYTES:
                with _part(advance, sizes[index]):
                    return work(items[index])
            result = work(items[index])
            advance(sizes[index])
            return result

        return parallel_map(run, range(len(items)), threads)


@contextmanager
def _part(advance: Advance, amount: float) -> Iterator[None]:
    """Advance by `amount` in the course of the block, in step with the counters that it opens."""
    reached = 0.0

    def listen(share: Share | None) -> None:
        nonlocal reached
        if share and share.fraction > reached:
            advance((share.fraction - reached) * amount)
            reached = share.fraction

    with listening(listen):
        yield
    advance((1 - reached) * amount)


class _Counter:
    def __init__(self, total: float, listener: Listener) -> None:
        self._total = total
        self._listener = listener
        self._done = 0.0
        # What was done before the counter started says nothing about the pace.
        self._done_before = 0.0
        self._started = self._reported = time.monotonic()
        self._has_reported = False
        self._lock = threading.Lock()

    def advance(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            self._report()

    def reach(self, done: float) -> None:
        with self._lock:
            if not self._done:
                self._done_before = done
                self._started = time.monotonic()
            self._done = done
            self._report()

    def close(self) -> None:
        with self._lock:
            if self._has_reported:
                self._listener(None)
            # After Ctrl-C, a thread may still be at work.
            self._listener = ignore

    def _report(self) -> None:
        now = time.monotonic()
        if now - self._reported < REPORT_SECONDS or not self._done:
            return
        self._reported = now
        self._has_reported = True
        left = max(self._total - self._done, 0)
        gained = self._done - self._done_before
        seconds_left = left * (now - self._started) / gained if gained > 0 else 0
        self._listener(Share(1 - left / self._total, seconds_left))

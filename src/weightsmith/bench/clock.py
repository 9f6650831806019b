"""Times several things in turns, so that a slow moment of the machine falls on all of them."""

import contextlib
import ctypes
import gc
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import psutil

from weightsmith.background import in_background

# Makes one call, and returns the seconds that it took without its preparation.
Call = Callable[[], float]

_TURN_SECONDS = 0.03
_FEWEST_TURNS = 7
# A runtime's threads spin for a while after a call, on the cores that the next one needs.
_SETTLING_SECONDS = 0.05
_WARM_UP_CALLS = 3


@dataclass
class Times:
    turns: list[list[float]] = field(default_factory=list)

    def percentile_ms(self, percent: float) -> float:
        return 1000 * float(np.percentile([each for turn in self.turns for each in turn], percent))

    @property
    def median_ms(self) -> float:
        return self.percentile_ms(50)

    @property
    def noise(self) -> float:
        """Half the spread of the middle half of the turns' medians, as a share of their median."""
        low, middle, high = statistics.quantiles(map(statistics.median, self.turns), n=4, method="inclusive")
        return (high - low) / 2 / middle


def warm_up(call: Call) -> None:
    """Runtimes allocate, compile and choose kernels in their first calls."""
    for _ in range(_WARM_UP_CALLS):
        call()


def in_turns(calls: Sequence[Call], seconds_each: float, threads: int = 1) -> list[Times]:
    times, end = [Times() for _ in calls], time.perf_counter() + seconds_each * len(calls)
    pairs = list(zip(calls, times, strict=True))
    gc.disable()
    try:
        while len(times[0].turns) < _FEWEST_TURNS or time.perf_counter() < end:
            for call, found in pairs:
                time.sleep(_SETTLING_SECONDS if threads > 1 else 0)
                found.turns.append(_turn(call))
            # The order varies, so that no artifact always runs after the same one.
            pairs = pairs[::-1] if len(times[0].turns) % 2 else pairs[1:] + pairs[:1]
            gc.collect(0)
    finally:
        gc.enable()
    return times


def _turn(call: Call) -> list[float]:
    end, found = time.perf_counter() + _TURN_SECONDS, [call()]
    while time.perf_counter() < end:
        found.append(call())
    # The first call is slower, since the processor's caches still hold another artifact's weights.
    return found[1:] or found


@contextlib.contextmanager
def watching_memory() -> Iterator[Callable[[], float]]:
    """Gives the most megabytes that this process and its children have had since, above what they had."""
    gc.collect()
    # glibc keeps freed memory, and what fits into that would seem to take none.
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
    before = _resident()
    peak = before + 1000

    def look() -> float:
        nonlocal peak
        peak = max(peak, _resident())
        return (peak - before) / 1e6

    def watch(finished: threading.Event) -> None:
        while not finished.wait(0.002):
            look()

    with in_background(watch):
        yield look


def _resident() -> int:
    ours, total = psutil.Process(), 0
    for process in (ours, *ours.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total

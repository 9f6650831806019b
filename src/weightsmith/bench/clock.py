"""Timing calls, and measuring their memory.

Several calls are timed in turns, so that a slow moment of the machine falls on all of them.
"""

import contextlib
import gc
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import psutil

from weightsmith.memory import release_memory
from weightsmith.threads import in_background

# Makes one call, and returns the seconds that it took without its preparation.
Call = Callable[[], float]

_TURN_SECONDS = 0.03
_FEWEST_TURNS = 7
# A runtime's threads spin for a while after a call, on the cores that the next one needs.
_PAUSE_SECONDS = 0.05
_WARM_UP_CALLS = 3


@dataclass(frozen=True)
class SelfTimed:
    """A program that repeats a call and times it, after warming up."""

    # Given about how many seconds to go on for, it returns the seconds of each call.
    run_for: Callable[[float], list[float]]


@dataclass
class Times:
    """The seconds that each call of one thing took, turn by turn."""

    turns: list[list[float]] = field(default_factory=list)

    def percentile_ms(self, percent: float) -> float:
        """A percentile over all the calls."""
        seconds = [call for turn in self.turns for call in turn]
        return 1000 * float(np.percentile(seconds, percent))

    @property
    def median_ms(self) -> float:
        return self.percentile_ms(50)

    @property
    def spread(self) -> float:
        """The semi-interquartile range of the turns' medians, as a share of their median."""
        low, middle, high = statistics.quantiles(map(statistics.median, self.turns), n=4, method="inclusive")
        return (high - low) / 2 / middle


def warm_up(call: Call) -> None:
    """Make a few untimed calls. Runtimes allocate, compile and choose kernels in their first ones."""
    for _ in range(_WARM_UP_CALLS):
        call()


def in_turns(calls: Sequence[Call | SelfTimed], seconds_each: float, threads: int = 1) -> list[Times]:
    """Time the calls for about `seconds_each` each, with the garbage collector off."""
    all_times = [Times() for _ in calls]
    order = list(zip(calls, all_times, strict=True))
    pause = _PAUSE_SECONDS if threads > 1 else 0
    end = time.perf_counter() + seconds_each * len(calls)
    rounds = 0
    gc.disable()
    try:
        while rounds < _FEWEST_TURNS or time.perf_counter() < end:
            for call, times in order:
                time.sleep(pause)
                times.turns.append(_take_turn(call))
            rounds += 1
            # The order varies, so that no artifact always runs after the same one.
            if rounds % 2:
                order.reverse()
            else:
                order.append(order.pop(0))
            gc.collect(0)
    finally:
        gc.enable()
    return all_times


@contextlib.contextmanager
def watching_memory(only_children: bool = False) -> Iterator[Callable[[], float]]:
    """Gives a function that tells how far this process and its children have grown at their peak, in MB."""
    # glibc keeps freed memory, and what fits into that would seem to take none.
    release_memory()
    before = _resident_bytes(only_children)
    peak = before + 1000

    def peak_mb() -> float:
        nonlocal peak
        peak = max(peak, _resident_bytes(only_children))
        return (peak - before) / 1e6

    def watch(finished: threading.Event) -> None:
        while not finished.wait(0.002):
            peak_mb()

    with in_background(watch):
        yield peak_mb


def _take_turn(call: Call | SelfTimed) -> list[float]:
    if isinstance(call, SelfTimed):
        return call.run_for(_TURN_SECONDS)
    end = time.perf_counter() + _TURN_SECONDS
    seconds = [call()]
    while time.perf_counter() < end:
        seconds.append(call())
    # The first call is slower, since the processor's caches still hold another artifact's weights.
    return seconds[1:] or seconds


def _resident_bytes(only_children: bool) -> int:
    processes = psutil.Process().children(recursive=True)
    if not only_children:
        processes.append(psutil.Process())
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total

"""Ordinary ways for a command to be cut short: a signal, or a reader that goes away."""

import errno
import io
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ECHO_SECONDS = 1.0


class Terminated(KeyboardInterrupt):
    """A signal asked the process to end. It unwinds as Ctrl-C does, so that scratch files are removed."""

    def __init__(self, number: int) -> None:
        super().__init__()
        # The exit status, as a shell would report it.
        self.status = 128 + number


@contextmanager
def raise_on_signals() -> Iterator[None]:
    """Raise `Terminated` on SIGTERM and SIGHUP, unless someone else handles or ignores them."""

    last_time = -math.inf

    def terminate(number: int, frame: object) -> None:
        nonlocal last_time
        # `timeout` signals the process and then its group. The second would break into the cleaning up.
        if time.monotonic() - last_time < _ECHO_SECONDS:
            return
        last_time = time.monotonic()
        raise Terminated(number)

    numbers = _unhandled_signals()
    for number in numbers:
        signal.signal(number, terminate)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def ignore_broken_pipes() -> None:
    """If the reader of our output goes away, as with `| head`, discard the rest of it and work on."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # The streams are changed in place, because doit has taken references to them already.
            for method in ("write", "flush"):
                setattr(stream, method, _ignoring_broken_pipe(getattr(stream, method), stream))


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write failed because the pipe's reader is gone. Windows calls that an invalid argument."""
    return isinstance(error, BrokenPipeError) or (os.name == "nt" and error.errno == errno.EINVAL)


def discard_output(stream: Any) -> None:
    """Send all that is written to the stream from here on to the null device."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _unhandled_signals() -> list[signal.Signals]:
    """Those of SIGTERM and SIGHUP that have no handler, and that this thread can give one."""
    if threading.current_thread() is not threading.main_thread():
        return []
    # Windows has no SIGHUP.
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    return [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]


def _ignoring_broken_pipe(method: Callable[..., Any], stream: io.TextIOWrapper) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except OSError as error:
            if not is_broken_pipe(error):
                raise
            discard_output(stream)
            return method(*arguments)

    return call

"""The connection to a Dask scheduler: which workers there are, and seeing a job through on one of them."""

import contextlib
import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from weightsmith.engine.cluster.job import run_parcel
from weightsmith.engine.cluster.messages import PROGRESS_TOPIC, Lost, Parcel, Reply
from weightsmith.engine.cluster.versions import Installation, difference, installation, libraries_of
from weightsmith.errors import WeightsmithError, missing_extra
from weightsmith.storage.urls import public_url, without_secrets
from weightsmith.units import counted

CONNECT_SECONDS = 5
_ANSWER_SECONDS = 60
_POLL_SECONDS = 0.5
_MOST_LOSSES = 3
_SHOWN_REFUSALS = 3


class Scheduler:
    def __init__(self, address: str, wait: float, warn: Callable[[str], None]) -> None:
        try:
            import distributed
        except ImportError:
            raise missing_extra("project.cluster.address", "dask[distributed]", "cluster") from None
        # Dask's own complaints would break into the terminal's display; ours say what matters.
        for logger in map(logging.getLogger, ("distributed", "tornado")):
            logger.handlers, logger.propagate = [logging.NullHandler()], False
        warnings.filterwarnings("ignore", module="distributed")
        self._address, self._wait, self._warn = address, wait, warn
        self._ours = installation()
        # What each worker has installed, or why it can't tell.
        self._known: dict[str, Installation | str] = {}
        self._lock = threading.Lock()
        self._listeners: dict[str, Callable[[str], None]] = {}
        self._empty_since: float | None = None
        self._dask: Any = distributed
        with self._explaining("can't be reached"):
            self._client = self._dask.Client(
                address, timeout=CONNECT_SECONDS, set_as_default=False, name="weightsmith"
            )
            self._client.subscribe_topic(PROGRESS_TOPIC, self._hear)

    def run(self, parcel: Parcel, unfit: dict[str, str], progress: Callable[[str], None]) -> Reply:
        """`unfit` has the workers that an earlier try showed to be wrong for this job, with the reasons."""
        libraries, losses = libraries_of(parcel.request.plan), 0
        with self._explaining("was lost"):
            while losses < _MOST_LOSSES:
                workers = self._wait_for_workers(libraries, unfit, progress)
                reply, starts = self._try(parcel, workers, lambda: self._fit(libraries, unfit)[0], progress)
                if starts > bool(reply):
                    self._warn("a worker was lost during the job, which was run again")
                if reply:
                    return reply
                losses += starts
        raise WeightsmithError(
            f"{counted(losses, 'worker')} died while running it. They may need more memory; see their logs."
        )

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._client.close(timeout=CONNECT_SECONDS)

    def _try(
        self, parcel: Parcel, workers: set[str], fit: Callable[[], set[str]], progress: Callable[[str], None]
    ) -> tuple[Reply | None, int]:
        """The reply, or None to try other workers; and how often the job was started."""
        parcel = msgspec.structs.replace(parcel, id=f"{parcel.id}-{time.monotonic_ns()}")
        stages: list[str] = []

        def listen(stage: str) -> None:
            stages.append(stage)
            progress(stage)

        def starts() -> int:
            return stages.count(stages[0]) if stages else 0

        self._listeners[parcel.id] = listen
        progress("queued on the cluster")
        key = f"weightsmith-{parcel.id}"
        future = self._client.submit(
            run_parcel, msgspec.msgpack.encode(parcel), key=key, workers=sorted(workers)
        )
        try:
            # Dask itself moves the job among `workers`, but knows nothing of those that we approve later.
            while not _ends_soon(future):
                now = fit()
                if not future.done() and (not now & workers or (now - workers and not stages)):
                    return None, starts()
            reply = msgspec.msgpack.decode(future.result(_ANSWER_SECONDS), type=Reply)
            return (None, max(starts(), 1)) if isinstance(reply.result, Lost) else (reply, starts())
        except self._dask.KilledWorker:
            return None, max(starts(), _MOST_LOSSES)
        except TimeoutError:
            # The worker went between finishing and handing over its reply.
            return None, max(starts(), 1)
        finally:
            del self._listeners[parcel.id]
            future.release()

    def _wait_for_workers(
        self, libraries: list[str], unfit: dict[str, str], progress: Callable[[str], None]
    ) -> set[str]:
        demand = None
        while True:
            fit, refused = self._fit(libraries, unfit)
            if fit or refused:
                self._empty_since = None
                break
            # One wait for the whole command, not one for each job.
            self._empty_since = self._empty_since or time.monotonic()
            if time.monotonic() - self._empty_since >= self._wait:
                raise WeightsmithError(
                    f"the scheduler {public_url(self._address)} has had no worker for {self._wait:g} s. "
                    "Start one with `dask worker`, or raise project.cluster.wait."
                )
            # An adaptive cluster starts workers only for work that it sees waiting.
            demand = demand or self._client.submit(int, pure=False)
            progress("waiting for a worker")
            time.sleep(_POLL_SECONDS)
        lines = [f"the worker {worker} is refused: {reason}" for worker, reason in sorted(refused.items())]
        if not fit:
            rest = [f"and {len(lines) - _SHOWN_REFUSALS} more"] if len(lines) > _SHOWN_REFUSALS else []
            advice = (
                "no worker of the cluster can give this machine's bytes. Make them alike, and restart them."
            )
            raise WeightsmithError("\n  ".join([advice, *lines[:_SHOWN_REFUSALS], *rest]))
        for line in lines:
            self._warn(line)
        return fit

    def _fit(self, libraries: list[str], unfit: dict[str, str]) -> tuple[set[str], dict[str, str]]:
        """The live workers that may run a job, and the reason against each of the others."""
        reasons = {}
        for worker, theirs in self._roster().items():
            found = theirs if isinstance(theirs, str) else difference(theirs, self._ours, libraries)
            reasons[worker] = found or unfit.get(worker, "")
        return {worker for worker in reasons if not reasons[worker]}, {k: v for k, v in reasons.items() if v}

    def _roster(self) -> dict[str, Installation | str]:
        with self._lock:
            live = self._live()
            if new := [worker for worker in live if worker not in self._known]:
                answers = self._client.run(
                    installation, workers=new, on_error="return", callback_timeout=_ANSWER_SECONDS
                )
                for worker, answer in answers.items():
                    is_answer = isinstance(answer, dict)
                    self._known[worker] = answer if is_answer else f"it can't run Weightsmith ({answer})"
                # One that failed to answer may simply have gone.
                live = self._live()
            # With fixed ports, a later worker at the same address may have other libraries.
            self._known = {worker: self._known[worker] for worker in live if worker in self._known}
            return dict(self._known)

    def _live(self) -> list[str]:
        if self._client.status != "running":
            raise OSError("the connection closed")
        return list(self._client.nthreads(callback_timeout=_ANSWER_SECONDS))

    def _hear(self, event: tuple[float, list[str]]) -> None:
        job, stage = event[1]
        if listener := self._listeners.get(job):
            listener(stage)

    @contextlib.contextmanager
    def _explaining(self, problem: str) -> Iterator[None]:
        from asyncio import CancelledError

        try:
            yield
        except WeightsmithError:
            raise
        except (Exception, CancelledError) as error:
            cause = without_secrets(str(error), self._address).strip().partition("\n")[0].rstrip(".")
            if type(error).__name__.endswith("CancelledError"):
                cause = "the connection closed"
            raise WeightsmithError(
                f"the scheduler {public_url(self._address)} {problem}: {cause or type(error).__name__}. "
                "To build on this machine, set project.cluster.address=null."
            ) from None


def _ends_soon(future: Any) -> bool:
    """Not with a callback: Dask runs those in a pool that is gone when Ctrl-C has ended Python's threads."""
    deadline = time.monotonic() + _POLL_SECONDS
    while not future.done() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(future.done())

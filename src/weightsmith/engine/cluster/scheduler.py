"""The connection to a Dask scheduler: which workers there are, and seeing a job through on one of them."""

import contextlib
import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from weightsmith.engine.cluster.job import run_parcel
from weightsmith.engine.cluster.messages import PROGRESS_TOPIC, ClusterReply, Lost, Parcel
from weightsmith.engine.cluster.versions import Versions, current_versions, libraries_of, version_mismatch
from weightsmith.errors import WeightsmithError, missing_extra
from weightsmith.findings import Warn
from weightsmith.progress import Share, current_listener
from weightsmith.storage.urls import public_url, without_secrets
from weightsmith.text import counted

CONNECT_SECONDS = 5
_ANSWER_SECONDS = 60
_POLL_SECONDS = 0.5
# A job fails once this many workers have been lost while running it.
_MAX_LOSSES = 3
_SHOWN_REFUSALS = 3

# What a job tells of its progress: a new stage, the fields of a `Share`, or None when a counter has closed.
_Report = str | Sequence[float] | None


class _Submission(NamedTuple):
    # None if the job must be submitted again.
    reply: ClusterReply | None
    # How many workers started the job and did not finish it.
    losses: int


class Scheduler:
    """A client of the scheduler at `address`. It waits up to `wait` seconds for the first worker."""

    def __init__(self, address: str, wait: float, warn: Warn) -> None:
        try:
            import distributed
        except ImportError:
            raise missing_extra("project.cluster.address", "dask[distributed]", "cluster") from None
        _silence_dask()
        self._address = address
        self._wait = wait
        self._warn = warn
        self._our_versions = current_versions()
        # What each worker has installed, or why it can't tell.
        self._worker_versions: dict[str, Versions | str] = {}
        self._lock = threading.Lock()
        # By parcel id.
        self._progress_listeners: dict[str, Callable[[_Report], None]] = {}
        self._empty_since: float | None = None
        self._dask: Any = distributed
        with self._explain_errors("can't be reached"):
            self._client = self._dask.Client(
                address, timeout=CONNECT_SECONDS, set_as_default=False, name="weightsmith"
            )
            self._client.subscribe_topic(PROGRESS_TOPIC, self._on_progress)

    def run(self, parcel: Parcel, unfit: dict[str, str], progress: Callable[[str], None]) -> ClusterReply:
        """Run a parcel on a suitable worker, and on another if that one is lost.

        `unfit` has the workers that an earlier try showed to be wrong for this job, with the reasons.
        """
        libraries = libraries_of(parcel.request.plan)

        def approved_workers() -> set[str]:
            approved, _ = self._screen_workers(libraries, unfit)
            return approved

        losses = 0
        with self._explain_errors("was lost"):
            while losses < _MAX_LOSSES:
                workers = self._wait_for_workers(libraries, unfit, progress)
                submission = self._submit(parcel, workers, approved_workers, progress)
                if submission.losses:
                    self._warn("worker-lost", "a worker was lost during the job, which was run again")
                if submission.reply:
                    return submission.reply
                losses += submission.losses
        raise WeightsmithError(
            f"{counted(losses, 'worker')} died while running it. They may need more memory; see their logs."
        )

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._client.close(timeout=CONNECT_SECONDS)

    def _submit(
        self,
        parcel: Parcel,
        workers: set[str],
        approved_workers: Callable[[], set[str]],
        progress: Callable[[str], None],
    ) -> _Submission:
        """Submit the parcel to `workers`, and wait until it ends or should go to other workers."""
        parcel = msgspec.structs.replace(parcel, id=f"{parcel.id}-{time.monotonic_ns()}")
        stages: list[str] = []
        # Reports arrive in a thread of Dask's.
        listener = current_listener()

        def on_report(report: _Report) -> None:
            if isinstance(report, str):
                stages.append(report)
                progress(report)
            else:
                listener(Share(*report) if report else None)

        self._progress_listeners[parcel.id] = on_report
        progress("queued on the cluster")
        future = self._client.submit(
            run_parcel,
            msgspec.msgpack.encode(parcel),
            key=f"weightsmith-{parcel.id}",
            workers=sorted(workers),
        )
        try:
            # Dask itself moves the job among `workers`, but knows nothing of those that we approve later.
            while not _wait_briefly(future):
                approved = approved_workers()
                are_all_gone = not approved & workers
                could_start_elsewhere = bool(approved - workers) and not stages
                if not future.done() and (are_all_gone or could_start_elsewhere):
                    return _Submission(None, _count_starts(stages))
            reply = msgspec.msgpack.decode(future.result(_ANSWER_SECONDS), type=ClusterReply)
            if isinstance(reply.result, Lost):
                return _Submission(None, max(_count_starts(stages), 1))
            return _Submission(reply, max(_count_starts(stages) - 1, 0))
        except self._dask.KilledWorker:
            return _Submission(None, max(_count_starts(stages), _MAX_LOSSES))
        except TimeoutError:
            # The worker went between finishing and handing over its reply.
            return _Submission(None, max(_count_starts(stages), 1))
        finally:
            del self._progress_listeners[parcel.id]
            listener(None)
            future.release()

    def _wait_for_workers(
        self, libraries: list[str], unfit: dict[str, str], progress: Callable[[str], None]
    ) -> set[str]:
        """Wait until the cluster has workers. Return the approved ones, and warn about the others."""
        dummy_task = None
        while True:
            approved, refused = self._screen_workers(libraries, unfit)
            if approved or refused:
                self._empty_since = None
                break
            # One wait for the whole command, not one for each job.
            self._empty_since = self._empty_since or time.monotonic()
            if time.monotonic() - self._empty_since >= self._wait:
                raise WeightsmithError(
                    f"the scheduler {public_url(self._address)} has had no worker for {self._wait:g} s. "
                    "Start one with `dask worker`, or raise project.cluster.wait."
                )
            if dummy_task is None:
                # An adaptive cluster starts workers only for work that it sees waiting.
                dummy_task = self._client.submit(int, pure=False)
            progress("waiting for a worker")
            time.sleep(_POLL_SECONDS)
        refusals = [f"the worker {worker} is refused: {reason}" for worker, reason in sorted(refused.items())]
        if not approved:
            raise _all_refused(refusals)
        for refusal in refusals:
            self._warn("worker-refused", refusal)
        return approved

    def _screen_workers(self, libraries: list[str], unfit: dict[str, str]) -> tuple[set[str], dict[str, str]]:
        """The live workers that may run a job, and the reason against each of the others."""
        approved = set()
        refused = {}
        for worker, versions in self._query_versions().items():
            if isinstance(versions, str):
                refused[worker] = versions
            elif mismatch := version_mismatch(versions, self._our_versions, libraries):
                refused[worker] = mismatch
            elif worker in unfit:
                refused[worker] = unfit[worker]
            else:
                approved.add(worker)
        return approved, refused

    def _query_versions(self) -> dict[str, Versions | str]:
        """What each live worker has installed, or why it can't tell. Each worker is asked once."""
        with self._lock:
            known = self._worker_versions
            live = self._live_workers()
            new = [worker for worker in live if worker not in known]
            if new:
                answers = self._client.run(
                    current_versions, workers=new, on_error="return", callback_timeout=_ANSWER_SECONDS
                )
                for worker, answer in answers.items():
                    if isinstance(answer, dict):
                        known[worker] = answer
                    else:
                        known[worker] = f"it can't run Weightsmith ({answer})"
                # One that failed to answer may simply have gone.
                live = self._live_workers()
            # With fixed ports, a later worker at the same address may have other libraries.
            self._worker_versions = {worker: known[worker] for worker in live if worker in known}
            return dict(self._worker_versions)

    def _live_workers(self) -> list[str]:
        if self._client.status != "running":
            raise OSError("the connection closed")
        return list(self._client.nthreads(callback_timeout=_ANSWER_SECONDS))

    def _on_progress(self, event: tuple[float, tuple[str, _Report]]) -> None:
        parcel_id, report = event[1]
        if listener := self._progress_listeners.get(parcel_id):
            listener(report)

    @contextlib.contextmanager
    def _explain_errors(self, problem: str) -> Iterator[None]:
        """Turn Dask's errors into a message that says that the scheduler has this `problem`."""
        import asyncio
        import concurrent.futures

        try:
            yield
        except WeightsmithError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError | concurrent.futures.CancelledError):
                cause = "the connection closed"
            else:
                cause = without_secrets(str(error), self._address).strip().partition("\n")[0].rstrip(".")
            raise WeightsmithError(
                f"the scheduler {public_url(self._address)} {problem}: {cause or type(error).__name__}. "
                "To build on this machine, set project.cluster.address=null."
            ) from None


def _silence_dask() -> None:
    """Dask's own logs and warnings would break into the terminal's display. Our messages say what matters."""
    for name in ("distributed", "tornado"):
        logger = logging.getLogger(name)
        logger.handlers = [logging.NullHandler()]
        logger.propagate = False
    warnings.filterwarnings("ignore", module="distributed")


def _count_starts(stages: list[str]) -> int:
    """How often a job was started, given the stages that it reported. Each start repeats the first."""
    if not stages:
        return 0
    return stages.count(stages[0])


def _wait_briefly(future: Any) -> bool:
    """Wait up to `_POLL_SECONDS` for the future, and return whether it is done.

    It polls because Dask runs callbacks in a pool that is gone once Ctrl-C has ended Python's threads.
    """
    deadline = time.monotonic() + _POLL_SECONDS
    while not future.done() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(future.done())


def _all_refused(refusals: list[str]) -> WeightsmithError:
    lines = ["no worker of the cluster can give this machine's bytes. Make them alike, and restart them."]
    lines += refusals[:_SHOWN_REFUSALS]
    if len(refusals) > _SHOWN_REFUSALS:
        lines.append(f"and {len(refusals) - _SHOWN_REFUSALS} more")
    return WeightsmithError("\n  ".join(lines))

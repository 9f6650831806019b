"""The pool of worker processes that run a build's jobs on this machine."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from weightsmith.engine.run.execute import JobOutput, JobRequest
from weightsmith.engine.run.loader import refuse_too_large
from weightsmith.engine.run.messages import Done
from weightsmith.engine.run.process import WorkerProcess, worker_environment
from weightsmith.errors import WeightsmithError
from weightsmith.findings import Finding
from weightsmith.memory import available_memory

# A worker's environment, unless the user has set these.
_TUNING = {
    # malloc asks for huge pages, so that large tensors cause far fewer faults.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # OpenMP's idle threads sleep soon. By default they spin, which halves the speed on a busy machine.
    "GOMP_SPINCOUNT": "2000",
}


@dataclass(eq=False)
class _PooledWorker:
    process: WorkerProcess
    # The `worker_key` of the requests that it can serve.
    key: str
    # The most bytes that any of its jobs was expected to take.
    memory: int = 0
    # Cleared if what it has loaded turns out to be out of date.
    is_current: bool = True


class Workers:
    """The executor for this machine. A worker serves one model, so what it imports is what that one needs."""

    def __init__(self, most: int, notes: Path | None = None, memory: int | None = None) -> None:
        """Up to `most` workers share `memory` bytes, by default all that is free.

        `notes` is where their temporary folders are noted: see temporary.py.
        """
        self._most = most
        self._notes = notes
        self._memory = memory
        self._is_memory_set = memory is not None
        self._idle: list[_PooledWorker] = []
        self._busy: set[_PooledWorker] = set()
        self._lock = threading.Condition(threading.Lock())
        self._is_closed = False

    def run(self, request: JobRequest, progress: Callable[[str], None]) -> JobOutput:
        """Run a job in a worker, which is kept for the model's next job if it is fit for one."""
        if request.parameters is not None:
            request = replace(request, max_memory=self._budget())
            refuse_too_large(request, is_set=self._is_memory_set)
        worker = self._take(request, progress)
        is_reusable = False
        try:
            done: Done = next(worker.process.ask(request, Done, progress, request.memory, request.log))
            is_reusable = done.reusable and worker.is_current
            return done.output
        finally:
            if not is_reusable:
                worker.process.close()
            with self._lock:
                self._busy.discard(worker)
                if is_reusable:
                    self._idle.append(worker)
                self._lock.notify_all()

    def take_findings(self) -> list[Finding]:
        """Local workers have nothing to warn of."""
        return []

    def retire(self) -> None:
        """Give no worker another job: what it has loaded is out of date, or the build is over."""
        with self._lock:
            for worker in self._busy:
                worker.is_current = False
            while self._idle:
                self._idle.pop().process.close()

    def close(self) -> None:
        """End all workers, also in the middle of a job."""
        self.retire()
        with self._lock:
            self._is_closed = True
            for worker in self._busy:
                worker.process.kill()

    def _budget(self) -> int:
        """What is free is measured once, before any worker has loaded a model."""
        with self._lock:
            if self._memory is None:
                self._memory = available_memory()
            return self._memory

    def _take(self, request: JobRequest, progress: Callable[[str], None]) -> _PooledWorker:
        """Wait for enough memory, and return an idle worker that has the request's model, or a new one."""
        with self._lock:
            while not self._has_memory(request, beside=self._busy):
                progress("waiting for memory")
                self._lock.wait()
                if self._is_closed:
                    raise WeightsmithError("the build has ended")
            worker = self._take_idle(request.worker_key)
            self._make_room(request)
            if worker is None:
                worker = self._start(request)
            worker.memory = max(worker.memory, request.memory)
            self._busy.add(worker)
            return worker

    def _take_idle(self, key: str) -> _PooledWorker | None:
        for worker in self._idle:
            if worker.key == key and worker.process.is_alive:
                self._idle.remove(worker)
                return worker
        return None

    def _make_room(self, request: JobRequest) -> None:
        """End the workers that have been idle longest, until one more fits."""
        while self._idle:
            others = [*self._idle, *self._busy]
            if len(others) < self._most and self._has_memory(request, beside=others):
                return
            self._idle.pop(0).process.close()

    def _has_memory(self, request: JobRequest, beside: Collection[_PooledWorker]) -> bool:
        """Whether the job fits beside these workers. One that may need more than the budget runs alone."""
        taken = sum(worker.memory for worker in beside)
        if not taken or not request.memory:
            return True
        return taken + request.memory <= request.budget()

    def _start(self, request: JobRequest) -> _PooledWorker:
        environment = _TUNING | worker_environment(request, request.plan.job.spec.threads)
        process = WorkerProcess("weightsmith.engine.run.worker", environment, request.log, self._notes)
        return _PooledWorker(process, request.worker_key)

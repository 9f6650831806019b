"""Worker processes, so that nothing in model code can take the build down with it."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from weightsmith.engine.facts import Facts
from weightsmith.engine.run.execute import JobOutput, JobRequest
from weightsmith.engine.run.messages import Done, Progress, Reply, receive, send
from weightsmith.engine.run.temporary import make_temporary, remove_temporary
from weightsmith.errors import WeightsmithError
from weightsmith.memory import available_memory, with_huge_pages
from weightsmith.processes import THREAD_VARIABLES, GuardedProcess, describe_exit, with_threads
from weightsmith.units import format_size

_TEMPORARY_VARIABLES = ("TMPDIR", "TEMP", "TMP")
# What a worker's environment holds that the command's may not.
OUR_VARIABLES = (
    *THREAD_VARIABLES,
    *_TEMPORARY_VARIABLES,
    *("PYTHONHASHSEED", "PYTHONUNBUFFERED", "PYTHONIOENCODING"),
)


class JobFailedError(WeightsmithError):
    def __init__(self, message: str, found: Facts) -> None:
        super().__init__(message)
        # What the job had read, or looked for, by then.
        self.found = found


def worker_environment(request: JobRequest, temporary: Path, threads: int) -> dict[str, str]:
    environment = with_threads(os.environ, threads) | request.caches
    environment |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    environment["PYTHONHASHSEED"] = request.hash_seed
    environment |= dict.fromkeys(_TEMPORARY_VARIABLES, str(temporary))
    return environment


def _memory_hint(request: JobRequest) -> str:
    need = (
        f"A job with this model takes up to about {format_size(request.memory)}, and "
        if request.memory
        else ""
    )
    return (
        f". That is what the system does when it runs out of memory. {need}{format_size(available_memory())} "
        "is free now. Close other programs, run fewer jobs at once, or give the inputs smaller sizes."
    )


class _Process:
    def __init__(self, request: JobRequest, notes: Path | None) -> None:
        self.worker_key, self.memory = request.worker_key, request.memory
        # Cleared if what it has loaded turns out to be out of date.
        self.is_current = True
        self._notes, self._temporary = notes, make_temporary(notes)
        environment = worker_environment(request, self._temporary, request.plan.job.spec.threads)
        with open(request.log, "ab") as log:
            self.child = GuardedProcess(
                [sys.executable, "-P", "-m", "weightsmith.engine.run.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=with_huge_pages(environment),
            )
        # If it dies, processes that it forked would hold the pipe open: this ends them too.
        threading.Thread(target=self.child.wait, daemon=True).start()

    def run(self, request: JobRequest, progress: Callable[[str], None]) -> Done:
        process = self.child.process
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError):
            send(process.stdin, request)
        stage = "starting"
        while isinstance(reply := receive(process.stdout, Reply), Progress):
            progress(stage := reply.stage)
        if reply is None:
            status = process.wait()
            hint = _memory_hint(request) if os.name == "posix" and status == -signal.SIGKILL else ""
            raise WeightsmithError(f"the worker process {describe_exit(status)} while {stage}{hint}")
        if not isinstance(reply, Done):
            raise JobFailedError(reply.message, reply.found)
        return reply

    def kill(self) -> None:
        self.child.kill()
        remove_temporary(self._temporary, self._notes)

    def close(self) -> None:
        self.kill()
        for pipe in (self.child.process.stdin, self.child.process.stdout):
            with contextlib.suppress(OSError):
                if pipe:
                    pipe.close()


class Workers:
    """A worker serves one model only, so that what it imports is what that model needs."""

    def __init__(self, most: int, notes: Path | None = None, memory: int | None = None) -> None:
        """`notes` is where the workers' temporary folders are noted. They share `memory` bytes."""
        self._most, self._notes = most, notes
        self._memory = available_memory() if memory is None and most > 1 else memory or 0
        self._idle: list[_Process] = []
        self._busy: set[_Process] = set()
        self._lock = threading.Condition(threading.Lock())
        self._is_closed = False

    def run(self, request: JobRequest, progress: Callable[[str], None]) -> JobOutput:
        worker = self._take(request, progress)
        reusable = False
        try:
            done = worker.run(request, progress)
            reusable = done.reusable and worker.is_current
            return done.output
        finally:
            if not reusable:
                worker.close()
            with self._lock:
                self._busy.discard(worker)
                if reusable:
                    self._idle.append(worker)
                self._lock.notify_all()

    def notes(self) -> list[str]:
        return []

    def retire(self) -> None:
        """Give no worker another job: what it has loaded is out of date, or the build is over."""
        with self._lock:
            for worker in self._busy:
                worker.is_current = False
            while self._idle:
                self._idle.pop().close()

    def close(self) -> None:
        self.retire()
        with self._lock:
            self._is_closed = True
            for worker in self._busy:
                worker.kill()

    def _has_room(self, request: JobRequest, beside: Collection[_Process]) -> bool:
        """A job that is too large even by itself is tried alone."""
        taken = sum(worker.memory for worker in beside)
        return not (taken and request.memory) or taken + request.memory <= self._memory

    def _take(self, request: JobRequest, progress: Callable[[str], None]) -> _Process:
        with self._lock:
            while not self._has_room(request, self._busy):
                progress("waiting for memory")
                self._lock.wait()
                if self._is_closed:
                    raise WeightsmithError("the build has ended")
            fitting = [idle for idle in self._idle if idle.worker_key == request.worker_key]
            worker = next((idle for idle in fitting if idle.child.process.poll() is None), None)
            if worker:
                self._idle.remove(worker)
            while self._idle and not (
                len(self._idle) + len(self._busy) < self._most
                and self._has_room(request, [*self._idle, *self._busy])
            ):
                self._idle.pop(0).close()
            worker = worker or _Process(request, self._notes)
            worker.memory = max(worker.memory, request.memory)
            self._busy.add(worker)
            return worker

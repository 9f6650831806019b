"""Worker processes, so that nothing in model code can take the build down with it."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from weightsmith.engine.facts import Facts
from weightsmith.engine.run.execute import JobOutput, JobRequest
from weightsmith.engine.run.messages import Done, Progress, Reply, receive, send
from weightsmith.engine.run.temporary import make_temporary, remove_temporary
from weightsmith.errors import WeightsmithError
from weightsmith.processes import THREAD_VARIABLES, GuardedProcess, describe_exit, with_threads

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


class _Process:
    def __init__(self, request: JobRequest, notes: Path | None) -> None:
        self.worker_key = request.worker_key
        self._notes, self._temporary = notes, make_temporary(notes)
        environment = worker_environment(request, self._temporary, request.plan.job.spec.threads)
        with open(request.log, "ab") as log:
            self.child = GuardedProcess(
                [sys.executable, "-P", "-m", "weightsmith.engine.run.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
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
            raise WeightsmithError(f"the worker process {describe_exit(process.wait())} while {stage}")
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

    def __init__(self, most: int, notes: Path | None = None) -> None:
        """`notes` is where the workers' temporary folders are noted."""
        self._most, self._notes = most, notes
        self._idle: list[_Process] = []
        self._busy: set[_Process] = set()
        self._lock = threading.Lock()

    def run(self, request: JobRequest, progress: Callable[[str], None]) -> JobOutput:
        worker = self._take(request)
        reusable = False
        try:
            done = worker.run(request, progress)
            reusable = done.reusable
            return done.output
        finally:
            with self._lock:
                self._busy.discard(worker)
                if reusable:
                    self._idle.append(worker)
            if not reusable:
                worker.close()

    def notes(self) -> list[str]:
        return []

    def retire(self) -> None:
        """End the idle workers: the code that they hold is out of date, or the build is over."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def close(self) -> None:
        self.retire()
        with self._lock:
            for worker in self._busy:
                worker.kill()

    def _take(self, request: JobRequest) -> _Process:
        with self._lock:
            fitting = [idle for idle in self._idle if idle.worker_key == request.worker_key]
            worker = next((idle for idle in fitting if idle.child.process.poll() is None), None)
            if worker:
                self._idle.remove(worker)
            while not worker and self._idle and len(self._idle) + len(self._busy) >= self._most:
                self._idle.pop(0).close()
            worker = worker or _Process(request, self._notes)
            self._busy.add(worker)
            return worker

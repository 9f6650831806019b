"""Starts the process that measures, since the model's code never runs in a command's own."""

import contextlib
import getpass
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path

from weightsmith.bench.messages import BenchRequest, Candidate, Finished, Note, Reply, Request
from weightsmith.bench.timings import Timing
from weightsmith.engine import cleanup as recovery
from weightsmith.engine.activity import Activity
from weightsmith.engine.dispatch import job_request
from weightsmith.engine.project.lock import exclusive
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.run.execute import JobRequest
from weightsmith.engine.run.messages import Failed, Progress, receive, send
from weightsmith.engine.run.temporary import make_temporary, remove_temporary
from weightsmith.engine.run.workers import worker_environment
from weightsmith.engine.staleness.assessment import Assessment, BuildContext
from weightsmith.errors import WeightsmithError
from weightsmith.processes import GuardedProcess, describe_exit
from weightsmith.storage.locks import locked
from weightsmith.storage.paths import portable_path
from weightsmith.storage.secrets import Secrets
from weightsmith.tensors.parallel import usable_cores


@contextlib.contextmanager
def holding(project: Project) -> Iterator[None]:
    """Nothing else builds in the project meanwhile."""
    with exclusive(project.root) as is_outermost:
        if is_outermost:
            recovery.recover(project)
        yield


def alone() -> contextlib.AbstractContextManager[None]:
    """No other command of this user takes timings meanwhile, in any project."""
    return locked(
        Path(tempfile.gettempdir(), f"weightsmith-timing-{getpass.getuser()}.lock"),
        lambda: print("waiting for other timings on this machine to finish", file=sys.stderr, flush=True),
    )


def built_request(project: Project, plan: Plan, activity: Activity, log_name: str) -> JobRequest:
    """Where an artifact that is up to date has its files, and the source has its own."""
    context = BuildContext(project, usable_cores(), network="reuse")
    seen = Assessment(context, plan, activity)
    assert seen.record is not None
    _ = seen.dependencies.declared, seen.dependencies.declared_check
    log = project.state.make_folder(project.state.folder / "logs" / plan.job.recipe) / f".{log_name}.log"
    return job_request(context, seen.dependencies, seen.folder, log, seen.record.entry.details)


def replies(
    project: Project, request: Request, activity: Activity, deadline: float | None = None
) -> Generator[Timing | Candidate | Note]:
    """Raises TimeoutError at the deadline. The process ends with the generator."""
    first = request.artifacts[0] if isinstance(request, BenchRequest) else request.plain
    log, secrets = Path(first.log), Secrets(first.plan.job, project.settings)
    threads = (isinstance(request, BenchRequest) and request.threads) or first.plan.job.spec.threads
    with contextlib.ExitStack() as stack:
        temporary = make_temporary(project.state.scratch)
        stack.callback(remove_temporary, temporary, project.state.scratch)
        stack.callback(secrets.hide_in_file, log)
        child = GuardedProcess(
            [sys.executable, "-P", "-m", "weightsmith.bench.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(open(log, "wb")),
            env=worker_environment(first, temporary, threads),
        )
        stack.callback(child.kill)
        assert child.process.stdin
        send(child.process.stdin, request)
        received: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(child, received), daemon=True).start()
        threading.Thread(target=child.wait, daemon=True).start()
        while True:
            try:
                reply = received.get(timeout=deadline and max(deadline - time.monotonic(), 0))
            except queue.Empty:
                raise TimeoutError from None
            if isinstance(reply, Finished):
                return
            if isinstance(reply, Progress):
                activity.set(reply.stage)
            elif reply is None or isinstance(reply, Failed):
                died = None if reply else f"the process {describe_exit(child.wait())} while {activity.stage}"
                message = secrets.hide(reply.message if reply else died or "")
                raise WeightsmithError(f"{message}\nlog: {portable_path(log, project.root)}")
            else:
                yield reply


def _listen(child: GuardedProcess, received: "queue.SimpleQueue[Reply | None]") -> None:
    assert child.process.stdout
    with child.process.stdout as pipe:
        while reply := receive(pipe, Reply):
            received.put(reply)
    received.put(None)

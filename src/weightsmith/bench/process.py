"""The command's side of `bench` and `tune`: its locks, its requests, and the worker that serves them."""

import contextlib
import getpass
import sys
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path

from msgspec.structs import replace

from weightsmith.bench.messages import Candidate, Finished, Note, Reply, Request
from weightsmith.bench.timings import Timing
from weightsmith.engine import cleanup
from weightsmith.engine.activity import Activity
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.project.state import project_lock
from weightsmith.engine.run.execute import JobRequest
from weightsmith.engine.run.process import JobFailedError, WorkerProcess, worker_environment
from weightsmith.engine.staleness.context import BuildContext
from weightsmith.errors import WeightsmithError
from weightsmith.processes import ProcessError
from weightsmith.storage.locks import locked
from weightsmith.storage.paths import portable_path
from weightsmith.storage.secrets import Secrets
from weightsmith.threads import usable_cores


@contextlib.contextmanager
def locked_project(project: Project) -> Iterator[None]:
    """Hold the project's lock, so that nothing else builds in it, and clear up after the last command."""
    with project_lock(project.root) as is_outermost:
        if is_outermost:
            cleanup.recover(project)
        yield


def timing_lock() -> contextlib.AbstractContextManager[None]:
    """A lock under which no other command of this user takes timings, in any project."""
    return locked(
        Path(tempfile.gettempdir(), f"weightsmith-timing-{getpass.getuser()}.lock"),
        lambda: print("waiting for other timings on this machine to finish", file=sys.stderr, flush=True),
    )


def built_request(project: Project, plan: Plan, activity: Activity, log_name: str) -> JobRequest:
    """A request for an artifact that is up to date. Its `staging` is the folder that it is published in."""
    job = plan.job
    context = BuildContext(project, usable_cores(), network="reuse")
    record = context.records.load(job.recipe, job.name)
    assert record is not None
    log = project.state.make_folder(project.logs_dir / job.recipe) / f".{log_name}.log"
    inputs = context.inputs_of(plan, activity)
    request = inputs.request(inputs.open_all(), context.recipe_folder(job), log, record.entry.details)
    return replace(request, max_memory=project.settings.project.max_memory)


def run_in_worker(
    project: Project, request: Request, activity: Activity, deadline: float | None = None
) -> Generator[Timing | Candidate | Note]:
    """Start a worker for the request, and yield its replies. The worker ends with the generator.

    Raises TimeoutError at the deadline, which is a value of `time.monotonic`.
    """
    job = request.first_job
    log = Path(job.log)
    secrets = Secrets(job.plan.job, project.settings)
    log.write_bytes(b"")
    environment = worker_environment(job, request.model_threads)
    worker = WorkerProcess("weightsmith.bench.worker", environment, job.log, project.state.scratch)
    try:
        if deadline is not None:
            worker.set_deadline(deadline)
        for reply in worker.ask(request, Reply, activity.set):
            if isinstance(reply, Finished):
                return
            yield reply
    except (JobFailedError, ProcessError) as error:
        message = secrets.hide(str(error))
        raise WeightsmithError(f"{message}\nlog: {portable_path(log, project.root)}") from None
    finally:
        worker.close()
        secrets.hide_in_file(log)

"""A worker process: it runs the jobs of one model, which it loads once."""

import importlib
import os
import queue
import sys
import threading
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from weightsmith.engine.facts import Facts
from weightsmith.engine.failures import failure_log, failure_message
from weightsmith.engine.run.execute import JobRequest, execute
from weightsmith.engine.run.found import FoundFacts
from weightsmith.engine.run.loader import Loader
from weightsmith.engine.run.messages import Done, Failed, Progress, Reply, receive, send, take_pipes
from weightsmith.formats.registry import BUILT_IN, format_class, format_of, installed_formats
from weightsmith.memory import collect_seldom, without_collecting
from weightsmith.models.kinds import registry as kinds
from weightsmith.schema.job import Job
from weightsmith.tracking.hooks.origins import busy
from weightsmith.tracking.tracker import Event, watch


class _Worker:
    def __init__(self, replies: IO[bytes]) -> None:
        self._replies = replies
        self._loader = Loader()
        # The user's code may set variables; what counts is what it was started with.
        self._environment = dict(os.environ)
        # The temporary folder and every job's staging area, since the model's reads outlast a job.
        self._scratch: list[str] = []

    def run(self, request: JobRequest) -> Reply:
        _send_output_to(request.log)
        os.chdir(request.root)
        if not self._scratch:
            self._scratch.append(os.environ["TMPDIR"])
            roots = [os.path.abspath(folder) for folder in request.import_roots]
            watch.start(roots, os.path.join(self._scratch[0], "weightsmith-journal"))
        self._scratch.append(os.path.dirname(request.staging))
        watch.next_job()
        # What the job writes, up to its very end, decides which of its reads count.
        moments: list[list[Event]] = []

        def remember(checked: bool) -> Facts:
            moments.append(watch.events(with_model=checked or writes_model))
            return {}

        try:
            _follow_plugins(request.plan.job)
            if request.plan.uses_model or request.plan.compares:
                _import_torch()
            format_ = format_of(request.plan.job)
            materials = self._loader.materials(request, format_, self._progress)
            writes_model = request.plan.uses_model or request.plan.uses_inputs
            output = execute(format_, materials, Path(request.staging), request.details, remember)
            written, checked = (self._facts(request, events) for events in moments)
            output = replace(output, build_found=written, check_found=checked)
            return Done(output, self._loader.session is None or self._loader.session.is_pristine())
        except (Exception, SystemExit) as error:
            print(failure_log(error), end="", file=sys.stderr)
            return Failed(failure_message(error), self._facts(request, watch.events(True), has_failed=True))
        finally:
            sys.stdout.flush()
            sys.stderr.flush()

    def _facts(self, request: JobRequest, events: list[Event], has_failed: bool = False) -> Facts:
        with busy:
            found = FoundFacts(request, self._environment, dict(watch.written), self._scratch)
            return found.of(events, has_failed)

    def _progress(self, stage: str) -> None:
        send(self._replies, Progress(stage))


def _follow_plugins(job: Job) -> None:
    """Other packages' formats and kinds count as the user's code, with all their modules."""
    for name in {each.format for each in (job, job.parent) if each} - BUILT_IN.keys():
        # An unknown one gets its message when it is asked for.
        if name in installed_formats():
            location, distribution = installed_formats()[name]
            watch.follow_plugin(location, distribution)
            with watch.separately():
                format_class(name)
                watch.note_import(location)
    if (name := job.spec.kind_name) and name not in kinds.BUILT_IN and name in kinds.installed_kinds():
        location, distribution = kinds.installed_kinds()[name]
        watch.follow_plugin(location, distribution, makes_model=True)
        with watch.separately():
            kinds.kind_class(name)
            watch.note_import(location)


def _import_torch() -> None:
    """It makes half a million permanent objects, and looking for garbage among them costs a tenth more."""
    if "torch" not in sys.modules:
        with without_collecting(freeze=True):
            importlib.import_module("torch")


def _send_output_to(log: str) -> None:
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def main() -> None:
    collect_seldom()
    requests, replies = take_pipes()
    waiting: queue.SimpleQueue[JobRequest] = queue.SimpleQueue()

    def listen() -> None:
        while request := receive(requests, JobRequest):
            waiting.put(request)
        # Whoever started us has gone, perhaps in the middle of a job.
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    worker = _Worker(replies)
    while True:
        request = waiting.get()
        send(replies, worker.run(request))


if __name__ == "__main__":
    main()

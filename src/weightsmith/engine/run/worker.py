"""A worker process: it runs the jobs of one model, which it loads once."""

import faulthandler
import gc
import os
import queue
import sys
import threading
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING

from weightsmith.engine.facts import Facts
from weightsmith.engine.failures import failure_log, failure_message
from weightsmith.engine.run.execute import JobRequest, execute
from weightsmith.engine.run.messages import Done, Failed, Progress, Reply, receive, send
from weightsmith.engine.run.workers import OUR_VARIABLES
from weightsmith.formats.materials import Materials, Parent
from weightsmith.formats.registry import format_of
from weightsmith.models.code_watch import watch
from weightsmith.models.saved_arguments import spec_with_saved_arguments
from weightsmith.schema.source import Source
from weightsmith.transforms.source import LoadedSource, load_source

if TYPE_CHECKING:
    from weightsmith.models.session import ModelSession


class _Worker:
    def __init__(self, replies: IO[bytes]) -> None:
        self._replies = replies
        self._session: ModelSession | None = None
        self._source: LoadedSource | None = None

    def run(self, request: JobRequest) -> Reply:
        _send_output_to(request.log)
        os.chdir(request.root)
        watch.of_job.clear()
        try:
            materials = Materials(
                format_of(request.plan.job),
                Path(request.root),
                open_source=lambda: self._open_source(request),
                open_session=lambda: self._open_session(request),
                parent=Parent(Path(request.parent[0]), request.parent[1]) if request.parent else None,
                threads=request.threads,
                progress=self._progress,
                source_file=lambda: Path(next(iter(request.locations.values()))),
            )
            writes_model = request.plan.uses_model or request.plan.uses_inputs
            output = execute(
                materials,
                Path(request.staging),
                request.details,
                lambda checked: _found(checked or writes_model),
            )
            return Done(output, self._session is None or self._session.is_pristine())
        except (Exception, SystemExit) as error:
            print(failure_log(error), end="", file=sys.stderr)
            return Failed(failure_message(error))
        finally:
            sys.stdout.flush()
            sys.stderr.flush()

    def _progress(self, stage: str) -> None:
        send(self._replies, Progress(stage))

    def _open_source(self, request: JobRequest) -> LoadedSource:
        if self._source is None:
            assert isinstance(request.plan.job.spec.source, Source)
            self._source = load_source(
                request.plan.job.spec.source, lambda path: Path(request.locations[path])
            )
        return self._source

    def _open_session(self, request: JobRequest) -> "ModelSession":
        if self._session is None:
            self._progress("loading the model")
            # Importing torch makes very many objects that never die, and collecting among them is slow.
            gc.disable()
            from weightsmith.models.session import ModelSession

            gc.freeze()
            gc.enable()
            spec = spec_with_saved_arguments(request.plan.job.spec, lambda: self._open_source(request))
            self._session = ModelSession(
                spec, None if spec.source == "model" else self._open_source(request).weights
            )
            self._progress("writing" if request.details is None else "checking")
        return self._session


def _found(with_model: bool) -> Facts:
    if with_model:
        watch.note_extensions()
    found = (watch.of_model if with_model else {}) | watch.of_job
    return {key: found[key] for key in sorted(found) if key.removeprefix("env:") not in OUR_VARIABLES}


@cache
def _start_watching(root: str, import_roots: tuple[str, ...]) -> None:
    watch.start(Path(root), import_roots)


def _send_output_to(log: str) -> None:
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def main() -> None:
    # The pipes move aside, so that model code can print and read its stdin without harm.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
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
        _start_watching(request.root, request.import_roots)
        send(replies, worker.run(request))


if __name__ == "__main__":
    main()

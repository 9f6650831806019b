"""What runs in a build's worker process: the jobs of one model, which is loaded once, with tracking on."""

import contextlib
import json
import os
import sys
from pathlib import Path

from msgspec import to_builtins
from msgspec.structs import replace

from weightsmith.engine.run.execute import KIND_FILE, JobRequest, execute
from weightsmith.engine.run.loader import Loader
from weightsmith.engine.run.messages import Advice, Done, Failed, Progress, report_failure
from weightsmith.engine.run.process import OUR_VARIABLES, SendReply, serve
from weightsmith.engine.sources.downloads import DOWNLOADS
from weightsmith.formats.registry import BUILT_IN, format_class, format_of, installed_formats
from weightsmith.memory import without_collecting
from weightsmith.models.kinds import registry as kinds
from weightsmith.models.targets import UserCodeError
from weightsmith.processes import THREAD_VARIABLES, with_users_threads
from weightsmith.schema.job import Job
from weightsmith.storage.paths import artifact_files
from weightsmith.tracking.event_facts import TrackedJob, facts_from_events
from weightsmith.tracking.facts import Facts
from weightsmith.tracking.hooks.origins import busy
from weightsmith.tracking.tracker import Event, tracker


class _Worker:
    def __init__(self) -> None:
        self._loader = Loader()
        # The user's code may set variables; what counts is what it was started with.
        self._environment = dict(os.environ)
        # The temporary folder and every job's staging area, since the model's reads outlast a job.
        self._scratch: list[str] = []

    def handle(self, request: JobRequest, send_reply: SendReply) -> Done | Failed:
        _send_output_to(request.log)
        os.chdir(request.root)
        if not self._scratch:
            self._start_tracking(request)
        self._scratch.append(os.path.dirname(request.staging))
        tracker.next_job()
        try:
            return self._run_job(request, send_reply)
        except (Exception, SystemExit) as error:
            found = self._facts(request, tracker.events(with_model=True), has_failed=True)
            failed = report_failure(error, found)
            if isinstance(error, UserCodeError):
                return replace(failed, message=failed.message + self._loader.streaming_hint(request))
            return failed

    def _start_tracking(self, request: JobRequest) -> None:
        temporary = os.environ["TMPDIR"]
        self._scratch.append(temporary)
        import_roots = [os.path.abspath(folder) for folder in request.import_roots]
        tracker.start(import_roots, os.path.join(temporary, "weightsmith-journal"))

    def _run_job(self, request: JobRequest, send_reply: SendReply) -> Done:
        plan = request.plan
        _follow_plugins(plan.job)
        send_reply(Advice(format_of(plan.job).advice()))
        if plan.uses_model or plan.compares:
            _import_torch()

        writing_events: list[Event] = []

        def keep_writing_events() -> None:
            writing_events.extend(tracker.events(with_model=plan.uses_model or plan.uses_inputs))

        context = self._loader.context(request, lambda stage: send_reply(Progress(stage)))
        output = execute(plan.job, context, Path(request.staging), request.details, keep_writing_events)
        all_events = tracker.events(with_model=True)
        # Events become facts only here: what the job writes, up to its very end, decides which reads count.
        output = replace(
            output,
            build_found=self._facts(request, writing_events),
            check_found=self._facts(request, all_events),
        )
        return Done(output, reusable=self._loader.is_pristine())

    def _facts(self, request: JobRequest, events: list[Event], has_failed: bool = False) -> Facts:
        with busy:
            return facts_from_events(
                self._tracked_job(request, events), events, dict(tracker.written), has_failed
            )

    def _tracked_job(self, request: JobRequest, events: list[Event]) -> TrackedJob:
        job = request.plan.job
        recipe_folder = os.path.abspath(os.path.join(request.root, *request.outputs[:1], job.recipe))
        ignored_variables = set(OUR_VARIABLES)
        # A command gets the user's own numbers of threads. The format is asked only if that matters, since
        # a job may have failed for want of its format.
        reads_threads = any(event.kind == "env" and event.name in THREAD_VARIABLES for event in events)
        if reads_threads and format_class(job.format).runs_a_program:
            ignored_variables.difference_update(THREAD_VARIABLES)
        return TrackedJob(
            root=request.root,
            outputs=request.outputs,
            import_roots=request.import_roots,
            text=json.dumps(to_builtins(job), ensure_ascii=False),
            recipe_folder=recipe_folder,
            downloads_folder=os.path.abspath(os.path.join(request.root, DOWNLOADS)),
            ignored_files=_covered_files(request, recipe_folder),
            scratch_folders=self._scratch,
            environment=with_users_threads(self._environment),
            ignored_variables=ignored_variables,
        )


def _covered_files(request: JobRequest, recipe_folder: str) -> set[str]:
    """The job's own output, which is no input, and the inputs that other facts cover, such as the parent."""
    job = request.plan.job
    files: set[str] = set()
    if request.plan.uses_source_file:
        files.update(request.locations.values())
    if request.plan.uses_kind:
        files.update(file for name, file in request.locations.items() if name.startswith(KIND_FILE))
    artifacts = [(job, os.path.join(recipe_folder, os.path.normpath(job.file)))]
    if job.parent and request.parent:
        artifacts.append((job.parent, request.parent.path))
    for artifact, path in artifacts:
        files.add(path)
        # The job's own artifact may have no manifest yet, or a damaged one.
        with contextlib.suppress(OSError, ValueError, LookupError):
            files.update(map(str, artifact_files(artifact, Path(path), with_manifest=True)))
    return files


def _follow_plugins(job: Job) -> None:
    """Track other packages' formats and kinds as the user's code, with all their modules."""
    formats = {used.format for used in (job, job.parent) if used}
    for name in formats - BUILT_IN.keys():
        # An unknown one gets its message when it is asked for.
        if name in installed_formats():
            location, distribution = installed_formats()[name]
            tracker.follow_plugin(location, distribution)
            with tracker.separately():
                format_class(name)
                tracker.note_import(location)
    kind = job.spec.kind_name
    if kind and kind not in kinds.BUILT_IN and kind in kinds.installed_kinds():
        location, distribution = kinds.installed_kinds()[kind]
        tracker.follow_plugin(location, distribution, makes_model=True)
        with tracker.separately():
            kinds.kind_class(kind)
            tracker.note_import(location)


def _import_torch() -> None:
    """Import torch with the garbage collector off.

    It makes half a million permanent objects, and looking for garbage among them costs a tenth more.
    """
    if "torch" not in sys.modules:
        with without_collecting(freeze=True):
            import weightsmith.models.session  # noqa: F401


def _send_output_to(log: str) -> None:
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


if __name__ == "__main__":
    serve(JobRequest, _Worker().handle)

"""Running one command's jobs: it owns the workers, repeats a job whose inputs changed, and words failures."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from weightsmith.engine import cleanup
from weightsmith.engine.activity import Activity
from weightsmith.engine.build import BuildAttempt, Executor, MakeFirst
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.results import InputChangedError, Result, ShownResult, failure_log, failure_message
from weightsmith.engine.run.messages import failure_cause
from weightsmith.engine.run.process import JobFailedError
from weightsmith.engine.run.workers import Workers
from weightsmith.engine.sources.downloads import Network
from weightsmith.engine.staleness.context import BuildContext
from weightsmith.engine.staleness.failures import standing_failure
from weightsmith.errors import WeightsmithError
from weightsmith.findings import Finding
from weightsmith.memory import collect_seldom
from weightsmith.schema.job import Job
from weightsmith.storage.ownership import discard
from weightsmith.storage.paths import portable_path
from weightsmith.storage.secrets import Secrets
from weightsmith.text import escape_controls
from weightsmith.threads import usable_cores

_MOST_ATTEMPTS = 3


class Builder:
    """Builds artifacts. Use it while holding the project's lock, and close it afterwards."""

    def __init__(
        self,
        project: Project,
        parallel: int = 1,
        afresh: bool = False,
        network: Network = "download",
        make_first: MakeFirst = lambda task, paths: False,
    ) -> None:
        """`build` may be called from `parallel` threads at once. For `afresh`, see BuildContext."""
        collect_seldom()
        threads = max(1, usable_cores() // parallel)
        self._project = project
        self._context = BuildContext(project, threads, afresh, network)
        self._make_first = make_first
        self._executor = _new_executor(project, parallel)
        # The tasks that are running, or that Ctrl-C cut short.
        self._unfinished: set[str] = set()
        cleanup.note_unfinished(project)

    def build(
        self, plan: Plan, activity: Activity, siblings: Sequence[Job] = (), retry: bool = True
    ) -> ShownResult:
        """Bring one artifact up to date. A failure of the job is returned as a result, and never raised.

        `siblings` are the recipe's other artifacts, whose files it must not overwrite. Without `retry`, an
        earlier failure is returned again if nothing has changed since.
        """
        log = self._project.log_file(plan.job)
        secrets = Secrets(plan.job, self._project.settings)
        self._unfinished.add(plan.task)
        try:
            shown = self._result_if_fresh(plan, activity)
            if shown is None and not retry:
                shown = self._remembered_failure(plan, activity)
            if shown is None:
                self._context.records.drop_failure(plan)
                self._project.state.make_folder(log.parent)
                discard(log)
                shown = self._build_until_stable(plan, activity, siblings)
        except Exception as error:
            shown = self._failure(plan, error, log)
        finally:
            secrets.hide_in_file(log)
        self._unfinished.discard(plan.task)

        warnings = [
            Finding(warning.code, escape_controls(secrets.hide(warning.message), keep="\n\t"))
            for warning in activity.warnings
        ]
        return dataclasses.replace(
            shown,
            result=dataclasses.replace(shown.result, reason=secrets.hide(shown.result.reason)),
            summary=secrets.hide(shown.summary),
            seconds=activity.seconds,
            warnings=tuple(dict.fromkeys(warnings)),
        )

    def close(self) -> None:
        """End the workers, prune the cache, and finish syncing the artifacts folder."""
        self._executor.close()
        self._context.cache.close()
        self._context.folder.close()
        if not self._unfinished:
            cleanup.note_finished(self._project)

    def _result_if_fresh(self, plan: Plan, activity: Activity) -> ShownResult | None:
        """Run the tasks that make what the job last read, and ask its servers. None if it is then stale."""
        context = self._context
        job = plan.job
        snapshot = context.records.snapshot(job.recipe, job.name)
        if snapshot is None:
            return None
        try:
            self._make_first(plan.task, snapshot.found)
        except WeightsmithError:
            # The job may not read that any more. If it does, it fails then.
            return None
        if context.afresh or not context.records.is_fresh(plan):
            return None

        inputs = context.inputs_of(plan, activity)
        if snapshot.is_remote:
            inputs.ask_servers()
        record = context.records.load(job.recipe, job.name)
        if record is None or not context.records.is_fresh(plan):
            return None
        folder = context.recipe_folder(job)
        files = tuple(folder / file.path for file in record.entry.files)
        result = Result(plan.task, "fresh", "", files, folder / plan.manifest_file)
        return ShownResult(result, checks=record.entry.checks)

    def _remembered_failure(self, plan: Plan, activity: Activity) -> ShownResult | None:
        """Run the tasks that make what the job read when it failed. None if it is then worth another try."""
        last = self._context.records.failure(plan)
        if last is None or self._context.afresh:
            return None
        try:
            self._make_first(plan.task, last.paths)
        except WeightsmithError:
            return None
        if standing_failure(self._context, plan, activity) is None:
            return None
        return ShownResult(Result(plan.task, "failed", last.reason), is_remembered=True)

    def _build_until_stable(self, plan: Plan, activity: Activity, siblings: Sequence[Job]) -> ShownResult:
        """Try again while the job's inputs change under it.

        A file that has changed during every attempt is taken to be one that the job's own programs update.
        """
        changes: list[set[str]] = []
        while True:
            is_last = len(changes) == _MOST_ATTEMPTS - 1
            self_updating = set.intersection(*changes) if is_last else set()
            attempt = BuildAttempt(
                self._context, self._executor, self._make_first, plan, activity, siblings, self_updating
            )
            try:
                return attempt.run()
            except InputChangedError as error:
                self._executor.retire()
                if error.was_remade:
                    # Another task has made an input only now, so this attempt doesn't count.
                    continue
                if is_last:
                    raise
                changes.append(set(error.names))
            except WeightsmithError as error:
                shown = self._failure(plan, error, self._project.log_file(plan.job))
                reason = Secrets(plan.job, self._project.settings).hide(shown.result.reason)
                if failure := attempt.lasting_failure(reason):
                    self._context.records.save_failure(plan, failure)
                return shown

    def _failure(self, plan: Plan, error: Exception, log: Path) -> ShownResult:
        """Add the error's traceback to the log. The message names the log if anything is in it."""
        message = failure_message(error)
        with contextlib.suppress(OSError), open(log, "a", encoding="utf-8", errors="replace") as file:
            file.write(failure_log(error))
            if file.tell():
                message += f"\nlog: {portable_path(log, self._project.root)}"
        cause = error.cause if isinstance(error, JobFailedError) else failure_cause(error)
        return ShownResult(Result(plan.task, "failed", message), failed_its_check=cause == "check")


def _new_executor(project: Project, parallel: int) -> Executor:
    settings = project.settings.project
    if settings.cluster.address:
        from weightsmith.engine.cluster.executor import Cluster

        return Cluster(project)
    return Workers(parallel, project.state.scratch, settings.max_memory)

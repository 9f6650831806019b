"""Runs one command's jobs: it owns the workers, repeats a job whose inputs moved, and words its failure."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from weightsmith.engine import cleanup as recovery
from weightsmith.engine.activity import Activity
from weightsmith.engine.build import Attempt
from weightsmith.engine.dispatch import Executor
from weightsmith.engine.failures import InputChangedError, failure_log, failure_message
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.results import Result, ShownResult
from weightsmith.engine.run.workers import Workers
from weightsmith.engine.sources.downloads import Network
from weightsmith.engine.staleness.assessment import Assessment, BuildContext
from weightsmith.errors import WeightsmithError
from weightsmith.memory import collect_seldom
from weightsmith.schema.job import Job
from weightsmith.storage.ownership import discard
from weightsmith.storage.paths import portable_path
from weightsmith.storage.secrets import Secrets
from weightsmith.tensors.parallel import usable_cores
from weightsmith.text import escape_controls

ATTEMPTS = 3


class Builder:
    """Use it while holding the project's lock. `build` may be called from `parallel` threads at once."""

    def __init__(
        self,
        project: Project,
        parallel: int = 1,
        afresh: bool = False,
        network: Network = "download",
        make_first: Callable[[str, Iterable[str]], bool] | None = None,
    ) -> None:
        """For `make_first`, see BuildContext."""
        collect_seldom()
        self._context = BuildContext(project, max(1, usable_cores() // parallel), afresh, network)
        if make_first:
            self._context.make_first = make_first
        # Jobs that are running, or that Ctrl-C cut short.
        self._unsettled: set[str] = set()
        self._executor: Executor = Workers(
            parallel, project.state.scratch, project.settings.project.max_memory
        )
        if project.settings.project.cluster.address:
            from weightsmith.engine.cluster.executor import Cluster

            self._executor = Cluster(project)
        recovery.note_unfinished(project)

    def build(self, plan: Plan, activity: Activity, siblings: Sequence[Job] = ()) -> ShownResult:
        """Never raises for a failure of the job. `siblings` are the recipe's other artifacts."""
        project = self._context.project
        log = project.state.folder / "logs" / plan.job.recipe / f"{plan.job.name}.log"
        secrets = Secrets(plan.job, project.settings)
        self._unsettled.add(plan.task)
        try:
            if (report := self._if_still_fresh(plan, activity)) is None:
                project.state.make_folder(log.parent)
                discard(log)
                report = self._build_until_settled(
                    partial(Attempt, self._context, self._executor, plan, activity, siblings, log)
                )
        except Exception as error:
            message = failure_message(error)
            with contextlib.suppress(OSError), open(log, "a", encoding="utf-8", errors="replace") as file:
                file.write(failure_log(error))
                message += f"\nlog: {portable_path(log, project.root)}" if file.tell() else ""
            report = ShownResult(Result(plan.task, "failed", message))
        finally:
            secrets.hide_in_file(log)
        self._unsettled.discard(plan.task)
        warnings = (escape_controls(secrets.hide(each), keep="\n\t") for each in activity.warnings)
        return dataclasses.replace(
            report,
            result=dataclasses.replace(report.result, reason=secrets.hide(report.result.reason)),
            summary=secrets.hide(report.summary),
            seconds=activity.seconds,
            warnings=tuple(dict.fromkeys(warnings)),
        )

    def close(self) -> None:
        self._executor.close()
        self._context.cache.close()
        self._context.folder.close()
        if not self._unsettled:
            recovery.note_finished(self._context.project)

    def _if_still_fresh(self, plan: Plan, activity: Activity) -> ShownResult | None:
        """Run the tasks that make what it last read, and ask its servers. Gives a result if that is all."""
        context, job = self._context, plan.job
        snapshot = context.records.snapshot(job.recipe, job.name)
        if snapshot is None:
            return None
        try:
            context.make_first(plan.task, snapshot.found)
        except WeightsmithError:
            # The job may not read that any more. If it does, it fails then.
            return None
        if context.afresh or not context.records.is_fresh(plan):
            return None
        seen = Assessment(context, plan, activity)
        if snapshot.is_remote:
            seen.dependencies.ask_servers()
        if seen.record is None or not context.records.is_fresh(plan):
            return None
        files = tuple(seen.folder / file.path for file in seen.record.entry.files)
        result = Result(plan.task, "fresh", "", files, seen.folder / plan.manifest_file)
        return ShownResult(result, checks=seen.record.entry.checks)

    def _build_until_settled(self, attempt: Callable[[Collection[str]], Attempt]) -> ShownResult:
        """A file that changes during every attempt is taken to be one that the job's own programs update."""
        changes: list[set[str]] = []
        while True:
            is_last = len(changes) == ATTEMPTS - 1
            try:
                return attempt(set.intersection(*changes) if is_last else ()).run()
            except InputChangedError as error:
                self._executor.retire()
                if not error.was_remade:
                    if is_last:
                        raise
                    changes.append(set(error.names))

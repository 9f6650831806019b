"""What our tasks do when doit asks: say whether they are up to date, build, and clean."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from doit.action import PythonAction
from doit.exceptions import TaskFailed

from weightsmith.engine.activity import Activity
from weightsmith.engine.project.plan import Plan, RecipePlan
from weightsmith.engine.project.project import Project
from weightsmith.engine.records import Records, files_digest
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.catalog import possible_owners
from weightsmith.storage.paths import files_under, portable_path
from weightsmith.storage.urls import redact
from weightsmith.tasks.doit_internals import uses_processes
from weightsmith.tasks.invocation import Invocation, use_threads_unless_forking
from weightsmith.tasks.journal import EARLY_ENTRIES
from weightsmith.tasks.progress import board
from weightsmith.tasks.supervisor import Supervisor

if TYPE_CHECKING:
    from weightsmith.engine.builder import Builder
    from weightsmith.tasks.early import EarlyRunner

# A task, as a task creator yields it.
TaskDict = dict[str, Any]

_PROJECT_TASK_DOCS = {
    "report": "write an HTML report on the artifacts",
    "release": "assemble a release: set release.version",
}
# Our actions print nothing, and doit's capture would swap sys.stdout under the other threads.
_COMMON_KEYS = {"io": {"capture": False}, "verbosity": 0, "meta": {"weightsmith": True}}


class _IsFresh:
    """An `uptodate` check that reads well in `doit info`."""

    # doit asks for this once per task, and working it out takes longer than the check.
    __signature__ = inspect.signature(lambda task, values: None)

    def __init__(self, fresh_digest: Callable[[Plan], str | None], plan: Plan) -> None:
        self._fresh_digest = fresh_digest
        self._plan = plan

    def __call__(self, task: Any, values: Mapping[str, Any]) -> bool:
        # After a kill, the values that doit has saved may be older than our record.
        digest = self._fresh_digest(self._plan)
        return digest is not None and digest == values.get("digest")

    def __repr__(self) -> str:
        return f"something was touched; `weightsmith status {self._plan.task}` says whether it matters"


class _CleanAction(PythonAction):  # type: ignore[misc]
    """A `clean` action that reads well in doit's output. `remove` is told whether it is a dry run."""

    def __init__(self, remove: Callable[[bool], None], what: str) -> None:
        # In a dry run, doit calls only the actions that have a parameter of this name.
        super().__init__(lambda dryrun: remove(dryrun))
        self._what = what

    def __str__(self) -> str:
        return f"remove {self._what}"


class Actions:
    """Makes the actions of our tasks for one command, and runs them with one shared Builder."""

    def __init__(
        self,
        project: Project,
        run: Invocation,
        options: Mapping[str, Any],
        early: EarlyRunner | None,
        supervisor: Supervisor,
    ) -> None:
        """`options` are doit's."""
        self._project = project
        self._run = run
        self._early = early
        self._supervisor = supervisor
        self._parallel = max(int(options.get("num_process") or 1), 1)
        self._afresh = bool(options.get("always"))
        self._records = Records(project)
        self._builder: Builder | None = None
        self._builder_lock = threading.Lock()
        board.project = project
        board.warnings = self._records.warnings
        if run.line.command == "run" and uses_processes(options):
            use_threads_unless_forking()
            # Opened before doit forks, because only this process lives to close it.
            if not run.read_only:
                self._open_builder()

    def artifact_task(self, recipe: RecipePlan, plan: Plan, with_clean: bool) -> TaskDict:
        """The task that builds one artifact, without its dependencies and targets."""
        job = plan.job
        board.plans[plan.task] = plan
        task = {
            "basename": job.recipe,
            "name": job.name,
            "doc": f"{job.file} ({job.format})",
            "actions": [(self._build, [recipe, plan])],
            "uptodate": [_IsFresh(self._fresh_digest, plan)],
            **_COMMON_KEYS,
        }
        if with_clean:
            task["clean"] = self.clean(job.recipe, job.name)
        return task

    def project_task(self, name: str) -> TaskDict:
        """The task `report` or `release`, without its dependencies."""
        task = {
            "basename": name,
            "doc": _PROJECT_TASK_DOCS[name],
            "actions": [(self._run_project_task, [name])],
            **_COMMON_KEYS,
        }
        if name == "report":
            task["clean"] = [_CleanAction(self._remove_report, "the report")]
        return task

    def clean(self, recipe: str, name: str) -> list[PythonAction]:
        """The actions that remove one artifact."""
        return self._clean_actions([(recipe, name)], "its files")

    def clean_leftovers(self, recipe_name: str | None) -> list[PythonAction]:
        """The actions that remove the artifacts that one recipe, or any, no longer declares."""
        from weightsmith.engine.cleanup import leftovers

        project = self._project
        if any(override.keys[1:2] == ("artifacts",) for override in project.overrides):
            # An artifact that an override has deselected is still declared.
            return []
        recipes = project.recipes_named(recipe_name) if recipe_name else project.all_recipes()
        declared = {plan.task for recipe in recipes for plan in recipe.plans.values()}
        return self._clean_actions(leftovers(project, recipe_name, declared), "undeclared artifacts")

    def clean_former_members(self, stem: str) -> list[PythonAction]:
        """The actions that remove the artifacts of recipes that a family no longer has."""
        from weightsmith.engine.cleanup import leftovers

        project = self._project
        if any(override.keys[0] == stem for override in project.overrides):
            return []
        artifacts = [
            (recipe, name)
            for recipe, name in leftovers(project, None, ())
            if stem in possible_owners(recipe, project.files) and not project.recipes_named(recipe)
        ]
        return self._clean_actions(artifacts, "former members")

    def _build(self, recipe: RecipePlan, plan: Plan, task: Any) -> dict[str, Any] | TaskFailed:
        """An artifact's action. Its values are for the user's own tasks, by `getargs` and `result_dep`."""
        # doit also gets here when only its own database is out of date.
        if self._afresh or self._fresh_digest(plan) is None:
            failure = self._bring_up_to_date(recipe, plan, task)
            if failure is not None:
                return TaskFailed(failure)
        folder = self._project.artifacts_dir / plan.job.recipe
        return {
            "file": portable_path(folder / plan.job.file, self._project.root),
            "manifest": portable_path(folder / plan.manifest_file, self._project.root),
            "digest": self._fresh_digest(plan) or self._recorded_digest(plan),
        }

    def _bring_up_to_date(self, recipe: RecipePlan, plan: Plan, task: Any) -> str | None:
        """Returns the message of a failure, or None."""
        if read_only := self._why_read_only():
            if reason := self._why_stale(recipe, plan):
                return f"it is stale ({reason}), and {read_only}"
            return None
        siblings = [other.job for other in recipe.plans.values()]
        retry = plan.task not in self._supervisor.only_for_report
        with board.showing(Activity(plan.task)) as activity:
            try:
                report = self._open_builder().build(plan, activity, siblings, retry)
            except WeightsmithError as error:
                return redact(str(error))
        # doit brings `meta` back to the reporter, also from another process.
        task.meta = task.meta | {"report": report, EARLY_ENTRIES: self._supervisor.entries_for_parent()}
        if report.is_remembered:
            advice = f"Not tried again, as nothing has changed. `doit {plan.task}` retries it."
            return f"{report.result.reason}\n{advice}"
        if report.result.outcome == "failed":
            return report.result.reason
        return None

    def _fresh_digest(self, plan: Plan) -> str | None:
        """The digest of the artifact's files, if its snapshot alone shows that it is up to date."""
        snapshot = self._records.fresh_snapshot(plan)
        if snapshot is None or (snapshot.is_remote and self._run.line.command == "run"):
            return None
        if snapshot.found and self._early and self._early.has_makers(self._absolute(snapshot.found)):
            return None
        return snapshot.digest

    def _recorded_digest(self, plan: Plan) -> str | None:
        record = self._records.load(plan.job.recipe, plan.job.name)
        if record is None:
            return None
        return files_digest(record.entry)

    def _make_first(self, task: str, paths: Iterable[str]) -> bool:
        return self._early is not None and self._early.before_using(task, self._absolute(paths))

    def _absolute(self, paths: Iterable[str]) -> list[str]:
        return [os.path.join(self._project.root, path) for path in paths]

    def _why_read_only(self) -> str | None:
        if self._run.read_only:
            return self._run.read_only
        folder = self._project.artifacts_dir
        if folder.is_dir() and not os.access(folder, os.W_OK):
            return f"{folder} can't be written to"
        return None

    def _why_stale(self, recipe: RecipePlan, plan: Plan) -> str | None:
        """Judged by content and without writing, since making a project read-only changes its stamps."""
        from weightsmith.engine.staleness.status import statuses

        if self._afresh:
            return "asked to build afresh"
        *_, status = statuses(self._project, recipe.with_parents(plan.job.name))
        return status.reason if status.stale else None

    def _run_project_task(self, name: str, task: Any) -> TaskFailed | None:
        from weightsmith.engine.results import failure_message

        write = self._assemble_release if name == "release" else self._write_report
        try:
            with board.showing(Activity(name)) as activity:
                activity.set("assembling")
                task.meta = task.meta | {"note": write()}
        except (WeightsmithError, OSError) as error:
            return TaskFailed(failure_message(error))
        return None

    def _assemble_release(self) -> str:
        from weightsmith.release.assemble.release import assemble_release
        from weightsmith.release.assemble.selection import included

        return assemble_release(self._project, included(self._project, "release"))

    def _write_report(self) -> str:
        from weightsmith.release.assemble.selection import included
        from weightsmith.release.overview import NotBuilt
        from weightsmith.release.report.project_report import write_report
        from weightsmith.tasks.summary.content import redactor_of

        plans = included(self._project, "report")
        hide = redactor_of(self._project, plans)
        entries = self._supervisor.entries_after_failure
        not_built = [
            NotBuilt(task, entry.outcome == "failed", hide(entry.reason))
            for task, entry in entries.items()
            if task in board.plans and entry.outcome in ("failed", "skipped")
        ]
        if entries:
            # Those that the run has not reached are judged by their records.
            plans = [plan for plan in plans if plan.task in entries and entries[plan.task].is_success]
        return write_report(self._project, plans, not_built)

    def _open_builder(self) -> Builder:
        with self._builder_lock:
            if self._builder is None:
                from weightsmith.engine.builder import Builder

                self._builder = Builder(
                    self._project, self._parallel, self._afresh, make_first=self._make_first
                )
                self._run.resources.callback(self._builder.close)
            return self._builder

    def _clean_actions(self, artifacts: list[tuple[str, str]], what: str) -> list[PythonAction]:
        """`artifacts` has a recipe's name and an artifact's for each."""
        if not artifacts:
            return []
        return [_CleanAction(partial(self._remove_artifacts, artifacts), what)]

    def _remove_artifacts(self, artifacts: list[tuple[str, str]], dry_run: bool) -> None:
        from weightsmith.engine.cleanup import clean_artifact

        for recipe, name in artifacts:
            removed = clean_artifact(self._project, recipe, name, dry_run)
            # A folder's many files are one line.
            folder = self._project.artifacts_dir / recipe
            for entry in dict.fromkeys(folder / path.relative_to(folder).parts[0] for path in removed):
                text = portable_path(entry, self._project.root)
                if entry.is_dir() and not set(removed).issuperset(
                    entry / file for file in files_under(entry)
                ):
                    text += ", but for the files there that no build wrote"
                _print_removal(text, dry_run)

    def _remove_report(self, dry_run: bool) -> None:
        from weightsmith.release.report.project_report import remove_report

        if path := remove_report(self._project, dry_run):
            _print_removal(portable_path(path, self._project.root), dry_run)


def _print_removal(what: str, dry_run: bool) -> None:
    verb = "would remove" if dry_run else "removed"
    print(verb, what)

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
from weightsmith.tasks.board import board
from weightsmith.tasks.invocation import Invocation

if TYPE_CHECKING:
    from weightsmith.engine.builder import Builder
    from weightsmith.tasks.early import EarlyRunner

_DOCS = {
    "report": "write an HTML report on the artifacts",
    "release": "assemble a release: set release.version",
}
# Our actions print nothing, and doit's capture would swap sys.stdout under the other threads.
_SHARED = {"io": {"capture": False}, "verbosity": 0, "meta": {"weightsmith": True}}


class _IsFresh:
    """An `uptodate` check that reads well in `doit info`."""

    # doit asks for this once per task, and working it out takes longer than the check.
    __signature__ = inspect.signature(lambda task, values: None)

    def __init__(self, fresh_digest: Callable[[Plan], str | None], plan: Plan) -> None:
        self._fresh_digest, self._plan = fresh_digest, plan

    def __call__(self, task: Any, values: Mapping[str, Any]) -> bool:
        # After a kill, the values that doit has saved may be older than our record.
        digest = self._fresh_digest(self._plan)
        return digest is not None and digest == values.get("digest")

    def __repr__(self) -> str:
        return f"something was touched; `weightsmith status {self._plan.task}` says whether it matters"


class _Cleaning(PythonAction):  # type: ignore[misc]
    def __init__(self, work: Callable[[bool], None], what: str) -> None:
        super().__init__(lambda dryrun: work(dryrun))
        self._what = what

    def __str__(self) -> str:
        return f"remove {self._what}"


class Actions:
    def __init__(
        self, project: Project, run: Invocation, options: Mapping[str, Any], early: EarlyRunner | None
    ) -> None:
        self._project, self._run, self._early = project, run, early
        self._parallel = max(int(options.get("num_process") or 1), 1)
        self._afresh = bool(options.get("always"))
        self._records = Records(project)
        self._builder: Builder | None = None
        self._lock = threading.Lock()
        board.project, board.warnings = project, self._records.warnings
        if run.line.command == "run" and options.get("num_process") and options.get("par_type") != "thread":
            run.use_threads_unless_forking()
            # Opened before doit forks, because only this process lives to close it.
            if not run.read_only:
                self._open_builder()

    def artifact_task(self, recipe: RecipePlan, plan: Plan, with_clean: bool) -> dict[str, Any]:
        job = plan.job
        board.plans[plan.task] = plan
        return {
            "basename": job.recipe,
            "name": job.name,
            "doc": f"{job.file} ({job.format})",
            "actions": [(self._build, [recipe, plan])],
            "uptodate": [_IsFresh(self._fresh_digest, plan)],
            "clean": self.clean(job.recipe, job.name) if with_clean else (),
            **_SHARED,
        }

    def project_task(self, name: str) -> dict[str, Any]:
        task = {
            "basename": name,
            "doc": _DOCS[name],
            "actions": [(self._summarise, [name])],
            **_SHARED,
        }
        if name == "report":
            task["clean"] = [_Cleaning(self._remove_report, "the report")]
        return task

    def clean(self, recipe: str, name: str) -> list[PythonAction]:
        return [_Cleaning(partial(self._remove, [(recipe, name)]), "its files")]

    def clean_leftovers(self, recipe: str | None) -> list[PythonAction]:
        """For artifacts that no recipe declares any more, which is not the same as deselected."""
        from weightsmith.engine.cleaning import leftovers

        if any(override.keys[1:2] == ("artifacts",) for override in self._project.overrides):
            return []
        recipes = self._project.recipes_named(recipe) if recipe else self._project.all_recipes()
        found = leftovers(
            self._project, recipe, {plan.task for each in recipes for plan in each.plans.values()}
        )
        return [_Cleaning(partial(self._remove, found), "undeclared artifacts")] if found else []

    def clean_former_members(self, stem: str) -> list[PythonAction]:
        from weightsmith.engine.cleaning import leftovers

        project = self._project
        published = leftovers(project, None, ())
        found = [
            each
            for each in published
            if stem in possible_owners(each[0], project.files) and not project.recipes_named(each[0])
        ]
        is_overridden = any(override.keys[0] == stem for override in project.overrides)
        return (
            [_Cleaning(partial(self._remove, found), "former members")] if found and not is_overridden else []
        )

    def _build(self, recipe: RecipePlan, plan: Plan, task: Any) -> dict[str, Any] | TaskFailed:
        # doit also gets here when only its own database is out of date.
        has_work = self._afresh or self._fresh_digest(plan) is None
        if has_work and (read_only := self._read_only()):
            if reason := self._staleness(recipe, plan):
                return TaskFailed(f"it is stale ({reason}), and {read_only}")
        elif has_work:
            with board.showing(Activity(plan.task)) as activity:
                siblings = [other.job for other in recipe.plans.values()]
                try:
                    report = self._open_builder().build(plan, activity, siblings)
                except WeightsmithError as error:
                    return TaskFailed(redact(str(error)))
            # doit brings `meta` back to the reporter, also from another process.
            task.meta = task.meta | {"report": report}
            if report.result.outcome == "failed":
                return TaskFailed(report.result.reason)
        folder = self._project.artifacts_dir / plan.job.recipe
        # For the user's own tasks, through `getargs` and `result_dep`.
        return {
            "file": portable_path(folder / plan.job.file, self._project.root),
            "manifest": portable_path(folder / plan.manifest_file, self._project.root),
            "digest": self._fresh_digest(plan) or self._recorded_digest(plan),
        }

    def _fresh_digest(self, plan: Plan) -> str | None:
        """The digest of the artifact's files, if its snapshot alone shows that it is up to date."""
        snapshot = self._records.fresh_snapshot(plan)
        if snapshot is None or (snapshot.is_remote and self._run.line.command == "run"):
            return None
        if snapshot.found and self._early and self._early.has_makers(self._absolute(snapshot.found)):
            return None
        return snapshot.digest

    def _make_first(self, task: str, paths: Iterable[str]) -> bool:
        return self._early is not None and self._early.before_using(task, self._absolute(paths))

    def _absolute(self, paths: Iterable[str]) -> list[str]:
        return [os.path.join(self._project.root, path) for path in paths]

    def _read_only(self) -> str | None:
        folder = self._project.artifacts_dir
        if not self._run.read_only and folder.is_dir() and not os.access(folder, os.W_OK):
            return f"{folder} can't be written to"
        return self._run.read_only

    def _staleness(self, recipe: RecipePlan, plan: Plan) -> str | None:
        """By content, and without writing: making a project read-only changes the stamps of its files."""
        from weightsmith.engine.staleness.status import statuses

        if self._afresh:
            return "asked to build afresh"
        *_, status = statuses(self._project, recipe.with_parents(plan.job.name))
        return status.reason if status.stale else None

    def _recorded_digest(self, plan: Plan) -> str | None:
        record = self._records.load(plan.job.recipe, plan.job.name)
        return files_digest(record.entry) if record else None

    def _summarise(self, name: str, task: Any) -> TaskFailed | None:
        from weightsmith.engine.failures import failure_message
        from weightsmith.release.assemble.release import assemble_release
        from weightsmith.release.assemble.selection import included
        from weightsmith.release.report.project_report import write_report

        write = assemble_release if name == "release" else write_report
        try:
            with board.showing(Activity(name)) as activity:
                activity.set("assembling")
                task.meta = task.meta | {"note": write(self._project, included(self._project, name))}
        except (WeightsmithError, OSError) as error:
            return TaskFailed(failure_message(error))
        return None

    def _open_builder(self) -> Builder:
        with self._lock:
            if self._builder is None:
                from weightsmith.engine.builder import Builder

                self._builder = Builder(
                    self._project, self._parallel, self._afresh, make_first=self._make_first
                )
                self._run.resources.callback(self._builder.close)
            return self._builder

    def _remove(self, artifacts: list[tuple[str, str]], dry_run: bool) -> None:
        from weightsmith.engine.cleaning import clean_artifact

        for recipe, name in artifacts:
            removed = clean_artifact(self._project, recipe, name, dry_run)
            # A folder's many files are one line.
            folder = self._project.artifacts_dir / recipe
            for top in dict.fromkeys(folder / path.relative_to(folder).parts[0] for path in removed):
                shown = portable_path(top, self._project.root)
                if top.is_dir() and not {*removed}.issuperset(top / file for file in files_under(top)):
                    shown += ", but for the files there that no build wrote"
                print(f"{'would remove' if dry_run else 'removed'} {shown}")

    def _remove_report(self, dry_run: bool) -> None:
        from weightsmith.release.report.project_report import remove_report

        if path := remove_report(self._project, dry_run):
            print(f"{'would remove' if dry_run else 'removed'} {portable_path(path, self._project.root)}")

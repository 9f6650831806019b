"""What our tasks do when doit asks: say whether they are up to date, build, and clean."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from doit.action import PythonAction
from doit.exceptions import TaskFailed

from weightsmith.engine.activity import Activity
from weightsmith.engine.plan import Plan, RecipePlan
from weightsmith.engine.project import Project
from weightsmith.engine.records import Records
from weightsmith.errors import WeightsmithError
from weightsmith.storage.paths import portable_path
from weightsmith.tasks.board import board
from weightsmith.tasks.invocation import Invocation

if TYPE_CHECKING:
    from weightsmith.engine.builder import Builder

_DOCS = {
    "report": "write an HTML report on the artifacts",
    "release": "assemble a release: set release.version",
}
# Our actions print nothing, and doit's capture would swap sys.stdout under the other threads.
_UNCAPTURED = {"io": {"capture": False}, "verbosity": 0}


class _IsFresh:
    """An `uptodate` check that reads well in `doit info`."""

    __signature__ = inspect.Signature()

    def __init__(self, records: Records, plan: Plan) -> None:
        self._records, self._plan = records, plan

    def __call__(self) -> bool:
        return self._records.is_fresh(self._plan)

    def __repr__(self) -> str:
        return f"something was touched; `weightsmith status {self._plan.task}` says whether it matters"


class _Cleaning(PythonAction):  # type: ignore[misc]
    def __init__(self, work: Callable[[bool], None], what: str) -> None:
        super().__init__(lambda dryrun: work(dryrun))
        self._what = what

    def __str__(self) -> str:
        return f"remove {self._what}"


class Actions:
    def __init__(self, project: Project, run: Invocation, options: Mapping[str, Any]) -> None:
        self._project, self._run = project, run
        self._parallel = max(int(options.get("num_process") or 1), 1)
        self._afresh = bool(options.get("always"))
        self._records = Records(project)
        self._builder: Builder | None = None
        self._lock = threading.Lock()
        board.project = project

    def artifact_task(self, recipe: RecipePlan, plan: Plan, with_clean: bool) -> dict[str, Any]:
        job = plan.job
        board.plans[plan.task] = plan
        return {
            "basename": job.recipe,
            "name": job.name,
            "doc": f"{job.file} ({job.format})",
            "actions": [(self._build, [recipe, plan])],
            "uptodate": [_IsFresh(self._records, plan)],
            "clean": self.clean(job.recipe, job.name) if with_clean else (),
            **_UNCAPTURED,
        }

    def project_task(self, name: str, plans: list[Plan]) -> dict[str, Any]:
        task = {
            "basename": name,
            "doc": _DOCS[name],
            "actions": [(self._summarise, [name, plans])],
            **_UNCAPTURED,
        }
        task["meta"] = {"weightsmith": True}
        if name == "report":
            task["clean"] = [_Cleaning(self._remove_report, "the report")]
        return task

    def clean(self, recipe: str, name: str) -> list[PythonAction]:
        return [_Cleaning(lambda dry_run: self._remove([(recipe, name)], dry_run), "its files")]

    def clean_leftovers(self, recipe: str | None) -> list[PythonAction]:
        """For artifacts that no recipe declares any more, which is not the same as deselected."""
        from weightsmith.engine.cleaning import leftovers

        if any(override.keys[1:2] == ("artifacts",) for override in self._project.overrides):
            return []
        recipes = self._project.recipes_named(recipe) if recipe else self._project.all_recipes()
        found = leftovers(
            self._project, recipe, {plan.task for each in recipes for plan in each.plans.values()}
        )
        return (
            [_Cleaning(lambda dry_run: self._remove(found, dry_run), "undeclared artifacts")] if found else []
        )

    def _build(self, recipe: RecipePlan, plan: Plan) -> dict[str, Any] | TaskFailed:
        # doit also gets here when only its own database is out of date.
        if self._afresh or not self._records.is_fresh(plan):
            with board.showing(Activity(plan.task)) as activity:
                siblings = [other.job for other in recipe.plans.values()]
                try:
                    builder = self._open_builder()
                except WeightsmithError as error:
                    return TaskFailed(str(error))
                report = board.reports[plan.task] = builder.build(plan, activity, siblings)
            if report.result.outcome == "failed":
                return TaskFailed(report.result.reason)
        folder = self._project.artifacts_dir / plan.job.recipe
        # For the user's own tasks, through `getargs` and `result_dep`.
        record = self._records.load(plan.job.recipe, plan.job.name)
        return {
            "file": portable_path(folder / plan.job.file, self._project.root),
            "manifest": portable_path(folder / plan.manifest_file, self._project.root),
            "digest": _digest_of(record.entry.files) if record else None,
        }

    def _summarise(self, name: str, plans: list[Plan]) -> TaskFailed | None:
        from weightsmith.engine.failures import failure_message
        from weightsmith.release.assemble import assemble_release
        from weightsmith.release.report import write_report

        try:
            with board.showing(Activity(name)) as activity:
                activity.set("assembling")
                board.notes[name] = (assemble_release if name == "release" else write_report)(
                    self._project, plans
                )
        except (WeightsmithError, OSError) as error:
            return TaskFailed(failure_message(error))
        return None

    def _open_builder(self) -> Builder:
        with self._lock:
            if self._builder is None:
                from weightsmith.engine.builder import Builder

                self._builder = Builder(self._project, self._parallel, self._afresh)
                self._run.resources.callback(self._builder.close)
            return self._builder

    def _remove(self, artifacts: list[tuple[str, str]], dry_run: bool) -> None:
        from weightsmith.engine.cleaning import clean_artifact

        for recipe, name in artifacts:
            removed = clean_artifact(self._project, recipe, name, dry_run)
            # A folder's many files are one line.
            folder = self._project.artifacts_dir / recipe
            for top in dict.fromkeys(folder / path.relative_to(folder).parts[0] for path in removed):
                print(f"{'would remove' if dry_run else 'removed'} {portable_path(top, self._project.root)}")

    def _remove_report(self, dry_run: bool) -> None:
        from weightsmith.release.report import remove_report

        if path := remove_report(self._project, dry_run):
            print(f"{'would remove' if dry_run else 'removed'} {portable_path(path, self._project.root)}")


def _digest_of(files: list[Any]) -> str:
    from weightsmith.storage.digests import digest_json

    return digest_json([(file.path, file.blake3) for file in files])

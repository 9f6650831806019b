"""Writes and removes artifacts/report.html, which covers every artifact that is up to date or has failed."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from weightsmith.bench.timings import load_timings
from weightsmith.engine.activity import Activity
from weightsmith.engine.project.plan import Plan, RecipePlan
from weightsmith.engine.project.project import Project
from weightsmith.engine.publish.manifest import read_manifest
from weightsmith.engine.records import Records
from weightsmith.engine.staleness.context import BuildContext
from weightsmith.engine.staleness.failures import standing_failure
from weightsmith.engine.staleness.status import statuses
from weightsmith.errors import WeightsmithError, listing
from weightsmith.release.inputs import source_files
from weightsmith.release.manifest import REPORT
from weightsmith.release.overview import NotBuilt, ShownArtifact, ShownFile, ShownModel
from weightsmith.release.recorded import public
from weightsmith.release.report.page import is_our_page, render_page
from weightsmith.schema.source import parts_of
from weightsmith.storage.ownership import STAGING, Owned, remove_if_empty
from weightsmith.storage.paths import portable_path
from weightsmith.text import counted
from weightsmith.threads import usable_cores


def write_report(project: Project, plans: Sequence[Plan], not_built: Sequence[NotBuilt] = ()) -> str:
    """Write the report, and return a summary for the terminal.

    It covers `plans`, which must be up to date, and any other artifact that is. It lists what this run has
    `not_built`, and any other artifact whose last failure still stands.
    """
    survey = _Survey(project, {plan.task for plan in plans}, not_built)
    models = []
    for recipe in sorted(project.all_recipes(), key=lambda recipe: recipe.name):
        if current := survey.current_plans(recipe):
            models.append(_shown_model(project, current))
    path = project.artifacts_dir / REPORT
    _write_if_changed(project, render_page(models, None, list(survey.not_built.values())))

    failed = sum(each.has_failed for each in survey.not_built.values())
    counts = [
        counted(len(models), "model"),
        counted(sum(len(model.artifacts) for model in models), "artifact"),
    ]
    if failed:
        counts.append(f"{failed:,} failed")
    if len(survey.not_built) > failed:
        counts.append(f"{len(survey.not_built) - failed:,} not built")
    summary = f"{portable_path(path, project.root)}  {', '.join(counts)}"
    if survey.stale:
        summary += f"; left out as stale: {listing(survey.stale, 3)}"
    return summary


def remove_report(project: Project, dry_run: bool) -> Path | None:
    """Remove the report if it is one that we wrote, and return its path."""
    path = project.artifacts_dir / REPORT
    if not _is_our_report(path):
        return None
    if not dry_run:
        _owned(project).remove([REPORT])
    return path


class _Survey:
    """Sorts artifacts into those that are up to date, those that are not built, and those that are stale."""

    def __init__(self, project: Project, just_built: Collection[str], not_built: Sequence[NotBuilt]) -> None:
        """`just_built` and `not_built` are what this run has found."""
        self._project = project
        self._records = Records(project)
        self._just_built = just_built
        self._of_this_run = {each.task: each for each in not_built}
        self.not_built: dict[str, NotBuilt] = {}
        # The tasks of recipes that are built only when asked for, and were built once.
        self.stale: list[str] = []

    def current_plans(self, recipe: RecipePlan) -> list[Plan]:
        """The recipe's plans that are up to date. The others are added to `not_built` or `stale`."""
        unknown = [plan for plan in recipe.plans.values() if plan.task not in self._just_built]
        built_once = {plan.task: plan for plan in unknown if self._records.load(recipe.name, plan.job.name)}
        to_judge = [plan for task, plan in built_once.items() if task not in self._of_this_run]
        fresh = set()
        if to_judge:
            fresh = {status.task for status in statuses(self._project, to_judge) if not status.stale}

        current = []
        for plan in recipe.plans.values():
            if plan.task in self._just_built:
                current.append(plan)
            elif problem := self._problem(recipe, plan, is_fresh=plan.task in fresh):
                has_files = (self._project.artifacts_dir / recipe.name / plan.job.file).exists()
                self.not_built[plan.task] = replace(
                    problem, has_old_files=has_files and plan.task in built_once
                )
            elif plan.task in fresh:
                current.append(plan)
            elif plan.task in built_once:
                self.stale.append(plan.task)
        return current

    def _problem(self, recipe: RecipePlan, plan: Plan, is_fresh: bool) -> NotBuilt | None:
        if plan.task in self._of_this_run:
            return self._of_this_run[plan.task]
        if missing := [needed.task for needed in plan.job.needs if needed.task in self.not_built]:
            return NotBuilt(plan.task, False, f"needs {' '.join(missing)}")
        if is_fresh:
            return None
        if self._records.failure(plan):
            context = BuildContext(self._project, usable_cores(), network="ask")
            if failure := standing_failure(context, plan, Activity(plan.task)):
                return NotBuilt(plan.task, True, failure.reason.replace(f"{self._project.root}{os.sep}", ""))
        if recipe.default:
            return NotBuilt(plan.task, False, "the run stopped before it")
        return None


def _write_if_changed(project: Project, page: bytes) -> None:
    path = project.artifacts_dir / REPORT
    if path.is_file() and path.read_bytes() == page:
        return
    try:
        # The next build clears the staging folder if we are killed.
        _owned(project).write(REPORT, page, project.artifacts_dir / STAGING)
    finally:
        remove_if_empty(project.artifacts_dir / STAGING)


def _owned(project: Project) -> Owned:
    return Owned(project.artifacts_dir, lambda name: _is_our_report(project.artifacts_dir / name))


def _is_our_report(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and is_our_page(path)


def _shown_model(project: Project, plans: Sequence[Plan]) -> ShownModel:
    """One recipe's artifacts, from their published manifests."""
    name = plans[0].job.recipe
    spec = plans[0].job.spec
    lineage = []
    for plan in plans:
        manifest = read_manifest(project.artifacts_dir / name / plan.manifest_file)
        if manifest is None:
            raise WeightsmithError(f"the manifest of {plan.task} has just changed. Run the command again.")
        files = [ShownFile(file["path"], file["size"], file["blake3"]) for file in manifest["files"]]
        lineage.append(ShownArtifact(plan.job.name, manifest["options"], manifest, files))
    target = spec.model["_target_"] if spec.model else spec.kind_name
    source_parts = parts_of(spec.source)
    source = None
    if source_parts:
        source = public(source_parts[0].path, project.root)
    sources = [ShownFile(shown, path.stat().st_size, None) for shown, path in source_files(project, plans)]
    timings = load_timings(project, {plan.job.name: plan for plan in plans})
    return ShownModel(name, target or None, source, sources, lineage, timings)

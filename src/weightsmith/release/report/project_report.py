"""Writes and removes artifacts/report.html, which covers every artifact that is built and up to date."""

from collections.abc import Collection, Sequence
from pathlib import Path

from weightsmith.bench.timings import load_timings
from weightsmith.engine.project.plan import Plan, RecipePlan
from weightsmith.engine.project.project import Project
from weightsmith.engine.publish.manifest import read_manifest
from weightsmith.engine.records import Records
from weightsmith.engine.staleness.status import statuses
from weightsmith.errors import WeightsmithError, listing
from weightsmith.release.inputs import source_files
from weightsmith.release.manifest import REPORT
from weightsmith.release.overview import ShownArtifact, ShownFile, ShownModel
from weightsmith.release.recorded import public
from weightsmith.release.report.page import is_our_page, render_page
from weightsmith.schema.source import parts_of
from weightsmith.storage.ownership import STAGING, Owned, remove_if_empty
from weightsmith.storage.paths import portable_path
from weightsmith.text import counted


def write_report(project: Project, plans: Sequence[Plan]) -> str:
    """Write the report, and return a summary for the terminal.

    It covers `plans`, which must be up to date, and any other artifact that is.
    """
    tasks = {plan.task for plan in plans}
    records = Records(project)
    models = []
    stale = []
    for recipe in sorted(project.all_recipes(), key=lambda recipe: recipe.name):
        current_plans, stale_tasks = _current_and_stale(project, records, recipe, tasks)
        stale += stale_tasks
        if current_plans:
            models.append(_shown_model(project, current_plans))
    path = project.artifacts_dir / REPORT
    _write_if_changed(project, render_page(models, None))

    artifact_count = sum(len(model.artifacts) for model in models)
    counts = f"{counted(len(models), 'model')}, {counted(artifact_count, 'artifact')}"
    summary = f"{portable_path(path, project.root)}  {counts}"
    if stale:
        summary += f"; left out as stale: {listing(stale, 3)}"
    return summary


def remove_report(project: Project, dry_run: bool) -> Path | None:
    """Remove the report if it is one that we wrote, and return its path."""
    path = project.artifacts_dir / REPORT
    if not _is_our_report(path):
        return None
    if not dry_run:
        _owned(project).remove([REPORT])
    return path


def _current_and_stale(
    project: Project, records: Records, recipe: RecipePlan, just_built: Collection[str]
) -> tuple[list[Plan], list[str]]:
    """The recipe's plans that are up to date, and its tasks that were built once but are stale."""
    built_earlier = [
        plan
        for plan in recipe.plans.values()
        if plan.task not in just_built and records.load(recipe.name, plan.job.name)
    ]
    stale = []
    if built_earlier:
        stale = [status.task for status in statuses(project, built_earlier) if status.stale]
    still_current = {plan.task for plan in built_earlier} - set(stale)
    current = [
        plan for plan in recipe.plans.values() if plan.task in just_built or plan.task in still_current
    ]
    return current, stale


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

"""artifacts/report.html, on everything in the project that is built and up to date."""

from collections.abc import Sequence
from pathlib import Path

from weightsmith.bench.timings import load_timings
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.project.state import STAGING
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
from weightsmith.storage.ownership import Owned, remove_if_empty
from weightsmith.storage.paths import portable_path
from weightsmith.units import counted


def write_report(project: Project, plans: Sequence[Plan]) -> str:
    """`plans` are up to date. Returns a few words on what was done."""
    records, tasks = Records(project), {plan.task for plan in plans}
    models, stale = [], []
    for recipe in sorted(project.all_recipes(), key=lambda recipe: recipe.name):
        own = list(recipe.plans.values())
        others = [plan for plan in own if plan.task not in tasks and records.load(recipe.name, plan.job.name)]
        left_out = [status.task for status in statuses(project, others) if status.stale] if others else []
        stale += left_out
        if shown := [p for p in own if p.task in tasks or (p in others and p.task not in left_out)]:
            models.append(_shown_model(project, shown))
    page, path = render_page(models, None), project.artifacts_dir / REPORT
    if not path.is_file() or path.read_bytes() != page:
        try:
            # The next build clears the staging folder if we are killed.
            _owned(project).write(REPORT, page, project.artifacts_dir / STAGING)
        finally:
            remove_if_empty(project.artifacts_dir / STAGING)
    count = sum(len(model.artifacts) for model in models)
    note = (
        f"{portable_path(path, project.root)}  {counted(len(models), 'model')}, {counted(count, 'artifact')}"
    )
    return note + (f"; left out as stale: {listing(stale, 3)}" if stale else "")


def remove_report(project: Project, dry_run: bool) -> Path | None:
    """Remove the report if it is one that we wrote, and return its path."""
    path = project.artifacts_dir / REPORT
    if not _is_our_report(path):
        return None
    if not dry_run:
        _owned(project).remove([REPORT])
    return path


def _owned(project: Project) -> Owned:
    return Owned(project.artifacts_dir, lambda name: _is_our_report(project.artifacts_dir / name))


def _is_our_report(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and is_our_page(path)


def _shown_model(project: Project, plans: Sequence[Plan]) -> ShownModel:
    name, spec = plans[0].job.recipe, plans[0].job.spec
    lineage = []
    for plan in plans:
        manifest = read_manifest(project.artifacts_dir / name / plan.manifest_file)
        if manifest is None:
            raise WeightsmithError(f"the manifest of {plan.task} has just changed. Run the command again.")
        files = [ShownFile(file["path"], file["size"], file["blake3"]) for file in manifest["files"]]
        lineage.append(ShownArtifact(plan.job.name, manifest["options"], manifest, files))
    return ShownModel(
        name,
        spec.model["_target_"] if spec.model else spec.kind_name or None,
        next((public(part.path, project.root) for part in parts_of(spec.source)), None),
        [ShownFile(shown, path.stat().st_size, None) for shown, path in source_files(project, plans)],
        lineage,
        load_timings(project, {plan.job.name: plan for plan in plans}),
    )

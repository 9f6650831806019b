"""Removing what we built, and only that."""

from collections.abc import Collection
from pathlib import Path

from weightsmith.engine.project.project import Project
from weightsmith.engine.publish.folder import ArtifactsFolder
from weightsmith.engine.records import Records


def clean_artifact(project: Project, recipe: str, name: str, dry_run: bool) -> list[Path]:
    records = Records(project)
    record = records.load(recipe, name)
    recorded = record.entry.files if record else []
    removed = ArtifactsFolder(project.artifacts_dir).remove(recipe, name, recorded, dry_run)
    if not dry_run:
        records.forget(recipe, name)
    return removed


def leftovers(project: Project, recipe: str | None, declared: Collection[str]) -> list[tuple[str, str]]:
    """The published artifacts, of one recipe or of all, whose tasks are not `declared` any more."""
    published = ArtifactsFolder(project.artifacts_dir).published(recipe)
    return [(owner, name) for owner, name in published if f"{owner}:{name}" not in declared]

"""Removing things: our artifacts for `doit clean`, and the debris of a build that was cut short."""

import os
from collections.abc import Collection
from pathlib import Path

from weightsmith.engine.project.project import Project
from weightsmith.engine.publish.folder import ArtifactsFolder
from weightsmith.engine.records import Records
from weightsmith.engine.run.temporary import remove_noted
from weightsmith.storage.ownership import (
    COMMAND_LOCKS,
    COMMAND_STAGING,
    STAGING,
    STATE_FOLDER,
    discard,
    remove_if_empty,
    scratch_in,
)

# Where `weightsmith tune` builds its candidates.
TUNE_FOLDER = f"{STATE_FOLDER}/tune"
# This state file exists while a build runs, and holds the name of its artifacts folder.
_UNFINISHED = "unfinished"


def clean_artifact(project: Project, recipe: str, name: str, dry_run: bool) -> list[Path]:
    """Remove an artifact's files, manifest and record. Returns the files, also for a dry run."""
    records = Records(project)
    record = records.load(recipe, name)
    recorded = record.entry.files if record else []
    removed = ArtifactsFolder(project.artifacts_dir).remove(recipe, name, recorded, dry_run)
    if not dry_run:
        records.remove(recipe, name)
    return removed


def leftovers(project: Project, recipe: str | None, declared: Collection[str]) -> list[tuple[str, str]]:
    """The published artifacts, of one recipe or of all, whose tasks are not `declared` any more."""
    published = ArtifactsFolder(project.artifacts_dir).published(recipe)
    return [(owner, name) for owner, name in published if f"{owner}:{name}" not in declared]


def note_unfinished(project: Project) -> None:
    """Mark the start of a build. If the mark stays, the next command clears up after it."""
    project.state.save(_UNFINISHED, project.settings.project.artifacts_dir)


def note_finished(project: Project) -> None:
    """Mark the orderly end of a build."""
    project.state.remove(_UNFINISHED)


def recover(project: Project) -> None:
    """Clear up after the last command, which costs little unless it was cut short. Hold the lock for it."""
    if os.path.lexists(project.state.folder / _UNFINISHED) or scratch_in(project.artifacts_dir / STAGING):
        _recover_from_a_build(project)
    remove_noted(project.state.scratch)
    for path in (*scratch_in(project.state.scratch), project.root / TUNE_FOLDER):
        discard(path)
    remove_if_empty(project.artifacts_dir / STAGING)


def _recover_from_a_build(project: Project) -> None:
    from weightsmith.engine.cache import clear_debris
    from weightsmith.storage.secrets import Secrets

    # The interrupted build may have had another artifacts folder.
    earlier = project.root / (project.state.load(_UNFINISHED, str) or project.artifacts_dir)
    for folder in {project.artifacts_dir, earlier}:
        ArtifactsFolder(folder).recover()
    clear_debris(project)
    for lock in (project.root / COMMAND_LOCKS).glob("*/*"):
        if lock.is_file():
            discard(project.root / COMMAND_STAGING / lock.parent.name / lock.name)
    # Secrets are removed from a log when its job ends, and a killed job never got that far.
    for log in project.logs_dir.glob("*/*.log"):
        Secrets(project.settings).hide_in_file(log)
    note_finished(project)

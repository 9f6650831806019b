"""Clearing up after a build that was cut short."""

import os

from weightsmith.engine.project.project import Project
from weightsmith.engine.project.state import STAGING
from weightsmith.engine.run.temporary import remove_noted
from weightsmith.storage.ownership import STATE_FOLDER, discard, remove_if_empty, scratch_in

# Where `weightsmith tune` builds its candidates.
TUNE_FOLDER = f"{STATE_FOLDER}/tune"
_UNFINISHED = "unfinished"


def recover(project: Project) -> None:
    """Call with the lock held. It costs little unless the last command was cut short."""
    if os.path.lexists(project.state.folder / _UNFINISHED) or scratch_in(project.artifacts_dir / STAGING):
        _recover_from_a_build(project)
    remove_noted(project.state.scratch)
    for path in (*scratch_in(project.state.scratch), project.root / TUNE_FOLDER):
        discard(path)
    remove_if_empty(project.artifacts_dir / STAGING)


def _recover_from_a_build(project: Project) -> None:
    from weightsmith.engine.cache.cache import clear_debris
    from weightsmith.engine.publish.folder import ArtifactsFolder
    from weightsmith.formats.command_files import COMMAND_STAGING
    from weightsmith.storage.secrets import Secrets

    # The interrupted build may have had another artifacts folder.
    earlier = project.root / (project.state.load(_UNFINISHED, str) or project.artifacts_dir)
    for folder in {project.artifacts_dir, earlier}:
        ArtifactsFolder(folder).recover()
    clear_debris(project)
    for folder in (project.root / COMMAND_STAGING).glob("*/*/"):
        discard(folder)
    # Secrets are removed from a log when its job ends, and a killed job never got that far.
    for log in (project.state.folder / "logs").glob("*/*.log"):
        Secrets(project.settings).hide_in_file(log)
    project.state.remove(_UNFINISHED)


def note_unfinished(project: Project) -> None:
    project.state.save(_UNFINISHED, project.settings.project.artifacts_dir)


def note_finished(project: Project) -> None:
    project.state.remove(_UNFINISHED)

"""Clearing up after a build that was cut short."""

import os

from weightsmith.engine.project.project import Project
from weightsmith.engine.project.state import STAGING
from weightsmith.storage.atomic import remove_path

_UNFINISHED = "unfinished"


def recover(project: Project) -> None:
    """Call with the lock held. It costs little unless the last build was cut short."""
    if os.path.lexists(project.state.folder / _UNFINISHED) or os.path.lexists(
        project.artifacts_dir / STAGING
    ):
        from weightsmith.engine.cache.cache import clear_debris
        from weightsmith.engine.publish.folder import ArtifactsFolder
        from weightsmith.engine.run.temporary import remove_noted
        from weightsmith.formats.command_files import COMMAND_STAGING
        from weightsmith.storage.secrets import Secrets

        # The interrupted build may have had another artifacts folder.
        for folder in {
            project.artifacts_dir,
            project.root / (project.state.load(_UNFINISHED, str) or STAGING),
        }:
            ArtifactsFolder(folder).recover()
        clear_debris(project)
        remove_noted(project.state.scratch)
        remove_path(project.root / COMMAND_STAGING)
        # Secrets are removed from a log when its job ends, and a killed job never got that far.
        for log in (project.state.folder / "logs").glob("*/*.log"):
            Secrets(project.settings).hide_in_file(log)
        project.state.remove(_UNFINISHED)
    remove_path(project.state.scratch)


def note_unfinished(project: Project) -> None:
    project.state.save(_UNFINISHED, project.settings.project.artifacts_dir)


def note_finished(project: Project) -> None:
    project.state.remove(_UNFINISHED)

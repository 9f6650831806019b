"""One command's hold on a project: nobody else builds in it, and a crash's debris is gone."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from weightsmith.engine.project import Project
from weightsmith.engine.state import State
from weightsmith.errors import WeightsmithError
from weightsmith.storage.atomic import remove_path
from weightsmith.storage.locks import locked

STAGING = ".staging"
# Tells a doit that one of our own tasks starts not to wait for the lock that we hold.
_HELD = "WEIGHTSMITH_LOCK_HELD"
_UNFINISHED = "unfinished"


@contextlib.contextmanager
def exclusive(root: Path) -> Iterator[bool]:
    """Hold the project's lock. Gives False if a process that started this one holds it."""
    if os.environ.get(_HELD) == str(root):
        yield False
        return
    state = State(root)
    with contextlib.ExitStack() as stack:
        try:
            lock = state.make_folder(state.folder) / "lock"
            if lock.is_dir():
                remove_path(lock)
            stack.enter_context(locked(lock, _say_waiting))
        except OSError as error:
            raise WeightsmithError(f"{state.folder} can't be written to: {error.strerror}") from None
        os.environ[_HELD] = str(root)
        try:
            yield True
        finally:
            os.environ.pop(_HELD, None)


def recover(project: Project) -> None:
    """Call with the lock held. It costs little unless the last build was cut short."""
    if os.path.lexists(project.state.folder / _UNFINISHED) or os.path.lexists(
        project.artifacts_dir / STAGING
    ):
        from weightsmith.engine.cache import clear_debris
        from weightsmith.engine.publishing import ArtifactsFolder

        # The interrupted build may have had another artifacts folder.
        for folder in {
            project.artifacts_dir,
            project.root / (project.state.load(_UNFINISHED, str) or STAGING),
        }:
            ArtifactsFolder(folder).recover()
        clear_debris(project)
        project.state.remove(_UNFINISHED)
    remove_path(project.state.scratch)


def note_unfinished(project: Project) -> None:
    project.state.save(_UNFINISHED, project.settings.project.artifacts_dir)


def note_finished(project: Project, interrupted: bool) -> None:
    with contextlib.suppress(OSError):
        (project.artifacts_dir / STAGING).rmdir()
    if not interrupted:
        project.state.remove(_UNFINISHED)


def _say_waiting() -> None:
    print("waiting for another build in this project to finish", file=sys.stderr, flush=True)

"""A copy of a project that builds into a folder of its own, for `tune` and `reproduce`."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from weightsmith.engine.project.project import Project
from weightsmith.engine.project.state import State
from weightsmith.schema.settings import ProjectSettings


class ScratchProject(Project):
    """The recipes, sources and code of `project`, built without touching its artifacts.

    `settings` replace the `project` settings for building, and name the scratch `artifacts_dir`. Recipes are
    still composed with the real settings. `overrides` are applied after the project's own. Records and logs
    go to a state folder in `state_root`, or by default to the project's.
    """

    def __init__(
        self,
        project: Project,
        settings: ProjectSettings,
        overrides: Sequence[str] = (),
        state_root: Path | None = None,
    ) -> None:
        inherited = [override.text for override in project.overrides]
        super().__init__(project.root, [*inherited, *overrides])
        self.settings = replace(self.settings, project=settings)
        if state_root is not None:
            self.state = State(state_root)

    @cached_property
    def artifacts_dir(self) -> Path:
        """Unlike a real project's, this folder may be inside .weightsmith/."""
        return self.root / self.settings.project.artifacts_dir

"""Which tasks make a path, a folder or a glob, so that what reads it runs after them."""

import os
from collections.abc import Callable
from fnmatch import filter as filter_names
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from doit.task import Task, dict_to_task

from weightsmith.engine.project.plan import Plan, RecipePlan
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.storage.paths import is_inside
from weightsmith.tasks.user_tasks import UserTasks


class AllTasks:
    """Every task that could be run, ours and the user's. Ours are known once `attach` has been called."""

    def __init__(self, root: Path, user: UserTasks) -> None:
        self._root, self._user = str(root), user
        self._project: Project | None = None
        self._real = cache(os.path.realpath)

    def attach(self, project: Project, task_of: Callable[[RecipePlan, Plan], dict[str, Any]]) -> None:
        self._project, self._task_of = project, task_of

    def named(self, name: str) -> Task:
        if name in self._user.names:
            return self._user.named(name)
        if self._project is None:
            raise WeightsmithError(
                f"the settings read a file that is made from {name}, which needs the settings"
            )
        found = self._project.matching(name)
        for recipe, artifact in found:
            if recipe.plans[artifact].task == name:
                keys = self._task_of(recipe, recipe.plans[artifact]) | {"name": name}
                return dict_to_task({key: value for key, value in keys.items() if key != "basename"})
        members = [recipe.plans[artifact].task for recipe, artifact in found]
        return Task(name, None, task_dep=members + filter_names(self._user.names, name), has_subtask=True)

    def needed_by(self, task: Task) -> list[str]:
        names = [*task.task_dep, *task.wild_dep, *task.setup_tasks, *task.calc_dep]
        names += [name for path in task.file_dep for name in self.makers_of(path)]
        return [name for name in dict.fromkeys(names) if name != task.name]

    def makers_of(self, path: str) -> list[str]:
        """A look at the project's own folder asks for nothing, though every task writes there."""
        path = os.path.abspath(path)
        if is_inside(self._root, path):
            return []
        paths = self.with_link_target(path)
        return self._user.makers_of(paths) + [
            plan.task for each in paths for plan in self._artifacts_in(each)
        ]

    def with_link_target(self, path: str) -> list[str]:
        """The path, and where it leads if that is through a link, spelled as the tasks' targets are."""
        folder, name = os.path.split(os.path.abspath(path))
        real = os.path.realpath(path) if os.path.islink(path) else os.path.join(self._real(folder), name)
        for top in [str(self._project.artifacts_dir), self._root] if self._project else [self._root]:
            if is_inside(real, self._real(top)):
                real = top + real[len(self._real(top)) :]
                break
        is_new = real != os.path.join(folder, name) and not is_inside(self._root, real)
        return [path, real] if is_new else [path]

    def _artifacts_in(self, path: str) -> list[Plan]:
        project = self._project
        if project is None or not is_inside(path, str(project.artifacts_dir)):
            return []
        if path == str(project.artifacts_dir):
            return project.default_plans()
        owner = Path(path).relative_to(project.artifacts_dir).parts[0]
        recipes = [recipe for recipe in project.recipes_named(owner) if recipe.name == owner]
        named = [plan for _, plan in artifacts_at(project, path)] if recipes else []
        # A file that no plan names may be one that an artifact writes beside its main file.
        return named or [plan for recipe in recipes for plan in recipe.plans.values()]


def artifacts_at(project: Project, pattern: str) -> list[tuple[RecipePlan, Plan]]:
    """`pattern` is relative to the current folder. Only recipes that it could name are composed."""
    inside = os.path.abspath(pattern).removeprefix(f"{project.artifacts_dir}{os.sep}")
    if os.path.isabs(inside):
        return []
    owner, *rest = inside.split(os.sep)
    is_glob = any(character in owner for character in "*?[")
    return [
        (recipe, plan)
        for recipe in (project.all_recipes() if is_glob else project.recipes_named(owner))
        for plan in recipe.plans.values()
        if any(
            _may_meet([owner, *rest], [recipe.name, *file.split("/")])
            for file in (plan.job.file, plan.manifest_file)
        )
    ]


def _may_meet(pattern: list[str], path: list[str]) -> bool:
    """Whether one is the other, or lies inside it."""
    if not pattern or not path:
        return True
    if pattern[0] == "**":
        is_folder = len(path) == 1 and "." not in path[0]
        return is_folder or _may_meet(pattern[1:], path) or (len(path) > 1 and _may_meet(pattern, path[1:]))
    return (pattern[0] == path[0] or fnmatchcase(path[0], pattern[0])) and _may_meet(pattern[1:], path[1:])

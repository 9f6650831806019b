"""The tasks that the user's own dodo.py defines, and which task, theirs or ours, makes which path."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from doit.task import Task

from weightsmith.engine.project.plan import Plan, RecipePlan
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.storage.paths import is_inside
from weightsmith.tasks import doit_internals


class UserTasks:
    """The user's own tasks. doit hides other creators' tasks, so we call the user's creators again."""

    def __init__(
        self,
        namespace: Mapping[str, Any],
        our_creator: object,
        arguments: Sequence[str],
        sections: Mapping[str, Any],
    ) -> None:
        """`namespace` has the dodo.py's globals, and `sections` are of doit's own configuration files."""
        self._arguments = list(arguments)
        self._sections = sections
        self._dodo = Path(namespace["__file__"])
        without_ours = {name: value for name, value in namespace.items() if value is not our_creator}
        self._tasks = doit_internals.tasks_in(without_ours, arguments, sections)
        self.names = {task.name for task in self._tasks}
        # The user's task for each target, by absolute path.
        self._makers = {os.path.abspath(target): task.name for task in self._tasks for target in task.targets}
        # How their tasks spell each `file_dep`, by absolute path. To doit, ./a is not a.
        self.spellings: dict[str, set[str]] = {}
        for task in self._tasks:
            for dependency in task.file_dep:
                self.spellings.setdefault(os.path.abspath(dependency), set()).add(dependency)

    @property
    def task_deps(self) -> list[str]:
        """The names that their tasks depend on, other than those of their own tasks."""
        names = (name for task in self._tasks for name in doit_internals.named_dependencies(task))
        return [name for name in names if name not in self.names]

    @property
    def files(self) -> list[str]:
        """The absolute paths of their tasks' `file_dep` and targets."""
        return [*self.spellings, *self._makers]

    @property
    def has_delayed(self) -> bool:
        """Whether some of their tasks are made only later. Those may depend on anything."""
        return any(map(doit_internals.is_delayed, self._tasks))

    def named(self, name: str) -> Task:
        """The task, with the parameters that doit would give it."""
        task = next(task for task in self._tasks if task.name == name)
        doit_internals.set_parameters(task, self._arguments, self._sections)
        return task

    def may_understand(self, word: str) -> bool:
        """Whether a word of the command line names their tasks or targets, or may be a task's argument."""
        if word in self.names or fnmatch.filter(self.names, word) or os.path.abspath(word) in self._makers:
            return True
        return any(map(doit_internals.takes_arguments, self._tasks))

    def makers_of(self, paths: Iterable[str]) -> list[str]:
        """Their tasks that make these files, or files in these folders or matching these globs."""
        if not self._makers:
            return []
        patterns = [os.path.abspath(path) for path in paths]
        return [
            task
            for target, task in self._makers.items()
            if any(_one_holds_the_other(target, path) or fnmatch.fnmatch(target, path) for path in patterns)
        ]

    def refuse_clash(self, name: str, file: str) -> None:
        """Raise an error if the recipe in `file` has the name of one of their tasks."""
        if name in self.names:
            raise WeightsmithError(
                f"{file}: '{name}' can't name a recipe: dodo.py has a task of that name. Use '{name}_model'."
            )

    def reads_variable(self, assignment: str) -> bool:
        """Whether NAME=VALUE is meant for doit's `get_var`, as a quoted NAME in dodo.py suggests."""
        name = re.escape(assignment.partition("=")[0])
        text = self._dodo.read_text(encoding="utf-8", errors="replace")
        return "get_var" in text and re.search(f"['\"]{name}['\"]", text) is not None


class AllTasks:
    """Every task that could be run, ours and the user's. Ours are known once `attach` has been called."""

    def __init__(self, root: Path, user: UserTasks) -> None:
        self._root = str(root)
        self._user = user
        self._project: Project | None = None
        self._real_path = cache(os.path.realpath)

    def attach(self, project: Project, task_of: Callable[[RecipePlan, Plan], dict[str, Any]]) -> None:
        """Add the project's tasks. `task_of` makes the task of one artifact."""
        self._project = project
        self._task_of = task_of

    def named(self, name: str) -> Task:
        """The task of that name. For a recipe, a family or a glob, it is a group of what that matches."""
        if name in self._user.names:
            return self._user.named(name)
        if self._project is None:
            raise WeightsmithError(
                f"the settings read a file that is made from {name}, which needs the settings"
            )
        members = []
        for recipe, artifact in self._project.matching(name):
            plan = recipe.plans[artifact]
            if plan.task == name:
                return doit_internals.task_from_dict(name, self._task_of(recipe, plan))
            members.append(plan.task)
        return doit_internals.group_task(name, members + fnmatch.filter(self._user.names, name))

    def needed_by(self, task: Task) -> list[str]:
        """The tasks that a task depends on directly, by name or through a file."""
        names = doit_internals.named_dependencies(task)
        for path in task.file_dep:
            names += self.makers_of(path)
        return [name for name in dict.fromkeys(names) if name != task.name]

    def makers_of(self, path: str) -> list[str]:
        """The tasks that make a file, or files in a folder or matching a glob."""
        path = os.path.abspath(path)
        if is_inside(self._root, path):
            # Every task writes somewhere in the project's folder, but listing that asks for none of them.
            return []
        paths = self.with_link_target(path)
        makers = self._user.makers_of(paths)
        for spelling in paths:
            makers += [plan.task for plan in self._artifacts_in(spelling)]
        return makers

    def with_link_target(self, path: str) -> list[str]:
        """The path, and where it leads if that is through a link, spelled as the tasks' targets are."""
        absolute = os.path.abspath(path)
        if os.path.islink(path):
            real = os.path.realpath(path)
        else:
            folder, name = os.path.split(absolute)
            real = os.path.join(self._real_path(folder), name)
        target = self._spelled_like_targets(real)
        if target == absolute or is_inside(self._root, target):
            return [path]
        return [path, target]

    def _spelled_like_targets(self, real: str) -> str:
        """The artifacts folder and the project may lie behind links themselves, which targets go through."""
        folders = [self._root]
        if self._project:
            folders.insert(0, str(self._project.artifacts_dir))
        for folder in folders:
            real_folder = self._real_path(folder)
            if is_inside(real, real_folder):
                return folder + real[len(real_folder) :]
        return real

    def _artifacts_in(self, path: str) -> list[Plan]:
        project = self._project
        if project is None or not is_inside(path, str(project.artifacts_dir)):
            return []
        if path == str(project.artifacts_dir):
            return project.default_plans()
        recipe_name = Path(path).relative_to(project.artifacts_dir).parts[0]
        recipes = [recipe for recipe in project.recipes_named(recipe_name) if recipe.name == recipe_name]
        if not recipes:
            return []
        if plans := [plan for _, plan in artifacts_at(project, path)]:
            return plans
        # A file that no plan names may be one that an artifact writes beside its main file.
        return [plan for recipe in recipes for plan in recipe.plans.values()]


def artifacts_at(project: Project, pattern: str) -> list[tuple[RecipePlan, Plan]]:
    """The artifacts whose file or manifest a path or glob names, holds or lies in.

    `pattern` is relative to the current folder. Only the recipes that it could name are composed.
    """
    in_artifacts = os.path.abspath(pattern).removeprefix(f"{project.artifacts_dir}{os.sep}")
    if os.path.isabs(in_artifacts):
        return []
    parts = in_artifacts.split(os.sep)
    is_glob = any(character in parts[0] for character in "*?[")
    recipes = project.all_recipes() if is_glob else project.recipes_named(parts[0])
    artifacts = []
    for recipe in recipes:
        for plan in recipe.plans.values():
            files = (plan.job.file, plan.manifest_file)
            if any(_may_overlap(parts, [recipe.name, *file.split("/")]) for file in files):
                artifacts.append((recipe, plan))
    return artifacts


def _one_holds_the_other(first: str, second: str) -> bool:
    return (first + os.sep).startswith(second + os.sep) or second.startswith(first + os.sep)


def _may_overlap(pattern: list[str], path: list[str]) -> bool:
    """Whether a glob may match a path, a folder above it or a file inside it. Both are split into parts."""
    if not pattern or not path:
        return True
    if pattern[0] == "**":
        may_be_folder = len(path) == 1 and "." not in path[0]
        if may_be_folder or _may_overlap(pattern[1:], path):
            return True
        return len(path) > 1 and _may_overlap(pattern, path[1:])
    matches_first = pattern[0] == path[0] or fnmatch.fnmatchcase(path[0], pattern[0])
    return matches_first and _may_overlap(pattern[1:], path[1:])

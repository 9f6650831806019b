"""The tasks that the user's own dodo.py defines, and how they tie in with ours."""

import fnmatch
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from doit.loader import load_tasks

from weightsmith.errors import WeightsmithError


class UserTasks:
    """doit shows no creator what the others make, so the user's creators are called once more here."""

    def __init__(
        self, namespace: Mapping[str, Any], ours: object, arguments: Sequence[str], config: Mapping[str, Any]
    ) -> None:
        """`config` has the sections of doit's own configuration files."""
        self._arguments, self._config = list(arguments), config
        theirs = {name: value for name, value in namespace.items() if value is not ours}
        self._dodo = Path(namespace["__file__"])
        self._tasks = load_tasks(theirs, allow_delayed=True, args=list(arguments), config=config)
        self.names = {task.name for task in self._tasks}
        # The user's task for each target, and how their tasks spell each dependency. To doit, ./a is not a.
        self._makers = {os.path.abspath(target): task.name for task in self._tasks for target in task.targets}
        self.spellings: dict[str, set[str]] = {}
        for dependency in (dependency for task in self._tasks for dependency in task.file_dep):
            self.spellings.setdefault(os.path.abspath(dependency), set()).add(dependency)

    @property
    def task_deps(self) -> list[str]:
        lists = ((*task.task_dep, *task.wild_dep, *task.setup_tasks, *task.calc_dep) for task in self._tasks)
        return [name for names in lists for name in names if name not in self.names]

    @property
    def has_delayed(self) -> bool:
        """Tasks that are made only later may depend on anything."""
        return any(task.loader for task in self._tasks)

    @property
    def take_arguments(self) -> bool:
        """Whether a word that names no task may still be right."""
        return any(task.params or task.creator_params or task.pos_arg or task.loader for task in self._tasks)

    def named(self, name: str) -> Any:
        """The task, with the parameters that doit would give it."""
        task = next(task for task in self._tasks if task.name == name)
        task.cfg_values = self._config.get(f"task:{name}")
        if name in self._arguments:
            rest = task.init_options(self._arguments[self._arguments.index(name) + 1 :])
            task.pos_arg_val = rest if task.pos_arg and task.pos_arg_val is None else task.pos_arg_val
        return task

    def is_target(self, word: str) -> bool:
        return os.path.abspath(word) in self._makers

    def makers_of(self, paths: Iterable[str]) -> list[str]:
        """Their tasks that make these files, or files in these folders or matching these globs."""
        patterns = [os.path.abspath(path) for path in paths] if self._makers else []
        return [
            task
            for target, task in self._makers.items()
            if any(_one_holds_the_other(target, path) or fnmatch.fnmatch(target, path) for path in patterns)
        ]

    def refuse_clash(self, name: str, file: str) -> None:
        if name in self.names:
            raise WeightsmithError(
                f"{file}: '{name}' can't name a recipe: dodo.py has a task of that name. Use '{name}_model'."
            )

    def reads_variable(self, assignment: str) -> bool:
        """Whether NAME=VALUE is meant for doit's `get_var`, as a quoted NAME in dodo.py suggests."""
        name = re.escape(assignment.partition("=")[0])
        text = self._dodo.read_text(encoding="utf-8", errors="replace")
        return "get_var" in text and re.search(f"['\"]{name}['\"]", text) is not None


def _one_holds_the_other(first: str, second: str) -> bool:
    return (first + os.sep).startswith(second + os.sep) or second.startswith(first + os.sep)

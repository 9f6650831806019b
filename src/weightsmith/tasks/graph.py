"""The doit tasks for one command. Only the recipes that it can reach are composed.

doit's `default_tasks` would drop the user's own tasks from a plain run, so a plain run is simply not
given the tasks that it should leave out.
"""

import fnmatch
import os
import sys
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from weightsmith.engine.cleanup import recover
from weightsmith.engine.project.plan import Plan, RecipePlan
from weightsmith.engine.project.project import SETTINGS_KEYS, Project
from weightsmith.engine.project.state import State
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.catalog import possible_owners, recipe_files
from weightsmith.storage.urls import redact
from weightsmith.tasks.actions import Actions
from weightsmith.tasks.checker import RecordedPath
from weightsmith.tasks.command_line import config_files, configured
from weightsmith.tasks.early import EarlyRunner
from weightsmith.tasks.invocation import invocation
from weightsmith.tasks.makers import AllTasks, artifacts_at
from weightsmith.tasks.user_tasks import UserTasks

Task = dict[str, Any]

_PROJECT_TASKS = ("report", "release")
_FORGET_CHOICES = {"forget_all", "forget_disable_default"}


class Graph:
    def __init__(self, namespace: Mapping[str, Any], ours: object) -> None:
        root = Path(os.path.abspath(namespace["__file__"])).parent
        run = invocation(root)
        self._line = run.line
        self._config = namespace.get("DOIT_CONFIG", {})
        sections = config_files() if self._line.command == "run" else {}
        options = {**configured(sections), **self._config, **self._line.options}
        self._user = UserTasks(namespace, ours, self._line.arguments, sections)
        everything = AllTasks(root, self._user)
        self._early = None
        if self._line.command == "run" and not (run.read_only or options.get("single")):
            self._early = EarlyRunner(everything, options, run.resources, State(root).folder)
        # Cleared while recipes are composed only because a task that may not run depends on them.
        self._makes_inputs = True
        overrides = [text for text in self._line.assignments if self._is_override(text, root)]
        self._project = Project(root, overrides, self._before_composing)
        for stem, file in self._project.files.items():
            self._user.refuse_clash(stem, file)
        run.tolerate_a_full_disk()
        if run.holds_lock:
            recover(self._project)
        self._actions = Actions(self._project, run, options, self._early)
        # Paths as the user's own tasks would spell them.
        self._prefix = "" if Path.cwd() == root else f"{root.as_posix()}/"
        self._artifacts = self._spelled(self._project.settings.project.artifacts_dir)
        self._artifacts_at = cache(partial(artifacts_at, self._project))
        self._with_link_target = cache(everything.with_link_target)
        self._chosen: dict[str, tuple[RecipePlan, set[str]]] = {}
        self._project_tasks: dict[str, list[Plan]] = {}
        everything.attach(self._project, self._artifact_task)

    def tasks(self) -> Iterator[Task]:
        self._choose()
        families: dict[str, list[tuple[RecipePlan, set[str]]]] = {}
        for recipe, names in self._chosen.values():
            self._user.refuse_clash(recipe.name, self._project.files[recipe.stem])
            yield from self._recipe_tasks(recipe, names)
            if recipe.stem != recipe.name:
                families.setdefault(recipe.stem, []).append((recipe, names))
        for stem, members in families.items():
            yield from self._family_tasks(stem, members)
        if self._line.command in ("forget", "clean"):
            self._forget_with_doit()
        for name, plans in self._project_tasks.items():
            yield self._actions.project_task(name) | {"task_dep": [plan.task for plan in plans]}
        if self._line.command == "clean" and not self._line.arguments:
            yield {"basename": "_leftovers", "actions": None, "clean": self._actions.clean_leftovers(None)}

    def _forget_with_doit(self) -> None:
        from weightsmith.engine.records import Records
        from weightsmith.tasks.forgetting import forget_along, forget_everything

        plans: dict[str, list[Plan]] = {}
        for recipe, names in self._chosen.values():
            for name in names:
                for task in {f"{recipe.name}:{name}", f"{recipe.stem}:{name}"}:
                    plans.setdefault(task, []).append(recipe.plans[name])
        forget_along(Records(self._project), plans)
        line = self._line
        has_choice = line.arguments or self._config.get("default_tasks")
        if line.command == "forget" and not (has_choice or line.options.keys() & _FORGET_CHOICES):
            forget_everything()

    def _before_composing(self, path: str) -> None:
        if self._early and self._makes_inputs:
            self._early.before_composing(path)

    def _is_override(self, text: str, root: Path) -> bool:
        first = text.partition("=")[0].lstrip("+~").partition(".")[0]
        return bool(
            first in SETTINGS_KEYS
            or possible_owners(first, recipe_files(root))
            or not self._user.reads_variable(text)
        )

    def _choose(self) -> None:
        project, line = self._project, self._line
        is_run = line.command == "run"
        words = line.arguments or (self._config.get("default_tasks") if is_run else None) or []
        is_narrow = line.command in ("run", "clean", "info") and not line.options.get("cleanall")
        if words and is_narrow:
            for word in words:
                if not self._want(word) and not self._is_users(word):
                    raise project.unknown_task(word, [*sorted(self._user.names), *_PROJECT_TASKS])
        if not (words and is_narrow) or self._user.has_delayed:
            for recipe in project.all_recipes():
                if recipe.default or not is_run:
                    self._add(recipe, list(recipe.plans))
            if not is_run:
                for problem in project.passed_over.values():
                    print(redact(f"warning: {problem}"), file=sys.stderr)
                self._project_tasks = {name: [] for name in _PROJECT_TASKS if name not in self._user.names}
        self._compose_for_users_tasks(words)
        # doit wants every dependency to exist, also those of tasks that won't run.
        self._makes_inputs = False
        for name in self._user.task_deps:
            self._want(name)
        for path in self._user.spellings:
            self._want_file(path)
        self._makes_inputs = True

    def _compose_for_users_tasks(self, words: list[str]) -> None:
        """Compose the recipes that those of the user's tasks need which this command runs."""
        if self._early is None or not self._user.names:
            return
        plans = (recipe.plans[name] for recipe, names in self._chosen.values() for name in names)
        running = self._user.makers_of([*words, *(path for plan in plans for path in self._reached(plan))])
        running += [name for word in words or ["*"] for name in fnmatch.filter(self._user.names, word)]
        needed = {each for name in running for each in self._early.look_at(name)}
        for name in needed.intersection(_PROJECT_TASKS):
            self._want(name)

    def _is_users(self, word: str) -> bool:
        user = self._user
        return (
            bool(fnmatch.filter(user.names, word))
            or word in user.names
            or user.is_target(word)
            or user.take_arguments
        )

    def _want(self, word: str) -> bool:
        if word in _PROJECT_TASKS and word not in self._user.names:
            self._project_tasks[word] = self._included(word) if self._line.command == "run" else []
            for plan in self._project_tasks[word]:
                self._want(plan.task)
            return True
        found = self._project.matching(word)
        for recipe, name in found:
            self._add(recipe, [name])
        return bool(found) or self._want_file(word)

    def _included(self, task: str) -> list[Plan]:
        from weightsmith.release.assemble.selection import included

        try:
            return included(self._project, task)
        except WeightsmithError:
            # Fail only in the action, since the user's task that depends on this one may not be run.
            if task in self._line.arguments:
                raise
            return []

    def _want_file(self, path: str) -> bool:
        """Choose the artifacts that make this path, if any do."""
        found = self._artifacts_at(path)
        for recipe, plan in found:
            self._add(recipe, [plan.job.name])
        return bool(found)

    def _add(self, recipe: RecipePlan, names: list[str]) -> None:
        chosen = self._chosen.setdefault(recipe.name, (recipe, set()))[1]
        for plan in (plan for name in names for plan in recipe.with_parents(name)):
            if plan.job.name not in chosen:
                chosen.add(plan.job.name)
                for path in self._reached(plan):
                    self._want_file(path)

    def _inputs(self, plan: Plan) -> list[str]:
        return [self._spelled(path) for path in plan.local_inputs]

    def _reached(self, plan: Plan) -> list[str]:
        return [each for path in self._inputs(plan) for each in self._with_link_target(path)]

    def _spelled(self, path: str) -> str:
        return path if os.path.isabs(path) else self._prefix + path

    def _recipe_tasks(self, recipe: RecipePlan, names: set[str]) -> Iterator[Task]:
        group: Task = {"basename": recipe.name, "name": None, "doc": ", ".join(recipe.plans)}
        if not recipe.default:
            group["doc"] += " (only when asked for)"
        if self._line.command == "clean" and self._line.arguments:
            group["clean"] = self._actions.clean_leftovers(recipe.name)
        folder = f"{self._artifacts}/{recipe.name}"
        yield group | {"targets": sorted(self._user.spellings.get(os.path.abspath(folder), ()))}
        yield from (self._artifact_task(recipe, plan) for name, plan in recipe.plans.items() if name in names)

    def _artifact_task(self, recipe: RecipePlan, plan: Plan) -> Task:
        folder, inputs, reached = f"{self._artifacts}/{recipe.name}", self._inputs(plan), self._reached(plan)
        makers = [
            other.task for path in reached for _, other in self._artifacts_at(path) if other is not plan
        ]
        # A command's script may be generated too.
        named = [
            self._spelled(word)
            for word in plan.job.options.get("run", ())
            if isinstance(word, str) and word.strip("./")
        ]
        targets = [f"{folder}/{plan.job.file}", f"{folder}/{plan.manifest_file}"]
        parents = [f"{folder}/{other.file}" for other in plan.job.needs]
        return self._actions.artifact_task(recipe, plan, self._line.command == "clean") | {
            # Leave out an input that is also the target. The build refuses it more clearly than doit's cycle
            # error.
            "file_dep": [RecordedPath(path) for path in (*inputs, *parents) if path not in targets],
            "task_dep": list(dict.fromkeys([*makers, *self._user.makers_of([*reached, *named])])),
            "targets": self._with_users_spellings(targets),
        }

    def _with_users_spellings(self, targets: list[str]) -> list[str]:
        """Also the files inside a folder that their tasks name, so that doit orders those after ours."""
        if not self._user.spellings and not self._line.arguments:
            return targets
        spellings = self._user.spellings | {
            os.path.abspath(word): {word} for word in self._line.arguments if "/" in word
        }
        ours = tuple(os.path.join(os.path.abspath(target), "") for target in targets)
        theirs = (
            text for path in spellings if f"{path}{os.sep}".startswith(ours) for text in spellings[path]
        )
        return list(dict.fromkeys([*targets, *theirs]))

    def _family_tasks(self, stem: str, members: list[tuple[RecipePlan, set[str]]]) -> Iterator[Task]:
        if stem in self._chosen:
            raise WeightsmithError(f"'{stem}' names both a family and a recipe")
        is_cleaned = self._line.command == "clean" and stem in self._line.arguments
        gone = self._actions.clean_former_members(stem) if is_cleaned else []
        doc = f"a family of {len(self._project.recipes(stem))}"
        yield {
            "basename": stem,
            "name": None,
            "doc": doc,
            "task_dep": [recipe.name for recipe, _ in members],
            "clean": gone,
        }
        for name in dict.fromkeys(
            name for recipe, names in members for name in recipe.plans if name in names
        ):
            tasks = [f"{recipe.name}:{name}" for recipe, names in members if name in names]
            task = {"basename": stem, "name": name, "actions": None, "task_dep": tasks}
            if {stem, f"{stem}:{name}"} & {*self._line.arguments} and self._line.command == "clean":
                task["clean"] = [step for each in tasks for step in self._actions.clean(*each.split(":"))]
            yield task

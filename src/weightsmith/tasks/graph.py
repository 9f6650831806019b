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
from typing import Any, NamedTuple

from weightsmith.engine.cleanup import recover
from weightsmith.engine.project.plan import Plan, RecipePlan
from weightsmith.engine.project.project import SETTINGS_KEYS, Project
from weightsmith.engine.project.state import State
from weightsmith.engine.records import Records
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.catalog import possible_owners, recipe_files
from weightsmith.storage.urls import redact
from weightsmith.tasks import doit_internals
from weightsmith.tasks.actions import Actions, TaskDict
from weightsmith.tasks.doit_internals import RecordedPath
from weightsmith.tasks.early import EarlyRunner
from weightsmith.tasks.invocation import invocation, tolerate_a_full_disk
from weightsmith.tasks.summary.writer import summary_writer
from weightsmith.tasks.supervisor import Supervisor
from weightsmith.tasks.user_tasks import AllTasks, UserTasks, artifacts_at

_PROJECT_TASKS = ("report", "release")
# With one of these options, `doit forget` needs no task to be named.
_FORGET_OPTIONS = {"forget_all", "forget_disable_default"}


class _ChosenRecipe(NamedTuple):
    recipe: RecipePlan
    # The names of those of its artifacts that get a task.
    artifacts: set[str]

    def plans(self) -> list[Plan]:
        """The plans of those artifacts, in the recipe's order."""
        return [plan for name, plan in self.recipe.plans.items() if name in self.artifacts]


class TaskGraph:
    """Chooses the artifacts that a command may need, and makes their tasks."""

    def __init__(self, namespace: Mapping[str, Any], our_creator: object) -> None:
        """`namespace` has the dodo.py's globals, among which is `our_creator`."""
        root = Path(os.path.abspath(namespace["__file__"])).parent
        run = invocation(root)
        summary = summary_writer(run)
        self._line = run.line
        self._is_run = self._line.command == "run"
        self._config = namespace.get("DOIT_CONFIG", {})
        sections = doit_internals.config_sections() if self._is_run else {}
        options = {**doit_internals.run_options_in(sections), **self._config, **self._line.options}

        self._user = UserTasks(namespace, our_creator, self._line.arguments, sections)
        all_tasks = AllTasks(root, self._user)
        self._early = None
        if self._is_run and not (run.read_only or options.get("single")):
            self._early = EarlyRunner(all_tasks, options, run.resources, State(root).folder)
        # Cleared while recipes are composed only because a task that may not run depends on them.
        self._makes_inputs = True

        overrides = [text for text in self._line.assignments if self._is_override(text, root)]
        self._project = Project(root, overrides, self._before_composing)
        summary.start(self._project, self._user.files)
        self._supervisor = Supervisor(self._project, self._line, summary)
        if summary.is_open:
            self._supervisor.follow()
        for stem, file in self._project.files.items():
            self._user.refuse_clash(stem, file)
        tolerate_a_full_disk()
        if run.holds_lock:
            recover(self._project)
        self._actions = Actions(self._project, run, options, self._early, self._supervisor)

        # What the user's own tasks would put before a path in the project.
        self._prefix = "" if Path.cwd() == root else f"{root.as_posix()}/"
        self._artifacts_dir = self._spelled(self._project.settings.project.artifacts_dir)
        self._artifacts_at = cache(partial(artifacts_at, self._project))
        self._with_link_target = cache(all_tasks.with_link_target)
        # By the recipe's name.
        self._chosen: dict[str, _ChosenRecipe] = {}
        # Those of `report` and `release` that are chosen, each with the artifacts that it needs.
        self._project_tasks: dict[str, list[Plan]] = {}
        all_tasks.attach(self._project, self._artifact_task)

    def tasks(self) -> Iterator[TaskDict]:
        """The tasks, as doit wants them from a task creator."""
        self._choose()
        if self._is_run and "report" in self._project_tasks:
            self._supervisor.follow()
        families: dict[str, list[_ChosenRecipe]] = {}
        for chosen in self._chosen.values():
            recipe = chosen.recipe
            self._user.refuse_clash(recipe.name, self._project.files[recipe.stem])
            yield from self._recipe_tasks(chosen)
            if recipe.stem != recipe.name:
                families.setdefault(recipe.stem, []).append(chosen)
        for stem, members in families.items():
            yield from self._family_tasks(stem, members)
        if self._line.command in ("forget", "clean"):
            self._forget_along_with_doit()
        if self._is_bare_forget():
            doit_internals.forget_all_tasks()
        for name, plans in self._project_tasks.items():
            yield self._actions.project_task(name) | {"task_dep": [plan.task for plan in plans]}
        if self._line.command == "clean" and not self._line.arguments:
            yield {"basename": "_leftovers", "actions": None, "clean": self._actions.clean_leftovers(None)}

    def _before_composing(self, path: str) -> None:
        if self._early and self._makes_inputs:
            self._early.before_composing(path)

    def _is_override(self, assignment: str, root: Path) -> bool:
        """Whether KEY=VALUE is for us, and not a variable for the dodo.py's own `get_var`."""
        first_key = assignment.partition("=")[0].lstrip("+~").partition(".")[0]
        if first_key in SETTINGS_KEYS or possible_owners(first_key, recipe_files(root)):
            return True
        return not self._user.reads_variable(assignment)

    # Choosing the artifacts

    def _choose(self) -> None:
        words = self._line.arguments
        if self._is_run and not words:
            words = self._config.get("default_tasks") or []
        takes_selection = self._line.command in ("run", "clean", "info")
        has_selection = bool(words) and takes_selection and not self._line.options.get("cleanall")
        if has_selection:
            for word in words:
                if not self._choose_by_word(word) and not self._user.may_understand(word):
                    raise self._project.unknown_task(word, [*sorted(self._user.names), *_PROJECT_TASKS])
        if not has_selection or self._user.has_delayed:
            self._choose_all()
        self._compose_for_user_tasks(words)
        # doit wants every dependency to exist, also those of tasks that won't run.
        self._makes_inputs = False
        for name in self._user.task_deps:
            self._choose_by_word(name)
        for path in self._user.spellings:
            self._choose_makers_of(path)
        self._makes_inputs = True

    def _choose_all(self) -> None:
        """Choose the default recipes for `run`, and everything for any other command."""
        for recipe in self._project.all_recipes():
            if recipe.default or not self._is_run:
                self._add(recipe, list(recipe.plans))
        if not self._is_run:
            for problem in self._project.passed_over.values():
                print(redact(f"warning: {problem}"), file=sys.stderr)
            self._project_tasks = {name: [] for name in _PROJECT_TASKS if name not in self._user.names}

    def _compose_for_user_tasks(self, words: list[str]) -> None:
        """Compose the recipes that are needed by those of the user's tasks that this command runs."""
        if self._early is None or not self._user.names:
            return
        paths = list(words)
        for chosen in self._chosen.values():
            for plan in chosen.plans():
                paths += self._inputs_and_link_targets(plan)
        running = self._user.makers_of(paths)
        for word in words or ["*"]:
            running += fnmatch.filter(self._user.names, word)
        needed: set[str] = set()
        for name in running:
            needed |= self._early.load(name)
        for name in needed.intersection(_PROJECT_TASKS):
            self._choose_by_word(name)

    def _choose_by_word(self, word: str) -> bool:
        """Choose what a task's name, a glob of names or a path stands for. False if that is none of ours."""
        if word in _PROJECT_TASKS and word not in self._user.names:
            self._project_tasks[word] = self._needed_by_project_task(word)
            for plan in self._project_tasks[word]:
                self._choose_by_word(plan.task)
            return True
        matches = self._project.matching(word)
        if not matches:
            return self._choose_makers_of(word)
        for recipe, name in matches:
            self._add(recipe, [name])
        return True

    def _needed_by_project_task(self, task: str) -> list[Plan]:
        if not self._is_run:
            return []
        from weightsmith.release.assemble.selection import included

        try:
            return included(self._project, task)
        except WeightsmithError:
            # Fail only in the action, since the user's task that depends on this one may not be run.
            if task in self._line.arguments:
                raise
            return []

    def _choose_makers_of(self, path: str) -> bool:
        """Choose the artifacts that make this path. False if none does."""
        makers = self._artifacts_at(path)
        for recipe, plan in makers:
            self._add(recipe, [plan.job.name])
        return bool(makers)

    def _add(self, recipe: RecipePlan, names: list[str]) -> None:
        """Choose these artifacts, those that they are made from, and those that make their inputs."""
        chosen = self._chosen.setdefault(recipe.name, _ChosenRecipe(recipe, set()))
        for name in names:
            for plan in recipe.with_parents(name):
                if plan.job.name in chosen.artifacts:
                    continue
                chosen.artifacts.add(plan.job.name)
                for path in self._inputs_and_link_targets(plan):
                    self._choose_makers_of(path)

    # Paths

    def _inputs(self, plan: Plan) -> list[str]:
        return [self._spelled(path) for path in plan.local_inputs]

    def _inputs_and_link_targets(self, plan: Plan) -> list[str]:
        return [spelling for path in self._inputs(plan) for spelling in self._with_link_target(path)]

    def _spelled(self, path: str) -> str:
        """A path of the project, as the user's own tasks would spell it."""
        if os.path.isabs(path):
            return path
        return self._prefix + path

    def _with_user_spellings(self, targets: list[str]) -> list[str]:
        """Add the user's spellings of the targets and of files in them, so that doit orders by those too."""
        if not self._user.spellings and not self._line.arguments:
            return targets
        on_command_line = {os.path.abspath(word): {word} for word in self._line.arguments if "/" in word}
        prefixes = tuple(os.path.join(os.path.abspath(target), "") for target in targets)
        all_targets = list(targets)
        for path, spellings in (self._user.spellings | on_command_line).items():
            if f"{path}{os.sep}".startswith(prefixes):
                all_targets += spellings
        return list(dict.fromkeys(all_targets))

    # Making the tasks

    def _recipe_tasks(self, chosen: _ChosenRecipe) -> Iterator[TaskDict]:
        recipe = chosen.recipe
        folder = os.path.abspath(f"{self._artifacts_dir}/{recipe.name}")
        group: TaskDict = {
            "basename": recipe.name,
            "name": None,
            "doc": ", ".join(recipe.plans),
            "targets": sorted(self._user.spellings.get(folder, ())),
        }
        if not recipe.default:
            group["doc"] += " (only when asked for)"
        if self._line.command == "clean" and self._line.arguments:
            group["clean"] = self._actions.clean_leftovers(recipe.name)
        yield group
        for plan in chosen.plans():
            yield self._artifact_task(recipe, plan)

    def _artifact_task(self, recipe: RecipePlan, plan: Plan) -> TaskDict:
        folder = f"{self._artifacts_dir}/{recipe.name}"
        targets = [f"{folder}/{plan.job.file}", f"{folder}/{plan.manifest_file}"]
        inputs = self._inputs(plan) + [f"{folder}/{parent.file}" for parent in plan.job.needs]
        task = self._actions.artifact_task(recipe, plan, with_clean=self._line.command == "clean")
        # Leave out an input that is also the target. The build's error is clearer than doit's about a cycle.
        task["file_dep"] = [RecordedPath(path) for path in inputs if path not in targets]
        task["task_dep"] = self._makers_of_inputs(plan)
        task["targets"] = self._with_user_spellings(targets)
        return task

    def _makers_of_inputs(self, plan: Plan) -> list[str]:
        """The other tasks, ours and the user's, that make what an artifact is declared to read."""
        paths = self._inputs_and_link_targets(plan)
        makers = [other.task for path in paths for _, other in self._artifacts_at(path) if other is not plan]
        # A command's script may be generated too.
        for word in plan.job.options.get("run", ()):
            if isinstance(word, str) and word.strip("./"):
                paths.append(self._spelled(word))
        return list(dict.fromkeys([*makers, *self._user.makers_of(paths)]))

    def _family_tasks(self, stem: str, members: list[_ChosenRecipe]) -> Iterator[TaskDict]:
        """A task for the whole family, and one for each name of an artifact across its members."""
        if stem in self._chosen:
            raise WeightsmithError(f"'{stem}' names both a family and a recipe")
        family: TaskDict = {
            "basename": stem,
            "name": None,
            "doc": f"a family of {len(self._project.recipes(stem))}",
            "task_dep": [member.recipe.name for member in members],
        }
        if self._is_named_for_cleaning(stem):
            family["clean"] = self._actions.clean_former_members(stem)
        yield family

        recipes_by_artifact: dict[str, list[str]] = {}
        for member in members:
            for plan in member.plans():
                recipes_by_artifact.setdefault(plan.job.name, []).append(member.recipe.name)
        for name, recipes in recipes_by_artifact.items():
            task: TaskDict = {
                "basename": stem,
                "name": name,
                "actions": None,
                "task_dep": [f"{recipe}:{name}" for recipe in recipes],
            }
            if self._is_named_for_cleaning(stem) or self._is_named_for_cleaning(f"{stem}:{name}"):
                task["clean"] = [step for recipe in recipes for step in self._actions.clean(recipe, name)]
            yield task

    def _is_named_for_cleaning(self, task: str) -> bool:
        return self._line.command == "clean" and task in self._line.arguments

    # doit forget

    def _forget_along_with_doit(self) -> None:
        """Our records decide what is built, so they must forget the tasks that doit's database forgets."""
        records = Records(self._project)
        plans_by_task: dict[str, list[Plan]] = {}
        for chosen in self._chosen.values():
            for plan in chosen.plans():
                for task in {plan.task, f"{chosen.recipe.stem}:{plan.job.name}"}:
                    plans_by_task.setdefault(task, []).append(plan)

        def forget_one(task: str) -> None:
            for plan in plans_by_task.get(task, ()):
                records.mark_forgotten(plan)

        def forget_all() -> None:
            for task in plans_by_task:
                forget_one(task)

        doit_internals.on_forget(forget_one, forget_all)

    def _is_bare_forget(self) -> bool:
        """Whether it is `doit forget` with nothing to choose tasks by. doit would then forget none."""
        if self._line.command != "forget" or self._line.arguments or self._config.get("default_tasks"):
            return False
        return _FORGET_OPTIONS.isdisjoint(self._line.options)

"""A project under one command's overrides. Recipes are composed when asked for, and only if they changed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec

from weightsmith.engine.project.own_code import stamp_own_files
from weightsmith.engine.project.plan import Plan, RecipePlan
from weightsmith.engine.project.state import State
from weightsmith.engine.project.toolchains import other_pythons
from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.recipes.catalog import possible_owners, recipe_files
from weightsmith.recipes.overrides import Override, parse_override
from weightsmith.recipes.reads import ConfigEnvironment, Reads
from weightsmith.schema.job import EnvText, Job, OtherPython
from weightsmith.schema.settings import Settings
from weightsmith.storage.digests import digest_json
from weightsmith.storage.libraries import installed_versions, library_version
from weightsmith.storage.ownership import STATE_FOLDER

if TYPE_CHECKING:
    from weightsmith.recipes.recipe import Recipe

T = TypeVar("T")

# The first keys of the overrides that address the settings, and not a recipe.
SETTINGS_KEYS = ("project", "release", "profile")


class _SavedComposition(msgspec.Struct):
    """The result of composing the settings or one recipe file, with all that it depends on."""

    key: str
    reads: Reads
    result: msgspec.Raw


class _Slot(NamedTuple):
    """The state file that a composition is saved in, and the key that it must have there."""

    file: str
    key: str


def find_root(start: Path) -> Path:
    """The nearest folder with a dodo.py, at or above `start`."""
    start = Path(os.path.abspath(start))
    for folder in (start, *start.parents):
        if (folder / "dodo.py").is_file():
            return folder
    raise WeightsmithError(
        f"there is no dodo.py in {start} or above it. Make a project with: weightsmith init"
    )


class Project:
    """A project's settings and plans. Both are saved in its state, and composed again only after a change."""

    def __init__(
        self,
        root: Path,
        overrides: Sequence[str] = (),
        before_reading: Callable[[str], None] = lambda path: None,
    ) -> None:
        """For `before_reading`, see ConfigEnvironment."""
        self.root = root
        self.state = State(root)
        self.overrides = [parse_override(text) for text in overrides]
        # The recipe files, by their names without the suffix.
        self.files = recipe_files(root)
        # What is wrong with each `default: false` file that `all_recipes` has passed over.
        self.passed_over: dict[str, str] = {}
        self._environment = ConfigEnvironment(root, before_reading)
        self._planned: dict[str, list[RecipePlan]] = {}

        self.settings = self._load_settings()
        # The folders that we write to.
        self.outputs: tuple[str, ...] = (
            self.settings.project.artifacts_dir,
            self.settings.project.cache.dir,
            self.settings.release.dir,
        )
        self._environment.set_outputs(self.outputs)
        self._check_overrides()

    @cached_property
    def artifacts_dir(self) -> Path:
        """The absolute path of the artifacts folder. Raises if it overlaps the project's own files."""
        setting = self.settings.project.artifacts_dir
        folder = Path(os.path.abspath(self.root / setting))
        real = folder.resolve()
        reserved = [(self.root / name).resolve() for name in ("recipes", "conf", STATE_FOLDER)]
        if self.root.resolve().is_relative_to(real) or any(map(real.is_relative_to, reserved)):
            raise WeightsmithError(
                f"project.artifacts_dir: '{setting}' holds the project's own files. "
                "Choose a folder for artifacts alone."
            )
        return folder

    @property
    def logs_dir(self) -> Path:
        """The folder of the jobs' logs, which has a subfolder for each recipe."""
        return self.state.folder / "logs"

    def log_file(self, job: Job) -> Path:
        """Where a build keeps the output of the job's worker."""
        return self.logs_dir / job.recipe / f"{job.name}.log"

    @property
    def env_texts(self) -> Sequence[EnvText]:
        """The texts in the settings that come from environment variables."""
        return self._environment.env_texts

    @cached_property
    def toolchains(self) -> dict[str, OtherPython]:
        """The Pythons of `project.toolchains`, by format."""
        return other_pythons(self.settings.project.toolchains, self.root, self.state)

    def recipes(self, stem: str) -> list[RecipePlan]:
        """The recipe in one file, or the members of its family."""
        if stem not in self._planned:
            slot = _slot(f"plans/{stem}", self._overrides_of(stem), self._toolchains_digest)
            planned = self._load_composition(slot, list[RecipePlan])
            if planned is None:
                planned = self._plan(stem, slot)
            self._planned[stem] = planned
        return self._planned[stem]

    def all_recipes(self) -> list[RecipePlan]:
        """Every recipe of the project, but for those that end up in `passed_over`."""
        recipes: dict[str, RecipePlan] = {}
        for stem in self.files:
            for recipe in self._recipes_unless_passed_over(stem):
                other = recipes.setdefault(recipe.name.casefold(), recipe)
                if other is not recipe:
                    files = f"{self.files[other.stem]} and {self.files[recipe.stem]}"
                    raise WeightsmithError(f"{files} both make a recipe named '{recipe.name}'. Rename one.")
        return list(recipes.values())

    def recipes_named(self, name: str) -> list[RecipePlan]:
        """The recipe of that name, or all members of that family; none if there is neither."""
        return [recipe for recipe in self._recipes_near(name) if name in (recipe.name, recipe.stem)]

    def select(self, tasks: Iterable[str]) -> list[Plan]:
        """The artifacts that task names or globs of them stand for, each after the one it is made from."""
        plans: dict[str, Plan] = {}
        for task in tasks:
            matches = self.matching(task)
            if not matches:
                raise self.unknown_task(task)
            for recipe, name in matches:
                plans |= {plan.task: plan for plan in recipe.with_parents(name)}
        return list(plans.values())

    def default_plans(self) -> list[Plan]:
        """What a plain `doit` builds."""
        return [plan for recipe in self.all_recipes() if recipe.default for plan in recipe.plans.values()]

    def matching(self, task: str) -> list[tuple[RecipePlan, str]]:
        """The recipe and name of each artifact that `RECIPE`, `RECIPE:ARTIFACT` or a glob stands for."""
        if any(character in task for character in "*?["):
            return self._matching_glob(task)
        owner, colon, artifact = task.partition(":")
        recipes = self.recipes_named(owner)
        if colon:
            return [(recipe, artifact) for recipe in recipes if artifact in recipe.plans]
        return [(recipe, name) for recipe in recipes for name in recipe.plans]

    def unknown_task(self, task: str, others: Iterable[str] = ()) -> WeightsmithError:
        """The error for a name that matches nothing. `others` are further task names to suggest."""
        if task.startswith("~"):
            # It is meant as an override, and this raises an error that says what is wrong with it.
            parse_override(task)
        if task.startswith("-"):
            return WeightsmithError(f"'{task}' is not a task. Options go before the names of tasks.")
        owner, _, artifact = task.partition(":")
        if recipes := self.recipes_named(owner):
            return WeightsmithError(
                f"{owner} has no artifact '{artifact}'.{suggestion(artifact, recipes[0].plans)}"
            )
        hint = suggestion(owner, [*self._known_names(owner), *others])
        return WeightsmithError(f"there is no recipe or task '{task}'.{hint}")

    def compose(self, stem: str, reads: Reads | None = None) -> list[Recipe]:
        """Compose one file afresh. Only this gives resolved recipes. What it reads is added to `reads`."""
        from weightsmith.recipes.compose import compose_recipes

        if reads is None:
            reads = Reads()
        return compose_recipes(self._environment, stem, self.files[stem], self._overrides_of(stem), reads)

    @cached_property
    def _toolchains_digest(self) -> str:
        return digest_json(msgspec.to_builtins(self.toolchains))

    def _load_settings(self) -> Settings:
        overrides = [override for override in self.overrides if override.keys[0] in SETTINGS_KEYS]
        slot = _slot("settings", overrides)
        result = self._load_composition(slot, tuple[Settings, dict[str, Any], list[EnvText]])
        if result is None:
            from weightsmith.recipes.compose import compose_settings

            reads = Reads()
            result = compose_settings(self._environment, overrides, reads)
            self._save_composition(slot, reads, result)
        settings, self._environment.settings, self._environment.env_texts = result
        return settings

    def _check_overrides(self) -> None:
        """Refuse an override that addresses nothing, also if this command would not have applied it."""
        for override in self.overrides:
            name = override.keys[0]
            if name not in SETTINGS_KEYS and not self.recipes_named(name):
                hint = suggestion(name, [*self._known_names(name), *SETTINGS_KEYS])
                raise WeightsmithError(
                    f"override {override.text}: '{name}' is not a recipe, project, release or profile.{hint}"
                )

    def _plan(self, stem: str, slot: _Slot) -> list[RecipePlan]:
        """Compose and plan one file, and save the plans for the next command."""
        from weightsmith.engine.project.planning import plan_recipe, plugin_files

        reads = Reads()
        recipes = self.compose(stem, reads)
        for recipe in recipes:
            if recipe.name != stem and recipe.name in self.files:
                raise WeightsmithError(
                    f"{self.files[stem]} and {self.files[recipe.name]} both make '{recipe.name}'. Rename one."
                )
        # A plan holds its plugins' answers and digests, so an edit to a plugin must renew it.
        for file in {file for recipe in recipes for file in plugin_files(recipe)}:
            self._environment.observe(f"config:{file}", reads)
        planned = [plan_recipe(recipe, stem, self.toolchains) for recipe in recipes]
        self._save_composition(slot, reads, planned)
        return planned

    def _load_composition(self, slot: _Slot, result_type: type[T]) -> T | None:
        """A saved result, unless its key, or anything that was read for it, has changed."""
        saved = self.state.load(slot.file, _SavedComposition)
        if saved is None or saved.key != slot.key or not self._environment.still_hold(saved.reads):
            return None
        return msgspec.msgpack.decode(saved.result, type=result_type)

    def _save_composition(self, slot: _Slot, reads: Reads, result: object) -> None:
        encoded = msgspec.Raw(msgspec.msgpack.encode(result))
        self.state.save(slot.file, _SavedComposition(slot.key, reads, encoded))

    def _recipes_unless_passed_over(self, stem: str) -> list[RecipePlan]:
        """As `recipes`, but a `default: false` file that can't be composed gives none.

        A recipe that is built only when asked for may need an override, or files that aren't here.
        """
        if stem in self.passed_over:
            return []
        try:
            return self.recipes(stem)
        except WeightsmithError as error:
            from weightsmith.recipes.compose import is_default

            if is_default(self._environment, stem, self.files[stem]):
                raise
            self.passed_over[stem] = str(error)
            return []

    def _matching_glob(self, pattern: str) -> list[tuple[RecipePlan, str]]:
        from fnmatch import fnmatchcase

        matches = []
        for recipe in self.all_recipes():
            for name, plan in recipe.plans.items():
                spellings = (plan.task, recipe.name, f"{recipe.stem}:{name}")
                if any(fnmatchcase(spelling, pattern) for spelling in spellings):
                    matches.append((recipe, name))
        return matches

    def _overrides_of(self, stem: str) -> list[Override]:
        """The overrides that may address a recipe in this file."""
        addressed = (override for override in self.overrides if override.keys[0] not in SETTINGS_KEYS)
        return [override for override in addressed if stem in possible_owners(override.keys[0], self.files)]

    def _recipes_near(self, name: str) -> list[RecipePlan]:
        """The recipes of all the files that could make one of this name. No other file is composed."""
        return [recipe for stem in possible_owners(name, self.files) for recipe in self.recipes(stem)]

    def _known_names(self, misspelled: str) -> list[str]:
        """Names to suggest: those of all files, and of the members of a family that may have been meant."""
        members = [recipe.name for recipe in self._recipes_near(misspelled)]
        return list(dict.fromkeys([*self.files, *members]))


def _slot(name: str, overrides: Sequence[Override], extra_key: str = "") -> _Slot:
    """A composition with overrides has a file of its own, so that it doesn't displace the plain one."""
    if not overrides:
        return _Slot(f"{name}.plain", _installation_digest() + extra_key)
    key = digest_json([_installation_digest(), [override.text for override in overrides]])
    return _Slot(f"{name}.overridden", key + extra_key)


@cache
def _installation_digest() -> str:
    """Changes when Python, any library, or any file of Weightsmith does. No file of ours is read for it."""
    return digest_json([library_version("python"), installed_versions(), stamp_own_files()])

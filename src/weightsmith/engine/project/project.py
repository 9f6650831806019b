"""A project under one command's overrides. Recipes are composed when asked for, and only if they changed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

import weightsmith
from weightsmith.engine.project.plan import Plan, RecipePlan
from weightsmith.engine.project.state import State
from weightsmith.engine.project.toolchains import other_pythons
from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.recipes.catalog import possible_owners, recipe_files
from weightsmith.recipes.overrides import Override, parse_override
from weightsmith.recipes.reads import Reads, Surroundings
from weightsmith.schema.job import EnvText, OtherPython
from weightsmith.schema.settings import Settings
from weightsmith.storage.digests import digest_json
from weightsmith.storage.libraries import installed_versions, library_version
from weightsmith.storage.ownership import STATE_FOLDER
from weightsmith.storage.stamps import stamp

if TYPE_CHECKING:
    from weightsmith.recipes.recipe import Recipe

SETTINGS_KEYS = ("project", "release", "profile")


class _Kept(msgspec.Struct):
    """A composition's result, and what it holds for."""

    key: str
    reads: Reads
    result: msgspec.Raw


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
    def __init__(
        self,
        root: Path,
        overrides: Sequence[str] = (),
        before_reading: Callable[[str], None] = lambda path: None,
    ) -> None:
        """For `before_reading`, see Surroundings."""
        self.root = root
        self.state = State(root)
        self.overrides = [parse_override(text) for text in overrides]
        self.files = recipe_files(root)
        self._surroundings = Surroundings(root, before_reading)
        self._planned: dict[str, list[RecipePlan]] = {}
        self.settings = self._settings()
        written = (
            self.settings.project.artifacts_dir,
            self.settings.project.cache.dir,
            self.settings.release.dir,
        )
        self.outputs: tuple[str, ...] = written
        self._surroundings.outputs = written
        # What is wrong with each `default: false` file that `all_recipes` has passed over.
        self.passed_over: dict[str, str] = {}
        # Also those of recipes that this command doesn't build: a mistake is never passed over.
        for override in self.overrides:
            if override.keys[0] not in SETTINGS_KEYS and not self.recipes_named(override.keys[0]):
                name = override.keys[0]
                raise WeightsmithError(
                    f"override {override.text}: '{name}' is not a recipe, project, release or profile."
                    + suggestion(name, [*self._known_names(name), *SETTINGS_KEYS])
                )

    @cached_property
    def artifacts_dir(self) -> Path:
        folder = Path(os.path.abspath(self.root / self.settings.project.artifacts_dir))
        real = folder.resolve()
        if self.root.resolve().is_relative_to(real) or any(
            real.is_relative_to((self.root / name).resolve()) for name in ("recipes", "conf", STATE_FOLDER)
        ):
            raise WeightsmithError(
                f"project.artifacts_dir: '{self.settings.project.artifacts_dir}' holds the project's "
                "own files. "
                "Choose a folder for artifacts alone."
            )
        return folder

    @property
    def env_texts(self) -> Sequence[EnvText]:
        """The texts in the settings that come from environment variables."""
        return self._surroundings.env_texts

    @cached_property
    def toolchains(self) -> dict[str, OtherPython]:
        return other_pythons(self.settings.project.toolchains, self.root, self.state)

    @cached_property
    def _toolchains_digest(self) -> str:
        return digest_json(msgspec.to_builtins(self.toolchains))

    def recipes(self, stem: str) -> list[RecipePlan]:
        """The recipe in one file, or the members of its family."""
        if stem not in self._planned:
            overrides = self._overrides_of(stem)
            name, key = _slot(f"plans/{stem}", overrides)
            key += self._toolchains_digest
            kept = self.state.load(name, _Kept)
            if kept and kept.key == key and self._surroundings.still_hold(kept.reads):
                self._planned[stem] = msgspec.msgpack.decode(kept.result, type=list[RecipePlan])
            else:
                self._planned[stem] = self._plan(stem, name, key)
        return self._planned[stem]

    def all_recipes(self) -> list[RecipePlan]:
        recipes: dict[str, RecipePlan] = {}
        for recipe in (recipe for stem in self.files for recipe in self._unless_passed_over(stem)):
            if (other := recipes.setdefault(recipe.name.casefold(), recipe)) is not recipe:
                files = f"{self.files[other.stem]} and {self.files[recipe.stem]}"
                raise WeightsmithError(f"{files} both make a recipe named '{recipe.name}'. Rename one.")
        return list(recipes.values())

    def recipes_named(self, name: str) -> list[RecipePlan]:
        """The recipe of that name, or all members of that family; none if there is neither."""
        recipes = (recipe for stem in possible_owners(name, self.files) for recipe in self.recipes(stem))
        return [recipe for recipe in recipes if name in (recipe.name, recipe.stem)]

    def select(self, tasks: Iterable[str]) -> list[Plan]:
        """The artifacts that task names or globs of them stand for, each after the one it is made from."""
        plans: dict[str, Plan] = {}
        for task in tasks:
            found = self.matching(task)
            if not found:
                raise self.unknown_task(task)
            plans |= {plan.task: plan for recipe, name in found for plan in recipe.with_parents(name)}
        return list(plans.values())

    def default_plans(self) -> list[Plan]:
        """What a plain `doit` builds."""
        return [plan for recipe in self.all_recipes() if recipe.default for plan in recipe.plans.values()]

    def matching(self, task: str) -> list[tuple[RecipePlan, str]]:
        if any(character in task for character in "*?["):
            from fnmatch import fnmatchcase

            return [
                (recipe, name)
                for recipe in self.all_recipes()
                for name, plan in recipe.plans.items()
                if any(fnmatchcase(text, task) for text in (plan.task, recipe.name, f"{recipe.stem}:{name}"))
            ]
        owner, colon, artifact = task.partition(":")
        recipes = self.recipes_named(owner)
        return [
            (recipe, name) for recipe in recipes for name in recipe.plans if not colon or name == artifact
        ]

    def unknown_task(self, task: str, others: Iterable[str] = ()) -> WeightsmithError:
        if task.startswith("~"):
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
        """Compose one file afresh. Only this gives the resolved recipes."""
        from weightsmith.recipes.compose import compose_recipes

        reads = Reads() if reads is None else reads
        return compose_recipes(self._surroundings, stem, self.files[stem], self._overrides_of(stem), reads)

    def _unless_passed_over(self, stem: str) -> list[RecipePlan]:
        """A recipe that is built only when asked for may need an override, or files that aren't here."""
        try:
            return [] if stem in self.passed_over else self.recipes(stem)
        except WeightsmithError as error:
            from weightsmith.recipes.compose import is_default

            if is_default(self._surroundings, stem, self.files[stem]):
                raise
            self.passed_over[stem] = str(error)
            return []

    def _plan(self, stem: str, name: str, key: str) -> list[RecipePlan]:
        from weightsmith.engine.project.planning import plan_recipe, plugin_files

        reads = Reads()
        recipes = self.compose(stem, reads)
        if taken := [recipe.name for recipe in recipes if recipe.name != stem and recipe.name in self.files]:
            raise WeightsmithError(
                f"{self.files[stem]} and {self.files[taken[0]]} both make '{taken[0]}'. Rename one."
            )
        for file in {file for recipe in recipes for file in plugin_files(recipe)}:
            self._surroundings.observe(f"file:{file}", reads)
        planned = [plan_recipe(recipe, stem, self.toolchains) for recipe in recipes]
        self.state.save(name, _Kept(key, reads, msgspec.Raw(msgspec.msgpack.encode(planned))))
        return planned

    def _settings(self) -> Settings:
        overrides = [override for override in self.overrides if override.keys[0] in SETTINGS_KEYS]
        name, key = _slot("settings", overrides)
        kept = self.state.load(name, _Kept)
        if kept and kept.key == key and self._surroundings.still_hold(kept.reads):
            result = msgspec.msgpack.decode(kept.result, type=tuple[Settings, dict[str, Any], list[EnvText]])
        else:
            from weightsmith.recipes.compose import compose_settings

            reads = Reads()
            result = compose_settings(self._surroundings, overrides, reads)
            self.state.save(name, _Kept(key, reads, msgspec.Raw(msgspec.msgpack.encode(result))))
        settings, self._surroundings.settings, self._surroundings.env_texts = result
        return settings

    def _overrides_of(self, stem: str) -> list[Override]:
        addressed = (override for override in self.overrides if override.keys[0] not in SETTINGS_KEYS)
        return [override for override in addressed if stem in possible_owners(override.keys[0], self.files)]

    def _known_names(self, near: str) -> list[str]:
        members = (recipe.name for stem in possible_owners(near, self.files) for recipe in self.recipes(stem))
        return list(dict.fromkeys([*self.files, *members]))


def _slot(name: str, overrides: Sequence[Override]) -> tuple[str, str]:
    """Where a composition is kept, and its key. An override doesn't displace the plain composition."""
    if not overrides:
        return f"{name}.plain", _installation()
    return f"{name}.overridden", digest_json([_installation(), [override.text for override in overrides]])


@cache
def _installation() -> str:
    """Changes when Python, any library, or any file of Weightsmith does."""
    files = [
        (name, stamp(os.path.join(parent, name)))
        for parent, _, names in os.walk(os.path.dirname(weightsmith.__file__))
        if not parent.endswith("__pycache__")
        for name in names
    ]
    return digest_json([library_version("python"), installed_versions(), sorted(files, key=str)])

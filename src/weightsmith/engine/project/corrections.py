"""Works out the command line that was meant, after one with tasks and overrides has been refused.

An override is suggested only once the project has composed with it, so the line that is shown can be run.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from weightsmith.engine.project.project import SETTINGS_KEYS, Project
from weightsmith.errors import WeightsmithError, listing, nearest
from weightsmith.formats.precision import is_precision, keys_for
from weightsmith.recipes.catalog import BUILD_WORDS, YAML_SUFFIXES, possible_owners
from weightsmith.recipes.options_as_keys import PROFILE, Argument, artifact_paths, read_arguments
from weightsmith.recipes.overrides import parse_override
from weightsmith.recipes.recipe import RecipeKeys
from weightsmith.schema.key_paths import KeyPath, completions, key_paths, open_completions
from weightsmith.schema.settings import Settings

# Each try composes a recipe, and a large project has the same key in a thousand places.
_MOST_TRIES = 12


@dataclass
class Correction:
    """A command's arguments as they were meant."""

    options: list[str] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    # A sentence for each mistake. There is none if nothing was changed.
    reasons: list[str] = field(default_factory=list)
    # What must be named for a corrected override to matter: `release`, or a recipe with `default: false`.
    implied_task: str | None = None

    @property
    def words(self) -> list[str]:
        """The arguments, in an order that doit takes too."""
        return [*self.options, *self.tasks, *self.overrides]


def correct(
    root: Path, words: Sequence[str], options: Mapping[str, bool], is_foreign: Callable[[str], bool]
) -> Correction:
    """Correct the words for the project in `root`. Those that can't be placed stay as they are.

    `options` is as for `read_arguments`. A word for which `is_foreign` holds is neither our task nor our
    override, and is never changed. Raises if a key has a place, and its value is wrong there.
    """
    return _Corrector(root, options, is_foreign).correct(words)


class _Corrector:
    def __init__(self, root: Path, options: Mapping[str, bool], is_foreign: Callable[[str], bool]) -> None:
        self._root = root
        self._options = options
        self._is_foreign = is_foreign
        self._result = Correction()

    def correct(self, words: Sequence[str]) -> Correction:
        result = self._result
        keyed: list[Argument] = []
        for argument in read_arguments(words, self._options):
            word = argument.words[0]
            if argument.is_option:
                result.options += argument.words
            elif argument.assignment or "=" in word:
                keyed.append(argument)
            elif word.startswith("-") or self._is_foreign(word):
                result.tasks.append(word)
            else:
                self._add_task(word)
        # These come second, because the tasks say which artifact a key is meant for.
        for argument in keyed:
            self._add_override(argument)
        return result

    @cached_property
    def _project(self) -> Project:
        return Project(self._root)

    @cached_property
    def _recipes(self) -> dict[str, dict[str, Any]]:
        """Each resolved recipe. A family comes before its members, and has the keys of the first."""
        recipes: dict[str, dict[str, Any]] = {}
        for stem in self._project.files:
            # A recipe may compose only with an override. Its keys are then known from the schema alone.
            recipes[stem] = {"artifacts": {}}
            with contextlib.suppress(WeightsmithError):
                members = self._project.compose(stem)
                if members:
                    recipes[stem] = members[0].resolved
                recipes |= {member.name: member.resolved for member in members}
        return recipes

    # Tasks

    def _add_task(self, word: str) -> None:
        result = self._result
        if word in ("report", "release") or self._is_task(word):
            result.tasks.append(word)
        elif word in BUILD_WORDS:
            result.reasons.append(f"there is no task '{word}': naming none stands for all recipes.")
        elif "release" in result.tasks and re.fullmatch(r"v?\d[\w.+-]*", word):
            result.reasons.append("the version of a release is a setting.")
            result.overrides.append(f"release.version={word}")
        elif task := self._task_meant_by(word):
            result.reasons.append(f"'{word}' is not a task. A task is RECIPE or RECIPE:ARTIFACT.")
            result.tasks.append(task)
        elif preset := self._preset_override(word):
            result.reasons.append(f"no recipe has an artifact '{word}', but there is a preset of that name.")
            result.overrides.append(preset)
        else:
            result.tasks.append(word)

    def _is_task(self, word: str) -> bool:
        try:
            return bool(self._project.matching(word))
        except WeightsmithError:
            # It names a recipe that has a mistake of its own.
            return True

    def _task_meant_by(self, word: str) -> str | None:
        """The task for a recipe's file, for an artifact's name alone, or for `net.half` and `net/half`."""
        stem, suffix = os.path.splitext(os.path.basename(word))
        if suffix in YAML_SUFFIXES and stem in self._project.files:
            return stem
        if os.path.isfile(word):
            return None
        task = re.sub(r"\.artifacts\.|[./]", ":", word)
        if task != word and self._is_task(task):
            return task
        owners = [stem for stem in self._project.files if word in self._recipes[stem]["artifacts"]]
        owners = [stem for stem in owners if stem in self._result.tasks] or owners
        if len(owners) > 1:
            return f"*:{word}"
        if not owners:
            return None
        with contextlib.suppress(ValueError):
            # `doit net half` means net:half alone.
            self._result.tasks.remove(owners[0])
        return f"{owners[0]}:{word}"

    def _preset_override(self, name: str) -> str | None:
        if not re.fullmatch(r"\w+", name):
            return None
        for stem in self._chosen_recipes(())[:_MOST_TRIES]:
            override = f"{stem}.artifacts={name}"
            if self._problem_with([override]) is None:
                return override
        return None

    # Overrides

    def _add_override(self, argument: Argument) -> None:
        result = self._result
        text = argument.assignment or argument.words[0]
        if not argument.assignment and (self._is_foreign(text) or self._problem_with([text]) is None):
            result.overrides.append(text)
            return
        places = self._places(text)
        if not places and argument.assignment:
            raise self._unknown_option(argument.name)
        chosen = self._first_that_composes(text, places)
        if chosen is None:
            was_misplaced = places and (argument.assignment or argument.name != places[0])
            value = parse_override(text).raw
            if was_misplaced and (problem := self._problem_with([f"{places[0]}={value}"])):
                # The key has a place, so the value is at fault.
                raise problem
            result.overrides.append(text)
            return
        result.overrides += chosen
        result.reasons.append(_reason(argument, chosen[0], places))
        owner = parse_override(chosen[0]).keys[0]
        if owner == "release" or not self._is_default(owner):
            result.implied_task = owner

    def _is_default(self, name: str) -> bool:
        return bool(self._recipes.get(name, {}).get("default", True))

    def _unknown_option(self, option: str) -> WeightsmithError:
        keys = {path.keys[-1] for path in self._paths(())}
        hint = ""
        if match := nearest(option, [*self._options, *(f"--{key}" for key in keys)], cutoff=0.8):
            meant = match if match in self._options else f"the key {match.removeprefix('--')}"
            hint = f" Did you mean {meant}?"
        return WeightsmithError(f"there is no option {option}.{hint}")

    def _places(self, text: str) -> list[str]:
        """The whole keys that an override's key may stand for, the most likely first."""
        override = parse_override(text)
        typed = [key for part in override.keys for key in re.split("[:/]", part)]
        paths = list(self._paths(typed))
        found = completions(typed, paths)
        if tuple(typed) in found:
            found = [tuple(typed)]
        if not found and len(typed) > 1 and typed[0] in SETTINGS_KEYS:
            found = completions(typed[1:], key_paths(Settings))
        return [override.prefix + ".".join(keys) for keys in found or open_completions(typed, paths)]

    def _paths(self, typed: Sequence[str]) -> Iterator[KeyPath]:
        """The keys of the settings and of the recipes that the command is about."""
        yield PROFILE
        yield from key_paths(Settings)
        names = self._chosen_recipes(typed)
        for name in names:
            yield from (path.under(name) for path in key_paths(RecipeKeys))
        for name in names:
            for artifact in self._chosen_artifacts(name, typed):
                yield from (path.under(name, "artifacts", artifact) for path in artifact_paths())
        for name in names:
            # The names that the recipe gives, such as its dims and the model's arguments.
            own = {key: value for key, value in self._recipes[name].items() if key != "artifacts"}
            yield from (path.under(name) for path in _paths_in(own))

    def _chosen_recipes(self, typed: Sequence[str]) -> list[str]:
        """The recipe that the key starts with, or those of the tasks, or else all, the default ones first."""
        if typed and typed[0] in self._recipes:
            return [typed[0]]
        named = (task.partition(":")[0] for task in self._result.tasks)
        chosen = [name for name in named if name in self._recipes]
        return chosen or sorted(self._project.files, key=self._is_default, reverse=True)

    def _chosen_artifacts(self, recipe: str, typed: Sequence[str]) -> list[str]:
        """Those that the key or a task names, or else all, starting with those that set the key."""
        artifacts = self._recipes[recipe]["artifacts"]
        named = [name for name in artifacts if name in typed[:-1]]
        if not named:
            tasks = self._result.tasks
            named = [name for name in artifacts if f"{recipe}:{name}" in tasks or f"*:{name}" in tasks]
        return named or sorted(artifacts, key=lambda name: not (typed and artifacts[name].get(typed[-1])))

    def _first_that_composes(self, text: str, places: Sequence[str]) -> list[str] | None:
        override = parse_override(text)
        if override.keys == ("format",) and (preset := self._preset_override(override.raw)):
            return [preset]
        candidates = [each for place in places for each in self._spellings(place, override.raw)]
        for candidate in candidates[:_MOST_TRIES]:
            if self._problem_with(candidate) is None:
                return candidate
        return None

    def _spellings(self, place: str, value: str) -> list[list[str]]:
        """The overrides that may set `place`. A precision goes to the key that the format has for it."""
        match place.split("."):
            case [recipe, "artifacts", name, "dtype" | "quantize"] if is_precision(value):
                options = self._recipes.get(recipe, {}).get("artifacts", {}).get(name)
            case _:
                options = None
        if options is None:
            return [[f"{place}={value}"]]
        artifact = place.rpartition(".")[0]
        spellings = []
        for key, meant in keys_for(options["format"], value)[:1]:
            spelling = [f"{artifact}.{key}={meant}"]
            spellings.append(spelling)
            # Some formats take only one of the two keys.
            other = "dtype" if key == "quantize" else "quantize"
            if options.get(other):
                spellings.append([*spelling, f"{artifact}.{other}=null"])
        return spellings

    def _problem_with(self, overrides: Sequence[str]) -> WeightsmithError | None:
        """Why the project doesn't compose with these overrides after those so far, or None if it does."""
        earlier = [text for text in self._result.overrides if self._has_owner(text)]
        try:
            Project(self._root, [*earlier, *overrides])
        except WeightsmithError as error:
            return error
        return None

    def _has_owner(self, text: str) -> bool:
        first = parse_override(text).keys[0]
        return first in SETTINGS_KEYS or bool(possible_owners(first, self._project.files))


def _reason(argument: Argument, chosen: str, places: Sequence[str]) -> str:
    key = chosen.partition("=")[0]
    if argument.name in places:
        return f"override {argument.words[0]}: that format writes this precision in another way."
    if argument.assignment:
        reason = f"there is no option {argument.name}. A key is set as KEY=VALUE, with its whole path."
    else:
        reason = f"override {argument.words[0]}: a key needs its whole path."
    if key in places and len(places) > 1:
        reason += f"\nIt could also be {listing((place for place in places if place != key), 2)}."
    return reason


def _paths_in(data: Mapping[str, Any]) -> Iterator[KeyPath]:
    for key, value in data.items():
        yield KeyPath((str(key),))
        if isinstance(value, dict):
            yield from (path.under(str(key)) for path in _paths_in(value))

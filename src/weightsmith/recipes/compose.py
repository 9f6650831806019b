"""From files and overrides to settings and recipes: defaults, then overrides, then interpolation."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.recipes.env_texts import unfit_for_names
from weightsmith.recipes.families import members
from weightsmith.recipes.inner_overrides import open_path
from weightsmith.recipes.interpolation import resolve
from weightsmith.recipes.overrides import Override, apply_override
from weightsmith.recipes.plain_data import merged, nested, strings_in
from weightsmith.recipes.reads import Reads, Surroundings
from weightsmith.recipes.recipe import Recipe, as_lists, validate_recipe
from weightsmith.schema.conform import SchemaError, conform
from weightsmith.schema.job import EnvText
from weightsmith.schema.scalars import as_text, settle
from weightsmith.schema.settings import Settings
from weightsmith.storage.secrets import Secrets


def compose_settings(
    surroundings: Surroundings, overrides: Sequence[Override], reads: Reads
) -> tuple[Settings, dict[str, Any], list[EnvText]]:
    """The settings, the same with unquoted values still as typed, and their texts from variables."""
    files = ConfigFiles(surroundings, reads, ["conf"])
    composition = _Composition(files, "conf/config.yaml")
    profiles = [override for override in overrides if override.keys[0] == "profile"]
    if config := files.load("config"):
        has_profile = "profile" in str(config.data.get("defaults"))
        composition.add("config", ["profile=null"] if profiles and has_profile else [])
    for name in _names(profiles[-1]) if profiles and profiles[-1].prefix != "~" else ():
        if len(profiles[-1].keys) > 1 or not files.load(f"profile/{name}"):
            hint = suggestion(name, files.options("profile"))
            raise WeightsmithError(
                f"override {profiles[-1].text}: there is no conf/profile/{name}.yaml.{hint}"
            )
        composition.add(f"profile/{name}")
    for override in overrides:
        if override not in profiles:
            composition.override(override, override.keys)
    with composition.naming_origins():
        data = composition.resolved(merged(as_lists(msgspec.to_builtins(Settings())), composition.data), {})
        _note_absolute_paths(data, files)
        return conform(data, Settings, surroundings.root), data, files.env_texts


def compose_recipes(
    surroundings: Surroundings, stem: str, file: str, overrides: Sequence[Override], reads: Reads
) -> list[Recipe]:
    """The recipe in `file`, or the members of its family. `overrides` may address any of them."""
    files = ConfigFiles(surroundings, reads, ["recipes", "conf"])
    shared = [override for override in overrides if override.keys[0] == stem]
    composition = _RecipeComposition(files, stem, file, shared)
    if not (foreach := composition.data.get("foreach")):
        return [composition.recipe(stem, {})]
    with composition.naming_origins():
        foreach = composition.resolved({"foreach": foreach}, surroundings.settings)["foreach"]
        family = members(stem, foreach, files, Secrets(foreach))
    if misplaced := [each for each in overrides if each.keys[0] != stem and each.keys[1:2] == ("foreach",)]:
        raise WeightsmithError(f"override {misplaced[0].text}: foreach belongs to the family, {stem}")

    def member(name: str, each: dict[str, Any]) -> Recipe:
        own = [override for override in overrides if override.keys[0] in (stem, name)]
        composed = composition if own == shared else _RecipeComposition(files, stem, file, own)
        return composed.recipe(name, {"each": each})

    recipes = {name: member(name, each) for name, each in family.items()}
    # Only the resolved recipes show whether a value is a URL's password or signature, or is free text.
    hidden = unfit_for_names(files.env_texts, [text for each in recipes.values() for text in each.env_texts])
    secrets = Secrets(foreach, [recipe.resolved for recipe in recipes.values()], hidden)
    family = members(stem, foreach, files, secrets)
    return [recipes.get(name) or member(name, each) for name, each in family.items()]


def is_default(surroundings: Surroundings, stem: str, file: str) -> bool:
    """What the key `default` says, without resolving or validating the rest."""
    files = ConfigFiles(surroundings, Reads(), ["recipes", "conf"])
    return settle(_RecipeComposition(files, stem, file, []).data.get("default")) is not False


class _Composition:
    """Merged data that remembers where each part came from, so that an error can name it."""

    def __init__(self, files: ConfigFiles, file: str) -> None:
        self.files = files
        self.data: dict[Any, Any] = {}
        self._file = file
        self._parts: list[tuple[str, Any]] = []
        # Overrides of values that a file holds. They wait until its path can be resolved.
        self._waiting: list[tuple[Override, Sequence[str]]] = []

    def add(self, config: str, choices: Sequence[str] = ()) -> None:
        primary = self.files.load(config)
        if primary is None:
            raise WeightsmithError(f"{self._file} is not a file that can be read")
        if "defaults" in primary.data or primary.package or choices:
            from weightsmith.recipes.hydra_defaults import defaults_order

            order = defaults_order(self.files, config, choices)
        else:
            # Hydra would give the same order, and importing it would double a small build's time.
            order = [(config, "artifacts" if config.startswith("artifacts/") else "")]
        for path, package in order:
            file = self.files.load(path)
            assert file is not None
            file.data.pop("defaults", None)
            part = nested(package.split(".") if package else [], file.data)
            self._parts.append((file.name, part))
            self.data = merged(self.data, copy.deepcopy(part))

    def override(self, override: Override, keys: Sequence[str]) -> None:
        if not keys:
            raise WeightsmithError(f"override {override.text}: name a key, as in {override.keys[0]}.seed=1")
        if open_path(self.data, override, keys):
            self._waiting.append((override, keys))
        else:
            apply_override(self.data, override, keys)
        if override.prefix != "~":
            self._parts.append((f"override {override.text}", nested(list(keys), override.value())))

    def resolved(self, data: dict[Any, Any], context: Mapping[str, Any]) -> dict[Any, Any]:
        """`data` without interpolations, and with the waiting overrides of its keys."""
        for override, keys in self._waiting:
            if keys[0] in data:
                data = copy.deepcopy(data)
                open_path(data, override, keys, resolve(data, context, self.files))
                apply_override(data, override, keys)
        return resolve(data, context, self.files)

    @contextmanager
    def naming_origins(self, member: str = "") -> Iterator[None]:
        try:
            yield
        except SchemaError as error:
            keys = re.sub(r"\[\d+\].*", "", error.key).split(".")
            origins = (name for name, part in reversed(self._parts) if _has(part, keys))
            origin = next((name for name in origins if not name.startswith("the built-in")), self._file)
            raise WeightsmithError(f"{origin}{member}: {error}") from None


class _RecipeComposition(_Composition):
    def __init__(self, files: ConfigFiles, stem: str, file: str, overrides: Sequence[Override]) -> None:
        super().__init__(files, file)
        self._stem = stem
        self._selected: list[str] | None = None
        choices = {override: choice for override in overrides if (choice := self._group_choice(override))}
        selections = [
            override
            for override in overrides
            if override.keys[1:] == ("artifacts",) and override.prefix != "~" and override.raw[:1] != "{"
        ]
        self.add(stem, list(choices.values()))
        for override in selections:
            self._select(override)
        for override in overrides:
            if override not in choices and override not in selections:
                self.override(override, override.keys[1:])

    def recipe(self, name: str, context: dict[str, Any]) -> Recipe:
        surroundings = self.files.surroundings
        with self.naming_origins("" if name == self._stem else f" ({name})"):
            data = {key: value for key, value in self.data.items() if key != "foreach"}
            shared = list(self.files.env_texts)
            data = self.resolved(data, {**surroundings.settings, **context})
            # One member's texts are not another's.
            own, self.files.env_texts = self.files.env_texts[len(shared) :], shared
            _note_absolute_paths(data, self.files)
            recipe = validate_recipe(name, data, surroundings.root, name != self._stem, own)
            _check_saved_arguments(recipe)
        return recipe if self._selected is None else recipe.only(self._selected)

    def _group_choice(self, override: Override) -> str | None:
        """`digits.model=wide` chooses conf/model/wide.yaml, where conf/model/ is a group."""
        key = ".".join(override.keys[1:])
        group = key.partition("@")[0]
        if group in ("", "artifacts") or "." in group or not re.fullmatch(r"[\w./-]+", override.raw):
            return None
        if override.raw == "null" or not self.files.is_group(group):
            return None
        if (key, override.raw) == ("source", "model"):
            return None
        return f"{override.prefix[:1]}{key}='{override.raw}'"

    def _select(self, override: Override) -> None:
        if not (names := _names(override)):
            raise WeightsmithError(f"override {override.text}: it selects no artifact")
        for name in names:
            declared = self.data.get("artifacts")
            declared = (
                {str(key) for key, body in declared.items() if body} if isinstance(declared, dict) else set()
            )
            if name not in declared:
                if not self.files.load(f"artifacts/{name}"):
                    hint = suggestion(name, sorted({*declared, *self.files.options("artifacts")}))
                    raise WeightsmithError(f"override {override.text}: no artifact or preset '{name}'.{hint}")
                self.add(f"artifacts/{name}")
        if not override.prefix:
            self._selected = names
        elif self._selected is not None:
            self._selected += names


def _check_saved_arguments(recipe: Recipe) -> None:
    for key, _ in (
        strings_in(recipe.resolved["model"], "model") if recipe.resolved["source"] == "model" else ()
    ):
        if key.endswith("._checkpoint_"):
            raise SchemaError(
                key,
                "with `source: model` there is no checkpoint to read. Write the value, or set source.path.",
            )


def _names(override: Override) -> list[str]:
    value = override.value()
    names = value if isinstance(value, list) else as_text(str(value)).split(",") if value else []
    return [as_text(str(name)) for name in names]


def _has(data: Any, keys: list[str]) -> bool:
    if not keys:
        return True
    lengths = range(1, len(keys) + 1) if isinstance(data, dict) else ()
    return any(_has(data[name], keys[n:]) for n in lengths if (name := ".".join(keys[:n])) in data)


def _note_absolute_paths(data: Any, files: ConfigFiles) -> None:
    """These are made relative to the project, so the result holds only while it stays where it is."""
    if any(re.match(r"[/~\\]|\w:[/\\]", text) for _, text in strings_in(data)):
        files.surroundings.observe("root:", files.reads)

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
from weightsmith.recipes.inner_overrides import expand_path
from weightsmith.recipes.interpolation import resolve
from weightsmith.recipes.overrides import Override, apply_override
from weightsmith.recipes.plain_data import merged, nested, strings_in
from weightsmith.recipes.reads import ConfigEnvironment, Reads
from weightsmith.recipes.recipe import Recipe, as_lists, validate_recipe
from weightsmith.recipes.saved_configs import as_hydra_calls_it, without_unresolved
from weightsmith.schema.conform import SchemaError, conform
from weightsmith.schema.job import EnvText
from weightsmith.schema.scalars import as_text, infer_types
from weightsmith.schema.settings import Settings
from weightsmith.storage.secrets import Secrets


def compose_settings(
    environment: ConfigEnvironment, overrides: Sequence[Override], reads: Reads
) -> tuple[Settings, dict[str, Any], list[EnvText]]:
    """Compose conf/config.yaml, the chosen profiles and the overrides.

    Returns the settings, the same as plain data with unquoted values still as typed, and the texts in them
    that come from environment variables.
    """
    files = ConfigFiles(environment, reads, ["conf"])
    composition = _Composition(files, "conf/config.yaml")
    profile_overrides = [override for override in overrides if override.keys[0] == "profile"]
    if config := files.load("config"):
        choices = []
        if profile_overrides and "profile" in str(config.data.get("defaults")):
            # The command line's profiles replace the one in the defaults list.
            choices.append("profile=null")
        composition.add("config", choices)
    if profile_overrides:
        for name in _chosen_profiles(profile_overrides[-1], files):
            composition.add(f"profile/{name}")
    for override in overrides:
        if override not in profile_overrides:
            composition.override(override, override.keys)
    defaults = as_lists(msgspec.to_builtins(Settings()))
    with composition.locating_errors():
        data = composition.resolve(merged(defaults, composition.data), {})
        # Variables may hold a whole saved config, since only what the recipes take from them is used.
        without_unresolved(merged(data, {"project": {"vars": None}}))
        _record_root_if_needed(data, files)
        return conform(data, Settings, environment.root), data, files.env_texts


def compose_recipes(
    environment: ConfigEnvironment, stem: str, file: str, overrides: Sequence[Override], reads: Reads
) -> list[Recipe]:
    """The recipe in `file`, or the members of its family. `overrides` may address any of them."""
    files = ConfigFiles(environment, reads, ["recipes", "conf"])
    shared_overrides = [override for override in overrides if override.keys[0] == stem]
    composition = _RecipeComposition(files, stem, file, shared_overrides)
    foreach = composition.data.get("foreach")
    if not foreach:
        return [composition.recipe(stem, {})]

    with composition.locating_errors():
        foreach = composition.resolve({"foreach": foreach}, environment.settings)["foreach"]
        family = members(stem, foreach, files, Secrets(foreach))
    for override in overrides:
        if override.keys[0] != stem and override.keys[1:2] == ("foreach",):
            raise WeightsmithError(f"override {override.text}: foreach belongs to the family, {stem}")

    def compose_member(name: str, values: dict[str, Any]) -> Recipe:
        member_overrides = [override for override in overrides if override.keys[0] in (stem, name)]
        if member_overrides == shared_overrides:
            return composition.recipe(name, {"each": values})
        return _RecipeComposition(files, stem, file, member_overrides).recipe(name, {"each": values})

    recipes = {name: compose_member(name, values) for name, values in family.items()}
    # Only the resolved recipes show whether a value is a URL's password or signature, or is free text.
    # So the members are named again, and those whose names change are composed again.
    free_texts = [text for recipe in recipes.values() for text in recipe.env_texts]
    resolved = [recipe.resolved for recipe in recipes.values()]
    secrets = Secrets(foreach, resolved, unfit_for_names(files.env_texts, free_texts))
    family = members(stem, foreach, files, secrets)
    return [recipes.get(name) or compose_member(name, values) for name, values in family.items()]


def is_default(environment: ConfigEnvironment, stem: str, file: str) -> bool:
    """Whether a plain `doit` builds the recipe. Only its key `default` is read; nothing is validated."""
    files = ConfigFiles(environment, Reads(), ["recipes", "conf"])
    return infer_types(_RecipeComposition(files, stem, file, []).data.get("default")) is not False


class _Composition:
    """Merged data that remembers where each part came from, so that an error can name it."""

    def __init__(self, files: ConfigFiles, file: str) -> None:
        self.files = files
        self.data: dict[Any, Any] = {}
        self._file = file
        # The name of each of the user's files and overrides, with the data that it gave, in order.
        self._origins: list[tuple[str, Any]] = []
        # Overrides of values inside a `${file:...}`. They wait until its path can be resolved.
        self._deferred: list[tuple[Override, Sequence[str]]] = []

    def add(self, config: str, choices: Sequence[str] = ()) -> None:
        """Merge in a config and all that its defaults list names. `choices` override config groups."""
        for path, package in self._merge_order(config, choices):
            file = self.files.load(path)
            assert file is not None
            file.data.pop("defaults", None)
            part = nested(package.split("."), file.data) if package else file.data
            if not file.is_built_in:
                self._origins.append((file.name, part))
            self.data = merged(self.data, copy.deepcopy(part))

    def override(self, override: Override, keys: Sequence[str]) -> None:
        """Apply the override at `keys`, or defer it to `resolve`."""
        if not keys:
            raise WeightsmithError(f"override {override.text}: name a key, as in {override.keys[0]}.seed=1")
        if expand_path(self.data, override, keys):
            apply_override(self.data, override, keys)
        else:
            self._deferred.append((override, keys))
        if override.prefix != "~":
            self._origins.append((f"override {override.text}", nested(list(keys), override.value())))

    def resolve(self, data: dict[Any, Any], context: Mapping[str, Any]) -> dict[Any, Any]:
        """`data` with the deferred overrides of its keys applied, and its interpolations resolved."""
        for override, keys in self._deferred:
            if keys[0] in data:
                data = copy.deepcopy(data)
                expand_path(data, override, keys, resolve(data, context, self.files))
                apply_override(data, override, keys)
        return resolve(data, context, self.files)

    @contextmanager
    def locating_errors(self, suffix: str = "") -> Iterator[None]:
        """Start the message of a SchemaError with the file or override that set its key, and `suffix`."""
        try:
            yield
        except SchemaError as error:
            raise WeightsmithError(f"{self._origin_of(error.key)}{suffix}: {error}") from None

    def _merge_order(self, config: str, choices: Sequence[str]) -> list[tuple[str, str]]:
        primary = self.files.load(config)
        if primary is None:
            raise WeightsmithError(f"{self._file} is not a file that can be read")
        if "defaults" in primary.data or primary.package or choices:
            from weightsmith.recipes.hydra_defaults import defaults_order

            return defaults_order(self.files, config, choices)
        # Hydra would give the same order, and importing it would double a small build's time.
        package = "artifacts" if config.startswith("artifacts/") else ""
        return [(config, package)]

    def _origin_of(self, key: str) -> str:
        """The last file or override that set `key`, or else the primary file."""
        # A list is always set as a whole, so the key ends at its first index.
        keys = re.sub(r"\[\d+\].*", "", key).split(".")
        for origin, part in self._origins[::-1]:
            if _has_path(part, keys):
                return origin
        return self._file


class _RecipeComposition(_Composition):
    """A recipe file with its overrides, which may also choose from config groups and select artifacts."""

    def __init__(self, files: ConfigFiles, stem: str, file: str, overrides: Sequence[Override]) -> None:
        super().__init__(files, file)
        self._stem = stem
        # The artifacts that overrides have selected, or None for all.
        self._selected: list[str] | None = None
        choices: dict[Override, str] = {}
        for override in overrides:
            if choice := self._group_choice(override):
                choices[override] = choice
        selections = [override for override in overrides if _selects_artifacts(override)]
        self.add(stem, list(choices.values()))
        for override in selections:
            self._select(override)
        for override in overrides:
            if override not in choices and override not in selections:
                self.override(override, override.keys[1:])

    def recipe(self, name: str, context: dict[str, Any]) -> Recipe:
        """The validated recipe. For a member of a family, `context` holds its `each`."""
        environment = self.files.environment
        is_member = name != self._stem
        suffix = f" ({name})" if is_member else ""
        with self.locating_errors(suffix):
            data = {key: value for key, value in self.data.items() if key != "foreach"}
            family_texts = list(self.files.env_texts)
            data = without_unresolved(self.resolve(data, {**environment.settings, **context}))
            if "model" in data:
                data["model"] = as_hydra_calls_it(self.data.get("model"), data["model"])
            # Take this recipe's texts out again, so that the next member doesn't inherit them.
            env_texts = self.files.env_texts[len(family_texts) :]
            self.files.env_texts = family_texts
            _record_root_if_needed(data, self.files)
            recipe = validate_recipe(name, data, environment.root, is_member, env_texts)
            _check_checkpoint_references(recipe)
        if self._selected is None:
            return recipe
        return recipe.only(self._selected)

    def _group_choice(self, override: Override) -> str | None:
        """The override in Hydra's form if it chooses from a config group, and otherwise None.

        `digits.model=wide` chooses conf/model/wide.yaml, if conf/model/ exists.
        """
        key = ".".join(override.keys[1:])
        group = key.partition("@")[0]
        if group in ("", "artifacts") or "." in group or not re.fullmatch(r"[\w./-]+", override.raw):
            return None
        if override.raw == "null" or not self.files.is_group(group):
            return None
        if key == "source" and override.raw == "model":
            return None
        return f"{override.prefix[:1]}{key}='{override.raw}'"

    def _select(self, override: Override) -> None:
        """Select the artifacts that the override names. With a +, they add to those selected so far."""
        names = _listed_names(override)
        if not names:
            raise WeightsmithError(f"override {override.text}: it selects no artifact")
        for name in names:
            declared = self._declared_artifacts()
            if name in declared:
                continue
            if not self.files.load(f"artifacts/{name}"):
                hint = suggestion(name, sorted({*declared, *self.files.options("artifacts")}))
                raise WeightsmithError(f"override {override.text}: no artifact or preset '{name}'.{hint}")
            self.add(f"artifacts/{name}")
        if not override.prefix:
            self._selected = names
        elif self._selected is not None:
            self._selected += names

    def _declared_artifacts(self) -> set[str]:
        artifacts = self.data.get("artifacts")
        if not isinstance(artifacts, dict):
            return set()
        return {str(name) for name, body in artifacts.items() if body}


def _chosen_profiles(override: Override, files: ConfigFiles) -> Iterator[str]:
    """The names in `profile=a,b`, each checked to have a file."""
    if override.prefix == "~":
        return
    for name in _listed_names(override):
        if len(override.keys) > 1 or not files.load(f"profile/{name}"):
            hint = suggestion(name, files.options("profile"))
            raise WeightsmithError(f"override {override.text}: there is no conf/profile/{name}.yaml.{hint}")
        yield name


def _selects_artifacts(override: Override) -> bool:
    """Whether it is like `digits.artifacts=half,small`. A mapping would set keys instead."""
    return override.keys[1:] == ("artifacts",) and override.prefix != "~" and not override.raw.startswith("{")


def _listed_names(override: Override) -> list[str]:
    """The names in a value written as `a,b` or `[a, b]`."""
    value = override.value()
    if not value:
        return []
    if isinstance(value, list):
        return [as_text(str(name)) for name in value]
    return as_text(str(value)).split(",")


def _check_checkpoint_references(recipe: Recipe) -> None:
    """Refuse `_checkpoint_` among the model's arguments if the recipe has no checkpoint."""
    if recipe.resolved["source"] != "model":
        return
    for key, _ in strings_in({name: recipe.resolved[name] for name in ("model", "prepare")}):
        if key.endswith("._checkpoint_"):
            raise SchemaError(
                key,
                "with `source: model` there is no checkpoint to read. Write the value, or set source.path.",
            )


def _has_path(data: Any, keys: list[str]) -> bool:
    """Whether `data` has a value at `keys`. One key of a mapping may span several, as it may hold dots."""
    if not keys:
        return True
    if not isinstance(data, dict):
        return False
    for length in range(1, len(keys) + 1):
        name = ".".join(keys[:length])
        if name in data and _has_path(data[name], keys[length:]):
            return True
    return False


def _record_root_if_needed(data: Any, files: ConfigFiles) -> None:
    """Make the result depend on where the project is, if `data` holds an absolute path.

    Such paths are made relative to the project, so the result holds only while the project stays there.
    """
    if any(re.match(r"[/~\\]|\w:[/\\]", text) for _, text in strings_in(data)):
        files.environment.observe("root:", files.reads)

"""Recipes and overrides as a release records them, and how they are read back.

A recorded recipe is the resolved recipe as JSON data. Only absolute paths, credentials and text from
environment variables are replaced.
"""

import json
import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.engine.project.project import SETTINGS_KEYS, Project
from weightsmith.engine.publish.manifest import without_absolute_paths
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import format_of
from weightsmith.recipes.overrides import Override
from weightsmith.recipes.plain_data import strings_in
from weightsmith.recipes.recipe import Recipe, used_dims
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.scalars import infer_types
from weightsmith.schema.settings import Settings
from weightsmith.storage.secrets import HIDDEN, PLACEHOLDER, Secrets, placeholder
from weightsmith.storage.urls import public_url, redact

# Replaces the folders of a path outside the project.
ELSEWHERE = ".../"
# The settings that decide a release's content. The others say only where and how the work is done.
_CONTENT_SETTINGS = (("project", "vars"), ("project", "code"), ("release", "version"), ("release", "include"))
# Model arguments can hold what JSON can't: infinities, and keys that are numbers. These keys wrap them.
_FLOAT = "$float"
_ITEMS = "$items"
# A quoted string or a bare word, in an override's list or mapping.
_WORD = re.compile(r"""'[^']*'|"[^"]*"|[^\s,\[\]{}'"]+""")


def public(data: Any, root: Path) -> Any:
    """`data` without this machine's folders, and without the credentials in URLs."""
    if isinstance(data, dict):
        return {key: public(value, root) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [public(item, root) for item in data]
    if not isinstance(data, str):
        return data
    if re.match(r"[\w+]+://", data):
        return public_url(data)
    return without_absolute_paths(redact(data), root)


def record_recipe(recipe: Recipe, root: Path) -> dict[str, Any]:
    """The recipe as JSON data for a release's manifest.

    Dims and keys of the source that only an artifact outside the release uses are left out, because
    `reproduce` would refuse them as mistakes.
    """
    used = recipe.resolved | {"source": _used_source(recipe), "dims": _used_dims(recipe)}
    data = Secrets(recipe.env_texts).with_placeholders(used)
    recorded: dict[str, Any] = _to_json(public(data, root))
    return recorded


def record_overrides(project: Project, recipes: Collection[str]) -> list[str]:
    """The command's overrides that affect a release of these recipes and families, without private parts."""
    texts: list[str] = []
    for override in project.overrides:
        if override.keys[0] == "profile":
            if _profile_affects_content(project):
                texts.append(override.text)
        elif override.keys[0] in SETTINGS_KEYS and len(override.keys) == 1:
            texts += _content_overrides(override, project.root)
        elif override.keys[0] in recipes or override.keys[:2] in _CONTENT_SETTINGS:
            key = override.text.partition("=")[0]
            texts.append(f"{key}={_public_value(override.raw, project.root)}")
    return texts


def recipe_data(recorded: Any) -> Any:
    """A copy of a recorded recipe, with the values that JSON can't hold unwrapped."""
    if isinstance(recorded, list):
        return [recipe_data(item) for item in recorded]
    if not isinstance(recorded, dict):
        return recorded
    if recorded.keys() == {_FLOAT}:
        return float(recorded[_FLOAT])
    if recorded.keys() == {_ITEMS}:
        return {key: recipe_data(value) for key, value in recorded[_ITEMS]}
    return {key: recipe_data(value) for key, value in recorded.items()}


def recorded_parts(source: Any) -> list[dict[str, Any]]:
    """The mappings in a recorded source that have a `path`, to read or to change in place.

    An averaged checkpoint or an adapter that is given as a bare path is first turned into such a mapping.
    """
    if not isinstance(source, dict):
        return []
    parts = [source]
    for key in ("average", "lora"):
        if isinstance(source.get(key), list):
            source[key] = [_as_mapping(part) for part in source[key]]
            parts += source[key]
    return [part for part in (*parts, source.get("mask")) if isinstance(part, dict) and part.get("path")]


def with_variables(recorded: Any) -> Any:
    """Put in the values of the environment variables that are set. The others keep their placeholders."""
    if isinstance(recorded, dict):
        return {key: with_variables(value) for key, value in recorded.items()}
    if isinstance(recorded, list):
        return [with_variables(item) for item in recorded]
    if isinstance(recorded, str):
        return PLACEHOLDER.sub(_placeholder_value, recorded)
    return recorded


def changed_variables(recorded: Any) -> list[str]:
    """The names of the environment variables whose value is not the one that was recorded."""
    changed = set()
    for _, text in strings_in(recorded):
        for match in PLACEHOLDER.finditer(text):
            name = match["name"]
            if not match["part"] and placeholder(name, os.environ.get(name, "")) != match[0]:
                changed.add(name)
    return sorted(changed)


def with_private_parts(recorded: Any, local: Any, root: Path) -> Any:
    """Put back the folders and credentials that were not recorded.

    `local` is the same data as the project has it. Each of its strings replaces the recorded one, provided
    that it would be recorded the same way.
    """
    if isinstance(recorded, dict) and isinstance(local, dict):
        return {key: with_private_parts(value, local.get(key), root) for key, value in recorded.items()}
    if isinstance(recorded, list) and isinstance(local, list | tuple) and len(local) == len(recorded):
        return [with_private_parts(*pair, root) for pair in zip(recorded, local, strict=True)]
    if isinstance(recorded, str) and isinstance(local, str):
        # A placeholder or a hidden secret matches any text.
        visible_pieces = PLACEHOLDER.sub(HIDDEN, recorded).split(HIDDEN)
        pattern = ".+".join(re.escape(piece) for piece in visible_pieces)
        if re.fullmatch(pattern, public(local, root), re.DOTALL):
            return local
    return recorded


def _used_source(recipe: Recipe) -> Any:
    """The recipe's source. If its artifacts read only the file, the keys that shape weights are left out."""
    source = recipe.resolved["source"]
    all_uses = [format_of(job).uses() for job in recipe.jobs.values()]
    if source == "model" or any(uses.weights or uses.model for uses in all_uses):
        return source
    return {key: source[key] for key in ("path", "sha256", "average")}


def _used_dims(recipe: Recipe) -> dict[str, Any]:
    """The dims that the recipe's artifacts use. A kind may use any of them."""
    signature = {key: recipe.resolved[key] for key in ("inputs", "dims", "graphs")}
    used = used_dims(msgspec.convert(signature | {"source": "model"}, ModelSpec), recipe.jobs.values())
    has_kind = recipe.resolved["kind"]
    return {dim: size for dim, size in recipe.resolved["dims"].items() if dim in used or has_kind}


def _to_json(data: Any) -> Any:
    """Wrap the values that JSON can't hold. `recipe_data` undoes it."""
    if isinstance(data, list):
        return [_to_json(item) for item in data]
    if isinstance(data, float) and not math.isfinite(data):
        return {_FLOAT: str(data)}
    if not isinstance(data, dict):
        return data
    if all(isinstance(key, str) and key not in (_FLOAT, _ITEMS) for key in data):
        return {key: _to_json(value) for key, value in data.items()}
    return {_ITEMS: [[key, _to_json(value)] for key, value in data.items()]}


def _public_value(raw: str, root: Path) -> str:
    """An override's value as it was typed, with `public` applied to each string in it."""

    def public_word(match: re.Match[str]) -> str:
        word = match[0]
        quote = word[0] if word[0] in "'\"" else ""
        return f"{quote}{public(word.strip(quote), root)}{quote}"

    if raw.startswith(("[", "{", "'", '"')):
        return _WORD.sub(public_word, raw)
    return str(public(raw, root))


def _content_overrides(override: Override, root: Path) -> list[str]:
    """Split an override like `project={vars: {...}, cache: {...}}`, and keep the keys that decide content."""
    group = override.keys[0]
    settings = infer_types(override.value())
    if not isinstance(settings, dict):
        return []
    return [
        f"{group}.{key}={json.dumps(public(value, root), ensure_ascii=False)}"
        for key, value in settings.items()
        if (group, key) in _CONTENT_SETTINGS
    ]


def _profile_affects_content(project: Project) -> bool:
    """Whether the settings that decide a release's content would be different without the profile."""

    def content_settings(settings: Settings) -> list[Any]:
        return [getattr(getattr(settings, group), key) for group, key in _CONTENT_SETTINGS]

    others = [override.text for override in project.overrides if override.keys[0] in ("project", "release")]
    try:
        without_profile = Project(project.root, others)
    except WeightsmithError:
        return True
    return content_settings(without_profile.settings) != content_settings(project.settings)


def _as_mapping(part: Any) -> Any:
    if isinstance(part, str):
        return {"path": part}
    return part


def _placeholder_value(match: re.Match[str]) -> str:
    """The text that a placeholder stands for, or the placeholder itself if the environment lacks it."""
    name = match["name"]
    if not match["part"]:
        return os.environ.get(name, match[0])
    for part in _decoded_strings(name):
        if placeholder(name, part, is_part=True) == match[0]:
            return part
    return match[0]


def _decoded_strings(variable: str) -> list[str]:
    """The strings in the value that `oc.decode` makes of an environment variable."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        config = OmegaConf.create([f"${{oc.decode:${{oc.env:{variable}}}}}"])
        value = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException:
        return []
    return [text for _, text in strings_in(value)]

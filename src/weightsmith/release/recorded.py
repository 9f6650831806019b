"""Recipes and overrides as a release records them: exactly, but for absolute paths and secrets."""

import json
import math
import os
import re
from collections.abc import Collection, Iterator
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
from weightsmith.schema.scalars import settle
from weightsmith.schema.settings import Settings
from weightsmith.storage.secrets import HIDDEN, PLACEHOLDER, Secrets, placeholder
from weightsmith.storage.urls import public_url, redact

# What stands for the folders of a path outside the project.
ELSEWHERE = ".../"
# The other settings say only where and how the work is done.
_DECIDING = (("project", "vars"), ("project", "code"), ("release", "version"), ("release", "include"))
# Model arguments can hold what JSON can't: infinities, and keys that are numbers.
_FLOAT, _ITEMS = "$float", "$items"
_WORD = re.compile(r"""'[^']*'|"[^"]*"|[^\s,\[\]{}'"]+""")


def public(data: Any, root: Path) -> Any:
    """`data` without this machine's folders, and without the credentials in URLs."""
    if isinstance(data, dict):
        return {key: public(value, root) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [public(item, root) for item in data]
    if not isinstance(data, str):
        return data
    return public_url(data) if re.match(r"[\w+]+://", data) else without_absolute_paths(redact(data), root)


def record_recipe(recipe: Recipe, root: Path) -> dict[str, Any]:
    """Keys that only an artifact outside the release uses are left out: they would be refused as mistakes."""
    shared = {key: recipe.resolved[key] for key in ("inputs", "dims", "graphs")}
    used = used_dims(msgspec.convert(shared | {"source": "model"}, ModelSpec), recipe.jobs.values())
    dims = {
        dim: size for dim, size in recipe.resolved["dims"].items() if dim in used or recipe.resolved["kind"]
    }
    source, uses = recipe.resolved["source"], [format_of(job).uses() for job in recipe.jobs.values()]
    if source != "model" and not any(each.weights or each.model for each in uses):
        source = {key: source[key] for key in ("path", "sha256", "average")}
    data = Secrets(recipe.env_texts).with_placeholders(recipe.resolved | {"source": source, "dims": dims})
    recorded: dict[str, Any] = _to_json(public(data, root))
    return recorded


def recipe_data(recorded: Any) -> Any:
    """What `record_recipe` was given, as far as it is public."""
    if isinstance(recorded, list):
        return [recipe_data(item) for item in recorded]
    if not isinstance(recorded, dict):
        return recorded
    if recorded.keys() == {_FLOAT}:
        return float(recorded[_FLOAT])
    items = recorded[_ITEMS] if recorded.keys() == {_ITEMS} else recorded.items()
    return {key: recipe_data(value) for key, value in items}


def with_variables(recorded: Any) -> Any:
    """Put in the values of the variables that are set. The others keep their placeholders."""
    if isinstance(recorded, dict):
        return {key: with_variables(value) for key, value in recorded.items()}
    if isinstance(recorded, list):
        return [with_variables(item) for item in recorded]

    def value_of(found: re.Match[str]) -> str:
        name = found["name"]
        if not found["part"]:
            return os.environ.get(name, found[0])
        parts = (part for part in _decoded(name) if placeholder(name, part, is_part=True) == found[0])
        return next(parts, found[0])

    return PLACEHOLDER.sub(value_of, recorded) if isinstance(recorded, str) else recorded


def _decoded(name: str) -> list[str]:
    """The texts in what `oc.decode` makes of a variable."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        value = OmegaConf.to_container(OmegaConf.create([f"${{oc.decode:${{oc.env:{name}}}}}"]), resolve=True)
    except OmegaConfBaseException:
        return []
    return [text for _, text in strings_in(value)]


def changed_variables(recorded: Any) -> list[str]:
    """The variables that now have another value than the one that was recorded."""
    found = (
        each for _, text in strings_in(recorded) for each in PLACEHOLDER.finditer(text) if not each["part"]
    )
    return sorted(
        {
            each["name"]
            for each in found
            if placeholder(each["name"], os.environ.get(each["name"], "")) != each[0]
        }
    )


def with_private_parts(recorded: Any, own: Any, root: Path) -> Any:
    """Put back the folders and credentials, wherever the project's `own` value is recorded the same."""
    if isinstance(recorded, dict) and isinstance(own, dict):
        return {key: with_private_parts(value, own.get(key), root) for key, value in recorded.items()}
    if isinstance(recorded, list) and isinstance(own, list | tuple) and len(own) == len(recorded):
        return [with_private_parts(*pair, root) for pair in zip(recorded, own, strict=True)]
    if not (isinstance(own, str) and isinstance(recorded, str)):
        return recorded
    pattern = ".+".join(map(re.escape, PLACEHOLDER.sub(HIDDEN, recorded).split(HIDDEN)))
    # A release may have been recorded without the URL's versionId.
    pattern += r"(\?.*)?" if "://" in recorded else ""
    return own if re.fullmatch(pattern, public(own, root), re.DOTALL) else recorded


def record_overrides(project: Project, recipes: Collection[str]) -> list[str]:
    """The overrides that bear on a release of these recipes and families."""
    texts: list[str] = []
    for override in project.overrides:
        if override.keys[0] == "profile":
            texts += [override.text] if _profile_decides(project) else []
        elif override.keys[0] in SETTINGS_KEYS and len(override.keys) == 1:
            texts += _deciding_parts(override, project.root)
        elif override.keys[0] in recipes or override.keys[:2] in _DECIDING:
            texts.append(f"{override.text.partition('=')[0]}={_public_value(override.raw, project.root)}")
    return texts


def _public_value(raw: str, root: Path) -> str:
    def word(match: re.Match[str]) -> str:
        quote = match[0][0] if match[0][0] in "'\"" else ""
        return f"{quote}{public(match[0].strip(quote), root)}{quote}"

    return _WORD.sub(word, raw) if raw.startswith(("[", "{", "'", '"')) else str(public(raw, root))


def _deciding_parts(override: Override, root: Path) -> Iterator[str]:
    """Of an override like `project={vars: {...}, cache: {...}}`."""
    value = settle(override.value())
    for key in value if isinstance(value, dict) else ():
        if (override.keys[0], key) in _DECIDING:
            yield f"{override.keys[0]}.{key}={json.dumps(public(value[key], root), ensure_ascii=False)}"


def _profile_decides(project: Project) -> bool:
    def deciding(settings: Settings) -> list[Any]:
        return [getattr(getattr(settings, group), key) for group, key in _DECIDING]

    others = [each.text for each in project.overrides if each.keys[0] in ("project", "release")]
    try:
        return deciding(Project(project.root, others).settings) != deciding(project.settings)
    except WeightsmithError:
        return True


def _to_json(data: Any) -> Any:
    if isinstance(data, list):
        return [_to_json(item) for item in data]
    if isinstance(data, float) and not math.isfinite(data):
        return {_FLOAT: str(data)}
    if not isinstance(data, dict):
        return data
    if all(isinstance(key, str) and key not in (_FLOAT, _ITEMS) for key in data):
        return {key: _to_json(value) for key, value in data.items()}
    return {_ITEMS: [[key, _to_json(value)] for key, value in data.items()]}

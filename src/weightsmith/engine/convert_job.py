"""The arguments of `weightsmith convert` as a job, by way of a recipe with one artifact."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import BUILT_IN, format_class, format_of
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.recipes.overrides import apply_override, parse_override
from weightsmith.recipes.recipe import read_recipe
from weightsmith.schema.job import Job
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source, is_url

_RECIPE, _ARTIFACT = "convert", "output"
_USE_A_RECIPE = "convert runs no model. For that, make a project with a recipe: weightsmith init CHECKPOINT"


def conversion_job(source: str, destination: Path, settings: Sequence[str]) -> Job:
    if destination.name in ("", ".."):
        raise WeightsmithError(f"{destination} is a folder. Name the file or the new folder to write.")
    artifact: dict[str, Any] = {}
    data: dict[str, Any] = {"source": {}, "artifacts": {_ARTIFACT: artifact}}
    for override in map(parse_override, settings):
        key = override.keys[0]
        if key in Source.__struct_fields__ and key != "path":
            raise WeightsmithError(f"{override.text}: '{key}' is a key of the source. Write source.{key}")
        apply_override(data if key == "source" else artifact, override, override.keys)
        if not isinstance(data.get("source"), dict) or "path" in data["source"] or key in ("file", "from"):
            raise WeightsmithError(f"{override.text}: the first two arguments name what is read and written")
        if key != "source" and key in ModelSpec.__struct_fields__:
            raise WeightsmithError(f"{override.text}: {_USE_A_RECIPE}")
    data["source"] |= _with_first_argument(source, data["source"].get("average"))
    artifact["format"] = artifact.get("format") or _format_by_suffix(destination)

    try:
        job = read_recipe(_RECIPE, data, _RECIPE, Path.cwd()).jobs[_ARTIFACT]
    except WeightsmithError as error:
        raise WeightsmithError(_without_recipe(str(error))) from None
    job = replace(job, file=format_of(job).main_file(destination.name))
    format_of(job).validate()
    return job


def _with_first_argument(source: str, average: Any) -> dict[str, Any]:
    """A glob stands for the average of its matches. With `source.average`, `source` is averaged too."""
    if not average:
        is_glob = not is_url(source) and glob.has_magic(source) and not os.path.exists(source)
        return {"average": [source]} if is_glob else {"path": source}
    listed = average if isinstance(average, list) else [average]
    paths = [str(each.get("path") if isinstance(each, dict) else each) for each in listed]
    covered = {os.path.abspath(match) for path in paths for match in (path, *glob.glob(path, recursive=True))}
    return {"average": listed if os.path.abspath(source) in covered else [source, *listed]}


def _format_by_suffix(destination: Path) -> str:
    """The longest suffix that fits wins, and of formats that share it, the first."""
    formats: dict[str, str] = {}
    for name in BUILT_IN:
        for suffix in filter(None, (format_class(name).suffix, *format_class(name).other_suffixes)):
            formats.setdefault(suffix, name)
    if fitting := [suffix for suffix in formats if destination.name.lower().endswith(suffix)]:
        return formats[max(fitting, key=len)]
    classes = {name: format_class(name) for name in BUILT_IN}
    names = [
        name for name, each in classes.items() if issubclass(each, WeightsFormat) and not each.needs_kind
    ]
    usual = dict.fromkeys(filter(None, (format_class(name).suffix for name in names)))
    raise WeightsmithError(
        f"the name {destination} does not tell the format. End it in one of {', '.join(usual)}, "
        f"or add format= with one of {', '.join(names)}."
    )


def _without_recipe(message: str) -> str:
    """A recipe's error, in terms of the keys that were typed."""
    if "the recipe to have `" in message:
        return f"this needs the model's code, and {_USE_A_RECIPE}"
    return message.removeprefix(f"{_RECIPE}: ").removeprefix(f"artifacts.{_ARTIFACT}").lstrip(".: ")

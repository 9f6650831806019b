"""The arguments of `weightsmith convert` as a job, by way of a recipe with one artifact."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from weightsmith.errors import NeedsModelError, WeightsmithError, nearest
from weightsmith.formats.precision import is_precision
from weightsmith.formats.registry import BUILT_IN, format_class, format_of
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.recipes.options_as_keys import artifact_paths
from weightsmith.recipes.overrides import apply_override, parse_override
from weightsmith.recipes.recipe import validate_recipe
from weightsmith.schema.conform import SchemaError
from weightsmith.schema.job import Job
from weightsmith.schema.key_paths import completions, key_paths, open_completions
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source, is_url, parts_of

# The names of the made-up recipe and of its artifact.
_RECIPE = "convert"
_ARTIFACT = "output"
_USE_A_RECIPE = "convert runs no model. For that, make a project with a recipe: weightsmith init CHECKPOINT"


def conversion_job(source: str, destination: Path, settings: Sequence[str]) -> Job:
    """The command's arguments as a validated job."""
    if destination.name in ("", ".."):
        raise WeightsmithError(f"{destination} is a folder. Name the file or the new folder to write.")
    if re.fullmatch(r"[a-z_.]+=[^./]*", str(destination)):
        raise WeightsmithError(f"name the file to write, DST, before {destination}")
    recipe = _recipe_data(source, destination, settings)
    try:
        job = validate_recipe(_RECIPE, recipe, Path.cwd()).jobs[_ARTIFACT]
    except SchemaError as error:
        raise WeightsmithError(_message_for_arguments(error)) from None
    job = replace(job, file=destination.name)
    # A sharded artifact's main file is its index.
    job = replace(job, file=format_of(job).layout().main_file)
    format_of(job).validate()

    for part in parts_of(job.spec.source):
        # The checkpoints of an average may be globs, which are checked when they are expanded.
        if part.key != "source.average":
            _check_exists(part.path)
    return job


def convert_keys(text: str) -> str | None:
    """KEY=VALUE with the key's whole path, such as `source.weights=ema` for `weights=ema`.

    A bare dtype stands for `dtype=`. None if it names no key that `convert` takes.
    """
    key, equals, value = text.partition("=")
    if not equals:
        return f"dtype={text}" if is_precision(text) else None
    paths = [*(path.under("source") for path in key_paths(Source)), *artifact_paths()]
    typed = key.split(".")
    found = completions(typed, paths) or open_completions(typed, paths)
    if not found:
        return None
    found.sort(key=len)
    return f"{'.'.join(found[0])}={value}"


def _recipe_data(source: str, destination: Path, settings: Sequence[str]) -> dict[str, Any]:
    """The command's arguments as a recipe with one artifact."""
    artifact: dict[str, Any] = {}
    recipe: dict[str, Any] = {"source": {}, "artifacts": {_ARTIFACT: artifact}}
    for override in map(parse_override, settings):
        key = override.keys[0]
        if key in Source.__struct_fields__ and key != "path":
            raise WeightsmithError(f"{override.text}: '{key}' is a key of the source. Write source.{key}")
        target = recipe if key == "source" else artifact
        apply_override(target, override, override.keys)
        names_the_source = not isinstance(recipe.get("source"), dict) or "path" in recipe["source"]
        if names_the_source or key in ("file", "from"):
            raise WeightsmithError(f"{override.text}: the first two arguments name what is read and written")
        if key != "source" and key in ModelSpec.__struct_fields__:
            raise WeightsmithError(f"{override.text}: {_USE_A_RECIPE}")
    recipe["source"] |= _source_keys(source, recipe["source"].get("average"))
    if not artifact.get("format"):
        artifact["format"] = _format_by_suffix(destination)
    return recipe


def _source_keys(source: str, average: Any) -> dict[str, Any]:
    """The first argument as keys of the source.

    A glob stands for the average of its matches. If `source.average` is given, the argument is averaged too.
    """
    if not average:
        if not is_url(source) and glob.has_magic(source) and not os.path.exists(source):
            return {"average": [source]}
        return {"path": source}

    checkpoints = average if isinstance(average, list) else [average]
    averaged: set[str] = set()
    for checkpoint in checkpoints:
        path = checkpoint.get("path") if isinstance(checkpoint, dict) else checkpoint
        matches = [str(path), *glob.glob(str(path), recursive=True)]
        averaged.update(map(os.path.abspath, matches))
    if os.path.abspath(source) in averaged:
        return {"average": checkpoints}
    return {"average": [source, *checkpoints]}


def _format_by_suffix(destination: Path) -> str:
    """The format that a file's name asks for. The longest suffix wins, and of its formats, the first."""
    formats = {name: format_class(name) for name in BUILT_IN}
    by_suffix: dict[str, str] = {}
    for name, format_ in formats.items():
        for suffix in (format_.suffix, *format_.other_suffixes):
            if suffix and destination.name.lower().endswith(suffix):
                by_suffix.setdefault(suffix, name)
    if by_suffix:
        return by_suffix[max(by_suffix, key=len)]

    names = [
        name
        for name, format_ in formats.items()
        if issubclass(format_, WeightsFormat) and not format_.needs_kind
    ]
    suffixes = dict.fromkeys(formats[name].suffix for name in names if formats[name].suffix)
    raise WeightsmithError(
        f"the name {destination} does not tell the format. End it in one of {', '.join(suffixes)}, "
        f"or add format= with one of {', '.join(names)}."
    )


def _message_for_arguments(error: SchemaError) -> str:
    """A mistake in the made-up recipe, in terms of the keys that were typed."""
    if isinstance(error.problem, NeedsModelError):
        return f"this needs the model's code, and {_USE_A_RECIPE}"
    typed_key = error.key.removeprefix(f"artifacts.{_ARTIFACT}").removeprefix(".")
    message = str(SchemaError(typed_key, error.problem))
    if "quantize: " in message:
        # Every format that quantizes needs the model.
        message += f"\n{_USE_A_RECIPE}"
    return message


def _check_exists(path: str) -> None:
    local = Path(path)
    if is_url(path) or local.exists():
        return
    message = f"{path} does not exist."
    if local.parent.is_dir():
        match = nearest(local.name, os.listdir(local.parent))
        if match and match != local.name:
            message += f" Did you mean '{local.with_name(match)}'?"
    raise WeightsmithError(message)

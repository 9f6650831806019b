"""For `init`: asks each kind whether it recognizes a source, and writes the recipe for it."""

import dataclasses
import glob
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.search.quantized import scaled_weights
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import at_commit_of, fetch_matching, folder_of
from weightsmith.engine.sources.source_model import RecipeModel
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.base import ModelKind, Recognized
from weightsmith.models.kinds.registry import kind_names, kind_of
from weightsmith.models.kinds.side_files import SIDE_FILES
from weightsmith.models.kinds.transformers.files import has_any, main_dtype
from weightsmith.scaffold.fitting import facts_of, fit_to_library, fit_to_model, inline_yaml
from weightsmith.scaffold.project_files import RECIPE_MODELINE
from weightsmith.scaffold.recipe import overflows_float16
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source, is_url
from weightsmith.storage.paths import portable_path
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.source import load_source


def kind_recipe(
    name: str, path: str, local: Path, sha256: str | None, root: Path, member: str | None = None
) -> str | None:
    """The text of a recipe, if a kind recognizes the checkpoint. `local` is the local copy of `path`."""
    checkpoint = open_checkpoint(local, member)
    location = folder_of(path, local)
    for kind_name in kind_names():
        try:
            kind = kind_of(ModelSpec(Source(path), {"name": kind_name}))
            folder = _local_folder(kind, location, local, root)
        except WeightsmithError as error:
            # A broken plugin, or a bucket that can't be listed, shouldn't stop `init` writing a plain recipe.
            print(f"could not ask kind {kind_name}: {error}")
            continue
        recognized = kind.recognize(folder, checkpoint)
        if not recognized:
            continue
        source: dict[str, Any] = {"path": path}
        if sha256:
            source["sha256"] = sha256
        if member:
            source["member"] = member
        source |= recognized.source
        if is_url(path):
            recognized = _without_local_folders(recognized)
        fitted = Source(path, weights=source.get("weights"), member=member)
        spec = ModelSpec(fitted, {"name": kind_name} | _plain_options(recognized, root))
        files = _files_in([folder, *recognized.options.get("files", ())], kind.file_patterns())
        weights = load_source(fitted, lambda _: local).weights
        if folded := _dequantized(spec, weights, local, files, root):
            recognized = _fit_dequantized(recognized, weights)
            spec, weights = folded
            source["fold"] = ["scales"]
        recognized = fit_to_model(_fit_half(recognized, kind, weights), facts_of(weights), root)
        recognized = fit_to_library(recognized, spec, files, root)
        return kind_recipe_text(name, kind_name, source, recognized, root)
    return None


def _files_in(folders: Sequence[Path | str | None], patterns: Sequence[str]) -> dict[str, Path]:
    """The files that a kind names, at the top of the local folders. The first folder that has one wins."""
    files: dict[str, Path] = {}
    for folder in folders:
        if isinstance(folder, Path):
            names = (name for name in sorted(os.listdir(folder)) if (folder / name).is_file())
            named = [pattern for pattern in patterns if pattern != SIDE_FILES]
            files = {name: folder / name for name in names if has_any([name], named)} | files
    return files


def _dequantized(
    spec: ModelSpec, weights: Weights, local: Path, files: Mapping[str, Path], root: Path
) -> tuple[ModelSpec, Weights] | None:
    """The spec with `source.fold: [scales]` and its weights, if they are quantized and that can undo it."""
    if not scaled_weights(weights) or not isinstance(spec.source, Source):
        return None
    source = replace(spec.source, fold=("scales",))
    spec = replace(spec, source=source)
    model = RecipeModel(spec, root, {}, lambda: files, import_roots=())
    try:
        return spec, load_source(source, lambda _: local, model).weights
    except WeightsmithError:
        return None


def _fit_dequantized(recognized: Recognized, stored: Weights) -> Recognized:
    """Dequantized weights are float32, so only those that were not quantized show the model's own type."""
    half = recognized.artifacts.get("half")
    if not half or main_dtype(stored) != "bfloat16":
        return recognized
    return dataclasses.replace(
        recognized, artifacts=recognized.artifacts | {"half": half | {"dtype": "bfloat16"}}
    )


def _plain_options(recognized: Recognized, root: Path) -> dict[str, Any]:
    # The trip through JSON turns each Path among the options into text.
    options: dict[str, Any] = json.loads(
        json.dumps(recognized.options, default=lambda path: portable_path(path, root))
    )
    return options


def _local_folder(kind: ModelKind[Any], location: str | None, local: Path, root: Path) -> Path | None:
    """The folder with the files beside the checkpoint. From a URL, those that the kind reads are fetched."""
    if not location:
        return None
    if not is_url(location):
        return root / location
    patterns = kind.file_patterns()
    if not patterns:
        return None
    url = at_commit_of(location, local, Downloads(root))
    return fetch_matching(url, patterns, Downloads(root), Activity())


def kind_recipe_text(name: str, kind: str, source: dict[str, Any], recognized: Recognized, root: Path) -> str:
    options = _plain_options(recognized, root)
    kind_value = {"name": kind} | options if options else kind
    lines = [
        f"# doit {name}",
        f"source: {inline_yaml(source)}",
        f"kind: {inline_yaml(kind_value)}",
        "artifacts:",
        *(f"  {artifact}: {inline_yaml(keys)}" for artifact, keys in recognized.artifacts.items()),
        *recognized.lines,
    ]
    return RECIPE_MODELINE + "\n".join(lines) + "\n"


def _without_local_folders(recognized: Recognized) -> Recognized:
    """Leave the paths out of `kind.files`. A downloaded file must not be able to name one on this machine."""
    options = dict(recognized.options)
    if urls := [folder for folder in options.pop("files", ()) if not isinstance(folder, Path)]:
        options["files"] = urls
    return dataclasses.replace(recognized, options=options)


def _fit_half(recognized: Recognized, kind: ModelKind[Any], weights: Weights) -> Recognized:
    """Change what a kind proposes where these weights would fail it."""
    half = recognized.artifacts.get("half")
    if not half:
        return recognized
    # A bfloat16 model is not cast, so its values need not be read.
    if (
        half.get("dtype") == "float16"
        and facts_of(weights).dtype != "bfloat16"
        and overflows_float16(weights)
    ):
        half = half | {"dtype": "bfloat16"}
    artifacts = recognized.artifacts | {"half": half}
    lines = list(recognized.lines)
    # A library's folder has its weights in safetensors, which holds only tensors.
    if weights.extras and kind.native_suffix == "":
        # torch saves a module's own state under this name. The library's model takes no other plain entry.
        unused = [glob.escape(name) for name in weights.extras if not name.endswith("_extra_state")]
        if unused:
            lines.append(f"load: {inline_yaml({'allow_unexpected': unused})}   # entries that are no tensors")
        if len(unused) == len(weights.extras):
            artifacts["half"] = half | {"drop": unused}
        else:
            artifacts["half"] = half | {"format": "torch"}
    return dataclasses.replace(recognized, artifacts=artifacts, lines=tuple(lines))

"""For `init`: asks each kind whether it recognizes a source, and writes the recipe for it."""

import dataclasses
import glob
import json
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import at_commit_of, fetch_matching, folder_of
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.base import ModelKind, Recognized
from weightsmith.models.kinds.registry import kind_names, kind_of
from weightsmith.scaffold.fitting import facts_of, fit_to_model
from weightsmith.scaffold.project_files import RECIPE_MODELINE
from weightsmith.scaffold.recipe import overflows_float16, quoted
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
        weights = load_source(fitted, lambda _: local).weights
        recognized = fit_to_model(_fit_half(recognized, kind, weights), facts_of(weights), root)
        return kind_recipe_text(name, kind_name, source, recognized, root)
    return None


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
    # The trip through JSON turns each Path among the options into text.
    options = json.loads(json.dumps(recognized.options, default=lambda path: portable_path(path, root)))
    kind_value = {"name": kind} | options if options else kind
    lines = [
        f"# doit {name}",
        f"source: {_inline_yaml(source)}",
        f"kind: {_inline_yaml(kind_value)}",
        "artifacts:",
        *(f"  {artifact}: {_inline_yaml(keys)}" for artifact, keys in recognized.artifacts.items()),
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
            lines.append(
                f"load: {_inline_yaml({'allow_unexpected': unused})}   # entries that are no tensors"
            )
        if len(unused) == len(weights.extras):
            artifacts["half"] = half | {"drop": unused}
        else:
            artifacts["half"] = half | {"format": "torch"}
    return dataclasses.replace(recognized, artifacts=artifacts, lines=tuple(lines))


def _inline_yaml(value: Any) -> str:
    """`value` on one line, in YAML's flow style."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quoted(key)}: {_inline_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline_yaml, value))}]"
    if isinstance(value, str):
        return quoted(value)
    return json.dumps(value)

"""For `init`: asking each kind whether a source is one of its models, and the recipe that follows."""

import json
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import fetch_matching, folder_of
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.base import Recognized
from weightsmith.models.kinds.registry import kind_names, kind_of
from weightsmith.recipes.fitting import overflows_float16, quoted
from weightsmith.recipes.scaffold import RECIPE_MODELINE
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source, is_url
from weightsmith.transforms.source import load_source


def kind_recipe(name: str, path: str, local: Path, sha256: str | None, root: Path) -> str | None:
    """The text of a recipe, if a kind knows the checkpoint that `path` names and `local` holds."""
    checkpoint, beside = open_checkpoint(local), folder_of(path, local)
    for kind_name in kind_names():
        try:
            kind = kind_of(ModelSpec(Source(path), {"name": kind_name}))
            folder = root / beside if beside and not is_url(beside) else None
            if beside and is_url(beside) and (patterns := kind.file_patterns()):
                folder = fetch_matching(beside, patterns, Downloads(root), Activity())
        except WeightsmithError as error:
            # A broken plugin, or a bucket that can't be listed, shouldn't keep a plain recipe from anyone.
            print(f"could not ask kind {kind_name}: {error}")
            continue
        if found := kind.recognize(folder, checkpoint):
            source = {"path": path} | ({"sha256": sha256} if sha256 else {}) | found.source
            return _text(name, kind_name, source, found, local)
    return None


def _text(name: str, kind: str, source: dict[str, Any], found: Recognized, local: Path) -> str:
    artifacts = dict(found.artifacts)
    if artifacts.get("half", {}).get("dtype") == "float16":
        weights = load_source(Source(source["path"], weights=source.get("weights")), lambda _: local).weights
        if overflows_float16(weights):
            artifacts["half"] = artifacts["half"] | {"dtype": "bfloat16"}
    lines = [
        f"# doit {name}",
        f"source: {_flow(source)}",
        f"kind: {_flow({'name': kind} | found.options if found.options else kind)}",
        "artifacts:",
        *(f"  {key}: {_flow(keys)}" for key, keys in artifacts.items()),
        *found.lines,
    ]
    return RECIPE_MODELINE + "\n".join(lines) + "\n"


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quoted(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_flow, value))}]"
    return quoted(value) if isinstance(value, str) else json.dumps(value)

"""For `init`: asks each kind whether it recognizes a source, and writes the recipe for it."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.adapters import adapter_files, read_adapter_config
from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import at_commit_of, fetch_matching, folder_of
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.base import Recognized
from weightsmith.models.kinds.registry import kind_names, kind_of
from weightsmith.models.kinds.transformers.tasks import ADAPTER_TASKS, TASKS
from weightsmith.recipes.fitting import overflows_float16, quoted
from weightsmith.recipes.scaffold import RECIPE_MODELINE
from weightsmith.recipes.source_fitting import base_of_adapter
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source, is_url
from weightsmith.storage.paths import portable_path
from weightsmith.storage.urls import public_url
from weightsmith.transforms.source import load_source


def kind_recipe(name: str, path: str, local: Path, sha256: str | None, root: Path) -> str | None:
    """The text of a recipe, if a kind recognizes the checkpoint. `local` is the local copy of `path`."""
    checkpoint, beside = open_checkpoint(local), folder_of(path, local)
    for kind_name in kind_names():
        try:
            kind = kind_of(ModelSpec(Source(path), {"name": kind_name}))
            folder = root / beside if beside and not is_url(beside) else None
            if beside and is_url(beside) and (patterns := kind.file_patterns()):
                url = at_commit_of(beside, local, Downloads(root))
                folder = fetch_matching(url, patterns, Downloads(root), Activity())
        except WeightsmithError as error:
            # A broken plugin, or a bucket that can't be listed, shouldn't stop `init` writing a plain recipe.
            print(f"could not ask kind {kind_name}: {error}")
            continue
        if found := kind.recognize(folder, checkpoint):
            source = {"path": path} | ({"sha256": sha256} if sha256 else {}) | found.source
            return _text(name, kind_name, source, _without_overflow(found, source, local), root)
    return None


def adapter_recipe(name: str, path: str, local: Path, root: Path) -> str | None:
    """The text of a recipe for an adapter that names its task, which means a model from transformers."""
    base, _ = base_of_adapter(local, public_url(path), root)
    config, weights = adapter_files(local)
    task = ADAPTER_TASKS.get(str(read_adapter_config(config).get("task_type")))
    if not (base and task and (is_url(base) or (root / base / "config.json").is_file())):
        return None
    # For generation, let the model's class decide the task. Whisper's adapters say only SEQ_2_SEQ_LM.
    options: dict[str, Any] = {} if TASKS[task].generates else {"task": task}
    tensors = find_weights(open_checkpoint(weights), "")[1].items()
    heads = [each.shape[0] for key, each in tensors if re.search(r"\b(classifier|score)\.", key)]
    if heads and task.endswith("classification"):
        options["config"] = {"num_labels": min(heads)}
    return _text(name, "transformers", {"path": base, "lora": path}, Recognized(options), root)


def _text(name: str, kind: str, source: dict[str, Any], found: Recognized, root: Path) -> str:
    options = json.loads(json.dumps(found.options, default=lambda path: portable_path(path, root)))
    lines = [
        f"# doit {name}",
        f"source: {_flow(source)}",
        f"kind: {_flow({'name': kind} | options if options else kind)}",
        "artifacts:",
        *(f"  {key}: {_flow(keys)}" for key, keys in found.artifacts.items()),
        *found.lines,
    ]
    return RECIPE_MODELINE + "\n".join(lines) + "\n"


def _without_overflow(found: Recognized, source: dict[str, Any], local: Path) -> Recognized:
    half = found.artifacts.get("half", {})
    if half.get("dtype") != "float16":
        return found
    weights = load_source(Source(source["path"], weights=source.get("weights")), lambda _: local).weights
    wider = half | {"dtype": "bfloat16"} if overflows_float16(weights) else half
    return dataclasses.replace(found, artifacts=found.artifacts | {"half": wider})


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quoted(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_flow, value))}]"
    return quoted(value) if isinstance(value, str) else json.dumps(value)

"""Fits the artifacts that a kind proposes to the model's type and size, and to what its library can do."""

import contextlib
import dataclasses
import json
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from weightsmith.engine.project.project import Project
from weightsmith.engine.sources.source_model import RecipeModel
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import format_class
from weightsmith.memory import available_memory, job_memory
from weightsmith.models.kinds.base import Recognized
from weightsmith.models.kinds.transformers.tasks import Obstacles
from weightsmith.scaffold.yaml_text import quoted
from weightsmith.schema.artifact import CAST_KEYS
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.settings import ProjectSettings
from weightsmith.tensors.weights import Weights
from weightsmith.text import escape_controls, format_size
from weightsmith.transforms.source_model import AdapterOutline


class ModelFacts(NamedTuple):
    """What decides which artifacts suit a model. None stands for what can't be told."""

    # The type that most of its floating values have.
    dtype: str | None
    parameters: int | None


def facts_of(weights: Weights) -> ModelFacts:
    """The facts about these weights. No values are read."""
    sizes: Counter[str] = Counter()
    for tensor in weights.names_by_tensor():
        if tensor.dtype.is_floating:
            sizes[tensor.dtype.name] += tensor.size
    return ModelFacts(max(sizes, key=sizes.__getitem__, default=None), weights.parameters)


def fit_to_model(recognized: Recognized, facts: ModelFacts, root: Path) -> Recognized:
    """The proposal without a float16 copy of a bfloat16 model, and without exports that won't fit."""
    artifacts = {}
    comments = []
    for name, keys in recognized.artifacts.items():
        if facts.dtype == "bfloat16" and keys.get("dtype") == "float16":
            # It would be no smaller, and would lose the largest and the smallest values.
            keys = {key: value for key, value in keys.items() if key not in CAST_KEYS}
            if name == "half":
                name = "stripped"
        if facts.parameters and _is_export(keys) and (reason := _too_large(facts.parameters, root)):
            comments.append(f"  # {name} is left out: {reason}.")
        else:
            artifacts[name] = keys
    return dataclasses.replace(recognized, artifacts=artifacts, lines=(*comments, *recognized.lines))


def fit_to_library(
    recognized: Recognized,
    spec: ModelSpec,
    files: Mapping[str, Path],
    root: Path,
    adapters: Sequence[AdapterOutline] = (),
) -> Recognized:
    """The proposal without the artifacts that will fail, and with the options that the others need.

    `files` are those that the kind reads. The library makes the model without weights, in another process.
    """
    exports = [name for name, keys in recognized.artifacts.items() if _is_export(keys)]
    model = RecipeModel(spec, root, {}, lambda: files, import_roots=())
    try:
        obstacles = model.ask_kind("obstacles", [list(adapters), bool(exports)], Obstacles)
    except WeightsmithError:
        # The library may not be installed yet. A build will say so.
        return recognized
    if obstacles is None:
        return recognized
    if obstacles.to_loading and not adapters:
        return _only_weights(recognized, obstacles.to_loading)
    if obstacles.to_export:
        artifacts = {name: keys for name, keys in recognized.artifacts.items() if name not in exports}
        comments = _left_out(exports, obstacles.to_export)
        return dataclasses.replace(recognized, artifacts=artifacts, lines=(*comments, *recognized.lines))
    return dataclasses.replace(recognized, options=recognized.options | obstacles.options)


def _only_weights(recognized: Recognized, reason: str) -> Recognized:
    """For a model that can't be made: a file of its weights, and the other artifacts as comments."""
    lines = _left_out(list(recognized.artifacts), reason)
    lines += [f"  # {name}: {inline_yaml(keys)}" for name, keys in recognized.artifacts.items()]
    weights = {"format": "safetensors", "check": {"run": False}}
    return dataclasses.replace(recognized, artifacts={"weights": weights}, lines=(*lines, *recognized.lines))


def _left_out(names: Sequence[str], reason: str) -> list[str]:
    """Comments among the artifacts. The reason may quote the model's files."""
    text = f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} left out: {escape_controls(reason)}"
    return textwrap.wrap(text, 110, initial_indent="  # ", subsequent_indent="  # ", break_on_hyphens=False)


def _is_export(keys: dict[str, Any]) -> bool:
    """Whether writing the artifact takes the whole model in memory."""
    if "format" not in keys:
        return False
    format_ = format_class(keys["format"])
    return not (format_.holds_weights or format_.compares_by_itself or format_.runs_a_program)


def _too_large(parameters: int, root: Path) -> str | None:
    """Why a job with the whole model won't fit, if it won't. The text doesn't vary with what is free."""
    needed = job_memory(parameters)
    settings = project_settings(root)
    limit = settings.max_memory if settings else None
    if needed <= (limit or available_memory()):
        return None
    budget = "project.max_memory allows" if limit else "was free"
    return f"the export would take about {format_size(needed)} of memory, which is more than {budget}"


def project_settings(root: Path) -> ProjectSettings | None:
    """None for a new project, which has no settings yet, and for wrong ones, which a build reports."""
    if (root / "conf").is_dir():
        with contextlib.suppress(WeightsmithError):
            return Project(root).settings.project
    return None


def inline_yaml(value: Any) -> str:
    """`value` on one line, in YAML's flow style."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quoted(key)}: {inline_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inline_yaml, value))}]"
    if isinstance(value, str):
        return quoted(value)
    return json.dumps(value)

"""Fits the artifacts that a kind proposes to the model's type and size."""

import contextlib
import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import format_class
from weightsmith.memory import available_memory, job_memory
from weightsmith.models.kinds.base import Recognized
from weightsmith.schema.artifact import CAST_KEYS
from weightsmith.schema.settings import ProjectSettings
from weightsmith.tensors.weights import Weights
from weightsmith.text import format_size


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

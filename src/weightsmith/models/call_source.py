"""A graph's call as Python source, for a tool that compiles code and doesn't trace it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from weightsmith.models.graph import identifiers
from weightsmith.models.outputs import name_outputs
from weightsmith.models.runner import ModelRunner


@dataclass(frozen=True)
class CallSource:
    # The path from the model to a submodule, and the method that is called on that.
    owner: list[str]
    method: str
    # A name for each input tensor.
    parameters: list[str]
    # Such as `x, (state_0, state_1), speed=1.0`.
    arguments: str
    # For each output, what follows the result to pick it, such as `[1][0]`.
    outputs: list[str]


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def call_source(model: ModelRunner) -> CallSource:
    owner = model.spec.call.split(".") if model.spec.call else []
    is_module = ".".join(owner) in dict(model.module.named_modules(remove_duplicate=False))
    method = "forward" if is_module else owner.pop()
    parameters = identifiers(list(model.tensors))
    names: list[Any] = list(map(_Code, parameters))
    positional, keywords = tree_map_only(
        float, lambda x: x if math.isfinite(x) else _Code(f"float('{x}')"), model.binding.arguments(names)
    )
    arguments = [*map(repr, positional), *(f"{name}={value!r}" for name, value in keywords.items())]
    # Outputs are found by identity, so a tensor that is returned twice becomes two.
    result = tree_map_only(torch.Tensor, torch.Tensor.detach, model.result(model.example().inputs))
    paths = {id(tensor): path for path, tensor in _tensors(result, "")}
    outputs = [paths[id(tensor)] for tensor in name_outputs(result, model.spec.outputs).values()]
    return CallSource(owner, method, parameters, ", ".join(arguments), outputs)


def _tensors(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{path}[{key!r}]")
    else:
        for name, item in getattr(value, "__dict__", {}).items():
            yield from _tensors(item, f"{path}.{name}")

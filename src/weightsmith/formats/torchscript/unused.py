"""A graph may be one part of a model, and TorchScript would save the weights of all of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def without_unused_weights(module: Any) -> Iterator[None]:
    """A compiled class can't lose an attribute, so those that `forward` never reads become empty."""
    graph = module.inlined_graph
    used = {tensor.data_ptr() for tensor in _reached(next(graph.inputs()), module._c)}
    unused = [
        (owner, name, value)
        for owner, name, value in _attributes(module._c)
        if used.isdisjoint(tensor.data_ptr() for tensor in _tensors(value))
    ]
    try:
        for owner, name, value in unused:
            owner.setattr(name, [] if isinstance(value, list) else value.new_empty(0))
        yield
    finally:
        # A submodule that the model's own code compiled is shared with other artifacts.
        for owner, name, value in unused:
            owner.setattr(name, value)


def _reached(value: Any, held: Any) -> Iterator[torch.Tensor]:
    """The tensors that the graph reads through one of its values, which stands for `held`."""
    for use in value.uses():
        if use.user.kind() == "prim::GetAttr" and isinstance(held, torch._C.ScriptModule):
            yield from _reached(use.user.output(), held.getattr(use.user.s("name")))  # type: ignore[attr-defined]
        else:
            yield from _tensors(held)


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch._C.ScriptModule):
        return [tensor for _, _, each in _attributes(value) for tensor in _tensors(each)]
    items = value if isinstance(value, list | tuple) else [value]
    return [each for each in items if isinstance(each, torch.Tensor)]


def _attributes(module: Any) -> Iterator[tuple[Any, str, Any]]:
    native: Any = torch._C
    for name, value in (*native.ParameterDict(module).items(), *native.BufferDict(module).items()):
        if value is not None:
            yield module, name, value
    # A scripted recurrent layer reads its weights from this list.
    if module.hasattr("_flat_weights"):
        yield module, "_flat_weights", module.getattr("_flat_weights")
    for _, child in native.ModuleDict(module).items():
        yield from _attributes(child)

"""Finds the first module at which a graph and the model part.

Names don't survive every exporter and pass, so values are matched instead: a module is in step if some
value of the graph equals its output.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from weightsmith.checks.random_ops import noise_of
from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.random_ops import take_noise_as_input
from weightsmith.formats.onnx.runtime import feed, open_copy, with_noise
from weightsmith.formats.onnx.tied_weights import multiply_without_transposing
from weightsmith.models.inputs import Tensors
from weightsmith.models.outputs import flatten
from weightsmith.models.runner import ModelRunner
from weightsmith.tensors.tensor import Array

_SAMPLED = 4096
# A tighter tolerance would blame rounding on the first layer.
_LEAST_TOLERANCE = 1e-5


@dataclass(frozen=True)
class _Sample:
    """Enough of a tensor to know it again."""

    size: int
    values: Array

    @classmethod
    def of(cls, array: Array) -> "_Sample":
        picks = np.linspace(0, array.size - 1, min(array.size, _SAMPLED)).astype(np.int64)
        values = array.reshape(-1)[picks].astype(np.float64)
        return cls(array.size, np.nan_to_num(values, nan=1e9, posinf=1e9, neginf=-1e9))

    def equals(self, other: "_Sample", tolerance: float) -> bool:
        return bool(np.linalg.norm(self.values - other.values) <= tolerance * np.linalg.norm(self.values))


@dataclass(eq=False)
class _Call:
    name: str
    kind: str
    # The first floating argument and result: the others are masks, caches and the like, often folded.
    given: _Sample | None
    result: _Sample | None = None
    children: list["_Call"] = field(default_factory=list)

    def __str__(self) -> str:
        return f"module '{self.name}' ({self.kind})" if self.name else f"the model ({self.kind})"


def locate_divergence(model: ModelRunner, path: Path, inputs: Tensors, tolerance: float) -> str:
    """A sentence that names the place, or nothing if the graph can't be run."""
    values = defaultdict(list)
    try:
        for array in graph_values(path, model, inputs).values():
            values[array.size].append(_Sample.of(array))
    except (WeightsmithError, OSError):
        return ""
    tolerance = max(tolerance, _LEAST_TOLERANCE)

    def in_graph(sample: _Sample | None) -> bool:
        return sample is None or any(sample.equals(value, tolerance) for value in values[sample.size])

    root = _record_calls(model, inputs)
    return _blame(root, in_graph)


def _blame(call: _Call, in_graph: Callable[[_Sample | None], bool]) -> str:
    """Look inside a call whose result is wrong."""
    wrong = [child for child in call.children if not in_graph(child.result)]
    for child in wrong:
        if _is_fused(child, call.children, in_graph):
            continue
        if in_graph(child.given):
            return _blame(child, in_graph)
        return f"They part in the code of {call}, before it calls '{child.name}'."
    if call.children:
        return f"They part in the code of {call}, outside its submodules."
    return f"They first part at {call}."


def _is_fused(call: _Call, siblings: list[_Call], in_graph: Callable[[_Sample | None], bool]) -> bool:
    """Whether the next module makes a right result of this one's, as a folded BatchNorm does."""
    for after in siblings[siblings.index(call) + 1 :]:
        given, result = after.given, call.result
        if given and result and given.size == result.size and given.equals(result, 0):
            return in_graph(after.result) or _is_fused(after, siblings, in_graph)
    return False


def graph_values(path: Path, model: ModelRunner, inputs: Tensors) -> dict[str, Array]:
    """Every floating value of the main graph, by its name."""
    copy, given = files.outline(path), list(inputs.values())
    graph, transposed = copy.graph, multiply_without_transposing(copy)
    exposed = {name for node in graph.node for name in node.output} - {
        "",
        *(each.name for each in graph.output),
    }
    if noise_of(model).is_drawn:
        take_noise_as_input(copy)
        given = with_noise(model, inputs)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(exposed))
    session = open_copy(copy, path.parent, model.spec.threads)
    arrays = feed(session, given)
    try:
        arrays |= dict(
            zip((port.name for port in session.get_outputs()), session.run(None, arrays), strict=True)
        )
    except Exception as error:
        raise WeightsmithError(str(error)) from error
    for name, table in transposed.items():
        arrays[name] = ir.serde.deserialize_tensor(table, path.parent).numpy().T
    return {
        name: each for name, each in arrays.items() if isinstance(each, np.ndarray) and each.dtype.kind == "f"
    }


def _record_calls(model: ModelRunner, inputs: Tensors) -> _Call:
    root = _Call("", type(model.module).__name__, None)
    names = {module: name for name, module in model.module.named_modules() if name}
    stack = [root]

    def enter(module: torch.nn.Module, arguments: Any, keywords: Any) -> None:
        call = _Call(names[module], type(module).__name__, _first_floating((arguments, keywords)))
        stack[-1].children.append(call)
        stack.append(call)

    def leave(module: torch.nn.Module, arguments: Any, result: Any) -> None:
        stack.pop().result = _first_floating(result)

    with ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
        model.run(inputs)
    return root


def _first_floating(value: Any) -> _Sample | None:
    tensors = (tensor for _, tensor in flatten(value) if tensor.is_floating_point() and tensor.numel())
    return next((_Sample.of(tensor.detach().float().numpy()) for tensor in tensors), None)

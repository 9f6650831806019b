"""A graph: one call of a model, with flat tensors in and out, as every runtime wants it.

A tool that traces gets the call as a `FlatModule`, and one that compiles code gets it as a `CallSource`.
"""

import keyword
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.inputs import Case
from weightsmith.models.outputs import name_outputs
from weightsmith.models.ports import Port, fits
from weightsmith.models.runner import ModelRunner
from weightsmith.models.torch_internals import map_leaves
from weightsmith.schema.dims import SizeRange, with_expressions


class FlatModule(torch.nn.Module):
    """Takes the input tensors by position. It returns one output as a tensor, and several as a tuple."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self.call = call

    def train(self, mode: bool = True) -> "FlatModule":
        """Do nothing: exporters switch modes, and the model is shared with other artifacts."""
        return self

    def outputs(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The outputs as a tuple, even if there is only one."""
        return self.call(self.model, inputs)

    def _forward(self, *inputs: torch.Tensor) -> Any:
        outputs = self.outputs(*inputs)
        if len(outputs) == 1:
            return outputs[0]
        return outputs


@dataclass(frozen=True)
class Graph:
    """One call of the model, ready for a runtime to export."""

    # Empty, unless the recipe has `graphs`.
    name: str
    # Nesting, constants and the choice of outputs are hidden in here. `module.model` is the user's own.
    module: FlatModule
    # In a shape, a name is an axis that the file must take at any size.
    inputs: list[Port]
    outputs: list[Port]
    # Inputs to trace with. Where the model allows, no dynamic axis has the size 0 or 1, which tools fix.
    example: tuple[torch.Tensor, ...]
    # For the dynamic dimensions whose sizes the recipe limits. The file need not be right outside them.
    size_ranges: Mapping[str, SizeRange] = field(default_factory=dict)

    def dynamic_axes(self) -> list[dict[int, str]]:
        """For each input, the names of its dynamic axes by their position."""
        return [
            {index: axis for index, axis in enumerate(port.shape or ()) if isinstance(axis, str)}
            for port in self.inputs
        ]


@dataclass(frozen=True)
class CallSource:
    """The pieces of a graph's call as Python source."""

    # The path from the model to a submodule, and the method that is called on that.
    owner: list[str]
    method: str
    # A name for each input tensor.
    parameters: list[str]
    # Such as `x, (state_0, state_1), speed=1.0`.
    arguments: str
    # For each output, what follows the result to pick it, such as `[1][0]`.
    outputs: list[str]


class _Expression(str):
    """Source text, which `repr` leaves without quotes."""

    def __repr__(self) -> str:
        return str(self)


def flat_module(model: ModelRunner) -> FlatModule:
    """The runner's model and call, as a module that takes and returns flat tensors."""
    # The binding is worked out here, so that no tracer sees it being done.
    model.bind()
    outputs = model.spec.outputs

    def call(module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(name_outputs(model.call(*inputs, module=module), outputs).values())

    # Tools read the inputs' names from the parameters of `forward`, so it has to have real ones.
    parameters = ", ".join(_identifiers(list(model.tensors)))
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(f"def forward(self, {parameters}): return self._forward({parameters})", namespace)
    module_type: type[FlatModule] = type("Graph", (FlatModule,), {"forward": namespace["forward"]})
    return module_type(model.session.kind.exported_part(model.module, model.spec.call), call)


def ports(model: ModelRunner, dynamic: Collection[str]) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs, with the example's size for each axis that is not `dynamic`.

    An output has a shape only where the recipe gives one.
    """
    example = model.example()
    fixed = {dim: size for dim, size in example.dims.items() if dim not in dynamic}

    def port(name: str, tensor: torch.Tensor, shape: Sequence[int | str] | None) -> Port:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if shape is None:
            return Port(name, dtype, None)
        sizes = with_expressions(shape, fixed)
        return Port(name, dtype, tuple(sizes.get(str(axis), axis) for axis in shape))

    results = model.reference(example)
    check_shapes(model, example, results)
    inputs = [port(name, example.inputs[name], spec.shape) for name, spec in model.tensors.items()]
    outputs = [port(name, result, model.spec.output(name).shape) for name, result in results.items()]
    return inputs, outputs


def call_source(model: ModelRunner) -> CallSource:
    """The runner's call as Python source, for a tool that compiles code and doesn't trace it."""
    owner = model.spec.call.split(".") if model.spec.call else []
    is_module = ".".join(owner) in dict(model.module.named_modules(remove_duplicate=False))
    method = "forward" if is_module else owner.pop()
    parameters = _identifiers(list(model.tensors))
    return CallSource(owner, method, parameters, _arguments_source(model, parameters), _outputs_source(model))


def _arguments_source(model: ModelRunner, parameters: list[str]) -> str:
    # The binding nests these names as it would nest the tensors.
    names: list[Any] = [_Expression(name) for name in parameters]
    positional, keywords = map_leaves(float, _float_source, model.bind().arguments(names))
    arguments = [repr(value) for value in positional]
    arguments += [f"{name}={value!r}" for name, value in keywords.items()]
    return ", ".join(arguments)


def _float_source(number: float) -> float | _Expression:
    """The `repr` of infinity and NaN is no valid source, so they are spelled as calls."""
    if math.isfinite(number):
        return number
    return _Expression(f"float('{number}')")


def _outputs_source(model: ModelRunner) -> list[str]:
    # Outputs are found by identity, so a tensor that is returned twice becomes two.
    result = map_leaves(torch.Tensor, torch.Tensor.detach, model.result(model.example().inputs))
    accessors = {id(tensor): accessor for accessor, tensor in _tensor_accessors(result, "")}
    return [accessors[id(tensor)] for tensor in name_outputs(result, model.spec.outputs).values()]


def _tensor_accessors(value: Any, accessor: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in `value`, with the source that reaches it, such as `[1].logits`."""
    if isinstance(value, torch.Tensor):
        yield accessor, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensor_accessors(item, f"{accessor}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _tensor_accessors(item, f"{accessor}[{index}]")
    else:
        for name, item in getattr(value, "__dict__", {}).items():
            yield from _tensor_accessors(item, f"{accessor}.{name}")


def check_shapes(model: ModelRunner, case: Case, results: Mapping[str, torch.Tensor]) -> None:
    """Raise unless the model's results for the case have the shapes that the recipe gives them."""
    for name, result in results.items():
        shape = model.spec.output(name).shape
        if shape is not None and not fits(shape, result.shape, with_expressions(shape, case.dims)):
            raise WeightsmithError(
                f"outputs.{name}.shape is {list(shape)}, but the model "
                f"returns {list(result.shape)}{case.label}"
            )


def _identifiers(names: Sequence[str]) -> list[str]:
    """The names as distinct, valid names of a method's parameters."""
    identifiers: list[str] = []
    for name in names:
        identifier = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        while identifier == "self" or identifier in identifiers or keyword.iskeyword(identifier):
            identifier += "_"
        identifiers.append(identifier)
    return identifiers

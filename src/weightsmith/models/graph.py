"""A graph: one call of a model, with flat tensors in and out, as every runtime wants it."""

import keyword
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.inputs import Case
from weightsmith.models.outputs import name_outputs
from weightsmith.models.ports import Port, fits
from weightsmith.models.runner import ModelRunner


class FlatModule(torch.nn.Module):
    """Takes the input tensors by position. It returns one output bare, and several as a tuple."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self.call = call

    def train(self, mode: bool = True) -> "FlatModule":
        # Exporters switch modes, and the model is shared with other artifacts.
        return self

    def outputs(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.call(self.model, inputs)

    def _forward(self, *inputs: torch.Tensor) -> Any:
        outputs = self.outputs(*inputs)
        return outputs[0] if len(outputs) == 1 else outputs


@dataclass(frozen=True)
class Graph:
    # Empty, unless the recipe has `graphs`.
    name: str
    # Nesting, constants and the choice of outputs are hidden in here. `module.model` is the user's own.
    module: FlatModule
    # In a shape, a name is an axis that the file must take at any size.
    inputs: list[Port]
    outputs: list[Port]
    # Inputs to trace with. Where the model allows, no dynamic axis has the size 0 or 1, which tools fix.
    example: tuple[torch.Tensor, ...]

    def dynamic_axes(self) -> list[dict[int, str]]:
        """For each input, the names of its dynamic axes by their position."""
        return [
            {index: axis for index, axis in enumerate(port.shape or ()) if isinstance(axis, str)}
            for port in self.inputs
        ]


def flat_module(model: ModelRunner) -> FlatModule:
    """The model as it is now, inside `holding` or not."""
    # The binding is worked out here, so that no tracer sees it being done.
    outputs, _ = model.spec.outputs, model.binding

    def call(module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(name_outputs(model.call(*inputs, module=module), outputs).values())

    # Tools read the inputs' names from the parameters of `forward`, so it has to have real ones.
    parameters = ", ".join(identifiers(list(model.tensors)))
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(f"def forward(self, {parameters}): return self._forward({parameters})", namespace)
    made: FlatModule = type("Graph", (FlatModule,), {"forward": namespace["forward"]})(model.module, call)
    return made


def ports(model: ModelRunner, dynamic: Collection[str]) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs. An output has a shape only where the recipe gives one."""
    example = model.example()
    fixed: dict[int | str, int] = {dim: size for dim, size in example.dims.items() if dim not in dynamic}

    def port(name: str, tensor: torch.Tensor, shape: Sequence[int | str] | None) -> Port:
        axes = None if shape is None else tuple(fixed.get(axis, axis) for axis in shape)
        return Port(name, str(tensor.dtype).removeprefix("torch."), axes)

    results = model.reference(example)
    _check_shapes(model, example, results)
    return (
        [port(name, example.inputs[name], spec.shape) for name, spec in model.tensors.items()],
        [port(name, result, model.spec.output(name).shape) for name, result in results.items()],
    )


def _check_shapes(model: ModelRunner, example: Case, results: Mapping[str, torch.Tensor]) -> None:
    for name, result in results.items():
        shape = model.spec.output(name).shape
        if shape is not None and not fits(shape, result.shape, example.dims):
            raise WeightsmithError(
                f"outputs.{name}.shape is {list(shape)}, but the model "
                f"returns {list(result.shape)}{example.label}"
            )


def identifiers(names: Sequence[str]) -> list[str]:
    taken = ["self"]
    for name in names:
        word = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        while word in taken or keyword.iskeyword(word):
            word += "_"
        taken.append(word)
    return taken[1:]

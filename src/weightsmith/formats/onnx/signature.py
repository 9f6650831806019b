"""A graph's inputs and outputs: what the recipe says they are, and writing that into the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.onnx.format import OnnxFormat, check_count, check_distinct
from weightsmith.formats.onnx.names import claim
from weightsmith.models.driver import Driver
from weightsmith.models.inputs import Case

Shape = tuple[int | str, ...]

# Operators whose result can have a size that follows from values, and not from the inputs' sizes.
_SIZED_BY_VALUE = {"NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "If"}


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    # None where the recipe doesn't say.
    shape: Shape | None

    def __str__(self) -> str:
        axes = "" if self.shape is None else f" [{', '.join(map(str, self.shape))}]"
        return f"{self.name}: {self.dtype}{axes}"


@dataclass(frozen=True)
class Signature:
    inputs: list[Port]
    outputs: list[Port]


def expected_signature(format_: OnnxFormat, model: Driver) -> Signature:
    spec, example = format_.job.spec, model.example()
    fixed: dict[int | str, int] = {
        dim: size for dim, size in example.dims.items() if dim not in format_.dynamic_dims
    }
    results = model.reference(example)
    check_count("output", format_.inherited("output_names") or (), list(results))
    input_names = format_.inherited("input_names") or spec.inputs
    output_names = format_.inherited("output_names") or results
    check_distinct([*input_names, *output_names])
    inputs = [
        Port(name, each.dtype, tuple(fixed.get(axis, axis) for axis in each.shape))
        for name, each in zip(input_names, spec.inputs.values(), strict=True)
    ]
    outputs = []
    for name, (key, result) in zip(output_names, results.items(), strict=True):
        shape = spec.outputs[key].shape if isinstance(spec.outputs, dict) else None
        if shape is not None and not fits(shape, result.shape, example.dims):
            raise WeightsmithError(
                f"outputs.{key}.shape is {list(shape)}, but the model returns {list(result.shape)}{example.label}"
            )
        declared = None if shape is None else tuple(fixed.get(axis, axis) for axis in shape)
        outputs.append(Port(name, str(result.dtype).removeprefix("torch."), declared))
    return Signature(inputs, outputs)


def fits(declared: Sequence[int | str | None], actual: Sequence[int], dims: Mapping[str, int]) -> bool:
    """Whether a shape is as declared. A name that `dims` lacks stands for any size."""
    return len(declared) == len(actual) and all(
        (axis if isinstance(axis, int) else dims.get(axis or "", size)) == size
        for axis, size in zip(declared, actual, strict=True)
    )


def port_of(value: ir.Value) -> Port:
    dtype = "untyped" if value.dtype is None else np.dtype(value.dtype.numpy()).name
    if value.shape is None:
        return Port(value.name or "", dtype, None)
    return Port(value.name or "", dtype, tuple(a if isinstance(a, int) else str(a) for a in value.shape))


def read_signature(graph: ir.Graph) -> Signature:
    return Signature([port_of(value) for value in graph.inputs], [port_of(value) for value in graph.outputs])


def check_signature(graph: ir.Graph, expected: Signature) -> None:
    found = read_signature(graph)
    for kind, ports, wanted in (
        ("input", found.inputs, expected.inputs),
        ("output", found.outputs, expected.outputs),
    ):
        if [port.name for port in ports] != [port.name for port in wanted]:
            raise CheckError(
                f"its {kind}s are {[port.name for port in ports]}, not {[port.name for port in wanted]}"
            )
        for port, want in zip(ports, wanted, strict=True):
            if port.dtype != want.dtype or want.shape not in (None, port.shape):
                raise CheckError(f"its {kind} is `{port}`, not `{want}`")


def name_ports(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    if (len(graph.inputs), len(graph.outputs)) != (len(inputs), len(outputs)):
        raise CheckError(
            f"it has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs, "
            f"and the model {len(inputs)} and {len(outputs)}"
        )
    claim(graph, dict(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True)))


def declare_outputs(graph: ir.Graph, signature: Signature, model: Driver, cases: Sequence[Case]) -> None:
    """Give the outputs their shapes. Exporters leave axes that are known under made-up names."""
    dynamic = {axis for port in signature.inputs for axis in port.shape or () if isinstance(axis, str)}
    dim_sizes = {dim: [case.dims[dim] for case in cases] for dim in cases[0].dims if dim in dynamic}
    # Only then does an axis that never moved have a fixed size.
    exercised = all(max(sizes) >= 2 * min(sizes) for sizes in dim_sizes.values()) and not any(
        node.op_type in _SIZED_BY_VALUE for node in graph.all_nodes()
    )
    results = [list(model.reference(case).values()) for case in cases]
    for index, (value, port) in enumerate(zip(graph.outputs, signature.outputs, strict=True)):
        shapes = [result[index].shape for result in results]
        if port.shape is not None:
            value.shape = ir.Shape(port.shape)
            continue
        if len({len(shape) for shape in shapes}) > 1:
            raise CheckError(
                f"the model's output '{port.name}' changes its number of axes with the inputs' sizes "
                f"({', '.join(str(list(shape)) for shape in shapes)}), which ONNX can't declare. "
                "Look for a squeeze() without an axis, or set `dynamic: false`."
            )
        inferred = port_of(value).shape or ()
        axes: list[int | str] = []
        for axis, sizes in enumerate(map(list, zip(*shapes, strict=True))):
            guess = inferred[axis] if len(inferred) == len(shapes[0]) else None
            constant = len(set(sizes)) == 1
            followed = [dim for dim in dim_sizes if dim_sizes[dim] == sizes]
            if guess in followed or (constant and guess == sizes[0]):
                axes.append(guess)
            elif constant and exercised:
                axes.append(sizes[0])
            elif followed and not constant:
                # Of height and width with equal sizes, the one that stands at this axis of an input.
                beside = [
                    each.shape[axis] for each in signature.inputs if each.shape and len(each.shape) > axis
                ]
                axes.append(next((dim for dim in followed if dim in beside), followed[0]))
            else:
                axes.append(f"{port.name}_{axis}")
        value.shape = ir.Shape(axes)

"""The inputs and outputs that a graph must have, by the recipe and by what the model returns."""

from collections.abc import Sequence

import onnx_ir as ir

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.onnx.format import OnnxFormat, check_count, check_distinct
from weightsmith.formats.onnx.ports import Port, Signature, fits, port_of
from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner

# Operators whose result can have a size that follows from values, and not from the inputs' sizes.
_SIZED_BY_VALUE = {"NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "If"}


def expected_signature(format_: OnnxFormat, model: ModelRunner) -> Signature:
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
                f"outputs.{key}.shape is {list(shape)}, but the model "
                f"returns {list(result.shape)}{example.label}"
            )
        declared = None if shape is None else tuple(fixed.get(axis, axis) for axis in shape)
        outputs.append(Port(name, str(result.dtype).removeprefix("torch."), declared))
    return Signature(inputs, outputs)


def declare_outputs(graph: ir.Graph, signature: Signature, model: ModelRunner, cases: Sequence[Case]) -> None:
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
            guess = inferred[axis] if len(inferred) == len(shapes[0]) else ""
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

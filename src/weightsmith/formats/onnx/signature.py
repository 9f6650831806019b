"""The inputs and outputs that a graph must have, by the recipe and by what the model returns."""

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from weightsmith.errors import CheckError
from weightsmith.formats.onnx.ports import Signature, port_of
from weightsmith.formats.onnx.settings import Settings, check_count, check_distinct
from weightsmith.models.graph import ports
from weightsmith.models.inputs import Case
from weightsmith.models.outputs import flatten, refuse_crosswise
from weightsmith.models.ports import Port
from weightsmith.models.runner import ModelRunner

# Operators whose result can have a size that follows from values, and not from the inputs' sizes.
_SIZED_BY_VALUE = {"NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "If"}


def expected_signature(settings: Settings, model: ModelRunner) -> Signature:
    inputs, outputs = ports(model, settings.dynamic)
    if settings.output_names and not any(model.spec.output(name).at for name in model.spec.outputs):
        keys = model.remembered("keys", lambda: list(dict(flatten(model.result(model.example().inputs)))))
        if not set(model.spec.outputs or [None]) <= set(keys):
            refuse_crosswise("output_names", settings.output_names, keys, "a key of the model's result")
    signature = Signature(
        _renamed("input", inputs, settings.input_names), _renamed("output", outputs, settings.output_names)
    )
    check_distinct([port.name for port in (*signature.inputs, *signature.outputs)])
    return signature


def _renamed(kind: str, own: list[Port], names: Sequence[str]) -> list[Port]:
    check_count(kind, names, [port.name for port in own])
    refuse_crosswise(f"{kind}_names", names, [port.name for port in own], f"the name of an {kind}")
    return [dataclasses.replace(port, name=name) for port, name in zip(own, names, strict=False)] or own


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
                # If height and width are equal, choose the one that an input has at this same axis.
                beside = [
                    each.shape[axis] for each in signature.inputs if each.shape and len(each.shape) > axis
                ]
                axes.append(next((dim for dim in followed if dim in beside), followed[0]))
            else:
                axes.append(f"{port.name}_{axis}")
        value.shape = ir.Shape(axes)

"""What runs in OpenVINO's Python, which may have no Weightsmith."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

# For each input that has such axes: an axis's position, its least size, and its largest or -1.
Bounds = dict[str, list[list[int]]]


def from_torch(
    source: str,
    path: str,
    half: bool,
    example: list[Any],
    inputs: dict[str, Any],
    outputs: list[str],
    bounds: Bounds,
) -> None:
    """Convert a TorchScript file. `inputs` has each input's shape, with a name for each dynamic axis."""
    import torch

    model = _convert(
        torch.jit.load(source),  # type: ignore[no-untyped-call]
        example_input=tuple(map(torch.from_numpy, example)),
        input=[_shape(axes) for axes in inputs.values()],
    )
    # The conversion names every value after the trace's variable, which may be one of our names.
    for node in model.get_ops():
        for value in node.outputs():
            value.get_tensor().set_names(set())
    for name, value in zip(inputs, model.inputs, strict=True):
        value.get_node().set_friendly_name(name)
    _name_ports(model, list(inputs), outputs)
    _bound_axes(model, bounds)
    _save(model, path, half)


def from_onnx(
    source: str, path: str, half: bool, inputs: list[str], outputs: list[str], bounds: Bounds
) -> None:
    """Convert an ONNX file, whose inputs and outputs have these names."""
    model = _convert(source)
    _name_ports(model, inputs, outputs)
    _bound_axes(model, bounds)
    _save(model, path, half)


def load(
    path: str, threads: int, input_names: list[str], output_names: list[str]
) -> Callable[[dict[str, Any]], list[Any]]:
    """A function that runs the model on the CPU. It feeds and reads by these names."""
    import openvino as ov

    # The graph computes in float32, also where its weights are stored in float16. Left alone, the CPU
    # plugin would take bfloat16 on some processors, and int8 for the activations of compressed weights.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "INFERENCE_NUM_THREADS": threads,
    }
    compiled = ov.Core().compile_model(path, "CPU", settings)
    _require_names("input", compiled.inputs, input_names)
    _require_names("output", compiled.outputs, output_names)

    def run(inputs: dict[str, Any]) -> list[Any]:
        result = compiled(dict(zip(input_names, inputs.values(), strict=True)))
        return [result[name] for name in output_names]

    return run


def _require_names(kind: str, ports: list[Any], names: list[str]) -> None:
    """OpenVINO's own error gives only a line of its source, and it runs without an input that isn't fed."""
    present = sorted(name for port in ports for name in port.names)
    if len(ports) != len(names) or not set(names) <= set(present):
        raise ValueError(f"its {kind}s are {present}, not {names}")


def _name_ports(model: Any, inputs: list[str], outputs: list[str]) -> None:
    """Give the model's inputs and outputs these names, in order."""
    import openvino as ov

    # A name belongs to a tensor. So an output that is an input, or an earlier output, gets a tensor of its
    # own, from a conversion that changes nothing.
    named = list(model.inputs)
    for result in model.get_results():
        source = result.input_value(0)
        if source in named:
            copy = ov.opset13.convert(source, source.get_element_type())
            result.input(0).replace_source_output(copy.output(0))
        named.append(source)
    # Until then, an output would still pass its name on to the tensor that it had before.
    model.validate_nodes_and_infer_types()
    for name, port in zip([*inputs, *outputs], [*model.inputs, *model.outputs], strict=True):
        port.get_tensor().set_names({name})


def _bound_axes(model: Any, bounds: Bounds) -> None:
    import openvino as ov

    shapes = {}
    for name, axes in bounds.items():
        shapes[name] = model.input(name).get_partial_shape()
        for index, least, most in axes:
            shapes[name][index] = ov.Dimension(least, most)
    if shapes:
        model.reshape(shapes)


def _convert(source: Any, **options: Any) -> Any:
    import openvino as ov

    try:
        return ov.convert_model(source, **options)
    except Exception as error:
        complaints = re.findall(
            r"-- (?:No conversion rule found for operations|Conversion is failed for): (.*)", str(error)
        )
        operators = [name.strip() for line in complaints for name in line.split(",")]
        if operators:
            raise NotImplementedError(*operators) from error
        raise


def _shape(axes: list[int | str]) -> Any:
    import openvino as ov

    return ov.PartialShape([-1 if isinstance(axis, str) else axis for axis in axes])


def _save(model: Any, path: str, half: bool) -> None:
    import openvino as ov

    # The converter records its arguments here, and the source's path is among them.
    del model.get_rt_info()["conversion_parameters"]
    ov.save_model(model, path, compress_to_fp16=half)

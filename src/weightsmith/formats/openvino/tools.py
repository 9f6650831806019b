"""What runs in OpenVINO's Python, which may have no Weightsmith."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any


def from_torch(
    source: str, path: str, half: bool, example: list[Any], inputs: dict[str, Any], outputs: list[str]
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
        value.get_tensor().set_names({name})
    for name, value in zip(outputs, model.outputs, strict=True):
        value.get_tensor().set_names({name})
    _save(model, path, half)


def from_onnx(source: str, path: str, half: bool) -> None:
    """Convert an ONNX file, which names its inputs and outputs already."""
    _save(_convert(source), path, half)


def load(path: str, threads: int) -> Callable[[dict[str, Any]], list[Any]]:
    """A function that runs the model on the CPU."""
    import openvino as ov

    # The graph computes in float32, also where its weights are stored in float16. Left alone, the CPU
    # plugin would take bfloat16 on some processors, and int8 for the activations of compressed weights.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "INFERENCE_NUM_THREADS": threads,
    }
    compiled = ov.Core().compile_model(path, "CPU", settings)

    def run(inputs: dict[str, Any]) -> list[Any]:
        result = compiled(list(inputs.values()))
        return [result[index] for index in range(len(compiled.outputs))]

    return run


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

"""What runs in LiteRT's Python, which may have no Weightsmith."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

# For some outputs, a factor for each of their first channels. The file gives them divided by those.
Units = dict[str, list[float]]


def convert(
    source: str, path: str, half: bool, example: dict[str, Any], outputs: list[str], x64: bool, units: Units
) -> None:
    """Convert the torch.export program at `source`. `example` has an array for each input, by name."""
    import litert_torch
    import torch
    from litert_torch._convert.signature import Signature

    class Named(torch.nn.Module):
        """The signature takes the outputs' names from the keys of the result."""

        def __init__(self) -> None:
            super().__init__()
            self.inner = torch.export.load(source).module()
            self.training = False

        def forward(self, *inputs: Any) -> dict[str, Any]:
            result = self.inner(*inputs)
            results = dict(zip(outputs, [result] if len(outputs) == 1 else result, strict=True))
            for name, factors in units.items():
                results[name] = results[name] / torch.tensor(_factors_for(results[name].shape, factors))
            return results

    # The converter's public way to name the inputs is by keyword arguments, and `state.0` can't be one.
    # Setting a name that it no longer reads would lose the inputs' names without an error.
    if not hasattr(Signature, "flat_arg_names"):
        raise RuntimeError("this version of litert-torch has no Signature.flat_arg_names to name the inputs")
    Signature.flat_arg_names = list(example)
    tensors = tuple(map(torch.from_numpy, example.values()))
    try:
        litert_torch.convert(Named(), tensors, enable_x64=x64).export(path)
    except Exception as error:
        operators = re.findall(r"Lowering not found: ([\w.]+)", str(error))
        if operators:
            raise NotImplementedError(*operators) from error
        raise
    if half:
        _store_as_float16(path)


def load(
    path: str, threads: int, output_names: list[str], units: Units
) -> Callable[[dict[str, Any]], list[Any]]:
    """A function that runs the model's signature on named arrays, and reads these outputs."""
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter

    signature = Interpreter(model_path=path, num_threads=threads).get_signature_runner()

    def run(inputs: dict[str, Any]) -> list[Any]:
        _require_names("input", signature.get_input_details(), inputs)
        _require_names("output", signature.get_output_details(), output_names)
        result = signature(**inputs)
        for name, factors in units.items():
            result[name] = result[name] * np.array(_factors_for(result[name].shape, factors), np.float32)
        return [result[name] for name in output_names]

    return run


def _factors_for(shape: Sequence[int], factors: list[float]) -> list[list[float]]:
    """The factors as a column, for an output of the shape (batch, channels, positions)."""
    return [[float(factor)] for factor in factors] + [[1.0]] * (shape[1] - len(factors))


def _require_names(kind: str, present: Collection[str], names: Collection[str]) -> None:
    if set(present) != set(names):
        raise ValueError(f"its {kind}s are {list(present)}, not {list(names)}")


def _store_as_float16(path: str) -> None:
    """Rewrite the file with float16 weights. The model still computes in float32."""
    from ai_edge_quantizer import qtyping, quantizer

    caster = quantizer.Quantizer(path)
    weights = qtyping.TensorQuantizationConfig(num_bits=16, dtype=qtyping.TensorDataType.FLOAT)
    caster.update_quantization_recipe(
        regex=".*",
        operation_name=qtyping.TFLOperationName.ALL_SUPPORTED,
        algorithm_key="float_casting",
        op_config=qtyping.OpQuantizationConfig(
            weight_tensor_config=weights,
            compute_precision=qtyping.ComputePrecision.FLOAT,
            explicit_dequantize=True,
        ),
    )
    content = bytes(caster.quantize().quantized_model)
    with open(path, "wb") as file:
        file.write(content)

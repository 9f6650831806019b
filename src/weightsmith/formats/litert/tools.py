"""What runs in LiteRT's Python, which may have no Weightsmith."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any


def convert(
    source: str, path: str, half: bool, example: dict[str, Any], outputs: list[str], x64: bool
) -> None:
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
            return dict(zip(outputs, result if len(outputs) > 1 else [result], strict=True))

    # Its own way to name the inputs is by keyword arguments, and `state.0` can't be one.
    Signature.flat_arg_names = list(example)
    tensors = tuple(map(torch.from_numpy, example.values()))
    try:
        litert_torch.convert(Named(), tensors, enable_x64=x64).export(path)
    except Exception as error:
        if operators := re.findall(r"Lowering not found: ([\w.]+)", str(error)):
            raise NotImplementedError(*operators) from error
        raise
    if half:
        _store_as_float16(path)


def _store_as_float16(path: str) -> None:
    from ai_edge_quantizer import qtyping, quantizer

    casting = quantizer.Quantizer(path)
    weights = qtyping.TensorQuantizationConfig(num_bits=16, dtype=qtyping.TensorDataType.FLOAT)
    casting.update_quantization_recipe(
        regex=".*",
        operation_name=qtyping.TFLOperationName.ALL_SUPPORTED,
        algorithm_key="float_casting",
        op_config=qtyping.OpQuantizationConfig(
            weight_tensor_config=weights,
            compute_precision=qtyping.ComputePrecision.FLOAT,
            explicit_dequantize=True,
        ),
    )
    content = bytes(casting.quantize().quantized_model)
    with open(path, "wb") as file:
        file.write(content)


def load(path: str, threads: int) -> Callable[[dict[str, Any]], dict[str, Any]]:
    from ai_edge_litert.interpreter import Interpreter

    signature = Interpreter(model_path=path, num_threads=threads).get_signature_runner()
    return lambda inputs: signature(**inputs)

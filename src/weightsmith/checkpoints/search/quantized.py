"""Weights that mean something only with their scales."""

from collections.abc import Mapping
from typing import Any

from weightsmith.checkpoints.inert import Quantized, Unreadable
from weightsmith.checkpoints.pickles.torch_objects import QUANTIZED
from weightsmith.tensors.tensor import Tensor

_PACKED = (".qweight", "_packed", ".absmax", "_g_idx", "_scale_2", "weight._data")


def scaled_weights(weights: Mapping[str, Tensor]) -> dict[str, str]:
    """The name of the scale of each 8-bit tensor that has one. In every spelling it multiplies."""
    found = {}
    for name, tensor in weights.items():
        if tensor.dtype.itemsize == 1 and tensor.dtype.kind != "bool":
            spellings = [f"{name}_scale", f"{name}_scale_inv"]
            if f".{name}".endswith(".weight"):
                module = name.removesuffix("weight")
                spellings += [f"{module}scale_weight", f"{module}SCB", f"{module}scale"]
            if scale := next((each for each in spellings if each in weights), None):
                found[name] = scale
    return found


def packed_weights(weights: Mapping[str, Tensor]) -> list[str]:
    """The tensors that give away a scheme with more to it than a scale."""
    return [name for name in weights if f".{name}".endswith(_PACKED)]


def dequantized(entries: dict[str, Any]) -> dict[str, Any]:
    """A state dict of torch.ao's modules as that of the float modules that they replaced."""
    plain: dict[str, Any] = {}
    for name, value in entries.items():
        module, packed, leaf = name.partition("_packed_params.")
        if packed and leaf == "_packed_params" and isinstance(value, tuple) and len(value) == 2:
            plain |= {f"{module}weight": value[0], f"{module}bias": value[1]}
        elif packed and leaf == "_packed_weight":
            plain[f"{module}weight"] = value
        elif "_all_weight_values." in name:
            plain[name] = Unreadable(QUANTIZED)
        elif not (packed and leaf == "dtype"):
            plain[name] = value
    if plain.keys() == entries.keys() and not any(isinstance(each, Quantized) for each in plain.values()):
        return entries
    # These two say how a layer's output is quantized.
    modules = [name.removesuffix("zero_point") for name in plain if f".{name}".endswith(".zero_point")]
    gone = {
        module + leaf for module in modules if f"{module}scale" in plain for leaf in ("scale", "zero_point")
    }
    return {
        name: value.plain if isinstance(value, Quantized) else value
        for name, value in plain.items()
        if name not in gone and not (value is None and name.endswith("bias"))
    }

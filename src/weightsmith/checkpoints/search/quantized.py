"""Recognizes quantized weights, which mean something only with their scales."""

from collections.abc import Mapping
from typing import Any

from weightsmith.checkpoints.pickles.torch_objects import QUANTIZED
from weightsmith.checkpoints.tree import Quantized, Unreadable
from weightsmith.tensors.tensor import Tensor

# The endings of names in schemes that need more than a scale to unpack.
_PACKED = (".qweight", "_packed", ".absmax", "_g_idx", "_scale_2", "weight._data")


def scaled_weights(weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Maps each 8-bit tensor that has a scale to that scale's name. Whatever its name, a scale multiplies."""
    scales = {}
    for name, tensor in weights.items():
        if tensor.dtype.itemsize != 1 or tensor.dtype.kind == "bool":
            continue
        for scale in _scale_names(name):
            if scale in weights:
                scales[name] = scale
                break
    return scales


def packed_weights(weights: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that show a quantization scheme with more to it than a scale."""
    # MXFP4 stores a weight as `NAME_blocks` and `NAME_scales`.
    return [
        name
        for name in weights
        if f".{name}".endswith(_PACKED)
        or (name.endswith("_blocks") and f"{name.removesuffix('blocks')}scales" in weights)
    ]


def dequantized(entries: dict[str, Any]) -> dict[str, Any]:
    """A state dict of torch.ao's modules as that of the float modules that they replaced."""
    unpacked = _unpack_params(entries)
    has_quantized = any(isinstance(value, Quantized) for value in unpacked.values())
    if unpacked.keys() == entries.keys() and not has_quantized:
        return entries
    output_parameters = _output_parameters(unpacked)
    floats = {}
    for name, value in unpacked.items():
        if name in output_parameters or (value is None and name.endswith("bias")):
            continue
        if isinstance(value, Quantized):
            value = value.plain
        floats[name] = value
    return floats


def _scale_names(name: str) -> list[str]:
    """The names under which libraries store the scale of this tensor."""
    names = [f"{name}_scale", f"{name}_scale_inv"]
    if f".{name}".endswith(".weight"):
        module = name.removesuffix("weight")
        names += [f"{module}scale_weight", f"{module}SCB", f"{module}scale"]
    return names


def _unpack_params(entries: dict[str, Any]) -> dict[str, Any]:
    """Replace each module's `_packed_params` by its weight and bias."""
    unpacked: dict[str, Any] = {}
    for name, value in entries.items():
        module, packed, leaf = name.partition("_packed_params.")
        if packed and leaf == "_packed_params" and isinstance(value, tuple) and len(value) == 2:
            unpacked[f"{module}weight"], unpacked[f"{module}bias"] = value
        elif packed and leaf == "_packed_weight":
            unpacked[f"{module}weight"] = value
        elif "_all_weight_values." in name:
            unpacked[name] = Unreadable(QUANTIZED)
        elif not (packed and leaf == "dtype"):
            unpacked[name] = value
    return unpacked


def _output_parameters(entries: dict[str, Any]) -> set[str]:
    """The names of the scales and zero points that say how a layer's output is quantized."""
    names = set()
    for name in entries:
        if f".{name}".endswith(".zero_point"):
            scale = name.removesuffix("zero_point") + "scale"
            if scale in entries:
                names |= {name, scale}
    return names

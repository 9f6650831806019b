"""`source.fold: [scales]`: the float32 values that quantized and scaled float8 weights stand for.

A model with some weights dequantized and others not would load, and answer wrongly. So whatever looks
quantized and can't be folded is refused.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from weightsmith.checkpoints.search.quantized import packed_weights, scaled_weights
from weightsmith.errors import WeightsmithError, listing
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted
from weightsmith.transforms.arithmetic import BlockFunction, blockwise, for_block, read_values
from weightsmith.transforms.scale_layouts import Block, grid_of, quantization_config, scale_block

# Tensors beside a quantized layer's weight that only its quantized kernel uses.
_KERNEL_INPUTS = (
    "input_scale", "input_scale_ub", "input_zero_point", "output_scale", "output_zero_point", "scale_input",
    "activation_scale", "act_scale", "weight_format", "comfy_quant",
)  # fmt: skip
# The scales and zero points with which a runtime quantizes its attention and its cache of keys and values.
_CACHE_INPUT = re.compile(r"(q|k|v|kv|prob)_(scale|zero_point)")
# Part of the name of anything that has a say in a quantized weight's values.
_QUANTIZATION_PART = re.compile(r"scale|zero|offset|^SCB$", re.IGNORECASE)


def fold_scales(weights: Weights, written: Block, config: Mapping[str, Any]) -> Weights:
    """Dequantize each weight that has a scale, and drop the scales. Without any, returns `weights` itself.

    `written` is `source.scale_block`, and `config` the model's config.json.
    """
    if packed := packed_weights(weights):
        raise _packed(packed[0])
    scheme = quantization_config(config)
    dequantized: dict[str, Tensor] = {}
    # Tensors that were tied stay tied after folding.
    by_parts: dict[tuple[Tensor | None, ...], Tensor] = {}
    dropped = {name for name in weights if _leaf(name) == "scaled_fp8"}
    for name, scale_name in scaled_weights(weights).items():
        module = _module_prefix(name)
        zero_name = f"{name}_zero_point"
        if scale_name == f"{module}scale" and f"{module}zero_point" in weights:
            zero_name = f"{module}zero_point"
        weight, scale, zero = parts = weights[name], weights[scale_name], weights.get(zero_name)
        _refuse_other_encodings(name, scale_name, weights, scheme)
        if zero is not None and zero.size != scale.size:
            raise WeightsmithError(
                f"source.fold: {zero_name!r} is {zero!r}, and doesn't fit {scale!r} scales"
            )
        block = scale_block(name, weight.shape, scale_name, scale.shape, written, scheme)
        # bitsandbytes keeps each row's largest magnitude, which 127 stands for.
        divisor = 127 if scale_name.endswith("SCB") else 1
        dequantized[name] = by_parts.setdefault(parts, _dequantized(*parts, block, divisor))
        dropped |= {scale_name, zero_name}
        # Stacked experts have several weights in one module, and the kernels' inputs are named after them.
        dropped |= {prefix + leaf for prefix in (module, f"{name}_") for leaf in _KERNEL_INPUTS}
    if dequantized or scheme:
        dropped |= _cache_inputs(weights, scheme)
    tensors = {name: dequantized.get(name, weights[name]) for name in weights if name not in dropped}
    folded = weights.with_tensors(tensors)
    _refuse_what_is_left(folded, dequantized)
    if not dequantized and len(folded) == len(weights):
        return weights
    return folded


def without_scales(before: Weights, after: Weights) -> str | None:
    """The cause and the remedy, if scaled weights were cast to look plain, or have lost their scales."""
    cast, bare = [], []
    for name, scale_name in (_unknown_scales(before) | scaled_weights(before)).items():
        if name not in after:
            continue
        if after[name].dtype != before[name].dtype:
            cast.append(name)
        elif scale_name not in after and scale_name not in after.extras:
            bare.append(name)
    remedy = "and so the values are not the model's weights. Set `source.fold: [scales]`"
    if cast:
        return (
            f"{counted(len(cast), 'scaled float8 tensor')} went to {after[cast[0]].dtype} without the scales "
            f"({listing(cast, 2)}), {remedy}, or name them in keep_dtype."
        )
    if bare:
        return (
            f"The scales of {counted(len(bare), 'quantized tensor')} ({listing(bare, 2)}) are left out, "
            f"{remedy}, or keep the scales."
        )
    return None


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _module_prefix(name: str) -> str:
    """`a.b.` for `a.b.weight`, and nothing for `weight`."""
    return name[: name.rfind(".") + 1]


def _packed(name: str) -> WeightsmithError:
    return WeightsmithError(
        f"source.fold: {name!r} shows that the weights are packed or reordered, as GPTQ, AWQ and "
        "4-bit schemes do, and `scales` can't undo that. Use the checkpoint from before quantizing."
    )


def _refuse_other_encodings(name: str, scale_name: str, weights: Weights, scheme: Mapping[str, Any]) -> None:
    """Refuse a weight and a scale whose product is not the value that they stand for."""
    scale = weights[scale_name]
    if not scale.dtype.is_floating:
        raise WeightsmithError(
            f"source.fold: the scale of {name!r} is {scale.dtype}. Scales that are stored as exponents, "
            "as in MXFP8, can't be folded."
        )
    # Integers beside 8-bit scales, or in a float8 model, hold two 4-bit floats each.
    is_float_scheme = scale.dtype.itemsize == 1 or scheme.get("quant_method") == "fp8"
    if is_float_scheme and not weights[name].dtype.is_floating:
        raise _packed(name)
    # For bitsandbytes, 0 stands for rows, and any other number for the tiles of some GPU.
    order_name = f"{_module_prefix(name)}weight_format"
    order = weights.get(order_name)
    if order is not None and order.size == 1 and order.array().any():
        raise _packed(order_name)


def _cache_inputs(weights: Weights, scheme: Mapping[str, Any]) -> set[str]:
    """The tensors that only a runtime with a quantized cache uses.

    Some models have learned `q_scale` and `k_scale` of their own, which stay. A cache scales its values too.
    """
    names = {name for name in weights if _CACHE_INPUT.fullmatch(_leaf(name))}
    modules = set()
    for name in names:
        if _leaf(name) in ("v_scale", "kv_scale") and (scheme or weights[name].size == 1):
            modules.add(_module_prefix(name))
    # Some libraries put each scale beside its projection.
    modules |= {module.replace("v_proj.", f"{part}_proj.") for module in modules for part in "qk"}
    return {name for name in names if _module_prefix(name) in modules}


def _parts_by_module(weights: Weights) -> dict[str, list[str]]:
    """The names that sound like a weight's scale or zero point, by their module's prefix."""
    parts: dict[str, list[str]] = {}
    for name in (*weights, *weights.extras):
        leaf = _leaf(name)
        if _QUANTIZATION_PART.search(leaf) and leaf not in _KERNEL_INPUTS and leaf != "scaled_fp8":
            parts.setdefault(_module_prefix(name), []).append(name)
    return parts


def _unknown_scales(weights: Weights) -> dict[str, str]:
    """Maps each quantized tensor that seems to have a scale, under whatever name, to that name."""
    quantized = [name for name, tensor in weights.items() if _is_quantized(name, tensor)]
    if not quantized:
        return {}
    parts = _parts_by_module(weights)
    scales = {}
    for name in quantized:
        beside = parts.get(_module_prefix(name), [])
        if name in beside:
            continue
        if _leaf(name) != "weight":
            beside = [part for part in beside if _leaf(name) in _leaf(part)]
        if beside:
            scales[name] = beside[0]
    return scales


def _is_quantized(name: str, tensor: Tensor) -> bool:
    if tensor.dtype.kind == "int":
        return _leaf(name) == "weight" or tensor.dtype.itemsize == 1
    return tensor.dtype.is_floating and tensor.dtype.itemsize == 1


def _refuse_what_is_left(folded: Weights, dequantized: Mapping[str, Tensor]) -> None:
    """Refuse weights that are still quantized, and parts of a quantized layer that were not used."""
    for name, scale_name in _unknown_scales(folded).items():
        if folded[name].dtype.itemsize > 1:
            raise _packed(name)
        if scale_name in folded.extras:
            raise WeightsmithError(
                f"source.fold: {scale_name!r} is not a tensor, so `scales` can't fold it into {name!r}. "
                "Save it as one."
            )
        raise WeightsmithError(
            f"source.fold: {name!r} is {folded[name].dtype}, and {scale_name!r} is not a name for a scale "
            f"that `scales` knows. If it is one, call it {_leaf(name)}_scale with source.rename."
        )
    for module, parts in _parts_by_module(folded).items():
        weight = f"{module}weight"
        for part in parts:
            # A layer may have a plain parameter that is called `scale`.
            is_unused = weight in dequantized and _leaf(part) != "scale"
            is_orphan = weight not in folded and _leaf(part) in ("weight_scale", "weight_scale_inv")
            if is_unused or is_orphan:
                raise WeightsmithError(
                    f"source.fold: {part!r} has a say in the values of {weight!r}, and `scales` can't fold "
                    "it. Use the checkpoint from before quantizing."
                )


def _dequantized(weight: Tensor, scale: Tensor, zero: Tensor | None, block: Block, divisor: int) -> Tensor:
    """`(weight - zero) × scale / divisor` in float32, with one scale and zero point for each block."""
    grid = grid_of(weight.shape, block)

    def prepare() -> BlockFunction:
        factors = read_values(scale).astype(np.float32).reshape(grid) / divisor
        if zero is None:
            zeros = np.zeros(grid, np.float32)
        else:
            zeros = read_values(zero).astype(np.float32).reshape(grid)
        return lambda box, values: (values - for_block(zeros, box, block)) * for_block(factors, box, block)

    return blockwise(weight, FLOAT32, prepare)

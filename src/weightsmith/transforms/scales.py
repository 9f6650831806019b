"""Folding scales: quantized and scaled float8 weights become the float32 values that they stand for."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from weightsmith.checkpoints.search.quantized import packed_weights, scaled_weights
from weightsmith.checkpoints.views import Box
from weightsmith.errors import WeightsmithError, listing
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.arithmetic import blockwise, spread, whole
from weightsmith.units import counted

# Beside a quantized layer's weight, and of no use without its quantized kernel.
_KERNEL_INPUTS = (
    "input_scale", "input_scale_ub", "input_zero_point", "output_scale", "scale_input", "activation_scale",
    "weight_format", "comfy_quant",
)  # fmt: skip
# The side of a block that has one scale, in DeepSeek's scheme and in those that follow it.
_USUAL_BLOCK = 128


def fold_scales(weights: Weights) -> Weights:
    if packed := packed_weights(weights):
        raise WeightsmithError(
            f"source.fold: {packed[0]!r} shows that the weights are packed or reordered, as GPTQ, AWQ and "
            "4-bit schemes do, and `scales` can't undo that. Use the checkpoint from before quantizing."
        )
    scaled = scaled_weights(weights)
    if not scaled:
        return weights
    plain: dict[str, Tensor] = {}
    shared: dict[tuple[Tensor | None, ...], Tensor] = {}
    gone = {name for name in weights if name.rpartition(".")[2] == "scaled_fp8"}
    for name, scale in scaled.items():
        module = name[: name.rfind(".") + 1]
        zero = f"{module}zero_point" if scale == f"{module}scale" else f"{name}_zero_point"
        zero = zero if zero in weights else f"{name}_zero_point"
        parts = weights[name], weights[scale], weights.get(zero)
        # bitsandbytes keeps each row's largest magnitude, which 127 stands for.
        plain[name] = shared.setdefault(parts, _unscaled(name, *parts, 127 if scale.endswith("SCB") else 1))
        gone |= {scale, zero, *(module + leaf for leaf in _KERNEL_INPUTS)}
    tensors: Mapping[str, Tensor] = {
        name: plain.get(name, weights[name]) for name in weights if name not in gone
    }
    _refuse_unknown_scales(tensors)
    return weights.with_tensors(tensors)


def _refuse_unknown_scales(tensors: Mapping[str, Tensor]) -> None:
    """Half a model in its real values and half in quantized ones would load, and answer wrongly."""
    for name in (name for name in tensors if "scale" in name.rpartition(".")[2].lower()):
        weight = f"{name[: name.rfind('.') + 1]}weight"
        if weight in tensors and tensors[weight].dtype.storage.itemsize == 1:
            raise WeightsmithError(
                f"source.fold: {weight!r} is {tensors[weight].dtype}, and {name!r} is not a name for a scale "
                "that `scales` knows. If it is one, call it weight_scale with source.rename."
            )


def cast_without_scales(before: Weights, after: Weights) -> str | None:
    """The cause and the remedy, if a cast has left weights that look plain but still need their scales."""
    names = [
        name for name in scaled_weights(before) if name in after and after[name].dtype != before[name].dtype
    ]
    if not names:
        return None
    return (
        f"{counted(len(names), 'scaled float8 tensor')} went to {after[names[0]].dtype} without the scales "
        f"({listing(names, 2)}), and so the values are not the model's weights. Set source.fold: [scales], "
        "or name them in keep_dtype."
    )


def _unscaled(name: str, weight: Tensor, scale: Tensor, zero: Tensor | None, divisor: int) -> Tensor:
    rank = len(weight.shape)
    # One scale for all, or one for each row, is often saved without the other axes.
    shape = (1,) * rank if scale.size == 1 else scale.shape + (1,) * (rank - len(scale.shape))
    steps = [_block_length(size, count) for size, count in zip(weight.shape, shape, strict=False)]
    if not scale.dtype.is_floating:
        raise WeightsmithError(
            f"source.fold: the scale of {name!r} is {scale.dtype}. Scales that are stored as exponents, "
            "as in MXFP8, can't be folded."
        )
    fits = len(shape) == rank and all(steps)
    if not fits or (zero is not None and zero.size != scale.size):
        raise WeightsmithError(
            f"source.fold: {name!r} is {weight!r}, and its scale of {scale!r} doesn't fit it"
        )

    def prepare() -> Callable[[Box, Array], Array]:
        factors = whole(scale).astype(np.float32).reshape(shape) / divisor
        zeros = np.zeros(shape, np.float32) if zero is None else whole(zero).astype(np.float32).reshape(shape)
        return lambda box, block: (block - spread(zeros, box, steps)) * spread(factors, box, steps)

    return blockwise(weight, FLOAT32, prepare)


def _block_length(size: int, count: int) -> int:
    """How many elements along an axis share each of `count` scales; 0 if none fits. The last may be short."""
    if not size or not count:
        return 0
    even = size // count if size % count == 0 else 0
    lengths = (_USUAL_BLOCK, even, 1 << (math.ceil(size / count) - 1).bit_length())
    return next((length for length in lengths if length and math.ceil(size / length) == count), 0)

"""`source.fold`: making plain weights of those that a checkpoint stores in several parts.

Weight norm and spectral norm are folded as torch's removal of them does in eval mode. Folding scales turns
quantized and scaled float8 weights into the float32 values that they stand for.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from weightsmith.checkpoints.search.quantized import packed_weights, scaled_weights
from weightsmith.errors import WeightsmithError, listing
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted
from weightsmith.transforms.arithmetic import (
    BlockFunction,
    blocks,
    blockwise,
    for_block,
    read_values,
    with_norms,
    working_dtype,
)

# The names of a parameter's parts, up to their suffix: in torch.nn.utils.parametrizations, and with hooks.
_PARAMETRIZED = r"(?P<module>(?:.*\.)?)parametrizations\.(?P<leaf>[^.]+)\."
_HOOKED = r"(?P<module>(?:.*\.)?)(?P<leaf>[^.]+)"
# For each of the two: the pattern, the large tensor's suffix, and then the small tensors' suffixes.
_WEIGHT_NORM = ((_HOOKED, "_v", "_g"), (_PARAMETRIZED, "original1", "original0"))
_SPECTRAL_NORM = ((_HOOKED, "_orig", "_u", "_v"), (_PARAMETRIZED, "original", "0._u", "0._v"))
# Power iteration leaves u nearly parallel to W v, but only if W has its axes in the right order.
_CONVERGED_COSINE = 0.7
# Tensors beside a quantized layer's weight that only its quantized kernel uses.
_KERNEL_INPUTS = (
    "input_scale", "input_scale_ub", "input_zero_point", "output_scale", "scale_input", "activation_scale",
    "weight_format", "comfy_quant",
)  # fmt: skip
# The side of a block that has one scale, in DeepSeek's scheme and in those that follow it.
_USUAL_BLOCK = 128


class _SplitParameter(NamedTuple):
    """A parameter that the checkpoint stores as several tensors."""

    name: str
    # The tensors' names, the large one first.
    parts: list[str]


def fold_weight_norm(weights: Weights) -> Weights:
    """Replace each direction `v` and norm `g` with `g × v / ‖v‖`. Without any, returns `weights` itself."""
    folded = []
    for parameter in _split_parameters(weights, _WEIGHT_NORM):
        direction, norms = (weights[name] for name in parameter.parts)
        # torch keeps the norms with every axis but `dim` reduced to 1, or as a scalar for dim=None.
        axes = [axis for axis, size in enumerate(norms.shape) if size != 1]
        if len(norms.shape) not in (0, len(direction.shape)) or len(axes) > 1:
            continue
        dim = axes[0] if axes else None
        if dim is None or norms.shape[dim] == direction.shape[dim]:
            folded.append((parameter, with_norms(direction, norms, dim, direction.dtype)))
    return _replace_parts(weights, folded, "weight_norm")


def fold_spectral_norm(weights: Weights) -> Weights:
    """Replace each weight `W` and its `u` and `v` with `W / uᵀWv`. Without any, returns `weights` itself."""
    folded = []
    for parameter in _split_parameters(weights, _SPECTRAL_NORM):
        weight, u, v = (weights[name] for name in parameter.parts)
        folded.append((parameter, _divided_by_sigma(parameter.name, weight, u, v)))
    return _replace_parts(weights, folded, "spectral_norm")


def fold_scales(weights: Weights) -> Weights:
    """Dequantize each weight that has a scale, and drop the scales. Without any, returns `weights` itself."""
    if packed := packed_weights(weights):
        raise WeightsmithError(
            f"source.fold: {packed[0]!r} shows that the weights are packed or reordered, as GPTQ, AWQ and "
            "4-bit schemes do, and `scales` can't undo that. Use the checkpoint from before quantizing."
        )
    scaled = scaled_weights(weights)
    if not scaled:
        return weights
    dequantized: dict[str, Tensor] = {}
    # Tensors that were tied stay tied after folding.
    by_parts: dict[tuple[Tensor | None, ...], Tensor] = {}
    dropped = {name for name in weights if name.rpartition(".")[2] == "scaled_fp8"}
    for name, scale_name in scaled.items():
        module = _module_prefix(name)
        zero_name = f"{name}_zero_point"
        if scale_name == f"{module}scale" and f"{module}zero_point" in weights:
            zero_name = f"{module}zero_point"
        parts = weights[name], weights[scale_name], weights.get(zero_name)
        # bitsandbytes keeps each row's largest magnitude, which 127 stands for.
        divisor = 127 if scale_name.endswith("SCB") else 1
        dequantized[name] = by_parts.setdefault(parts, _dequantized(name, *parts, divisor))
        dropped |= {scale_name, zero_name, *(module + leaf for leaf in _KERNEL_INPUTS)}
    tensors = {name: dequantized.get(name, weights[name]) for name in weights if name not in dropped}
    _refuse_unknown_scales(tensors)
    return weights.with_tensors(tensors)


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


def _split_parameters(weights: Weights, spellings: tuple[tuple[str, ...], ...]) -> Iterator[_SplitParameter]:
    """The parameters that have all their parts, as floating tensors, under one of the spellings."""
    for pattern, *suffixes in spellings:
        for name in weights:
            if not name.endswith(suffixes[0]):
                continue
            stem = name.removesuffix(suffixes[0])
            parts = [stem + suffix for suffix in suffixes]
            if not all(part in weights and weights[part].dtype.is_floating for part in parts):
                continue
            if match := re.fullmatch(pattern, stem):
                yield _SplitParameter(match["module"] + match["leaf"], parts)


def _divided_by_sigma(name: str, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """The weight divided by its spectral norm, as estimated by the vectors `u` and `v`."""
    axes = [axis for axis, size in enumerate(weight.shape) if size == u.size]
    if not axes or u.size * v.size != weight.size or not len(u.shape) == len(v.shape) == 1:
        raise WeightsmithError(
            f"source.fold: the vectors u ({u!r}) and v ({v!r}) don't fit {name!r}, {weight!r}"
        )

    def prepare() -> BlockFunction:
        sigma = working_dtype(weight.dtype).storage.type(_sigma(name, weight, u, v, axes[:2]))
        return lambda _, block: block / sigma

    return blockwise(weight, weight.dtype, prepare)


def _sigma(name: str, weight: Tensor, u: Tensor, v: Tensor, axes: list[int]) -> float:
    """`uᵀWv`, where the rows of W run along torch's `dim`, which is one of the one or two `axes`.

    `dim` isn't saved: it is 1 for a transposed convolution, and else 0 unless it was given. If both fit,
    the right one is that for which W v is nearly parallel to u.
    """
    left = read_values(u).astype(np.float64)
    right = read_values(v).astype(np.float64)
    sigmas = []
    cosines = []
    for axis in axes:
        product = _matrix_times_vector(weight, right, axis)
        sigma = float((left * product).sum())
        length = float(np.sqrt(np.square(product).sum())) or 1.0
        sigmas.append(sigma)
        cosines.append(sigma / length)
    if axes != [0, 1]:
        return sigmas[0]
    best = int(np.argmax(cosines))
    # A Linear is never transposed, so only clear evidence says that `dim` was given.
    if len(weight.shape) == 2 and not cosines[0] < _CONVERGED_COSINE <= cosines[best]:
        return sigmas[0]
    if cosines[best] < _CONVERGED_COSINE and u.size > 1:
        raise WeightsmithError(
            f"source.fold: {name!r} has as many inputs as outputs, and its u and v don't show whether "
            "it is a transposed convolution. Run the model once in training mode before you save it."
        )
    return sigmas[best]


def _matrix_times_vector(weight: Tensor, vector: Array, axis: int) -> Array:
    """The weight, as a matrix whose rows are along `axis`, times the vector."""
    summed_axes = tuple(other for other in range(len(weight.shape)) if other != axis)
    shape = list(weight.shape)
    shape[axis] = 1
    shaped = vector.reshape(shape)
    product = np.zeros(weight.shape[axis])
    for box, block in blocks(weight):
        product[box[axis].start : box[axis].stop] += (block * for_block(shaped, box)).sum(summed_axes)
    return product


def _replace_parts(weights: Weights, folded: list[tuple[_SplitParameter, Tensor]], kind: str) -> Weights:
    """Put each folded tensor in the place of its large part, and drop the other parts."""
    if not folded:
        return weights
    all_parts = {part for parameter, _ in folded for part in parameter.parts}
    unfolded = [name for name in weights if "parametrizations." in name and name not in all_parts]
    # Tensors that were tied stay tied after folding.
    by_parts: dict[tuple[Tensor, ...], Tensor] = {}
    replacements: dict[str, tuple[str, Tensor]] = {}
    for parameter, tensor in folded:
        if rival := _rival_of(parameter, weights, unfolded):
            raise WeightsmithError(
                f"source.fold: {rival!r} stands beside {parameter.parts[0]!r}, so {kind} alone doesn't say "
                f"what {parameter.name!r} is. Remove the parametrizations in torch, and save the model again."
            )
        parts = tuple(weights[part] for part in parameter.parts)
        replacements[parameter.parts[0]] = parameter.name, by_parts.setdefault(parts, tensor)
    tensors = {}
    for name, tensor in weights.items():
        if name in replacements:
            new_name, new_tensor = replacements[name]
            tensors[new_name] = new_tensor
        elif name not in all_parts:
            tensors[name] = tensor
    return Weights(tensors, _metadata_after_folding(weights.metadata, kind, bool(unfolded)), weights.extras)


def _rival_of(parameter: _SplitParameter, weights: Weights, unfolded: list[str]) -> str | None:
    """Another tensor with a say in the parameter: one of its name, or one of a second parametrization."""
    if parameter.name in weights:
        return parameter.name
    if container := re.match(_PARAMETRIZED, parameter.parts[0]):
        for name in unfolded:
            if name.startswith(container[0]):
                return name
    return None


def _metadata_after_folding(
    metadata: Mapping[str, object], kind: str, keeps_parametrizations: bool
) -> dict[str, object]:
    """A state dict's `_metadata` without the versions of this kind's hooks and the modules of the parts."""
    kept = {}
    for module, versions in metadata.items():
        if not keeps_parametrizations and "parametrizations" in module.split("."):
            continue
        if isinstance(versions, dict):
            versions = {key: value for key, value in versions.items() if key != kind}
        kept[module] = versions
    return kept


def _module_prefix(name: str) -> str:
    """`a.b.` for `a.b.weight`, and nothing for `weight`."""
    return name[: name.rfind(".") + 1]


def _refuse_unknown_scales(tensors: Mapping[str, Tensor]) -> None:
    """Refuse a weight that is still quantized and seems to have a scale.

    A model with some weights dequantized and others not would load, and answer wrongly.
    """
    for name in tensors:
        if "scale" not in name.rpartition(".")[2].lower():
            continue
        weight = f"{_module_prefix(name)}weight"
        if weight in tensors and tensors[weight].dtype.storage.itemsize == 1:
            raise WeightsmithError(
                f"source.fold: {weight!r} is {tensors[weight].dtype}, and {name!r} is not a name for a scale "
                "that `scales` knows. If it is one, call it weight_scale with source.rename."
            )


def _dequantized(name: str, weight: Tensor, scale: Tensor, zero: Tensor | None, divisor: int) -> Tensor:
    """`(weight - zero) × scale / divisor` in float32. A scale may serve the tensor, a row or a block."""
    if not scale.dtype.is_floating:
        raise WeightsmithError(
            f"source.fold: the scale of {name!r} is {scale.dtype}. Scales that are stored as exponents, "
            "as in MXFP8, can't be folded."
        )
    rank = len(weight.shape)
    # One scale for all, or one for each row, is often saved without the other axes.
    saved_axes = () if scale.size == 1 else scale.shape
    shape = saved_axes + (1,) * (rank - len(saved_axes))
    steps = [_block_length(size, count) for size, count in zip(weight.shape, shape, strict=False)]
    fits = len(shape) == rank and all(steps)
    if not fits or (zero is not None and zero.size != scale.size):
        raise WeightsmithError(
            f"source.fold: {name!r} is {weight!r}, and its scale of {scale!r} doesn't fit it"
        )

    def prepare() -> BlockFunction:
        factors = read_values(scale).astype(np.float32).reshape(shape) / divisor
        if zero is None:
            zeros = np.zeros(shape, np.float32)
        else:
            zeros = read_values(zero).astype(np.float32).reshape(shape)
        return lambda box, block: (block - for_block(zeros, box, steps)) * for_block(factors, box, steps)

    return blockwise(weight, FLOAT32, prepare)


def _block_length(size: int, count: int) -> int:
    """How many elements along an axis share each of `count` scales; 0 if none fits. The last may be short."""
    if not size or not count:
        return 0
    if math.ceil(size / _USUAL_BLOCK) == count:
        return _USUAL_BLOCK
    if size % count == 0:
        return size // count
    power_of_two = 1 << (math.ceil(size / count) - 1).bit_length()
    if math.ceil(size / power_of_two) == count:
        return power_of_two
    return 0

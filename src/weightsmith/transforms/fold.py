"""`source.fold`: making plain weights of those that weight norm and spectral norm store in several parts.

They are folded as torch's removal of them does in eval mode. A part that can't be folded is refused, since
the result would fit neither the plain model nor the wrapped one.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from weightsmith.errors import WeightsmithError, listing
from weightsmith.schema.source import SpectralDim
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.arithmetic import (
    BlockFunction,
    blocks,
    blockwise,
    for_block,
    read_values,
    with_norms,
    working_dtype,
)
from weightsmith.transforms.select import matching

# The names of a parameter's parts, up to their suffix: in torch.nn.utils.parametrizations, and with hooks.
_PARAMETRIZED = r"(?P<module>(?:.*\.)?)parametrizations\.(?P<leaf>[^.]+)\."
_HOOKED = r"(?P<module>(?:.*\.)?)(?P<leaf>[^.]+)"
# For each of the two: the pattern, the large tensor's suffix, and then the small tensors' suffixes.
_WEIGHT_NORM = ((_HOOKED, "_v", "_g"), (_PARAMETRIZED, "original1", "original0"))
_SPECTRAL_NORM = ((_HOOKED, "_orig", "_u", "_v"), (_PARAMETRIZED, "original", "0._u", "0._v"))
# The parametrization keeps no u and v for a vector, which it only divides by its length.
_SPECTRAL_VECTOR = ((_PARAMETRIZED, "original"),)
# The names that only a part of each kind has.
_PARTS = {
    "weight_norm": re.compile(r"(?:^|\.)(?:(?:weight|bias)\w*_g|parametrizations\.\w+\.original0)$"),
    "spectral_norm": re.compile(r"(?:^|\.)(?:weight\w*_(?:u|orig)|parametrizations\.\w+\.\d+\._[uv])$"),
}
# Power iteration leaves u nearly parallel to W v, but only if W has its axes in the right order.
_CONVERGED_COSINE = 0.7
# The cosine for the right order must be this many times closer to 1 than that for any other.
_CLEAR_LEAD = 3
# torch's default `eps`: the least length that a vector is divided by.
_LEAST_LENGTH = 1e-12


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


def fold_spectral_norm(weights: Weights, written: Sequence[SpectralDim] = ()) -> Weights:
    """Replace each weight `W` and its `u` and `v` with `W / uᵀWv`. Without any, returns `weights` itself.

    `written` is `source.spectral_dim`.
    """
    matrices = list(_split_parameters(weights, _SPECTRAL_NORM))
    vectors = [
        each for each in _split_parameters(weights, _SPECTRAL_VECTOR) if _is_lone_vector(each, weights)
    ]
    names = [parameter.name for parameter in (*matrices, *vectors)]
    dims: dict[str, int | None] = {}
    for rule in written:
        dims |= dict.fromkeys(matching(names, [rule.tensors], "source.spectral_dim"), rule.dim)

    folded = []
    for parameter in matrices:
        weight, u, v = (weights[name] for name in parameter.parts)
        folded.append((parameter, _divided_by_sigma(parameter.name, weight, u, v, dims.get(parameter.name))))
    if unsettled := [vector.name for vector in vectors if vector.name not in dims]:
        raise WeightsmithError(
            f"source.fold: the checkpoint doesn't say whether the parametrization of {listing(unsettled, 3)} "
            "is spectral norm, which leaves no trace on a vector. If it is, set "
            f"{_dim_line(unsettled, 0)}. For another parametrization, write null for dim."
        )
    for vector in vectors:
        if dims[vector.name] is not None:
            folded.append((vector, _normalized(weights[vector.parts[0]])))
    return _replace_parts(weights, folded, "spectral_norm")


def parts_by_name(weights: Weights, kinds: Sequence[str]) -> dict[str, list[Tensor]]:
    """For each parameter that has one of these norms, its tensors: the large one first."""
    spellings = {"weight_norm": _WEIGHT_NORM, "spectral_norm": (*_SPECTRAL_VECTOR, *_SPECTRAL_NORM)}
    return {
        parameter.name: [weights[name] for name in parameter.parts]
        for kind in kinds
        for parameter in _split_parameters(weights, spellings[kind])
    }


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


def _is_lone_vector(parameter: _SplitParameter, weights: Weights) -> bool:
    """Whether it is a vector whose parametrization has no tensors of its own."""
    original = parameter.parts[0]
    if len(weights[original].shape) != 1:
        return False
    container = original.removesuffix("original")
    return not any(name.startswith(container) and name != original for name in weights)


def _dim_line(names: Sequence[str], dim: int) -> str:
    rules = ", ".join(f'{{tensors: "{name}", dim: {dim}}}' for name in names[:3])
    return f"`source.spectral_dim: [{rules}]`"


def _normalized(vector: Tensor) -> Tensor:
    """The vector divided by its length."""

    def prepare() -> BlockFunction:
        length = np.sqrt(sum(np.square(block, dtype=np.float64).sum() for _, block in blocks(vector)))
        divisor = working_dtype(vector.dtype).storage.type(max(length, _LEAST_LENGTH))
        return lambda _, block: block / divisor

    return blockwise(vector, vector.dtype, prepare)


def _divided_by_sigma(name: str, weight: Tensor, u: Tensor, v: Tensor, dim: int | None) -> Tensor:
    """The weight divided by its spectral norm, as estimated by the vectors `u` and `v`."""
    axes = [axis for axis, size in enumerate(weight.shape) if size == u.size]
    if not axes or u.size * v.size != weight.size or not len(u.shape) == len(v.shape) == 1:
        raise WeightsmithError(
            f"source.fold: the vectors u ({u!r}) and v ({v!r}) don't fit {name!r}, {weight!r}"
        )
    if dim is not None:
        axes = [axis for axis in axes if dim in (axis, axis - len(weight.shape))]
    if not axes:
        raise WeightsmithError(
            f"source.spectral_dim: {name!r} is {weight!r}, and its u doesn't fit dim {dim}"
        )

    def prepare() -> BlockFunction:
        sigma = working_dtype(weight.dtype).storage.type(_sigma(name, weight, u, v, axes))
        return lambda _, block: block / sigma

    return blockwise(weight, weight.dtype, prepare)


def _sigma(name: str, weight: Tensor, u: Tensor, v: Tensor, axes: list[int]) -> float:
    """`uᵀWv`, where the rows of W run along torch's `dim`, which is one of `axes`.

    `dim` isn't saved: it is 1 for a transposed convolution, and else 0 unless it was given. If several fit,
    the right one is that for which W v is nearly parallel to u.
    """
    left = read_values(u).astype(np.float64)
    right = read_values(v).astype(np.float64)
    estimates = []
    for axis in axes:
        product = _matrix_times_vector(weight, right, axis)
        sigma = float((left * product).sum())
        lengths = float(np.sqrt(np.square(product).sum() * np.square(left).sum())) or 1.0
        estimates.append((sigma / lengths, sigma))
    (cosine, sigma), *others = sorted(estimates, reverse=True)
    for other_cosine, other_sigma in others:
        is_clear = cosine >= _CONVERGED_COSINE and _CLEAR_LEAD * (1 - cosine) < 1 - other_cosine
        if not is_clear and not np.isclose(sigma, other_sigma, rtol=1e-6, atol=0, equal_nan=True):
            raise WeightsmithError(
                f"source.fold: {name!r} is {weight!r}, and its u and v don't show which axis was spectral "
                "norm's `dim`. That depends on whether it is a transposed convolution, where torch's default "
                f"is 1. Otherwise it is 0: set {_dim_line([name], axes[0])}. A glob covers several tensors."
            )
    return sigma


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
    all_parts = {part for parameter, _ in folded for part in parameter.parts}
    if left := [name for name in weights if name not in all_parts and _PARTS[kind].search(name)]:
        raise WeightsmithError(
            f"source.fold: {kind} can't fold {listing(left, 3)}: the tensors beside it are not those of "
            f"torch's {kind} alone. Remove the wrappers in the model's own code, and save the model again."
        )
    if not folded:
        return weights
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
    """Something else with a say in the parameter: a tensor of its name, or a second parametrization."""
    if parameter.name in weights:
        return parameter.name
    if container := re.match(_PARAMETRIZED, parameter.parts[0]):
        for name in unfolded:
            if name.startswith(container[0]):
                return name
        # One without tensors shows only among the modules' versions.
        if f"{container[0]}1" in weights.metadata:
            return f"{container[0]}1"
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

"""Folding weight norm and spectral norm, as torch's removal of them does in eval mode."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from weightsmith.checkpoints.views import Box
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.arithmetic import blocks, blockwise, spread, whole, with_norms, working_dtype

_PARAMETRIZED = r"(?P<module>(?:.*\.)?)parametrizations\.(?P<leaf>[^.]+)\."
_HOOKED = r"(?P<module>(?:.*\.)?)(?P<leaf>[^.]+)"
# For torch.nn.utils and torch.nn.utils.parametrizations: the large tensor's ending, then the small ones'.
_WEIGHT_NORM = ((_HOOKED, "_v", "_g"), (_PARAMETRIZED, "original1", "original0"))
_SPECTRAL_NORM = ((_HOOKED, "_orig", "_u", "_v"), (_PARAMETRIZED, "original", "0._u", "0._v"))
# Power iteration leaves u nearly parallel to W v. That holds only if W has its axes in the right order.
_CONVERGED = 0.7


class _Group(NamedTuple):
    # The parameter that the tensors stand for.
    name: str
    # Their names, the large one first.
    parts: list[str]


def fold_weight_norm(weights: Weights) -> Weights:
    folded = []
    for group in _groups(weights, _WEIGHT_NORM):
        direction, length = (weights[name] for name in group.parts)
        # torch keeps the norms with every axis but `dim` reduced to 1, or as a scalar for dim=None.
        axes = [axis for axis, size in enumerate(length.shape) if size != 1]
        lines_up = len(length.shape) in (0, len(direction.shape)) and len(axes) <= 1
        if lines_up and all(length.shape[axis] == direction.shape[axis] for axis in axes):
            folded.append((group, with_norms(direction, length, axes[0] if axes else None, direction.dtype)))
    return _replaced(weights, folded, "weight_norm")


def fold_spectral_norm(weights: Weights) -> Weights:
    folded = [
        (group, _divided_by_sigma(group.name, *(weights[name] for name in group.parts)))
        for group in _groups(weights, _SPECTRAL_NORM)
    ]
    return _replaced(weights, folded, "spectral_norm")


def _groups(weights: Weights, spellings: tuple[tuple[str, ...], ...]) -> Iterator[_Group]:
    for pattern, *endings in spellings:
        for name in weights:
            stem = name.removesuffix(endings[0])
            parts = [stem + ending for ending in endings]
            is_whole = all(part in weights and weights[part].dtype.is_floating for part in parts)
            if stem != name and is_whole and (found := re.fullmatch(pattern, stem)):
                yield _Group(found["module"] + found["leaf"], parts)


def _divided_by_sigma(name: str, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """`dim` isn't saved: it is 1 for a transposed convolution, and else 0 unless it was given."""
    fits = u.size * v.size == weight.size and len(u.shape) == len(v.shape) == 1
    axes = [axis for axis, size in enumerate(weight.shape) if fits and size == u.size]
    if not axes:
        raise WeightsmithError(
            f"source.fold: the vectors u ({u!r}) and v ({v!r}) don't fit {name!r}, {weight!r}"
        )

    def prepare() -> Callable[[Box, Array], Array]:
        left, right = whole(u).astype(np.float64), whole(v).astype(np.float64)
        products = [_times(weight, right, axis) for axis in axes[:2]]
        sigmas = [float((left * product).sum()) for product in products]
        lengths = [float(np.sqrt(np.square(product).sum())) or 1.0 for product in products]
        cosines = [sigma / length for sigma, length in zip(sigmas, lengths, strict=True)]
        best = int(np.argmax(cosines))
        # A Linear is never transposed, so only clear evidence says that `dim` was given.
        is_linear = len(weight.shape) == 2 and not cosines[0] < _CONVERGED <= cosines[best]
        if axes[:2] != [0, 1] or is_linear:
            best = 0
        elif cosines[best] < _CONVERGED and u.size > 1:
            raise WeightsmithError(
                f"source.fold: {name!r} has as many inputs as outputs, and its u and v don't show whether "
                "it is a transposed convolution. Run the model once in training mode before you save it."
            )
        sigma = working_dtype(weight.dtype).storage.type(sigmas[best])
        return lambda _, block: block / sigma

    return blockwise(weight, weight.dtype, prepare)


def _times(weight: Tensor, vector: Array, axis: int) -> Array:
    """The weight, as a matrix whose rows are along `axis`, times the vector."""
    others = tuple(each for each in range(len(weight.shape)) if each != axis)
    shaped = vector.reshape([1 if each == axis else size for each, size in enumerate(weight.shape)])
    product = np.zeros(weight.shape[axis])
    for box, block in blocks(weight):
        product[box[axis].start : box[axis].stop] += (block * spread(shaped, box)).sum(others)
    return product


def _replaced(weights: Weights, folded: list[tuple[_Group, Tensor]], kind: str) -> Weights:
    if not folded:
        return weights
    gone = {part for group, _ in folded for part in group.parts}
    left = [name for name in weights if "parametrizations." in name and name not in gone]
    # Tensors that were tied stay tied after folding.
    shared: dict[tuple[Tensor, ...], Tensor] = {}
    new: dict[str, tuple[str, Tensor]] = {}
    for group, tensor in folded:
        inside = re.match(_PARAMETRIZED, group.parts[0])
        stacked = [name for name in left if inside and name.startswith(inside[0])]
        if rivals := [group.name] if group.name in weights else stacked:
            raise WeightsmithError(
                f"source.fold: {rivals[0]!r} stands beside {group.parts[0]!r}, so {kind} alone doesn't say "
                f"what {group.name!r} is. Remove the parametrizations in torch, and save the model again."
            )
        parts = tuple(weights[part] for part in group.parts)
        new[group.parts[0]] = group.name, shared.setdefault(parts, tensor)
    kept = (name for name in weights if name in new or name not in gone)
    tensors = dict(new.get(name, (name, weights[name])) for name in kept)
    return Weights(tensors, _without(weights.metadata, kind, bool(left)), weights.extras)


def _without(metadata: Mapping[str, object], kind: str, keeps_parametrizations: bool) -> dict[str, object]:
    """A state dict's `_metadata` has the hooks' versions, and the modules that held the parts."""
    return {
        module: {key: value for key, value in own.items() if key != kind} if isinstance(own, dict) else own
        for module, own in metadata.items()
        if keeps_parametrizations or "parametrizations" not in module.split(".")
    }

"""`prune`: zero the smallest weights, overall, in each tensor, or two of every four."""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from weightsmith.errors import WeightsmithError, listing
from weightsmith.schema.artifact import Prune
from weightsmith.tensors.batches import map_tensors
from weightsmith.tensors.bits import has_zero, keep_where
from weightsmith.tensors.tensor import CHUNK, Array, Tensor, rechunk
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.select import matching
from weightsmith.transforms.threshold import Cut, common_scale, find_cuts, magnitudes

# 2:4 holds four input channels of a kernel in memory at once.
LARGEST_KERNEL = 1 << 20


def prune(weights: Weights, spec: Prune, threads: int | None = None) -> Weights:
    """The weights with the pruned elements as +0. Thresholds are found now, and applied as tensors stream."""
    tensors = _chosen(weights, spec)
    pruned: dict[Tensor, Tensor]
    if (share := spec.sparsity) is None:
        pruned = {tensor: _TwoOfFour(tensor) for tensor in tensors}
    else:
        if spec.scope == "global":
            cuts = find_cuts(tensors, round(share * sum(tensor.size for tensor in tensors)), threads)
        else:
            cuts = map_tensors(lambda one: find_cuts([one], round(share * one.size), 1)[0], tensors, threads)
        pruned = {tensor: _Thresholded(tensor, cut) for tensor, cut in zip(tensors, cuts, strict=True)}
    return weights.wrap(lambda tensor: pruned.get(tensor, tensor))


def _chosen(weights: Weights, spec: Prune) -> list[Tensor]:
    """The distinct tensors to prune, in order. A glob for any name of a tied tensor holds for the tensor."""
    wanted: set[Tensor] = set()
    for glob in spec.only:
        names = matching(weights, [glob], "prune.only")
        able = {weights[name] for name in names if _can_prune(weights[name], spec)}
        # `encoder.*` means the matrices there, not BatchNorm's statistics; `*.bias` can only mean vectors.
        if any(len(weights[name].shape) > 1 for name in names):
            able = {tensor for tensor in able if len(tensor.shape) > 1}
        if not able:
            found = listing(f"{name} ({weights[name]!r})" for name in weights if name in names)
            raise WeightsmithError(f"prune.only: '{glob}' matches only {found}. {_needs(spec)}")
        wanted |= able
    if not spec.only:
        wanted = {each for each in weights.values() if len(each.shape) > 1 and _can_prune(each, spec)}
        if not wanted:
            raise WeightsmithError(
                f"prune: there is nothing to prune. {_needs(spec)} Without `only`, it takes those of two or "
                "more dimensions."
            )
    wanted -= {weights[name] for name in matching(weights, spec.except_, "prune.except")}
    if not wanted:
        raise WeightsmithError("prune.except leaves nothing to prune")
    return [tensor for tensor in weights.names_by_tensor() if tensor in wanted]


def _can_prune(tensor: Tensor, spec: Prune) -> bool:
    if not (tensor.dtype.is_floating and has_zero(tensor.dtype) and tensor.size):
        return False
    if spec.pattern is None:
        return True
    channels = tensor.shape[:2][-1] if tensor.shape else 1
    return channels % 4 == 0 and math.prod(tensor.shape[2:]) <= LARGEST_KERNEL


def _needs(spec: Prune) -> str:
    if spec.pattern:
        return "2:4 needs floating tensors whose input channels (the second axis) are a multiple of 4."
    return "Pruning needs floating tensors."


class _Thresholded(Tensor):
    __slots__ = ("_cut", "_tensor")

    def __init__(self, tensor: Tensor, cut: Cut) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor, self._cut = tensor, cut

    def chunks(self) -> Iterator[Array]:
        threshold, ties = self._cut.threshold, self._cut.ties
        if threshold == 0:
            # More weights are zero already than the sparsity asks for. Pruning them only turns -0.0 into +0.
            threshold, ties = 1, 0
        for chunk in self._tensor.chunks():
            sizes = magnitudes(chunk, self.dtype, self._cut.scale)
            kept = sizes >= threshold
            if ties:
                first = np.flatnonzero(sizes == threshold)[:ties]
                kept[first] = False
                ties -= first.size
            yield keep_where(chunk, kept)


class _TwoOfFour(Tensor):
    """Groups run along the input channels, at each output and kernel position, as GPUs need them."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor = tensor

    def chunks(self) -> Iterator[Array]:
        return rechunk(self._blocks())

    def _blocks(self) -> Iterator[Array]:
        scale, kernel = common_scale([self]), math.prod(self.shape[2:])
        for block in rechunk(self._tensor.chunks(), 4 * kernel * max(CHUNK // (4 * kernel), 1)):
            groups = magnitudes(block, self.dtype, scale).reshape(-1, 4, kernel)
            members = np.ascontiguousarray(groups.swapaxes(0, 1))
            wins = np.zeros(members.shape, np.uint8)
            for earlier, later in combinations(range(4), 2):
                larger = members[earlier] > members[later]
                wins[earlier] += larger
                wins[later] += ~larger
            kept = np.stack(list((wins >= 2) & (members != 0)), axis=1)
            yield keep_where(block, kept.reshape(-1))

"""Makes one tensor of the ranks' regions of it, and holds the ranks' copies of the same values together."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from weightsmith.checkpoints.assembled import AssembledTensor, Block, fill
from weightsmith.checkpoints.pickles.torch_distributed import SAVE_WHOLE, Region
from weightsmith.checkpoints.views import StoredTensor
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import Tensor

T = TypeVar("T", bound=Tensor)

# Each data-parallel rank keeps batch norm statistics of its own, and torch saves the first rank's.
_OWN_TO_EACH_RANK = ("running_mean", "running_var", "num_batches_tracked")


def assembled(
    dtype: DType, shape: tuple[int, ...], regions: Iterable[Region], folder: Path, name: str
) -> Tensor | None:
    """The whole tensor, or None if the regions don't fill it. Regions at the same place must be equal."""
    by_place: dict[tuple[tuple[int, ...], ...], list[Region]] = {}
    for region in regions:
        by_place.setdefault((region.corner, region.shape), []).append(region)
    # One stored tensor may hold several regions, and its copies are compared once.
    compared = cache(partial(agreed, folder, name))
    blocks = []
    for copies in by_place.values():
        corner, sizes, stored, inner_corner = copies[0]
        open_block = partial(compared, tuple(copy.stored for copy in copies))
        blocks.append(Block(corner, sizes, open_block, None if sizes == stored.shape else inner_corner))
    if not fill(blocks, shape):
        return None
    return AssembledTensor(dtype, shape, blocks, folder, name)


def agreed(folder: Path, name: str, copies: Sequence[T]) -> T:
    """The first of the ranks' copies of a tensor. It raises if another has other values."""
    if all(are_copies(name, copies[0], other) for other in copies[1:]):
        return copies[0]
    raise WeightsmithError(
        f"{folder}: the ranks have different values for {name!r}, and don't say that they split it. Their "
        f"files are from different saves, or the training code split it by itself. {SAVE_WHOLE}"
    )


def are_copies(name: str, first: Tensor, other: Tensor) -> bool:
    """Whether two ranks have the same tensor under a name. They are read only if checksums don't show it."""
    if (first.dtype, first.shape) != (other.dtype, other.shape):
        return False
    if name.endswith(_OWN_TO_EACH_RANK):
        return True
    if isinstance(first, StoredTensor) and isinstance(other, StoredTensor) and first.has_checksum_of(other):
        return True
    pairs = zip(first.chunks(), other.chunks(), strict=True)
    return all(np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in pairs)


def different_saves(folder: Path, evidence: str) -> WeightsmithError:
    """The error for ranks' files that don't belong together."""
    return WeightsmithError(
        f"{folder}: the ranks' files are not from one save: {evidence}. "
        "Put the files of one save in a folder of their own."
    )

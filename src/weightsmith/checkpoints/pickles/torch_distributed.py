"""What one rank's DTensor or ShardedTensor says about its place in the whole tensor.

Anything that isn't as torch pickles it makes an `Unreadable`, which is an error only among the weights.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from weightsmith.checkpoints.limits import Malformed
from weightsmith.checkpoints.tree import Unreadable
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.tensors.tensor import Tensor

SAVE_WHOLE = (
    "Save the full state dict (get_model_state_dict with full_state_dict=True), "
    "or use torch.distributed.checkpoint."
)
# A strided shard is in several runs. FSDP with tensor parallelism makes one for each rank of a group.
_MOST_RUNS = 4096


class Region(NamedTuple):
    """A box of the whole tensor, and where it starts in a tensor that the rank stored."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    stored: StoredTensor
    inner_corner: tuple[int, ...]


class Split(NamedTuple):
    """How a tensor is split. All the ranks that hold it agree on this."""

    shape: tuple[int, ...]
    dtype: str
    # The number of ranks along each axis of their mesh, and what each axis does to the tensor.
    mesh: tuple[int, ...]
    placements: tuple["_Placement", ...] = ()


class RankPiece(Unreadable):
    """One rank's share of a tensor. It can be read only together with the other ranks' shares."""

    __slots__ = ("position", "rank", "regions", "split", "stored", "world_size")

    def __init__(
        self,
        split: Split,
        stored: Tensor | None,
        regions: list[Region],
        position: tuple[int, ...] | None,
        rank: int,
        world_size: int,
    ) -> None:
        super().__init__(f"is one rank's shard of a distributed tensor. {SAVE_WHOLE}")
        self.split = split
        # The share as the rank stored it, if that is one tensor.
        self.stored = stored
        self.regions = regions
        # In the tensor's mesh. None for a rank outside it.
        self.position = position
        self.rank = rank
        # The least number of ranks that the run had.
        self.world_size = world_size

    @property
    def whole(self) -> Tensor | None:
        """The stored tensor, if this rank's share is all of it."""
        if self.stored is not None and self.stored.shape == self.split.shape:
            return self.stored
        return None


@dataclass(frozen=True, slots=True)
class _Placement:
    """One axis of a mesh cuts the tensor's `axis`, in each of `strides` equal parts of it."""

    mesh_axis: int
    axis: int
    strides: int


class _Unjoinable(Exception):
    """Its text is the reason for an `Unreadable`, without the remedy."""


def distributed_tensor(kind: str, arguments: Any, state: Any) -> Tensor | Unreadable:
    """Stands in for a tensor of the class `kind`, from the arguments of torch's _rebuild_wrapper_subclass."""
    try:
        dtype = arguments[1].name.removeprefix("torch.")
        shape = checked_shape(arguments[2])
        if kind.endswith(".DTensor"):
            piece = _dtensor(shape, dtype, state)
        else:
            piece = _sharded_tensor(shape, dtype, state)
    except _Unjoinable as reason:
        return Unreadable(f"{reason}. {SAVE_WHOLE}")
    except (Malformed, LookupError, TypeError, ValueError, AttributeError):
        return Unreadable(f"is one rank's shard of a distributed tensor, in an unknown layout. {SAVE_WHOLE}")
    # With a replica on every rank, it says nothing about any other rank's file.
    is_replica = kind.endswith(".DTensor") and not piece.split.placements
    if piece.world_size == 1 or (is_replica and math.prod(piece.split.mesh) == piece.world_size):
        return piece.whole or piece
    return piece


def _dtensor(shape: tuple[int, ...], dtype: str, state: Any) -> RankPiece:
    if isinstance(state, tuple):
        # The object's __dict__, and its slots.
        state = state[1]
    spec = state["_spec"].attributes
    mesh = spec["mesh"].attributes
    sizes = _mesh_sizes(mesh)
    split = Split(shape, dtype, sizes, _placements(spec, sizes, len(shape)))
    rank, world_size = _rank_and_world_size(mesh)
    if mesh["_coordinate_on_dim"] is None:
        return RankPiece(split, None, [], None, rank, world_size)
    position = checked_shape(mesh["_coordinate_on_dim"])
    if any(index >= size for index, size in zip(position, sizes, strict=True)):
        raise ValueError
    runs = [[range(size)] for size in shape]
    for placement in split.placements:
        axis = placement.mesh_axis
        runs[placement.axis] = _share(runs[placement.axis], placement.strides, sizes[axis], position[axis])
    stored = _stored(state["_local_tensor"], dtype, tuple(sum(map(len, along)) for along in runs))
    return RankPiece(split, stored, _regions(runs, stored), position, rank, world_size)


def _sharded_tensor(shape: tuple[int, ...], dtype: str, state: Any) -> RankPiece:
    shards, _, group, *_ = state
    keys = ("local_rank", "local_world_size", "global_rank", "global_world_size")
    position, size, rank, world_size = checked_shape([group.attributes[key] for key in keys])
    regions = []
    for shard in shards:
        metadata = shard.attributes["metadata"].attributes
        corner = checked_shape(metadata["shard_offsets"])
        sizes = checked_shape(metadata["shard_sizes"])
        if 0 in sizes:
            continue
        if any(start + length > whole for start, length, whole in zip(corner, sizes, shape, strict=True)):
            raise ValueError
        stored = _stored(shard.attributes["tensor"], dtype, sizes)
        regions.append(Region(corner, sizes, stored, (0,) * len(shape)))
    only = regions[0].stored if len(regions) == 1 else None
    return RankPiece(Split(shape, dtype, (size,)), only, regions, (position,), rank, world_size)


def _stored(tensor: Any, dtype: str, shape: tuple[int, ...]) -> StoredTensor:
    """A rank's own tensor, which must be what the layout gives that rank."""
    if not isinstance(tensor, StoredTensor):
        raise _Unjoinable("is a distributed tensor whose shards are not plain tensors")
    # torch gives empty shards various shapes.
    has_shape = tensor.shape == shape or (not tensor.size and 0 in shape)
    if tensor.dtype.name != dtype or not has_shape:
        raise _Unjoinable(f"has a shard of {tensor}, where its placements call for {dtype} {list(shape)}")
    return tensor


def _mesh_sizes(mesh: dict[str, Any]) -> tuple[int, ...]:
    """Older versions of torch keep a mesh as a tensor of ranks, and newer ones as a layout."""
    for key in ("mesh", "_mesh"):
        if key in mesh:
            return checked_shape(mesh[key].shape)
    layout = mesh["_layout"].attributes
    axes = layout.get("shape") or [axis.attributes["shape"] for axis in layout["axes"]]
    # An axis that was flattened from several has all their sizes.
    return checked_shape([size if type(size) is int else math.prod(checked_shape(size)) for size in axes])


def _rank_and_world_size(mesh: dict[str, Any]) -> tuple[int, int]:
    """From the mesh that this one was sliced from, where torch saves that."""
    if root := mesh.get("_root_mesh"):
        mesh = root.attributes
    ranks = mesh.get("_flatten_rank_map") or mesh["_flatten_mesh_list"]
    rank = mesh.get("_rank")
    if rank is None:
        index = 0
        for along, size in zip(checked_shape(mesh["_coordinate_on_dim"]), _mesh_sizes(mesh), strict=True):
            index = index * size + along
        rank = ranks[index]
    rank, last = checked_shape((rank, max(ranks)))
    return rank, max(rank, last) + 1


def _placements(spec: dict[str, Any], sizes: tuple[int, ...], dimensions: int) -> tuple[_Placement, ...]:
    """The cuts, in the order that they were made."""
    cuts = {}
    for mesh_axis, (placement, size) in enumerate(zip(spec["placements"], sizes, strict=True)):
        name = placement.kind.rpartition(".")[2]
        if size == 1 or name == "Replicate":
            continue
        if name not in ("Shard", "_StridedShard"):
            raise _Unjoinable(f"has the placement {name}, so its shards are not slices of it")
        axis = range(dimensions)[placement.attributes["dim"]]
        strides = placement.attributes.get("split_factor", 1)
        if type(strides) is not int or not 0 < strides <= _MOST_RUNS:
            raise ValueError
        cuts[mesh_axis] = _Placement(mesh_axis, axis, strides)
    if any(placement.kind.endswith("._StridedShard") for placement in spec["placements"]):
        # Strides express the order already. torch 2.10 saves it as `shard_order` too.
        return tuple(cuts.values())
    # Each entry is an axis of the tensor, and the axes of the mesh that cut it in turn.
    order = [axis for entry in spec.get("shard_order") or () for axis in checked_shape(entry.arguments[1])]
    return tuple(cuts[axis] for axis in dict.fromkeys([*order, *cuts]) if axis in cuts)


def _share(runs: list[range], strides: int, ranks: int, position: int) -> list[range]:
    """Of the indices in `runs`, those that go to the rank at `position`."""
    if len(runs) * strides > _MOST_RUNS:
        raise ValueError
    everything = range(sum(map(len, runs)))
    share: list[range] = []
    for stride in range(strides):
        wanted = _chunk(_chunk(everything, strides, stride), ranks, position)
        passed = 0
        for run in runs:
            part = run[max(wanted.start - passed, 0) : max(wanted.stop - passed, 0)]
            passed += len(run)
            if part:
                share.append(part)
    return share


def _chunk(indices: range, count: int, number: int) -> range:
    """As torch.chunk cuts: all of one size, until the indices run out."""
    size = -(-len(indices) // count)
    return indices[number * size : (number + 1) * size]


def _regions(runs: list[list[range]], stored: StoredTensor) -> list[Region]:
    """A box for each choice of one run on every axis."""
    if not stored.size:
        return []
    if math.prod(map(len, runs)) > _MOST_RUNS:
        raise ValueError
    inner_starts = [list(itertools.accumulate(map(len, along[:-1]), initial=0)) for along in runs]
    return [
        Region(tuple(run.start for run in box), tuple(map(len, box)), stored, inner_corner)
        for box, inner_corner in zip(itertools.product(*runs), itertools.product(*inner_starts), strict=True)
    ]

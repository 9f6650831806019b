"""Joins the trees of DTensors or ShardedTensors that the ranks of a run each gave to torch.save."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import candidates
from weightsmith.checkpoints.parts.pieces import agreed, assembled, different_saves
from weightsmith.checkpoints.pickles.numpy_objects import PickledArray
from weightsmith.checkpoints.pickles.torch_distributed import SAVE_WHOLE, RankPiece
from weightsmith.checkpoints.tree import BRANCHES, Inert, Unreadable, children, is_tensor, tensors_in
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import StreamTensor, Tensor

# Keys that say how far training had come, which is the same on every rank.
_PROGRESS = re.compile(r"(global_|last_)?(steps?|epoch|iter|iteration)")
# Gives what stands for the ranks' tensors under a name.
_Combine = Callable[[str, list[Any]], Any]


def pieces_among_weights(checkpoint: Checkpoint) -> list[RankPiece]:
    """The shares of distributed tensors in what may be the weights. An optimizer's don't count."""
    if not any(name.endswith((".DTensor", ".ShardedTensor")) for name in checkpoint.classes):
        return []
    tensors = (tensor for candidate in candidates(checkpoint) for tensor in candidate.tensors.values())
    return [tensor for tensor in tensors if isinstance(tensor, RankPiece)]


def join_state_dicts(folder: Path, ranks: Sequence[Checkpoint]) -> Checkpoint:
    """One checkpoint of all the ranks', which are in order and are used up. Plain values are the first's."""
    _require_same_progress(folder, ranks)
    tree = _Merger(_Joiner(folder).join).merge([rank.tree for rank in ranks])
    files = tuple(rank.path for rank in ranks)
    classes = tuple(sorted({name for rank in ranks for name in rank.classes}))
    return Checkpoint(folder, "ranks", files, tree, classes)


def with_own_shares(checkpoint: Checkpoint) -> Checkpoint:
    """A rank's checkpoint, which is used up, with what it stored in the place of each distributed tensor."""

    def own_share(name: str, tensors: list[Any]) -> Any:
        if isinstance(tensors[0], RankPiece):
            return tensors[0].stored
        return tensors[0]

    return dataclasses.replace(checkpoint, tree=_Merger(own_share).merge([checkpoint.tree]))


def leave_unjoined(checkpoint: Checkpoint, why: str) -> Checkpoint:
    """Make each share's error say why it wasn't joined. Whole tensors beside them can still be read."""
    for tensor in tensors_in(checkpoint.tree):
        if isinstance(tensor, RankPiece):
            tensor.reason = f"is one rank's shard of a distributed tensor, and {why}"
    return checkpoint


def _require_same_progress(folder: Path, ranks: Sequence[Checkpoint]) -> None:
    first = _progress_of(ranks[0].tree)
    for rank in ranks[1:]:
        for key, value in _progress_of(rank.tree).items():
            if first.get(key, value) != value:
                values = f"{first[key]} in {ranks[0].path.name} and {value} in {rank.path.name}"
                raise different_saves(folder, f"{key!r} is {values}")


def _progress_of(tree: Any) -> dict[str, Any]:
    """The counters at the top level, and one level down."""
    entries = dict(children(tree))
    for key, value in children(tree).items():
        if isinstance(value, dict):
            entries |= {f"{key}/{inner}": entry for inner, entry in children(value).items()}
    counters = {}
    for place, value in entries.items():
        if not _PROGRESS.fullmatch(place.rpartition("/")[2]):
            continue
        if isinstance(value, Tensor) and value.size == 1:
            counters[place] = value.array().item()
        elif isinstance(value, int | float):
            counters[place] = value
    return counters


class _Merger:
    """Walks through several trees at once, and makes the first hold the keys of all."""

    def __init__(self, combine: _Combine) -> None:
        self._combine = combine
        # By the id of each branch: itself, so that the id stays taken, and what it became.
        self._merged: dict[int, tuple[Any, Any]] = {}

    def merge(self, nodes: list[Any], name: str = "", depth: int = 0) -> Any:
        # A rank that has nothing to save under a key may leave it None.
        nodes = [node for node in nodes if node is not None]
        if not nodes:
            return None
        first = nodes[0]
        if any(map(is_tensor, nodes)):
            return self._combine(name, nodes)
        # An object takes two levels here. Anything deeper than the limit can't be among the weights.
        if not isinstance(first, BRANCHES) or depth > 3 * limits.NESTING:
            return first
        if id(first) not in self._merged:
            # A cycle leads back to the branch as it is.
            self._merged[id(first)] = first, first
            alike = [node for node in nodes if type(node) is type(first)]
            self._merged[id(first)] = first, self._merge_branches(alike, name, depth + 1)
        return self._merged[id(first)][1]

    def _merge_branches(self, nodes: list[Any], name: str, depth: int) -> Any:
        first = nodes[0]
        if isinstance(first, Inert):
            for slot in ("arguments", "state", "items", "elements"):
                setattr(first, slot, self.merge([getattr(node, slot) for node in nodes], name, depth))
            return first
        if isinstance(first, dict):
            for key in dict.fromkeys(key for node in nodes for key in node):
                inner_name = key if isinstance(key, str) else name
                first[key] = self.merge([node.get(key) for node in nodes], inner_name, depth)
            return first
        merged = [
            self.merge([node[index] for node in nodes if index < len(node)], name, depth)
            for index in range(max(map(len, nodes)))
        ]
        if isinstance(first, tuple):
            return tuple(merged)
        first[:] = merged
        return first


class _Joiner:
    """Makes one tensor of what the ranks have under a name. Names that are tied on every rank stay tied."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._joined: dict[tuple[Any, ...], Tensor | Unreadable] = {}

    def join(self, name: str, values: list[Any]) -> Tensor | Unreadable:
        if all(isinstance(value, RankPiece) for value in values):
            return self._join_pieces(name, values)
        # Older versions of torch don't tell every rank that its mesh is only one of several.
        values = [value.whole or value if isinstance(value, RankPiece) else value for value in values]
        for value in values:
            if isinstance(value, Unreadable) and not isinstance(value, RankPiece):
                return value
        if not all(isinstance(value, Tensor) for value in values):
            return _mismatch("is not the same kind of tensor on every rank")
        return self._joined.setdefault(tuple(values), self._join_copies(name, values))

    def _join_copies(self, name: str, copies: list[Tensor]) -> Tensor | Unreadable:
        """A plain tensor is compared when it is read. One outside the weights, such as a loss, may differ."""
        first = copies[0]
        if len(copies) == 1 or isinstance(first, PickledArray):
            return first
        if other := next((t for t in copies if (t.dtype, t.shape) != (first.dtype, first.shape)), None):
            return _mismatch(f"is {first} on one rank and {other} on another")
        folder = self._folder
        return StreamTensor(first.dtype, first.shape, lambda: agreed(folder, name, copies).chunks())

    def _join_pieces(self, name: str, pieces: list[RankPiece]) -> Tensor | Unreadable:
        split = pieces[0].split
        if any(piece.split != split for piece in pieces):
            return _mismatch("has another shape, dtype or layout on some ranks")
        regions = [region for piece in pieces for region in piece.regions]
        positions = {piece.position for piece in pieces} - {None}
        tensor = None
        if len(positions) == math.prod(split.mesh) and split.dtype in DTYPES:
            tensor = assembled(DTYPES[split.dtype], split.shape, regions, self._folder, name)
        if tensor is None:
            return _mismatch("is missing on some of the ranks that share it")
        return self._joined.setdefault((split, *regions), tensor)


def _mismatch(how: str) -> Unreadable:
    return Unreadable(
        f"{how}. The ranks' files are from different saves, or the training code split it by itself. "
        + SAVE_WHOLE
    )

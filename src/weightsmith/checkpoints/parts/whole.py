"""Gives the whole checkpoint that a file belongs to, or marks the file as a part."""

import contextlib
import dataclasses
import re

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.folders import natural_order
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.part_names import (
    OFFSET_FILE,
    names_a_rank,
    other_ranks,
    rank_naming,
    world_size_in,
)
from weightsmith.checkpoints.parts.neighbours import Neighbours
from weightsmith.checkpoints.parts.offsets import OFFSETS_KEY, join_offset_files
from weightsmith.checkpoints.parts.pieces import different_saves
from weightsmith.checkpoints.parts.state_dicts import (
    join_state_dicts,
    leave_unjoined,
    pieces_among_weights,
    with_own_shares,
)
from weightsmith.checkpoints.parts.unjoined import why_partial
from weightsmith.checkpoints.pickles.torch_distributed import SAVE_WHOLE, RankPiece
from weightsmith.errors import WeightsmithError, listing


def whole_of(checkpoint: Checkpoint, name: str, neighbours: Neighbours) -> Checkpoint:
    """The checkpoint of the file `name`, joined with the other ranks', or with `part` set if it can't be."""
    if pieces := pieces_among_weights(checkpoint):
        return _join_ranks(checkpoint, pieces, name, neighbours)
    if OFFSETS_KEY in checkpoint.metadata:
        names = other_ranks(name, neighbours.names)
        ranks = {match["rank"] if (match := OFFSET_FILE.fullmatch(other)) else other for other in names}
        if len(ranks) > 1:
            return join_offset_files(neighbours.path, [neighbours.open(other) for other in names])
    return dataclasses.replace(checkpoint, part=why_partial(checkpoint, name, neighbours))


def as_it_is(checkpoint: Checkpoint) -> tuple[Checkpoint, str | None]:
    """For showing a file: a checkpoint whose weights can be found even if it is a part, and what it lacks."""
    if pieces := pieces_among_weights(checkpoint):
        return with_own_shares(checkpoint), f"each tensor that was split {pieces[0].reason}"
    if checkpoint.part:
        return dataclasses.replace(checkpoint, part=None), f"it {checkpoint.part}"
    return checkpoint, None


def joined_names(name: str, neighbours: Neighbours) -> list[str]:
    """The files that `whole_of` needs for this one, itself included. Some may be missing.

    A file that can't be read stands alone here, and opening it says what is wrong.
    """
    with contextlib.suppress(Malformed, WeightsmithError):
        if _may_be_a_rank(name, neighbours):
            checkpoint = neighbours.open(name)
            if pieces := pieces_among_weights(checkpoint):
                return _rank_files(pieces, name, neighbours)
            if OFFSETS_KEY in checkpoint.metadata:
                return other_ranks(name, neighbours.names)
    return [name]


def rank_sets(names: list[str], neighbours: Neighbours) -> dict[str, list[str]]:
    """Groups a folder's checkpoints, so that the ranks of one save are under the name of the first."""
    sets: dict[str, list[str]] = {}
    taken: set[str] = set()
    # Of files such as epoch_1.pt and epoch_2.pt, only the first is looked into.
    forms: set[str] = set()
    for name in sorted(names, key=natural_order):
        if name in taken:
            continue
        if len(sets) > limits.SEARCHED_MEMBERS:
            # There are far too many to choose one, and each costs a pass over all names.
            sets[name] = [name]
            continue
        sets[name] = other_ranks(name, names)
        form = re.sub(r"[0-9]+", "/", name)
        if len(sets[name]) == 1 and len(names) > 1 and form not in forms:
            sets[name] = [other for other in joined_names(name, neighbours) if other in names]
        forms.add(form)
        taken.update(sets[name])
    return sets


def _may_be_a_rank(name: str, neighbours: Neighbours) -> bool:
    """A quick test, which builds no tree. The other ranks' files are found by a number in the name."""
    if names_a_rank(name):
        return True
    return re.search("[0-9]", name) is not None and _pickles_distributed_tensors(neighbours.file(name))


def _pickles_distributed_tensors(file: SourceFile) -> bool:
    from weightsmith.checkpoints.readers.torch import torch_folder
    from weightsmith.checkpoints.readers.zip_archive import Archive

    if file.read_bytes(0, min(file.size, 4)) != b"PK\x03\x04":
        return False
    archive = Archive(file)
    folder = torch_folder(archive)
    return folder is not None and b"torch.distributed." in archive.description(f"{folder}data.pkl")


def _world_size(pieces: list[RankPiece], name: str) -> int:
    world_size = max(world_size_in(name), *(piece.world_size for piece in pieces))
    if world_size > limits.MEMBERS:
        raise PastLimit(limits.MEMBERS, "ranks")
    return world_size


def _rank_files(pieces: list[RankPiece], name: str, neighbours: Neighbours) -> list[str]:
    """The files that are named like this one, and if those are too few, the names that the others would have.

    Files beyond the ranks that this one knows of count too: they may be a pipeline's later stages.
    """
    if not _may_be_a_rank(name, neighbours):
        return [name]
    names = set(other_ranks(name, neighbours.names))
    if naming := rank_naming(name, pieces[0].rank):
        names.update(filter(naming.matches, neighbours.names))
        world_size = _world_size(pieces, name)
        if len(names) < world_size:
            names.update(map(naming.name_of, range(world_size)))
    return sorted(names, key=natural_order)


def _join_ranks(
    checkpoint: Checkpoint, pieces: list[RankPiece], name: str, neighbours: Neighbours
) -> Checkpoint:
    names = _rank_files(pieces, name, neighbours)
    if missing := [other for other in names if other != name and other not in neighbours.names]:
        why = f"other ranks' files are missing: {listing(missing)}. Download or copy them too."
        return leave_unjoined(checkpoint, why)
    world_size = _world_size(pieces, name)
    by_rank = {pieces[0].rank: checkpoint}
    for other in names:
        if other == name:
            continue
        opened = neighbours.open(other)
        theirs = pieces_among_weights(opened)
        if not theirs:
            raise different_saves(neighbours.path, f"{name} has distributed tensors, and {other} has none")
        rank = theirs[0].rank
        if rank in by_rank:
            evidence = f"{by_rank[rank].path.name} and {other} were both saved by rank {rank}"
            raise different_saves(neighbours.path, evidence)
        by_rank[rank] = opened
        world_size = max(world_size, _world_size(theirs, other))
    if absent := [str(rank) for rank in range(world_size) if rank not in by_rank]:
        why = (
            f"no file was found for these of the {world_size} ranks: {listing(absent)}. Put all the ranks' "
            f"files of one save in one folder, named like rank_0.pt, rank_1.pt and so on. Or: {SAVE_WHOLE}"
        )
        return leave_unjoined(checkpoint, why)
    return join_state_dicts(neighbours.path, [by_rank[rank] for rank in sorted(by_rank)])

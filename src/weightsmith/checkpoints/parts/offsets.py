"""Joins the safetensors files that torch's HuggingFaceStorageWriter writes with `save_distributed`.

Each header says where its tensors start in the whole ones. Nothing says how large those are, or how many
ranks there were. So a missing file shows only by a gap, in the files' numbers or in a tensor.
"""

from collections.abc import Sequence
from pathlib import Path

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed, parse_json, refusal
from weightsmith.checkpoints.part_names import OFFSET_FILE
from weightsmith.checkpoints.parts.pieces import assembled, different_saves
from weightsmith.checkpoints.pickles.torch_distributed import Region
from weightsmith.checkpoints.tree import Unreadable
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.errors import WeightsmithError, listing
from weightsmith.tensors.tensor import Tensor

OFFSETS_KEY = "DCP_SHARDING_INFO"
_OWN_KEYS = (OFFSETS_KEY, "DCP_VERSION")


def regions_of(file: Checkpoint) -> dict[str, Region]:
    """Where each readable tensor of a file lies in the whole one."""
    regions = {}
    try:
        offsets = parse_json(file.metadata[OFFSETS_KEY].encode(), f"its {OFFSETS_KEY}")
        for name, tensor in file.tree.items():
            if isinstance(tensor, StoredTensor):
                corner = checked_shape(offsets[name]["saved_offsets"])
                if len(corner) != len(tensor.shape):
                    raise TypeError
                regions[name] = Region(corner, tensor.shape, tensor, (0,) * len(corner))
    except (Malformed, LookupError, TypeError):
        raise refusal(file.path, f"its {OFFSETS_KEY} doesn't give the offsets of its tensors") from None
    return regions


def join_offset_files(folder: Path, files: Sequence[Checkpoint]) -> Checkpoint:
    """One checkpoint of all the ranks' files, with the tensors in the order of their names."""
    by_file = {file.path.name: regions_of(file) for file in files}
    regions: dict[str, list[Region]] = {}
    for content in by_file.values():
        for name, region in content.items():
            regions.setdefault(name, []).append(region)
    _require_every_file(folder, by_file, regions)
    tree: dict[str, Tensor | Unreadable] = {name: _join(folder, name, regions[name]) for name in regions}
    for file in files:
        tree |= {name: tensor for name, tensor in file.tree.items() if isinstance(tensor, Unreadable)}
    # The offsets describe these files only, and would mislead torch in an artifact's header.
    metadata = {key: text for file in files for key, text in file.metadata.items() if key not in _OWN_KEYS}
    paths = tuple(file.path for file in files)
    return Checkpoint(folder, "ranks", paths, dict(sorted(tree.items())), metadata=metadata)


def _join(folder: Path, name: str, regions: list[Region]) -> Tensor:
    filled = [region for region in regions if region.stored.size]
    if not filled:
        return regions[0].stored
    first = filled[0].stored
    if any((r.stored.dtype, len(r.shape)) != (first.dtype, len(first.shape)) for r in filled):
        raise different_saves(folder, f"they disagree about the dtype or the dimensions of {name!r}")
    axes = range(len(first.shape))
    shape = tuple(max(region.corner[axis] + region.shape[axis] for region in filled) for axis in axes)
    tensor = assembled(first.dtype, shape, filled, folder, name)
    if tensor is None:
        raise WeightsmithError(
            f"{folder}: the ranks' parts of {name!r} leave a gap or overlap. A rank's file is missing, or is "
            "from another save. Download or copy all the files of one save."
        )
    return tensor


def _require_every_file(
    folder: Path, by_file: dict[str, dict[str, Region]], regions: dict[str, list[Region]]
) -> None:
    """Each rank writes its share of each of some numbered files, unless it has none."""
    matches = list(filter(None, map(OFFSET_FILE.fullmatch, by_file)))
    if not matches:
        return
    if len({match["files"] for match in matches}) > 1:
        raise different_saves(folder, "their names count different numbers of files")
    present = {(int(match["rank"]), int(match["file"])): by_file[match.string] for match in matches}
    ranks = range(1, max(rank for rank, _ in present) + 1)
    numbers = range(1, int(matches[0]["files"]) + 1)
    missing = [f"shard-{rank:05}-*" for rank in sorted(set(ranks) - {rank for rank, _ in present})]
    missing += [f"*-model-{number:05}-*" for number in sorted(set(numbers) - {n for _, n in present})]
    if not missing and any(len(shares) == len(ranks) for shares in regions.values()):
        # All ranks share the same layers, so each has a share of any file with a layer's weights.
        shared = {
            number
            for (_, number), content in present.items()
            if any(len(region.shape) > 1 or len(regions[name]) > 1 for name, region in content.items())
        }
        absent = ((rank, n) for rank in ranks for n in sorted(shared) if (rank, n) not in present)
        missing = [f"shard-{rank:05}-model-{number:05}-*" for rank, number in absent]
    if missing:
        raise WeightsmithError(
            f"{folder} lacks some of its ranks' files: {listing(missing)}. Download or copy them too. If "
            "those ranks had nothing to save, join the files with torch's consolidate_safetensors_files."
        )

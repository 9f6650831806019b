"""Recognizes a part of a model whose file doesn't say how to join it to the others.

The file's own record of its run decides where there is one. Otherwise its name and its neighbours do.
"""

import os
from collections.abc import Mapping
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import candidates
from weightsmith.checkpoints.folders import is_index, listed_shards
from weightsmith.checkpoints.limits import Malformed
from weightsmith.checkpoints.part_names import (
    DEEPSPEED_FILES,
    JOIN_DEEPSPEED,
    JOIN_LLAMA,
    JOIN_MEGATRON,
    LLAMA_FILES,
    MEGATRON_FOLDERS,
    NAMED_FILES,
    OFFSET_FILE,
    is_numbered_shard,
    names_a_rank,
    names_world_size,
    other_ranks,
    world_size_in,
)
from weightsmith.checkpoints.parts.neighbours import Neighbours
from weightsmith.checkpoints.parts.offsets import OFFSETS_KEY, regions_of
from weightsmith.checkpoints.parts.pieces import are_copies
from weightsmith.checkpoints.tree import children
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.tensor import Tensor

# The settings of Megatron and its descendants that split the weights. Data and context parallelism don't.
_PARALLEL_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "model_parallel_size",
)
# Megatron saves whole tensors in these, whatever its parallel sizes were.
_DISTRIBUTED_FORMATS = ("torch_dist", "torch_dcp", "fsdp_dtensor", "zarr")


def why_partial(checkpoint: Checkpoint, name: str, neighbours: Neighbours) -> str | None:
    """What the file `name` is a part of, and the remedy, to follow its path. None if it is whole."""
    top = children(checkpoint.tree)
    if "zero_pp_rank_" in name:
        # The search for the weights knows ZeRO's placeholders, whatever the file is called.
        return None
    folder = os.path.basename(os.path.abspath(neighbours.path))
    return (
        _megatron(top, folder, neighbours)
        or _deepspeed(top)
        or _xla(top)
        or _llama(top, name)
        or _named_part(top, name, neighbours)
        or _shard(top, name, neighbours)
        or _offset_file(checkpoint, name)
        or _rank_that_differs(checkpoint, name, neighbours)
        or _rank_folder_that_differs(checkpoint, name, folder, neighbours)
    )


def accounts_for_its_ranks(checkpoint: Checkpoint) -> bool:
    """Whether it is known to be joined, a part or the only rank, without a look at the files beside it."""
    if (
        checkpoint.container in ("ranks", "distributed")
        or checkpoint.part
        or names_world_size(checkpoint.path.name)
    ):
        return True
    top = children(checkpoint.tree)
    return bool(_megatron_settings(top)) or "mp_world_size" in top or "shard_metadata" in top


def _is_several(size: Any) -> bool:
    return type(size) is int and size > 1


def _megatron(top: Mapping[str, Any], folder: str, neighbours: Neighbours) -> str | None:
    settings = _megatron_settings(top)
    in_rank_folder = MEGATRON_FOLDERS.pattern.fullmatch(folder) is not None
    if settings.get("ckpt_format") in _DISTRIBUTED_FORMATS and not in_rank_folder:
        return None
    if sizes := [f"{key}={settings[key]}" for key in _PARALLEL_SIZES if _is_several(settings.get(key))]:
        return f"is one of the ranks of {MEGATRON_FOLDERS.what} ({', '.join(sizes)}). {JOIN_MEGATRON}"
    if in_rank_folder and not settings and MEGATRON_FOLDERS.is_part(folder, neighbours.list_names("..")):
        return f"is one of the ranks of {MEGATRON_FOLDERS.what}. {JOIN_MEGATRON}"
    return None


def _megatron_settings(top: Mapping[str, Any]) -> Mapping[str, Any]:
    """Megatron's arguments, or NeMo's configuration. Empty if they have no parallel sizes."""
    hyper_parameters = _settings_in(top.get("hyper_parameters"))
    for settings in (children(top.get("args")), _settings_in(hyper_parameters.get("cfg")), hyper_parameters):
        if any(type(settings.get(key)) is int for key in _PARALLEL_SIZES):
            return settings
    return {}


def _settings_in(node: Any) -> Mapping[str, Any]:
    """The entries of a dict, or of OmegaConf's, which wraps each value in a node."""
    entries = children(node)
    if "_content" not in entries:
        return entries
    return {key: children(value).get("_val", value) for key, value in children(entries["_content"]).items()}


def _deepspeed(top: Mapping[str, Any]) -> str | None:
    if "mp_world_size" not in top or "module" not in top:
        return None
    if top["module"] is None:
        what = "a DeepSpeed pipeline, whose weights are in a file for each layer"
    elif _is_several(top["mp_world_size"]):
        what = f"{DEEPSPEED_FILES.what} (mp_world_size={top['mp_world_size']})"
    elif top.get("num_experts"):
        what = "a DeepSpeed mixture of experts, whose experts are in files of their own"
    else:
        return None
    return f"is one of the files of {what}. {JOIN_DEEPSPEED}"


def _xla(top: Mapping[str, Any]) -> str | None:
    if not _is_several(children(top.get("shard_metadata")).get("world_size")):
        return None
    return (
        "is one of the ranks of a checkpoint of torch_xla's FSDP. "
        "Join them with torch_xla's consolidate_sharded_model_checkpoints."
    )


def _llama(top: Mapping[str, Any], name: str) -> str | None:
    """The first rank's file may be here alone. Its queries are then a whole fraction of the model's width."""
    queries = top.get("layers.0.attention.wq.weight")
    if not (LLAMA_FILES.pattern.fullmatch(name) and isinstance(queries, Tensor) and len(queries.shape) == 2):
        return None
    rows, width = queries.shape
    if 0 < rows < width and width % rows == 0:
        return f"is one of the {width // rows} ranks of {LLAMA_FILES.what}. {JOIN_LLAMA}"
    return None


def _named_part(top: Mapping[str, Any], name: str, neighbours: Neighbours) -> str | None:
    for named in NAMED_FILES:
        if named is DEEPSPEED_FILES and "mp_world_size" in top:
            continue
        if named.pattern.fullmatch(name) and named.is_part(name, neighbours.names):
            return f"is one of the files of {named.what}. {named.remedy}"
    return None


def _shard(top: Mapping[str, Any], name: str, neighbours: Neighbours) -> str | None:
    if is_numbered_shard(name) and not OFFSET_FILE.fullmatch(name):
        return "is one shard of several. Give the path of their *.index.json, or of the folder with them all."
    for index in sorted(filter(is_index, neighbours.names)):
        shards = _shards_of(index, neighbours)
        if name in shards.values() and not shards.keys() <= top.keys():
            return f"is one of the shards that {index} lists. Give the path of that file, or of its folder."
    return None


def _shards_of(index: str, neighbours: Neighbours) -> dict[str, str]:
    """Empty for an index that can't be read, which may well be another checkpoint's."""
    try:
        file = neighbours.file(index)
        return listed_shards(file.path, file.size, lambda: file.read_bytes(0, file.size))
    except (Malformed, WeightsmithError, OSError):
        return {}


def _offset_file(checkpoint: Checkpoint, name: str) -> str | None:
    """The first rank's file looks the same whether or not there were others."""
    if OFFSETS_KEY not in checkpoint.metadata:
        return None
    if not (OFFSET_FILE.fullmatch(name) or any(any(r.corner) for r in regions_of(checkpoint).values())):
        return None
    return (
        "is one rank's file of a distributed checkpoint, and no other rank's is beside it. "
        "Give the path of the folder that has them all, under the names that torch gave them. "
        "If the run had only one rank, run torch's consolidate_safetensors_files on the folder."
    )


def _rank_that_differs(checkpoint: Checkpoint, name: str, neighbours: Neighbours) -> str | None:
    """Data-parallel ranks save the same weights. If the model is split, its first and last ranks differ."""
    if not names_a_rank(name):
        return None
    names = other_ranks(name, neighbours.names)
    remedy = (
        "Join the ranks with the tool of the code that saved them. "
        "If this file is a whole model, give it a name without a rank."
    )
    if len(names) < world_size_in(name):
        return f"is one of {world_size_in(name)} ranks' files, and some of the others are missing. {remedy}"
    for other in dict.fromkeys([names[0], names[-1]]):
        if other != name and not _has_same_weights(checkpoint, neighbours.open(other)):
            return f"is one rank's file. {other} has other weights, and neither says how they fit. {remedy}"
    return None


def _rank_folder_that_differs(
    checkpoint: Checkpoint, name: str, folder: str, neighbours: Neighbours
) -> str | None:
    """As `_rank_that_differs`, where each rank has a folder of its own."""
    if not names_a_rank(folder):
        return None
    folders = other_ranks(folder, neighbours.list_names(".."))
    for other in dict.fromkeys([folders[0], folders[-1]]):
        try:
            theirs = neighbours.open(f"../{other}/{name}") if other != folder else None
        except WeightsmithError:
            # Only the first rank may have saved such a file.
            continue
        if theirs and not _has_same_weights(checkpoint, theirs):
            return (
                f"is one rank's file. The one in {other} has other weights, and neither says how they fit. "
                "Join the ranks with the tool of the code that saved them. If this file is a whole model, "
                "give its folder a name without a rank."
            )
    return None


def _has_same_weights(checkpoint: Checkpoint, other: Checkpoint) -> bool:
    """A place that only one of them has, such as the first rank's EMA, doesn't count."""
    others = {candidate.place: candidate.tensors for candidate in candidates(other)}
    pairs = [(mine.tensors, others[mine.place]) for mine in candidates(checkpoint) if mine.place in others]
    if not pairs:
        return not others
    for mine, theirs in pairs:
        if mine.keys() != theirs.keys():
            return False
        readable = [key for key in mine if isinstance(mine[key], Tensor) and isinstance(theirs[key], Tensor)]
        if not all(are_copies(key, mine[key], theirs[key]) for key in readable):
            return False
    return True

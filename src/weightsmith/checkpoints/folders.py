"""Which files of a folder are the checkpoint, by the names that torch and Hugging Face's libraries use.

It also finds the files that an earlier save of the same weights, with or without shards, may have left.
"""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.limits import Malformed, PastLimit, parse_json
from weightsmith.errors import WeightsmithError, listing

INDEX_SUFFIX = ".index.json"
CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# The names of transformers and diffusers, the preferred first. In one folder they hold the same weights.
_CUSTOMARY_NAMES = [
    name + index
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
    )
    for index in ("", INDEX_SUFFIX)
]
# What transformers' Trainer saves beside the weights.
_TRAINING_STATE = re.compile(
    r"training_args\.bin|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth"
)
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.)")


def is_distributed_folder(folder: Path) -> bool:
    """Whether torch.distributed.checkpoint wrote this folder."""
    return any(folder.glob("*.distcp"))


def distributed_files(folder: Path) -> list[Path]:
    """The metadata files of a distributed checkpoint, then each rank's .distcp file."""
    metadata_files = [folder / name for name in metadata_names(folder, os.listdir(folder))]
    return metadata_files + sorted(folder.glob("*.distcp"))


def metadata_names(folder: Path, names: list[str]) -> list[str]:
    """The metadata files among the `names` in a distributed checkpoint's folder.

    There is one for all ranks, or one for each rank where they saved without collectives.
    """
    if ".metadata" in names:
        return [".metadata"]
    ranks = {name.split("_")[2] for name in names if re.fullmatch(r"__\d+_\d+\.distcp", name)}
    needed = [f"__{rank}.metadata" for rank in sorted(ranks, key=int)]
    missing = [name for name in needed if name not in names]
    if missing == needed:
        missing = [".metadata"]
    if missing:
        raise WeightsmithError(
            f"{folder} has .distcp files but no {listing(missing)}, which is written last: the save didn't "
            "finish, or the copy left hidden files out."
        )
    return sorted((name for name in names if re.fullmatch(r"__\d+\.metadata", name)), key=natural_order)


def is_training_state(name: str) -> bool:
    """Whether transformers' Trainer saves something other than weights under this file name."""
    return _TRAINING_STATE.fullmatch(name) is not None


def entry_file(folder: Path) -> Path:
    """The folder's one checkpoint, or the index of its shards."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    if customary := _customary_file(folder, names):
        return customary
    if "zero_to_fp32.py" in names or any("zero_pp_rank_" in name for name in names):
        raise WeightsmithError(
            f"{folder} is a DeepSpeed ZeRO checkpoint, whose weights are split over its ranks' files. "
            "Run DeepSpeed's zero_to_fp32.py on it, and use the file that it writes."
        )
    checkpoints = _checkpoint_names(folder, names)
    if not checkpoints:
        raise _no_checkpoint(folder, names)
    if set(checkpoints) <= set(ADAPTER_WEIGHTS):
        return folder / min(checkpoints, key=ADAPTER_WEIGHTS.index)
    if any("-of-0" in name and not name.endswith(".json") for name in checkpoints):
        raise WeightsmithError(f"{folder} holds shards without their *.index.json. Download that file too.")
    if len(checkpoints) > 1:
        raise WeightsmithError(
            f"{folder} holds several checkpoints: {listing(checkpoints)}. Give the path of one."
        )
    return folder / checkpoints[0]


def inner_checkpoints_hint(folder: Path) -> str:
    """Sentences that name the checkpoints in an output folder of transformers' Trainer; empty for others."""
    names = [path.name for path in folder.glob("checkpoint-*") if path.is_dir()]
    names.sort(key=natural_order, reverse=True)
    if not names:
        return ""
    best = ""
    with contextlib.suppress(OSError, Malformed):
        state = parse_json((folder / names[0] / "trainer_state.json").read_bytes(), "its text")
        name = PureWindowsPath(str(state.get("best_model_checkpoint"))).name
        if name in names:
            best = f" Its trainer_state.json calls {name} the best."
    return (
        f"Its checkpoints, the latest first, are {listing(names, 8)}.{best} "
        f"Give the path of one, such as {folder / names[0]}, or average some with source.average."
    )


def shard_names(index: Path) -> dict[str, str]:
    """The index's `weight_map`: the file that holds each tensor."""
    return listed_shards(index, index.stat().st_size, index.read_bytes)


def listed_shards(index: Path, size: int, read: Callable[[], bytes]) -> dict[str, str]:
    """As `shard_names`, for an index of `size` bytes whose text `read` returns."""
    if size > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes for an index of shards")
    text = read()
    parsed = parse_json(text, "its text")
    shards = parsed.get("weight_map")
    if not isinstance(shards, dict):
        raise WeightsmithError(
            f"{index} is JSON, but neither a checkpoint nor an index of shards: it has no weight_map. "
            f"It starts: {text[:80].decode(errors='replace')!r}"
        )
    if len(shards) > limits.TENSORS:
        raise PastLimit(limits.TENSORS, "tensors")
    if not all(isinstance(name, str) and name.isprintable() for name in shards.values()):
        raise Malformed("its weight_map holds something other than file names")
    for name in dict.fromkeys(shards.values()):
        if leaves_folder(name):
            raise WeightsmithError(f"{index} is refused: the shard {name!r} is not inside its folder")
    return shards


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A key for sorting names by the value of the numbers in them."""
    pieces: list[str | int] = list(re.split(r"([0-9]+)", name))
    # Every second piece is a number.
    pieces[1::2] = [int(digits) for digits in pieces[1::2]]
    return pieces, name


def leaves_folder(name: str) -> bool:
    """Whether a relative name could lead outside its folder on any system. Windows takes both slashes."""
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts or not path.parts


def own_shards(index: Path) -> list[Path]:
    """The files that an index lists, if they are named after it: no other index is likely to use those."""
    unsharded = _unsharded_name(index.name)
    if unsharded == index.name or not index.is_file():
        return []
    try:
        listed = set(shard_names(index).values())
    except (Malformed, WeightsmithError):
        return []
    # Without its one "-00001-of-00003", such a shard has the name of the unsharded file.
    shards = [
        index.with_name(name) for name in sorted(listed) if _SHARD_NUMBER.subn("", name) == (unsharded, 1)
    ]
    return [shard for shard in shards if shard.is_file()]


def spellings_of(path: Path) -> list[Path]:
    """The names of these weights as one file and as an index. Loaders differ in which they prefer."""
    unsharded = _unsharded_name(path.name)
    names = [unsharded, unsharded + INDEX_SUFFIX]
    if match := re.fullmatch(r"(.+)(\.[^.]+)(\.safetensors|\.bin)", unsharded):
        stem, variant, suffix = match.groups()
        names.append(f"{stem}{suffix}.index{variant}.json")
    return [path.with_name(name) for name in names]


def preferred_to(path: Path) -> list[Path]:
    """The files that transformers, diffusers and peft look for before they would open this one."""
    match = re.fullmatch(r"(pytorch_model|diffusion_pytorch_model|adapter_model)(\.[^.]+)?\.bin", path.name)
    if match is None:
        return []
    stem, variant = match.groups(default="")
    return spellings_of(path.with_name(f"{stem.removeprefix('pytorch_')}{variant}.safetensors"))


def _unsharded_name(name: str) -> str:
    """The name of the single file that an index stands for. Any other name is returned as it is.

    transformers names the index of model.fp16.safetensors model.safetensors.index.fp16.json.
    """
    return re.sub(r"(\.[^.]+)\.index(\.[^.]+)?\.json$", r"\2\1", name)


def _customary_file(folder: Path, names: list[str]) -> Path | None:
    for name in _CUSTOMARY_NAMES:
        if name in names and not (folder / name).is_dir():
            if name + INDEX_SUFFIX in names:
                raise WeightsmithError(
                    f"{folder} holds both {name} and {name}.index.json, and one may be left from an "
                    "earlier save. Give the path of the one to use."
                )
            return folder / name
    return None


def _checkpoint_names(folder: Path, names: list[str]) -> list[str]:
    """The indexes of shards among the names, or else the files that are named like checkpoints."""
    files = [name for name in names if not (folder / name).is_dir()]
    checkpoints = [name for name in files if name.endswith(INDEX_SUFFIX)]
    if not checkpoints:
        checkpoints = [name for name in files if name.endswith(CHECKPOINT_SUFFIXES)]
    if len(checkpoints) > 1 or inner_checkpoints_hint(folder):
        checkpoints = [name for name in checkpoints if not is_training_state(name)]
    return checkpoints


def _no_checkpoint(folder: Path, names: list[str]) -> WeightsmithError:
    if hint := inner_checkpoints_hint(folder):
        return WeightsmithError(f"{folder} is a training run's folder, without weights of its own. {hint}")
    contents = f"only {listing(names)}" if names else "it is empty"
    return WeightsmithError(
        f"{folder} is a folder without a checkpoint: {contents}. Give the path of the file."
    )

"""Which files of a folder are the checkpoint."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.json_text import parse_json
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.errors import WeightsmithError, listing

# As transformers, diffusers and peft name them. They hold the same weights where several stand together.
_CUSTOMARY = [
    name + index
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
    )
    for index in ("", ".index.json")
]
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# What transformers' Trainer saves beside the weights.
_TRAINING_STATE = re.compile(
    r"training_args\.bin|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth"
)
CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz")


def is_distributed_folder(folder: Path) -> bool:
    return any(folder.glob("*.distcp"))


def distributed_files(folder: Path) -> list[Path]:
    """The descriptions, then each rank's file."""
    described = description_names(folder, os.listdir(folder))
    return [*(folder / name for name in described), *sorted(folder.glob("*.distcp"))]


def description_names(folder: Path, names: list[str]) -> list[str]:
    """One for all ranks, or one for each where they saved without talking to each other."""
    if ".metadata" in names:
        return [".metadata"]
    ranks = sorted(
        {name.split("_")[2] for name in names if re.fullmatch(r"__\d+_\d+\.distcp", name)}, key=int
    )
    own = [f"__{rank}.metadata" for rank in ranks]
    missing = [name for name in own if name not in names]
    if len(missing) == len(own):
        missing = [".metadata"]
    if missing:
        raise WeightsmithError(
            f"{folder} has .distcp files but no {listing(missing)}, which is written last: the save didn't "
            "finish, or the copy left hidden files out."
        )
    return sorted(
        {*own, *(name for name in names if re.fullmatch(r"__\d+\.metadata", name))}, key=natural_order
    )


def is_training_state(name: str) -> bool:
    return _TRAINING_STATE.fullmatch(name) is not None


def entry_file(folder: Path) -> Path:
    """The folder's one checkpoint, or the index of its shards."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for name in _CUSTOMARY:
        if name in names and not (folder / name).is_dir():
            if f"{name}.index.json" in names:
                raise WeightsmithError(
                    f"{folder} holds both {name} and {name}.index.json, and one may be left from an "
                    "earlier save. Give the path of the one to use."
                )
            return folder / name
    if "zero_to_fp32.py" in names or any("zero_pp_rank_" in name for name in names):
        raise WeightsmithError(
            f"{folder} is a DeepSpeed ZeRO checkpoint, whose weights are split over its ranks' files. "
            "Run DeepSpeed's zero_to_fp32.py on it, and use the file that it writes."
        )
    files = [name for name in names if not (folder / name).is_dir()]
    found = [name for name in files if name.endswith(".index.json")]
    found = found or [name for name in files if name.endswith(CHECKPOINT_SUFFIXES)]
    if len(found) > 1 or inner_checkpoints_hint(folder):
        found = [name for name in found if not is_training_state(name)]
    if found and set(found) <= set(ADAPTER_WEIGHTS):
        return folder / max(found)
    if any("-of-0" in name and not name.endswith(".json") for name in found):
        raise WeightsmithError(f"{folder} holds shards without their *.index.json. Download that file too.")
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise WeightsmithError(f"{folder} holds several checkpoints: {listing(found)}. Give the path of one.")
    if hint := inner_checkpoints_hint(folder):
        raise WeightsmithError(f"{folder} is a training run's folder, without weights of its own. {hint}")
    holds = f"only {listing(names)}" if names else "it is empty"
    raise WeightsmithError(f"{folder} is a folder without a checkpoint: {holds}. Give the path of the file.")


def inner_checkpoints_hint(folder: Path) -> str:
    """Names the checkpoints in the output folder of transformers' Trainer; empty for another folder."""
    found = (each.name for each in folder.glob("checkpoint-*") if each.is_dir())
    names = sorted(found, key=natural_order, reverse=True)
    if not names:
        return ""
    best = ""
    with contextlib.suppress(OSError, Malformed):
        state = parse_json((folder / names[0] / "trainer_state.json").read_bytes(), "its text")
        if (name := PureWindowsPath(str(state.get("best_model_checkpoint"))).name) in names:
            best = f" Its trainer_state.json calls {name} the best."
    return (
        f"Its checkpoints, the latest first, are {listing(names, 8)}.{best} "
        f"Give the path of one, such as {folder / names[0]}, or average some with source.average."
    )


def shard_names(index: Path) -> dict[str, str]:
    """The index's `weight_map`: the file that holds each tensor."""
    return listed_shards(index, index.stat().st_size, index.read_bytes)


def listed_shards(index: Path, size: int, read: Callable[[], bytes]) -> dict[str, str]:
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
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def leaves_folder(name: str) -> bool:
    """On any system: Windows's rules take both kinds of slash."""
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts or not path.parts

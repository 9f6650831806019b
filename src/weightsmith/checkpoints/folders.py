"""Which files of a folder are the checkpoint, by the names that torch and Hugging Face's libraries use.

It also finds the files that an earlier save of the same weights, with or without shards, may have left.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.limits import Malformed, PastLimit, parse_json
from weightsmith.checkpoints.part_names import MEGATRON_FOLDERS, NAMED_FILES, OFFSET_FILE, is_numbered_shard
from weightsmith.errors import WeightsmithError, listing

INDEX_SUFFIX = ".index.json"
CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_INDEX = re.compile(r".+\.index(\.[^./]+)?\.json")
# The names of transformers and diffusers, the preferred first. In one folder they hold the same weights.
_CUSTOMARY_NAMES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
# What transformers' Trainer, accelerate and verl save beside the weights.
_TRAINING_STATE = re.compile(
    r"training_args\.bin|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth"
    r"|(optim|optimizer|extra_state)[-_](.*[-_])?rank[-_]?\d+\.(pt|pth|bin)"
)
# Not the hidden ._NAME.distcp that macOS puts beside each.
_RANK_FILES = "[!.]*.distcp"
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.)")


def is_distributed_folder(folder: Path) -> bool:
    """Whether torch.distributed.checkpoint wrote this folder."""
    return any(folder.glob(_RANK_FILES))


def distributed_files(folder: Path) -> list[Path]:
    """The metadata files of a distributed checkpoint, then each rank's .distcp file."""
    metadata_files = [folder / name for name in metadata_names(folder, os.listdir(folder))]
    return metadata_files + sorted(folder.glob(_RANK_FILES))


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
    """Whether a known trainer saves something other than weights under this file name."""
    return _TRAINING_STATE.fullmatch(name) is not None


def is_customary(name: str) -> bool:
    """Whether transformers or diffusers saves a model's weights, or their index, under this name."""
    return _customary(name) is not None


def variant_in(name: str) -> str | None:
    """The variant in a customary name of weights or of their index, if it has one."""
    found = _customary(name)
    return (found and found[0]) or None


def is_index(name: str) -> bool:
    """Whether this is the name of an index of shards, also of a variant's: *.index.fp16.json."""
    return _INDEX.fullmatch(name) is not None


def entry_names(folder: Path, group: Callable[[list[str]], dict[str, list[str]]]) -> list[str]:
    """The folder's one checkpoint: a file, an index of shards, or the files of several ranks.

    `group` puts the files of one save's ranks together, under the name of the first.
    """
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    files = [name for name in names if not (folder / name).is_dir()]
    files = without_alternatives(files)
    if plain := [name for name in files if _unsharded_name(name) in _CUSTOMARY_NAMES]:
        return [_only(folder, plain)]
    if "zero_to_fp32.py" in names or any("zero_pp_rank_" in name for name in names):
        raise WeightsmithError(
            f"{folder} is a DeepSpeed ZeRO checkpoint, whose weights are split over its ranks' files. "
            "Run DeepSpeed's zero_to_fp32.py on it, and use the file that it writes."
        )
    checkpoints = _checkpoint_names(folder, files)
    if checkpoints and set(checkpoints) <= set(ADAPTER_WEIGHTS):
        return [min(checkpoints, key=ADAPTER_WEIGHTS.index)]
    refuse_named_parts(folder, checkpoints or names)
    if not checkpoints:
        raise _no_checkpoint(folder, names)
    sets = group(checkpoints)
    lone = [name for name, members in sets.items() if len(members) == 1 and not OFFSET_FILE.fullmatch(name)]
    if shards := [name for name in lone if is_numbered_shard(name) and not is_index(name)]:
        raise WeightsmithError(
            f"{folder} holds shards without their *.index.json: {listing(shards, 2)}. Download that file too."
        )
    if len(sets) > 1:
        raise WeightsmithError(
            f"{folder} holds several checkpoints: {listing(sets, 12)}. Give the path of one."
        )
    [members] = sets.values()
    return members


def customary_entry(folder: Path, names: Iterable[str], variant: str | None) -> str | None:
    """The file or index that transformers or diffusers opens, if any. `names` are the folder's files.

    Without `variant`, a variant is taken only if there are no plain weights.
    """
    customary = {name: found[0] for name in sorted(names) if (found := _customary(name))}
    if variant:
        customary = {name: its_variant for name, its_variant in customary.items() if its_variant == variant}
    preferred = without_alternatives(customary)
    if not preferred:
        return None
    variants = sorted({customary[name] for name in preferred})
    if len(variants) > 1:
        raise WeightsmithError(
            f"{folder} holds the variants {listing(variants)}, and no plain weights. "
            "Choose one with source.variant."
        )
    return _only(folder, preferred)


def variant_entry(folder: Path, names: list[str], variant: str) -> str:
    """The file or index of a variant that the folder must have."""
    entry = customary_entry(folder, names, variant)
    if entry is None:
        raise no_such_variant(folder, variant, filter(is_customary, names))
    return entry


def no_such_variant(folder: Path, variant: str, present: Iterable[str]) -> WeightsmithError:
    return WeightsmithError(
        f"source.variant: {folder} has no weights of the variant '{variant}', such as "
        f"model.{variant}.safetensors. It has {listing(sorted(present)) or 'no file of such a name'}."
    )


def _only(folder: Path, names: list[str]) -> str:
    if len(names) > 1:
        raise WeightsmithError(
            f"{folder} holds both {names[0]} and {names[1]}, and one may be left from an "
            "earlier save. Remove that, or give the path of the one to use."
        )
    return names[0]


def without_alternatives(names: Iterable[str]) -> list[str]:
    """A folder's files, less those that transformers and diffusers would pass over for another among them.

    They take safetensors before .bin, and a variant such as model.fp16.safetensors only if asked to.
    """
    customary = {name: _customary(name) for name in names}
    best: dict[str, int] = {}
    for variant, position in filter(None, customary.values()):
        best[variant] = min(position, best.get(variant, position))
    if "" in best:
        best = {"": best[""]}
    return [name for name, found in customary.items() if found is None or found in best.items()]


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


def _customary(name: str) -> tuple[str, int] | None:
    """The variant, or "", and the place in the order of preference, for a customary file or its index."""
    match = re.fullmatch(r"([^.]+)(?:\.([^.]+))?(\.[^.]+)", _unsharded_name(name))
    if match is None or _SHARD_NUMBER.search(name) or match[1] + match[3] not in _CUSTOMARY_NAMES:
        return None
    return match[2] or "", _CUSTOMARY_NAMES.index(match[1] + match[3])


def _checkpoint_names(folder: Path, files: list[str]) -> list[str]:
    """The files that are indexes or are named like checkpoints, without those that an index may list."""
    checkpoints = [name for name in files if name.endswith(CHECKPOINT_SUFFIXES)]
    if indexes := list(filter(is_index, files)):
        # An index may call its shards anything, but not what another variant's file or shards are called.
        variants = {found[0] for found in map(_customary, indexes) if found}
        others = []
        for name in checkpoints:
            unsharded = _SHARD_NUMBER.sub("", name)
            found = _customary(unsharded)
            if found and (name == unsharded or (variants and found[0] not in variants)):
                others.append(name)
        checkpoints = indexes + others
    if len(checkpoints) > 1 or inner_checkpoints_hint(folder):
        checkpoints = [name for name in checkpoints if not is_training_state(name)]
    return checkpoints


def refuse_named_parts(folder: Path, names: list[str]) -> None:
    """Raise if these files or folders are the parts of a model that only another tool can join."""
    for named in (*NAMED_FILES, MEGATRON_FOLDERS):
        parts = list(filter(named.pattern.fullmatch, names))
        if parts and named.is_part(parts[0], parts):
            raise WeightsmithError(
                f"{folder} holds the parts of {named.what}: {listing(parts, 3)}. {named.remedy}"
            )


def _no_checkpoint(folder: Path, names: list[str]) -> WeightsmithError:
    if hint := inner_checkpoints_hint(folder):
        return WeightsmithError(f"{folder} is a training run's folder, without weights of its own. {hint}")
    contents = f"only {listing(names)}" if names else "it is empty"
    return WeightsmithError(
        f"{folder} is a folder without a checkpoint: {contents}. Give the path of the file."
    )

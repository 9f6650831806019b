"""What an earlier save, with or without shards, has left beside a new one."""

import re
from pathlib import Path

from weightsmith.checkpoints.folders import shard_names
from weightsmith.checkpoints.limits import Malformed
from weightsmith.errors import WeightsmithError

INDEX_SUFFIX = ".index.json"
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.)")


def own_shards(index: Path) -> list[Path]:
    """The files that an index lists, if they are named after it: no other index is likely to use those."""
    single = _single_name(index.name)
    if single == index.name or not index.is_file():
        return []
    try:
        listed = set(shard_names(index).values())
    except (Malformed, WeightsmithError):
        return []
    own = (name for name in sorted(listed) if _SHARD_NUMBER.subn("", name) == (single, 1))
    return [index.with_name(name) for name in own if index.with_name(name).is_file()]


def spellings_of(path: Path) -> list[Path]:
    """The names of these weights as one file and as an index. Loaders differ in which they prefer."""
    single = _single_name(path.name)
    names = [single, single + INDEX_SUFFIX]
    if found := re.fullmatch(r"(.+)(\.[^.]+)(\.safetensors|\.bin)", single):
        stem, variant, suffix = found.groups()
        names.append(f"{stem}{suffix}.index{variant}.json")
    return [path.with_name(name) for name in names]


def preferred_to(path: Path) -> list[Path]:
    """The files that transformers, diffusers and peft look for before they would open this one."""
    found = re.fullmatch(
        r"(?:pytorch_(model)|(diffusion_pytorch_model|adapter_model))(\.[^.]+)?\.bin", path.name
    )
    if found is None:
        return []
    return spellings_of(path.with_name(f"{found[1] or found[2]}{found[3] or ''}.safetensors"))


def _single_name(name: str) -> str:
    """transformers names the index of model.fp16.safetensors model.safetensors.index.fp16.json."""
    return re.sub(r"(\.[^.]+)\.index(\.[^.]+)?\.json$", r"\2\1", name)

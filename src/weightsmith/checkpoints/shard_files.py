"""What an earlier save, with or without shards, has left beside a new one."""

import re
from pathlib import Path

from weightsmith.checkpoints.folders import shard_names
from weightsmith.checkpoints.limits import Malformed
from weightsmith.errors import WeightsmithError

INDEX_SUFFIX = ".index.json"


def own_shards(index: Path) -> list[Path]:
    """The files that an index lists, if they are named after it: no other index is likely to use those."""
    if not (index.name.endswith(INDEX_SUFFIX) and index.is_file()):
        return []
    try:
        listed = set(shard_names(index).values())
    except (Malformed, WeightsmithError):
        return []
    stem = re.escape(index.name.removesuffix(INDEX_SUFFIX).removesuffix(".safetensors"))
    own = (name for name in sorted(listed) if re.fullmatch(rf"{stem}-\d+-of-\d+\.safetensors", name))
    return [index.with_name(name) for name in own if index.with_name(name).is_file()]


def twin_of(path: Path) -> Path:
    """A single file's index, or an index's single file. Loaders differ in which of the two they prefer."""
    single = path.name.removesuffix(INDEX_SUFFIX)
    return path.with_name(single + INDEX_SUFFIX if single == path.name else single)


def preferred_to(path: Path) -> list[Path]:
    """The files that transformers, diffusers and peft look for before they would open this one."""
    found = re.fullmatch(
        r"(?:pytorch_(model)|(diffusion_pytorch_model|adapter_model))(\.[^.]+)?\.bin", path.name
    )
    if found is None:
        return []
    single = path.with_name(f"{found[1] or found[2]}{found[3] or ''}.safetensors")
    return [single, twin_of(single)]

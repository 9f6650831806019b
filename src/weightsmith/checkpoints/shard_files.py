"""What an earlier save, with or without shards, has left beside a new one."""

import os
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


def rival_notes(path: Path) -> list[str]:
    """A loader that is given the folder takes a single file or its index, whichever it looks for first."""
    single = path.name.removesuffix(INDEX_SUFFIX)
    rival = path.with_name(single + INDEX_SUFFIX if single == path.name else single)
    if not os.path.isfile(rival):
        return []
    return [f"{rival} is still there, and a loader that is given the folder may take it instead. Remove it."]

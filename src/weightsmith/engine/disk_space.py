"""Refusing a job at once if its artifact can't fit on the disk."""

import os
import shutil
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.formats.sizes import least_size
from weightsmith.pipeline.artifact import Artifact
from weightsmith.text import format_size

# With this many times the source's size free, the tensors are not looked at. A cast adds no more.
_PLENTY = 8


def require_space(artifact: Artifact, source_size: int | None, staging: Path, remedy: str) -> None:
    """Raise if the artifact is sure not to fit in `staging`. `remedy` says how to find more space."""
    free = _free_space(staging)
    if free is None or source_size is None or free > _PLENTY * source_size:
        return
    needed = least_size(artifact.format, artifact.materials)
    if needed > free:
        raise WeightsmithError(
            f"it takes at least {format_size(needed)}, and its disk has {format_size(free)} free. "
            f"{remedy}, or choose a smaller type with dtype or quantize."
        )


def _free_space(folder: Path) -> int | None:
    """The bytes that this user can still write there. None if the file system doesn't say."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    if not usage.total:
        return None
    if os.name == "posix" and os.geteuid() == 0:
        # root may also use the reserved blocks.
        return usage.total - usage.used
    return usage.free

"""Finding the format whose viewer takes a file, or a pair of files.

Plugins can be slow to import, so their formats are asked only about files that aren't checkpoints.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import viewer_of


def format_among(names: Iterable[str], path: Path, other: Path | None = None) -> str | None:
    # Opening a pipe would wait for ever.
    if all(each.is_file() or each.is_dir() for each in (path, other or path)):
        for name in names:
            viewer = viewer_of(name)
            # If no viewer knows the file, the checkpoint reader will say what is wrong with it.
            with contextlib.suppress(WeightsmithError, OSError):
                if viewer.compares(path, other) if other else viewer.recognizes(path):
                    return name
    return None

"""Finding the format whose viewer takes a file, or a pair of files."""

import contextlib
from pathlib import Path

from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import format_names, viewer_of


def format_at(path: Path, other: Path | None = None) -> str | None:
    """None for anything else, which may be a checkpoint. Its reader then says what is wrong with it."""
    # Opening a pipe would wait for ever.
    if all(each.is_file() or each.is_dir() for each in (path, other or path)):
        for name in format_names():
            viewer = viewer_of(name)
            with contextlib.suppress(WeightsmithError, OSError):
                if viewer.compares(path, other) if other else viewer.recognizes(path):
                    return name
    return None


def other_than_checkpoint(path: Path) -> str | None:
    """What a file is, if a viewer knows it and it can't be read as a checkpoint too."""
    if name := format_at(path):
        try:
            open_checkpoint(path)
        except WeightsmithError:
            return viewer_of(name).title
    return None

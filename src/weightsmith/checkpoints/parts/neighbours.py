"""The files beside a checkpoint, in a folder on disk or in an archive."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from weightsmith.checkpoints.blobs import SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint


@dataclass(frozen=True)
class Neighbours:
    """One folder. Nothing is listed or opened until it is asked for."""

    path: Path
    # Lists "." or "..".
    list_names: Callable[[str], list[str]]
    file: Callable[[str], SourceFile]
    # Opens one file by itself.
    open: Callable[[str], Checkpoint]

    @cached_property
    def names(self) -> list[str]:
        return self.list_names(".")

"""A checked result, as records and the cache keep it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from weightsmith.formats.parts import Part
from weightsmith.progress import counted_map
from weightsmith.tracking.facts import Facts

R = TypeVar("R")


class OutputFile(msgspec.Struct, frozen=True):
    """One of an artifact's files."""

    # Relative to artifacts/RECIPE/.
    path: str
    size: int
    blake3: str
    executable: bool = False


def for_each_file(work: Callable[[OutputFile], R], files: Sequence[OutputFile]) -> list[R]:
    """The result of `work` for one file after another, with progress by their sizes."""
    return counted_map(work, files, [file.size for file in files], threads=1)


class Entry(msgspec.Struct, frozen=True):
    """One result. It names no recipe, artifact or folder, so any project with the same facts can use it."""

    # What decides the bytes: known before the job runs, and found by watching it run.
    build: Facts
    build_found: Facts
    # What only the checks add.
    check: Facts
    check_found: Facts
    files: list[OutputFile]
    # What the format has said about the files, and the checks' results. Both go into the manifest.
    details: dict[str, Any]
    checks: dict[str, Any]
    # The names of the tensors and other entries that were left out.
    dropped: dict[str, list[str]]
    # The digest of the tensors that were used, if any were.
    tensors: str | None
    # A few words for the build's line.
    summary: str
    # For a model with components: what a later build needs to keep some of the files.
    parts: dict[str, Part] = {}

    @property
    def found(self) -> Facts:
        """All that the job was seen to use, in writing and in checking."""
        return self.build_found | self.check_found

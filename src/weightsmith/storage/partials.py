"""A download that has not finished, and the means to go on with it."""

import contextlib
import time
from pathlib import Path
from typing import IO

from weightsmith.errors import WeightsmithError
from weightsmith.storage.atomic import write_atomically
from weightsmith.storage.digests import digest_json
from weightsmith.storage.ownership import discard, scratch_in
from weightsmith.storage.receipts import FILES

PARTIAL = "partial"
_TAGS = "tags"
_KEPT_SECONDS = 7 * 24 * 3600


class InterruptedDownloadError(WeightsmithError):
    """A later try may get further, so what has arrived is kept."""


class PartialFile:
    """The start of a remote file. Its tag, such as an ETag, says of which content it is the start."""

    def __init__(self, scratch: Path, name: str) -> None:
        self.path, self.scratch = scratch / FILES / name, scratch
        self._tag_file = scratch / _TAGS / digest_json(name)[:32]
        self.path.parent.mkdir(parents=True, exist_ok=True)

    @property
    def tag(self) -> str | None:
        return self._tag_file.read_text("ascii", "replace") if self._tag_file.exists() else None

    @property
    def size(self) -> int:
        """How many bytes another try can build on."""
        return self.path.stat().st_size if self.tag and self.path.exists() else 0

    def start(self, tag: str | None) -> None:
        """Begin anew. Without a tag, the next try must do so too."""
        # Remove the old bytes first, so that a crash never leaves them under the new version's tag.
        discard(self.path)
        discard(self._tag_file)
        if tag:
            write_atomically(self._tag_file, tag.encode("ascii", "replace"), self.scratch)

    def open_at(self, offset: int) -> IO[bytes]:
        file = self.path.open("ab")
        file.truncate(offset)
        file.seek(offset)
        return file


def can_resume(scratch: Path) -> bool:
    return any((scratch / _TAGS).glob("*"))


def clear_old_partials(downloads: Path) -> None:
    """Remove the unfinished downloads that nobody has come back to."""
    for scratch in (downloads / PARTIAL).glob("*"):
        # Another thread may be finishing it.
        with contextlib.suppress(OSError):
            touched = max(path.stat().st_mtime for path in (scratch, *scratch.rglob("*")))
            if time.time() - touched > _KEPT_SECONDS:
                discard(scratch)


def clear_partial_downloads(downloads: Path) -> None:
    """After a crash, while nothing downloads: remove all that the next try could not use."""
    clear_old_partials(downloads)
    for scratch in (downloads / PARTIAL).glob("*"):
        for path in scratch_in(scratch) if can_resume(scratch) else [scratch]:
            discard(path)

"""The state of downloads on disk, below the downloads folder.

KEY/files/            a finished download
KEY/receipt-1.json    its receipt, which proves the files unchanged since they arrived
partial/KEY/files/    a download that has not finished
partial/KEY/tags/     for each of its files, which content it is the start of, so that it can be resumed
"""

import contextlib
import time
from pathlib import Path
from typing import IO

import msgspec

from weightsmith.errors import WeightsmithError
from weightsmith.storage.atomic import write_atomically
from weightsmith.storage.digests import digest_json, sha256_file
from weightsmith.storage.ownership import discard, scratch_in
from weightsmith.storage.stamps import Stamp, stable_stamp, stamp

FILES = "files"
# The number is the version. A download with another receipt is fetched again.
RECEIPT = "receipt-1.json"
PARTIAL = "partial"
_TAGS = "tags"
_PARTIAL_KEPT_SECONDS = 7 * 24 * 3600


class InterruptedDownloadError(WeightsmithError):
    """A later try may get further, so what has arrived is kept."""


class Receipt(msgspec.Struct):
    """What a finished download holds. Its files were read to their ends, or match a pin."""

    # The origin's version, such as the Hub's commit.
    version: str | None
    # The file to open; empty for the folder.
    entry: str
    sha256: dict[str, str]
    stamps: dict[str, Stamp] = {}
    # What the server said of each file's content, such as its ETag, by its name there. Empty if nothing.
    tags: dict[str, str] = {}


class PartialFile:
    """The start of a remote file. Its tag, such as an ETag, says of which content it is the start."""

    def __init__(self, scratch: Path, name: str) -> None:
        self.scratch = scratch
        self.path = scratch / FILES / name
        self._tag_file = scratch / _TAGS / digest_json(name)[:32]
        self.path.parent.mkdir(parents=True, exist_ok=True)

    @property
    def tag(self) -> str | None:
        """None if the download has not begun, or can't be resumed."""
        if not self._tag_file.exists():
            return None
        return self._tag_file.read_text("ascii", "replace")

    @property
    def size(self) -> int:
        """How many bytes another try can build on."""
        if self.tag and self.path.exists():
            return self.path.stat().st_size
        return 0

    def start(self, tag: str | None) -> None:
        """Begin anew. Without a tag, the next try must do so too."""
        # Remove the old bytes first, so that a crash never leaves them under the new version's tag.
        discard(self.path)
        discard(self._tag_file)
        if tag:
            write_atomically(self._tag_file, tag.encode("ascii", "replace"), self.scratch)

    def open_at(self, offset: int) -> IO[bytes]:
        """Open the file for writing from `offset` on, dropping whatever follows."""
        file = self.path.open("ab")
        file.truncate(offset)
        file.seek(offset)
        return file


def valid_receipt(folder: Path) -> Receipt | None:
    """The download's receipt, if all its files are as they arrived. Only those that were touched are read."""
    try:
        receipt = msgspec.json.decode((folder / RECEIPT).read_bytes(), type=Receipt)
        stamps = {name: stable_stamp(folder / FILES / name) for name in receipt.sha256}
        for name, digest in receipt.sha256.items():
            is_untouched = stamps[name] is not None and stamps[name] == receipt.stamps.get(name)
            if not is_untouched and sha256_file(folder / FILES / name) != digest:
                return None
    except (OSError, ValueError, msgspec.MsgspecError):
        return None
    if stamps != receipt.stamps:
        # So that they are read only once, as after the Hub's cache has given up its link to them.
        receipt.stamps = stamps
        with contextlib.suppress(OSError):
            write_atomically(folder / RECEIPT, msgspec.json.encode(receipt))
    return receipt


def write_receipt(folder: Path, receipt: Receipt, scratch: Path) -> None:
    """Stamp the files in `folder`, and save their receipt beside them."""
    receipt.stamps = {name: stamp(folder / FILES / name) for name in receipt.sha256}
    write_atomically(folder / RECEIPT, msgspec.json.encode(receipt), scratch)


def can_resume(scratch: Path) -> bool:
    """Whether an unfinished download has a file that another try could continue."""
    return any((scratch / _TAGS).glob("*"))


def clear_old_partials(downloads: Path) -> None:
    """Remove the unfinished downloads that nobody has come back to."""
    for scratch in (downloads / PARTIAL).glob("*"):
        # Another thread may be finishing it.
        with contextlib.suppress(OSError):
            touched = max(path.stat().st_mtime for path in (scratch, *scratch.rglob("*")))
            if time.time() - touched > _PARTIAL_KEPT_SECONDS:
                discard(scratch)


def clear_partial_downloads(downloads: Path) -> None:
    """After a crash, while nothing downloads: remove all that the next try could not use."""
    clear_old_partials(downloads)
    for scratch in (downloads / PARTIAL).glob("*"):
        if can_resume(scratch):
            for path in scratch_in(scratch):
                discard(path)
        else:
            discard(scratch)

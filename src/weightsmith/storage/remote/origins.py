"""The interface of the servers that downloads come from, and its implementation for fsspec's URLs."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from weightsmith.errors import WeightsmithError
from weightsmith.storage.digests import digest_json
from weightsmith.storage.remote.filesystems import open_filesystem
from weightsmith.storage.remote.receipts import PartialFile, Receipt
from weightsmith.storage.remote.retries import ChangedError
from weightsmith.storage.side_files import PIPELINE_INDEX
from weightsmith.storage.urls import public_url

# Told the share of a file that has arrived.
OnProgress = Callable[[float], None]

# Among the tags, this stands for the names in a folder.
_LISTING = "/"
# sentence-transformers lists its layers in this file, and keeps their weights in subfolders.
_SENTENCE_MODULES = "modules.json"
_PART_SIZE = 8 << 20
_PARTS_AT_ONCE = 8
# What fsspec's file systems call the details that change with a file's content.
_TAG_KEYS = (
    "etag",
    "generation",
    "versionid",
    "lastmodified",
    "last_modified",
    "updated",
    "mtime",
    "created",
)


class Origin(Protocol):
    """Where a download comes from: one file with its neighbours, or a folder."""

    # Equal versions have equal content. None if the origin can't promise that.
    version: str | None
    # Whether a copy on this machine stood in for the network.
    used_copy: bool
    # For the receipt: what the server has said of the content of each file that was fetched.
    tags: dict[str, str]

    def look_up(self) -> str | list[str]:
        """The file's name, or the names of the folder's files. Call it first."""

    def get(self, name: str, target: PartialFile, on_progress: OnProgress) -> None:
        """Download a file, or the rest of it. `name` is relative to the folder, or to the file's folder."""

    def has_changed(self, name: str) -> bool:
        """Whether the file that `get` brought is known to have been replaced since."""

    def differs(self, receipt: Receipt) -> bool | None:
        """Whether the server now has other content than an earlier download. None if it doesn't say."""


class FsspecOrigin:
    """An `Origin` for any file system of fsspec, such as S3."""

    version: str | None = None
    used_copy = False

    def __init__(self, url: str) -> None:
        self._url = url
        self._system, self._path = open_filesystem(url)
        # The name of the file that the URL names; None for a folder.
        self._file: str | None = None
        self.tags: dict[str, str] = {}

    def look_up(self) -> str | list[str]:
        if self._system.info(self._path)["type"] == "directory":
            entries = self._system.ls(self._path, detail=True)
            names = [entry["name"].rpartition("/")[2] for entry in entries if entry["type"] != "directory"]
            if PIPELINE_INDEX in names or _SENTENCE_MODULES in names:
                # Only then, since the subfolders of any other folder may hold countless files.
                names += self._names_below(entries)
            self.tags[_LISTING] = digest_json(sorted(names))
            return names
        self._file = self._path.partition("?")[0].rpartition("/")[2]
        return self._file

    def get(self, name: str, target: PartialFile, on_progress: OnProgress) -> None:
        path = self._path_of(name)
        details = self._system.info(path)
        size = details["size"]
        tag = _tag(details)
        self.tags[name] = tag or ""
        if tag is None or tag != target.tag:
            target.start(tag)
        try:
            with target.open_at(target.size) as file:
                for part in self._parts(path, file.tell(), size):
                    file.write(part)
                    on_progress(share_done(file.tell(), size))
        except Exception:
            # A file that has shrunk gets a refusal of the range, which would look like a lasting fault.
            if self.has_changed(name):
                raise ChangedError from None
            raise

    def has_changed(self, name: str) -> bool:
        return self._tag_of(name) != self.tags[name]

    def differs(self, receipt: Receipt) -> bool | None:
        self.look_up()
        if self.tags.get(_LISTING) != receipt.tags.get(_LISTING):
            return True
        if not (receipt.tags and all(receipt.tags.values())):
            return None
        return any(self._tag_of(name) != tag for name, tag in receipt.tags.items() if name != _LISTING)

    def _names_below(self, entries: list[dict[str, Any]]) -> Iterator[str]:
        for folder in (entry["name"].rstrip("/") for entry in entries if entry["type"] == "directory"):
            for entry in self._system.ls(folder, detail=True):
                if entry["type"] != "directory":
                    yield "/".join(entry["name"].split("/")[-2:])

    def _tag_of(self, name: str) -> str:
        return _tag(self._system.info(self._path_of(name))) or ""

    def _parts(self, path: str, offset: int, size: int | None) -> Iterator[bytes]:
        """The file's content from `offset` on, in order."""
        if not (self._system.async_impl and size):
            with self._system.open(path, "rb") as file:
                if offset:
                    file.seek(offset)
                yield from iter(lambda: file.read(_PART_SIZE), b"")
            return

        def read(start: int) -> Any:
            return self._system.cat_file(path, start=start, end=min(start + _PART_SIZE, size))

        # An object store is slow on one connection. Parts are written in order, so that it can be resumed.
        starts = range(offset, size, _PART_SIZE)
        with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            for first in range(0, len(starts), _PARTS_AT_ONCE):
                yield from pool.map(read, starts[first : first + _PARTS_AT_ONCE])

    def _path_of(self, name: str) -> str:
        if self._file is None:
            return f"{self._path.rstrip('/')}/{name}"
        if name == self._file:
            return self._path
        if "?versionId=" in self._path:
            raise WeightsmithError(
                f"{public_url(self._url)} is one version of an index, and that does not say which versions "
                "of its shards belong to it. Leave versionId out, and pin them all with source.sha256."
            )
        return f"{self._path.rpartition('/')[0]}/{name}"


def share_done(received: int, size: int | None) -> float:
    """The argument for an `OnProgress`. It stays 0 if the size is not known."""
    if not size:
        return 0
    return min(received / size, 1.0)


def _tag(details: dict[str, Any]) -> str | None:
    """A digest of the details that change with a file's content. None if the file system gives none."""
    values = [str(details[key]) for key in sorted(details) if key.lower() in _TAG_KEYS and details[key]]
    if not values:
        return None
    return digest_json([details["size"], *values])

"""Where a download comes from: one file with its neighbours, or a folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote, unquote

from weightsmith.errors import WeightsmithError
from weightsmith.storage.filesystems import open_filesystem
from weightsmith.storage.urls import HTTP_SCHEMES, public_url, scheme_of

# Told the share of a file that has arrived, if its size is known.
OnProgress = Callable[[float | None], None]


class Origin(Protocol):
    # Equal versions have equal content. None if the origin can't promise that.
    version: str | None
    # Whether a copy on this machine stood in for the network.
    used_copy: bool

    def look(self) -> str | list[str]:
        """The file's name, or the names of the folder's files. Call it first."""

    def get(self, name: str, target: Path, on_progress: OnProgress) -> None:
        """Download a file of that folder, or of the folder that the file is in."""


class FsspecOrigin:
    version: str | None = None
    used_copy = False

    def __init__(self, url: str) -> None:
        self._url = url
        self._is_http = scheme_of(url) in HTTP_SCHEMES
        self._system, self._path = open_filesystem(url)
        self._file: str | None = None

    def look(self) -> str | list[str]:
        if not self._is_http and self._system.info(self._path)["type"] == "directory":
            found = self._system.ls(self._path, detail=True)
            return [each["name"].rpartition("/")[2] for each in found if each["type"] != "directory"]
        name = self._path.partition("?")[0].rpartition("/")[2]
        if not name and "?" not in self._path:
            raise WeightsmithError(
                f"{public_url(self._url)} is a folder, and HTTP can't list one. "
                "Name the checkpoint, or the index of its shards."
            )
        self._file = unquote(name) if self._is_http else name
        return self._file

    def get(self, name: str, target: Path, on_progress: OnProgress) -> None:
        from fsspec.callbacks import Callback

        def report(size: int | None, value: int, **_: Any) -> None:
            on_progress(min(value / size, 1.0) if size else None)

        self._system.get_file(self._path_of(name), str(target), callback=Callback(hooks={"report": report}))

    def _path_of(self, name: str) -> str:
        if self._file is None:
            return f"{self._path.rstrip('/')}/{name}"
        if name == self._file:
            return self._path
        if not self._is_http:
            return f"{self._path.rpartition('/')[0]}/{name}"
        # A token in the query usually opens the whole folder.
        path, mark, query = self._path.partition("?")
        return f"{path.rpartition('/')[0]}/{quote(name)}{mark}{query}"

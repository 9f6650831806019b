"""A store at an fsspec URL."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from weightsmith.errors import WeightsmithError
from weightsmith.schema.source import is_url
from weightsmith.storage.filesystems import open_filesystem
from weightsmith.storage.retries import with_retries
from weightsmith.storage.store import FolderStore, Store
from weightsmith.storage.transfers import describe_failure, is_disk_error
from weightsmith.storage.urls import HTTP_SCHEMES, S3_SCHEMES, scheme_of

T = TypeVar("T")

FIRST_ANSWER_SECONDS = 8.0
# A cache only saves time, so it gets less patience than a source.
_RETRY_SECONDS = (0.3,)
_LONGEST_WAIT_SECONDS = 5
# Here an object appears only when its upload is complete, and renaming would copy it.
_OBJECT_STORES = (*S3_SCHEMES, "gs", "gcs", "az", "abfs", "abfss")


def open_shared_store(location: str, root: Path) -> Store:
    """The store that `project.cache.remote` names."""
    if is_url(location) and scheme_of(location) != "file":
        return RemoteStore(location)
    return FolderStore(shared_folder(location, root), writer="")


def shared_folder(location: str, root: Path) -> Path:
    if is_url(location):
        from urllib.request import url2pathname

        location = url2pathname(location.partition("://")[2])
    return root / os.path.expanduser(location)


class RemoteStore:
    """Making one asks the server for a sign of life, and raises OSError if none comes soon."""

    def __init__(self, url: str) -> None:
        self._url, self._scheme = url, scheme_of(url)
        # Importing a client takes seconds on a busy machine, which is not the server's fault.
        with contextlib.suppress(Exception):
            import fsspec

            fsspec.get_filesystem_class(self._scheme)
        # In a thread, because no library's timeouts cover everything: name lookups, credentials, retries.
        answer: Future[None] = Future()
        Thread(target=self._connect, args=(answer,), daemon=True).start()
        try:
            answer.result(FIRST_ANSWER_SECONDS)
        except TimeoutError:
            raise OSError("the server does not answer in time") from None

    def has(self, name: str) -> bool:
        return self._info(name) is not None

    def size(self, name: str) -> int | None:
        info = self._info(name)
        return info["size"] if info and info["type"] == "file" else None

    def names_in(self, folder: str) -> list[str]:
        try:
            found = self._call(lambda: self._system.ls(self._path(f"{folder}/"), detail=False))
        except FileNotFoundError:
            return []
        return sorted({name for path in found if (name := path.rpartition("/")[2])})

    def read(self, name: str) -> bytes:
        return self._call(lambda: bytes(self._system.cat_file(self._path(name))))

    def write(self, name: str, data: bytes) -> None:
        self._put(name, lambda path: self._system.pipe_file(path, data))

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._call(lambda: self._system.get_file(self._path(name), str(target)))

    def upload(self, name: str, source: Path) -> None:
        self._put(name, lambda path: self._system.put_file(str(source), path))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(lambda: self._system.rm_file(self._path(name)))

    def _connect(self, answer: "Future[None]") -> None:
        try:
            self._system, self._top = self._call(lambda: open_filesystem(self._url))
            self.has("v1")
            answer.set_result(None)
        except FileNotFoundError as error:
            # Callers would take a FileNotFoundError for one missing file, not for a failed store.
            answer.set_exception(OSError(str(error)))
        except Exception as error:
            answer.set_exception(error)

    def _path(self, name: str) -> str:
        top, mark, query = self._top.partition("?")
        return f"{top.rstrip('/')}/{name}{mark}{query}"

    def _info(self, name: str) -> dict[str, Any] | None:
        def ask() -> dict[str, Any]:
            try:
                return dict(self._system.info(self._path(name)))
            except FileNotFoundError as error:
                # fsspec's HTTP client reports every failure so, with the true one as its cause.
                cause = error.__cause__
                if self._scheme in HTTP_SCHEMES and cause and getattr(cause, "status", None) != 404:
                    raise cause from None
                raise

        try:
            return self._call(ask)
        except FileNotFoundError:
            return None

    def _put(self, name: str, send: Callable[[str], None]) -> None:
        if self._scheme in HTTP_SCHEMES:
            raise OSError("HTTP is only for reading")
        if self._scheme in _OBJECT_STORES:
            self._call(lambda: send(self._path(name)))
            return
        path, temporary = self._path(name), self._path(f"tmp/{os.urandom(8).hex()}")
        for folder in (path, temporary):
            self._call(self._system.makedirs, folder.rpartition("/")[0], True)
        try:
            self._call(send, temporary)
            self._call(self._system.mv, temporary, path)
        except OSError:
            with contextlib.suppress(Exception):
                self._system.rm_file(temporary)
            raise

    def _call(self, step: Callable[..., T], *arguments: Any) -> T:
        """Try twice. Whatever a library raises comes out as an OSError without secrets."""
        try:
            return with_retries(lambda: step(*arguments), _RETRY_SECONDS, _LONGEST_WAIT_SECONDS)
        except WeightsmithError as error:
            raise OSError(str(error)) from None
        except Exception as error:
            if is_disk_error(error):
                raise
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(describe_failure(error, self._url)) from None

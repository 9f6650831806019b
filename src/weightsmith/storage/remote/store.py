"""The shared cache's store, which is a folder or at an fsspec URL."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from weightsmith.errors import WeightsmithError
from weightsmith.progress import following
from weightsmith.schema.source import is_url
from weightsmith.storage.remote.filesystems import open_filesystem
from weightsmith.storage.remote.retries import describe_failure, is_disk_error, with_retries
from weightsmith.storage.store import FolderStore, Store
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
    return FolderStore(_shared_folder(location, root), writer="")


def _shared_folder(location: str, root: Path) -> Path:
    """The folder that a path or a file:// URL names."""
    if is_url(location):
        from urllib.request import url2pathname

        location = url2pathname(location.partition("://")[2])
    return root / os.path.expanduser(location)


def _transfer(method: Callable[..., None], source: str, target: str) -> None:
    """Call a file system's `get_file` or `put_file`, and follow its progress."""
    from fsspec.callbacks import Callback

    from weightsmith.storage.remote.origins import share_done

    with following() as reach:
        hooks = {"progress": lambda size, value, **_: reach(share_done(value, size))}
        method(source, target, callback=Callback(hooks=hooks))


class RemoteStore:
    """A `Store` at a URL. Making one connects, and raises OSError if the server doesn't answer soon."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._scheme = scheme_of(url)
        # Import the client before the clock starts, since that takes seconds on a busy machine. If it fails,
        # connecting fails too, and gives the reason.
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
        if info is None or info["type"] != "file":
            return None
        size: int | None = info["size"]
        return size

    def names_in(self, folder: str) -> list[str]:
        try:
            paths = self._call(lambda: self._system.ls(self._path(f"{folder}/"), detail=False))
        except FileNotFoundError:
            return []
        names = {path.rpartition("/")[2] for path in paths}
        return sorted(names - {""})

    def read(self, name: str) -> bytes:
        return self._call(lambda: bytes(self._system.cat_file(self._path(name))))

    def write(self, name: str, data: bytes) -> None:
        self._put(name, lambda path: self._system.pipe_file(path, data))

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._call(_transfer, self._system.get_file, self._path(name), str(target))

    def upload(self, name: str, source: Path) -> None:
        self._put(name, lambda path: _transfer(self._system.put_file, str(source), path))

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
                # fsspec's HTTP client reports every failure as this error, with the true one as its cause.
                cause = error.__cause__
                if self._scheme in HTTP_SCHEMES and cause and getattr(cause, "status", None) != 404:
                    raise cause from None
                raise

        try:
            return self._call(ask)
        except FileNotFoundError:
            return None

    def _put(self, name: str, send: Callable[[str], None]) -> None:
        """Store a file so that it appears whole. `send` writes it to the path that it is given."""
        if self._scheme in HTTP_SCHEMES:
            raise OSError("HTTP is only for reading")
        if self._scheme in _OBJECT_STORES:
            self._call(lambda: send(self._path(name)))
            return
        path = self._path(name)
        temporary = self._path(f"tmp/{os.urandom(8).hex()}")
        for file in (path, temporary):
            self._call(self._system.makedirs, file.rpartition("/")[0], exist_ok=True)
        try:
            self._call(send, temporary)
            self._call(self._system.mv, temporary, path)
        except OSError:
            with contextlib.suppress(Exception):
                self._system.rm_file(temporary)
            raise

    def _call(self, step: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Call `step`, twice if need be. Whatever it raises comes out as an OSError without secrets."""
        try:
            return with_retries(lambda: step(*arguments, **options), _RETRY_SECONDS, _LONGEST_WAIT_SECONDS)
        except WeightsmithError as error:
            raise OSError(str(error)) from None
        except Exception as error:
            if is_disk_error(error):
                raise
            cause = describe_failure(error, self._url)
            if isinstance(error, FileNotFoundError):
                raise FileNotFoundError(cause) from None
            raise OSError(cause) from None

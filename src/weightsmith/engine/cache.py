"""Earlier results, by content: on this machine, and optionally in a store that others share.

    v1/blobs/AB/DIGEST                       a file, under its BLAKE3
    v1/entries/DECLARED/CONTENT/KEY.json     a result: its facts, its files' digests, its checks

The declared facts and the tensors' digests find a folder of entries. Each entry lists what else its job
turned out to use, as only a run can show. Nothing is trusted: all is verified when it is taken out.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from weightsmith.engine.inputs import CONTENT_FACTS
from weightsmith.engine.project import Project
from weightsmith.engine.records import Entry, Facts, OutputFile
from weightsmith.schema.source import is_url
from weightsmith.storage.atomic import remove_path
from weightsmith.storage.digests import digest_bytes, digest_file, digest_json
from weightsmith.storage.paths import stays_inside
from weightsmith.storage.store import FolderStore, Store

Warn = Callable[[str], None]

_BLOBS, _ENTRIES = "v1/blobs", "v1/entries"
# Younger files may belong to another project's build that is still running.
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Usage:
    entries: int
    files: int
    size: int


class _Sealed(msgspec.Struct):
    blake3: str
    entry: msgspec.Raw


class Cache:
    def __init__(self, project: Project) -> None:
        self._settings = settings = project.settings.project.cache
        self._root = project.root
        self._writer = digest_json(str(project.root))[:12]
        self.local = FolderStore(project.root / settings.dir, self._writer)
        self._remote: Store | None = None
        self._remote_failed = settings.remote is None
        self._push = settings.push
        self._lock = threading.Lock()
        self._grew = False

    def may_have(self, declared: Facts, warn: Warn) -> bool:
        """If not, the tensors need not be hashed before the build: it hashes them as it goes."""
        folder = f"{_ENTRIES}/{_key(declared)}"
        for store in self._stores(warn):
            with self._tolerating(store, warn):
                if store.has(folder):
                    return True
        return False

    def entries(self, build: Facts, warn: Warn) -> Iterator[Entry]:
        """The entries with these facts, the local ones first."""
        folder = _folder(build)
        for store in self._stores(warn):
            found = []
            with self._tolerating(store, warn):
                for name in store.names_in(folder):
                    entry = _unseal(store.read(f"{folder}/{name}"))
                    if entry is None:
                        self._discard(store, f"{folder}/{name}", warn)
                    elif entry.build == build:
                        found.append(entry)
            yield from found

    def has_files(self, entry: Entry, warn: Warn) -> bool:
        for store in self._stores(warn):
            with self._tolerating(store, warn):
                if all(store.has(_blob(file)) for file in entry.files):
                    return True
        return False

    def fetch(self, file: OutputFile, target: Path, warn: Warn) -> bool:
        """Copy a file out, and say whether it arrived intact."""
        target.parent.mkdir(parents=True, exist_ok=True)
        for store in self._stores(warn):
            with self._tolerating(store, warn):
                store.download(_blob(file), target)
                if digest_file(target) == file.blake3:
                    return True
                self._discard(store, _blob(file), warn)
        return False

    def keep(self, entry: Entry, folder: Path, warn: Warn) -> None:
        """Store a checked result, whose files are in `folder`. The entry goes last, so that it is whole."""
        name = f"{_folder(entry.build)}/{_key(entry.build_found, entry.check, entry.check_found)}.json"
        body = msgspec.json.encode(entry)
        sealed = msgspec.json.encode(_Sealed(digest_bytes(body), msgspec.Raw(body)))
        for store in self._stores(warn):
            fits = sum(file.size for file in entry.files) <= self._settings.max_size
            if fits if store is self.local else self._push:
                with self._tolerating(store, warn, writing=True):
                    for file in entry.files:
                        if not store.has(_blob(file)):
                            store.upload(_blob(file), folder / file.path)
                    store.write(name, sealed)
                    self._grew = True

    def usage(self) -> Usage:
        blobs, entries = dict(self.local.walk(_BLOBS)), dict(self.local.walk(_ENTRIES))
        return Usage(len(entries), len(blobs), sum(status.st_size for status in (blobs | entries).values()))

    def prune(self, limit: int) -> None:
        """Remove the entries that were used longest ago until the rest fit, and files that none needs."""
        blobs = dict(self.local.walk(_BLOBS))
        needed: set[str] = set()
        released: set[str] = set()
        size = 0
        for name, status in sorted(self.local.walk(_ENTRIES), key=lambda item: -item[1].st_mtime_ns):
            with contextlib.suppress(FileNotFoundError):
                entry = _unseal(self.local.read(name))
                own = {_blob(file) for file in entry.files} if entry else set()
                more = status.st_size + sum(blobs[blob].st_size for blob in own - needed if blob in blobs)
                if entry and own <= blobs.keys() and size + more <= limit:
                    needed |= own
                    size += more
                else:
                    released |= own
                    self.local.remove(name)
        abandoned = time.time() - _ABANDONED_SECONDS
        for name, status in (blobs | dict(self.local.walk("tmp"))).items():
            if name not in needed:
                size += status.st_size
                if name in released or status.st_mtime < abandoned or (size > limit and name in blobs):
                    size -= status.st_size
                    self.local.remove(name)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._grew and self.usage().size > self._settings.max_size:
                self.prune(self._settings.max_size)

    def _stores(self, warn: Warn) -> Iterator[Store]:
        if self._settings.max_size:
            yield self.local
        with self._lock:
            if self._remote is None and not self._remote_failed:
                with self._tolerating(None, warn):
                    self._remote = self._open_remote(self._settings.remote or "")
        if self._remote and not self._remote_failed:
            yield self._remote

    def _open_remote(self, location: str) -> Store:
        if is_url(location):
            from weightsmith.storage.remote_store import RemoteStore

            return RemoteStore(location)
        return FolderStore(self._root / location, self._writer)

    def _discard(self, store: Store, name: str, warn: Warn) -> None:
        if store is not self.local:
            warn(f"the shared cache holds a corrupt file ({name}), which is not used")
        if store is self.local or self._push:
            with contextlib.suppress(OSError):
                store.remove(name)

    @contextlib.contextmanager
    def _tolerating(self, store: Store | None, warn: Warn, writing: bool = False) -> Iterator[None]:
        """A cache only saves time, so its failures never fail a build."""
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not writing:
                return
            if store is self.local:
                warn(f"the cache in {self._settings.dir} can't be used: {error.strerror or error}")
            elif writing:
                self._push = False
                warn(f"the shared cache can't be written to (project.cache.push=false stops trying): {error}")
            else:
                self._remote_failed = True
                warn(f"the shared cache can't be reached, so this build goes without it: {error}")


def clear_debris(project: Project) -> None:
    """Remove what this project's interrupted builds left in the cache."""
    remove_path(Cache(project).local.scratch)


def _key(*facts: Facts) -> str:
    return digest_json([sorted(each.items()) for each in facts])[:32]


def _folder(build: Facts) -> str:
    declared = {key: value for key, value in build.items() if key not in CONTENT_FACTS}
    return f"{_ENTRIES}/{_key(declared)}/{_key(build)}"


def _blob(file: OutputFile) -> str:
    return f"{_BLOBS}/{file.blake3[:2]}/{file.blake3}"


def _unseal(content: bytes) -> Entry | None:
    try:
        sealed = msgspec.json.decode(content, type=_Sealed)
        entry = msgspec.json.decode(sealed.entry, type=Entry)
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None
    is_sound = all(stays_inside(file.path) and file.blake3.isalnum() for file in entry.files)
    return entry if entry.files and is_sound and digest_bytes(bytes(sealed.entry)) == sealed.blake3 else None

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

from weightsmith.engine.entry import Entry, OutputFile
from weightsmith.engine.facts import CONTENT_FACTS, Facts
from weightsmith.engine.project.project import Project
from weightsmith.engine.sources.downloads import DOWNLOADS
from weightsmith.schema.job import Job
from weightsmith.storage.digests import digest_bytes, digest_file, digest_json
from weightsmith.storage.ownership import discard, scratch_in, temporary_path
from weightsmith.storage.partials import clear_partial_downloads
from weightsmith.storage.paths import stays_inside
from weightsmith.storage.secrets import Secrets
from weightsmith.storage.store import FolderStore, Store, is_cache_name
from weightsmith.storage.urls import public_url

Warn = Callable[[str], None]

_BLOBS, _ENTRIES = "v1/blobs", "v1/entries"
# Younger files may belong to another project's build that is still running.
_ABANDONED_SECONDS = 3600
# Other machines' clocks may be off by hours.
_ABANDONED_SHARED_SECONDS = 48 * 3600


@dataclass(frozen=True)
class Usage:
    entries: int
    files: int
    size: int


class _Sealed(msgspec.Struct):
    blake3: str
    entry: msgspec.Raw


class Cache:
    def __init__(self, project: Project, overwrite: bool = False) -> None:
        """With `overwrite`, what is stored replaces what the shared store holds under the same name."""
        self._overwrite = overwrite
        self._scratch = project.state.scratch
        self._settings = settings = project.settings.project.cache
        self._root = project.root
        self.local = FolderStore(project.root / settings.dir, digest_json(str(project.root))[:12])
        self._remote: Store | None = None
        self._remote_failed = settings.remote is None
        self._push = settings.push
        self._lock = threading.RLock()
        # Names in the shared store that this command has found sound, and corrupt.
        self._sound: set[str] = set()
        self._corrupt: set[str] = set()
        self._pushed = False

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
                for name in filter(is_cache_name, (f"{folder}/{name}" for name in store.names_in(folder))):
                    entry = self._read(store, name, warn)
                    if entry and entry.build == build:
                        found.append(entry)
            yield from found

    def has_files(self, entry: Entry, warn: Warn) -> bool:
        for store in self._stores(warn):
            with self._tolerating(store, warn):
                if all(store.has(blob_name(file)) for file in entry.files):
                    return True
        return False

    def fetch(self, file: OutputFile, target: Path, warn: Warn) -> bool:
        """Copy a file out, and say whether it arrived intact."""
        target.parent.mkdir(parents=True, exist_ok=True)
        for store in self._stores(warn):
            with self._tolerating(store, warn):
                store.download(blob_name(file), target)
                if digest_file(target) == file.blake3:
                    self._note_sound(store, blob_name(file))
                    return True
                self._discard(store, blob_name(file), warn)
        return False

    def keep(self, entry: Entry, folder: Path, warn: Warn) -> None:
        """Store a checked result, whose files are in `folder`. The entry goes last, so that it is whole."""
        for store in self._stores(warn):
            fits = sum(file.size for file in entry.files) <= self._settings.max_size
            if fits if store is self.local else self._push:
                with self._tolerating(store, warn, writing=True):
                    self._store(store, entry, folder)

    def push(self, entry: Entry, folder: Path, warn: Warn) -> bool:
        """Read the shared store's copy of a result, and send what it lacks. Says whether it lacked any."""
        for store in self._stores(warn):
            if store is not self.local and self._push:
                with self._tolerating(store, warn, writing=True):
                    self._verify(store, entry)
                    return self._store(store, entry, folder)
        return False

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
                own = {blob_name(file) for file in entry.files} if entry else set()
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
            if self.usage().size > self._settings.max_size:
                self.prune(self._settings.max_size)
        if self._pushed and isinstance(self._remote, FolderStore):
            with contextlib.suppress(OSError):
                self._remote.clear_scratch(_ABANDONED_SHARED_SECONDS)

    def _read(self, store: Store, name: str, warn: Warn) -> Entry | None:
        try:
            content = store.read(name)
        except FileNotFoundError:
            return None
        if _sealed_body(content) is None:
            self._discard(store, name, warn)
        elif entry := _unseal(content):
            self._note_sound(store, name)
            return entry
        # The entry is intact, but in a form that we don't know. Keep it for the version that wrote it.
        return None

    def _verify(self, store: Store, entry: Entry) -> None:
        with contextlib.suppress(FileNotFoundError):
            if _unseal(store.read(_entry_name(entry))) == entry:
                self._note_sound(store, _entry_name(entry))
        for file in entry.files:
            with temporary_path(self._scratch) as copy, contextlib.suppress(FileNotFoundError):
                store.download(blob_name(file), copy)
                (self._sound if digest_file(copy) == file.blake3 else self._corrupt).add(blob_name(file))

    def _store(self, store: Store, entry: Entry, folder: Path) -> bool:
        is_shared = store is not self.local
        sound = self._sound if is_shared else set()
        # A restore stops at its first corrupt file, so it can't vouch for the others.
        entry_name = _entry_name(entry)
        names = [entry_name, *map(blob_name, entry.files)]
        distrust = is_shared and (self._overwrite or not self._corrupt.isdisjoint(names))
        wrote = False
        for file in entry.files:
            name = blob_name(file)
            if name not in sound and (distrust or store.size(name) != file.size):
                store.upload(name, folder / file.path)
                sound.add(name)
                wrote = True
        if wrote or entry_name not in sound:
            body = msgspec.json.encode(entry)
            store.write(entry_name, msgspec.json.encode(_Sealed(digest_bytes(body), msgspec.Raw(body))))
            wrote = True
        self._pushed |= is_shared and wrote
        return wrote

    def _note_sound(self, store: Store, name: str) -> None:
        if store is not self.local:
            self._sound.add(name)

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
        from weightsmith.storage.remote_store import open_shared_store

        store = open_shared_store(location, self._root)
        # A misspelled bucket and a drive that is not mounted look like this.
        if not self._push and not store.has("v1"):
            raise OSError("nothing has been pushed there")
        return store

    def _discard(self, store: Store, name: str, warn: Warn) -> None:
        if store is not self.local and name not in self._corrupt:
            # Remembered for the push, as credentials that can write may not be able to delete.
            self._corrupt.add(name)
            self._sound.discard(name)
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
            cause = error.strerror or error
            if store is self.local:
                warn(f"the cache in {self._settings.dir} can't be used: {cause}")
                return
            shared = f"the shared cache {public_url(self._settings.remote or '')}"
            with self._lock:
                if writing and self._push:
                    self._push = False
                    warn(f"{shared} can't be written to: {cause}. project.cache.push=false only reads it.")
                elif not writing and not self._remote_failed:
                    self._remote_failed = True
                    warn(f"{shared} can't be read: {cause}")


def repeats_a_secret(job: Job, entry: Entry, folder: Path) -> bool:
    """Whether a result holds a variable's credential, in its details or in its files under `folder`.

    Later jobs need both as they are, so such a result is kept out of the caches.
    """
    if not job.env_texts:
        return False
    secrets, echoes = Secrets(job), [entry.details, entry.checks, entry.summary]
    return secrets.hide_echoes(echoes) != echoes or any(
        secrets.are_in(folder / file.path) for file in entry.files
    )


def clear_debris(project: Project) -> None:
    """Remove what this project's interrupted builds left in the cache and among the downloads."""
    for path in scratch_in(Cache(project).local.scratch):
        discard(path)
    clear_partial_downloads(project.root / DOWNLOADS)


def blob_name(file: OutputFile) -> str:
    return f"{_BLOBS}/{file.blake3[:2]}/{file.blake3}"


def _key(*facts: Facts) -> str:
    return digest_json([sorted(each.items()) for each in facts])[:32]


def _folder(build: Facts) -> str:
    declared = {key: value for key, value in build.items() if key not in CONTENT_FACTS}
    return f"{_ENTRIES}/{_key(declared)}/{_key(build)}"


def _entry_name(entry: Entry) -> str:
    return f"{_folder(entry.build)}/{_key(entry.build_found, entry.check, entry.check_found)}.json"


def _sealed_body(content: bytes) -> bytes | None:
    try:
        sealed = msgspec.json.decode(content, type=_Sealed)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        return None
    return bytes(sealed.entry) if digest_bytes(bytes(sealed.entry)) == sealed.blake3 else None


def _unseal(content: bytes) -> Entry | None:
    try:
        entry = msgspec.json.decode(_sealed_body(content) or b"", type=Entry)
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None
    is_sound = all(stays_inside(file.path) and file.blake3.isalnum() for file in entry.files)
    return entry if entry.files and is_sound else None

"""Earlier results, by content: on this machine, and optionally in a store that others share.

    v1/blobs/AB/DIGEST                       a file, under its BLAKE3
    v1/entries/DECLARED/CONTENT/KEY.json     a result: its facts, its files' digests, its checks

The declared facts and the tensors' digests find a folder of entries. Each entry lists what else its job
turned out to use, as only a run can show. Nothing is trusted: all is verified when it is taken out.

A large file in the local cache shares its blocks with one published artifact: see storage/sharing.py.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from weightsmith.engine.entry import Entry, OutputFile, for_each_file
from weightsmith.engine.project.project import Project
from weightsmith.engine.sources.downloads import DOWNLOADS
from weightsmith.findings import Warn
from weightsmith.progress import counted_map
from weightsmith.schema.job import Job
from weightsmith.storage.digests import digest_bytes, digest_file, digest_json
from weightsmith.storage.ownership import discard, scratch_in, temporary_path
from weightsmith.storage.paths import stays_inside
from weightsmith.storage.remote.receipts import clear_partial_downloads
from weightsmith.storage.secrets import Secrets
from weightsmith.storage.sharing import LARGE_BYTES, is_shared
from weightsmith.storage.store import FolderStore, Store, is_cache_name
from weightsmith.storage.urls import public_url
from weightsmith.tracking.facts import CONTENT_FACTS, Facts

_BLOBS = "v1/blobs"
_ENTRIES = "v1/entries"
# Younger files may belong to another project's build that is still running.
_ABANDONED_SECONDS = 3600
# Other machines' clocks may be off by hours.
_ABANDONED_SHARED_SECONDS = 48 * 3600
# A result that would take more than this a second time on the artifact's disk is not cached there.
_MOST_STORED_TWICE = 1_000_000_000


@dataclass(frozen=True)
class Usage:
    """How many entries and files the local cache holds, and their bytes."""

    entries: int
    files: int
    # What the cache alone takes, and what it has in common with artifacts.
    size: int
    shared_size: int


class _EntryFile(msgspec.Struct):
    """An entry as it is stored, with a digest that shows corruption."""

    blake3: str
    entry: msgspec.Raw


class Cache:
    """The local cache and the shared one. Their failures become warnings, since a cache only saves time.

    With `overwrite`, what is stored replaces what the shared store holds under the same name.
    """

    def __init__(self, project: Project, overwrite: bool = False) -> None:
        self._overwrite = overwrite
        self._scratch = project.state.scratch
        self._settings = project.settings.project.cache
        self._root = project.root
        self.local = FolderStore(project.root / self._settings.dir, digest_json(str(project.root))[:12])
        self._shared: Store | None = None
        # Each is cleared by the first failure, so that it is reported once and not waited for again.
        self._can_read_shared = self._settings.remote is not None
        self._can_push = self._settings.push
        self._lock = threading.RLock()
        # Names in the shared store that this command has found intact, and corrupt.
        self._intact: set[str] = set()
        self._corrupt: set[str] = set()
        self._has_pushed = False

    def may_have(self, declared: Facts, warn: Warn) -> bool:
        """Whether any entry has these declared facts.

        If none has, the tensors need not be hashed before the build: it hashes them as it goes.
        """
        folder = f"{_ENTRIES}/{_key(declared)}"
        for store in self._stores(warn):
            with self._warn_on_failure(store, warn):
                if store.has(folder):
                    return True
        return False

    def entries(self, build: Facts, warn: Warn) -> Iterator[Entry]:
        """The entries with these facts, the local ones first."""
        folder = _entry_folder(build)
        for store in self._stores(warn):
            matching = []
            with self._warn_on_failure(store, warn):
                names = [f"{folder}/{name}" for name in store.names_in(folder)]
                for name in filter(is_cache_name, names):
                    entry = self._read_entry(store, name, warn)
                    if entry and entry.build == build:
                        matching.append(entry)
            yield from matching

    def has_files(self, entry: Entry, edited: Collection[Path], warn: Warn) -> bool:
        """Whether one of the stores holds all of an entry's files. They are not read.

        `edited` are published files that have been changed, and with them the cache's links to them.
        """
        for store in self._stores(warn):
            with self._warn_on_failure(store, warn):
                if not all(store.has(blob_name(file)) for file in entry.files):
                    continue
                if store is not self.local or not self._links_to(entry, edited):
                    return True
        return False

    def fetch(self, file: OutputFile, target: Path, may_share: bool, warn: Warn) -> bool:
        """Take a file out, and return whether it arrived intact. Without `may_share`, it is a copy."""
        name = blob_name(file)
        target.parent.mkdir(parents=True, exist_ok=True)
        for store in self._stores(warn):
            with self._warn_on_failure(store, warn):
                # A copy into an earlier try's link would write to the other name too.
                discard(target)
                if may_share and store is self.local and self.local.share_out(name, target):
                    is_intact = digest_file(target) == file.blake3
                else:
                    is_intact = copy_and_verify(partial(store.download, name, target), file, target)
                if is_intact:
                    self._mark_intact(store, name)
                    return True
                self._drop_corrupt(store, name, warn)
        return False

    def keep(self, entry: Entry, folder: Path, shareable: Collection[OutputFile], warn: Warn) -> None:
        """Store a checked result, whose files are in `folder`. Only the `shareable` may become links."""
        size = sum(file.size for file in entry.files)
        for store in self._stores(warn):
            if store is self.local:
                if size <= self._settings.max_size:
                    with self._warn_on_failure(store, warn, writing=True):
                        self._store_locally(entry, folder, shareable)
            elif self._can_push:
                with self._warn_on_failure(store, warn, writing=True):
                    self._store_shared(store, entry, folder)

    def share_with(self, files: Collection[OutputFile], folder: Path) -> None:
        """Give up the local cache's own copies of the large files that are published, intact, in `folder`.

        This changes their stamps. A file that the cache shares with another artifact is left to that one.
        """
        for file in files:
            name = blob_name(file)
            with contextlib.suppress(OSError):
                if file.size >= LARGE_BYTES and not is_shared(os.stat(self.local.folder / name)):
                    self.local.share_in(name, folder / file.path)

    def push(self, entry: Entry, folder: Path, warn: Warn) -> bool:
        """Read the shared store's copy of a result, and send what it lacks. Returns whether it lacked any."""
        store = self._shared_store(warn)
        if store and self._can_push:
            with self._warn_on_failure(store, warn, writing=True):
                self._verify_shared(store, entry)
                return self._store_shared(store, entry, folder)
        return False

    def usage(self) -> Usage:
        """What the local cache holds."""
        blobs = dict(self.local.walk(_BLOBS))
        entries = dict(self.local.walk(_ENTRIES))
        size = sum(map(_own_size, (blobs | entries).values()))
        shared_size = sum(status.st_size for status in blobs.values() if is_shared(status))
        return Usage(len(entries), len(blobs), size, shared_size)

    def prune(self, limit: int) -> None:
        """Remove the entries that were used longest ago until the rest fit, and files that none needs.

        A link to an artifact stays: removing it would free nothing, and make the next build read that.
        """
        blobs = dict(self.local.walk(_BLOBS))
        size, needed, released = self._prune_entries(blobs, limit)
        abandoned_before = time.time() - _ABANDONED_SECONDS
        for name, status in (blobs | dict(self.local.walk("tmp"))).items():
            if name in needed or (name in blobs and is_shared(status)):
                continue
            is_over_limit = name in blobs and size + status.st_size > limit
            if name in released or status.st_mtime < abandoned_before or is_over_limit:
                self.local.remove(name)
            else:
                size += status.st_size

    def close(self) -> None:
        """Prune the local cache to its limit, and clear old debris from a shared folder that we wrote to."""
        with contextlib.suppress(OSError):
            if self.usage().size > self._settings.max_size:
                self.prune(self._settings.max_size)
        if self._has_pushed and isinstance(self._shared, FolderStore):
            with contextlib.suppress(OSError):
                self._shared.clear_scratch(_ABANDONED_SHARED_SECONDS)

    def _prune_entries(self, blobs: dict[str, os.stat_result], limit: int) -> tuple[int, set[str], set[str]]:
        """Keep the newest entries that are complete and fit the limit, and remove the others.

        Returns the size of what is kept, the blobs of the kept entries, and those of the removed ones.
        """
        size = 0
        needed: set[str] = set()
        released: set[str] = set()
        for name, status in sorted(self.local.walk(_ENTRIES), key=lambda item: -item[1].st_mtime_ns):
            with contextlib.suppress(FileNotFoundError):
                entry = _decode_entry(self.local.read(name))
                if entry is None:
                    self.local.remove(name)
                    continue
                entry_blobs = {blob_name(file) for file in entry.files}
                is_complete = entry_blobs <= blobs.keys()
                new_blobs = [blobs[blob] for blob in entry_blobs - needed if blob in blobs]
                added_size = status.st_size + sum(map(_own_size, new_blobs))
                if is_complete and size + added_size <= limit:
                    needed |= entry_blobs
                    size += added_size
                else:
                    released |= entry_blobs
                    self.local.remove(name)
        return size, needed, released

    def _read_entry(self, store: Store, name: str, warn: Warn) -> Entry | None:
        try:
            content = store.read(name)
        except FileNotFoundError:
            return None
        if _verified_body(content) is None:
            self._drop_corrupt(store, name, warn)
            return None
        # An intact entry in a form that we don't know is left for the version that wrote it.
        entry = _decode_entry(content)
        if entry:
            self._mark_intact(store, name)
        return entry

    def _verify_shared(self, store: Store, entry: Entry) -> None:
        """Download the shared store's copy of a result, and note which of its parts are intact or corrupt."""
        entry_name = _entry_name(entry)
        with contextlib.suppress(FileNotFoundError):
            if _decode_entry(store.read(entry_name)) == entry:
                self._intact.add(entry_name)
        for file in entry.files:
            name = blob_name(file)
            with temporary_path(self._scratch) as copy, contextlib.suppress(FileNotFoundError):
                store.download(name, copy)
                if digest_file(copy) == file.blake3:
                    self._intact.add(name)
                else:
                    self._corrupt.add(name)

    def _links_to(self, entry: Entry, paths: Collection[Path]) -> bool:
        blobs = [self.local.folder / blob_name(file) for file in entry.files if file.size >= LARGE_BYTES]
        return any(path.is_file() and path.samefile(blob) for blob in blobs for path in paths)

    def _store_locally(self, entry: Entry, folder: Path, shareable: Collection[OutputFile]) -> None:
        copied = sum(file.size for file in entry.files if file not in shareable)
        if copied > _MOST_STORED_TWICE and _device_of(self.local.folder) == _device_of(folder):
            return

        def store(file: OutputFile) -> None:
            name = blob_name(file)
            if self.local.size(name) == file.size:
                return
            if not (
                file in shareable
                and file.size >= LARGE_BYTES
                and self.local.share_in(name, folder / file.path)
            ):
                self.local.upload(name, folder / file.path)

        for_each_file(store, entry.files)
        # The entry goes last, so that whoever finds it finds its files.
        self.local.write(_entry_name(entry), _encode_entry(entry))

    def _store_shared(self, store: Store, entry: Entry, folder: Path) -> bool:
        """Send what the shared store is not known to hold, and return whether there was any."""
        entry_name = _entry_name(entry)
        names = [entry_name, *map(blob_name, entry.files)]
        # A restore stops at its first corrupt file, so it can't vouch for the others.
        distrust = self._overwrite or not self._corrupt.isdisjoint(names)

        def send(file: OutputFile) -> bool:
            name = blob_name(file)
            if name in self._intact or (not distrust and store.size(name) == file.size):
                return False
            store.upload(name, folder / file.path)
            self._intact.add(name)
            return True

        has_uploaded = any(for_each_file(send, entry.files))
        if entry_name in self._intact and not has_uploaded:
            return False
        # The entry goes last, so that whoever finds it finds its files.
        store.write(entry_name, _encode_entry(entry))
        self._has_pushed = True
        return True

    def _stores(self, warn: Warn) -> Iterator[Store]:
        """The stores in use. The shared one comes last, and is opened only if the caller gets that far."""
        if self._settings.max_size:
            yield self.local
        if shared := self._shared_store(warn):
            yield shared

    def _shared_store(self, warn: Warn) -> Store | None:
        with self._lock:
            if self._shared is None and self._can_read_shared:
                with self._warn_on_failure(None, warn):
                    self._shared = self._open_shared(self._settings.remote or "")
        if not self._can_read_shared:
            return None
        return self._shared

    def _open_shared(self, location: str) -> Store:
        from weightsmith.storage.remote.store import open_shared_store

        store = open_shared_store(location, self._root)
        # A misspelled bucket and a drive that is not mounted look like this.
        if not self._can_push and not store.has("v1"):
            raise OSError("nothing has been pushed there")
        return store

    def _mark_intact(self, store: Store, name: str) -> None:
        if store is not self.local:
            self._intact.add(name)

    def _drop_corrupt(self, store: Store, name: str, warn: Warn) -> None:
        if store is not self.local and name not in self._corrupt:
            # Remembered for the push, as credentials that can write may not be able to delete.
            self._corrupt.add(name)
            self._intact.discard(name)
            warn("cache-corrupt", f"the shared cache holds a corrupt file ({name}), which is not used")
        if store is self.local or self._can_push:
            with contextlib.suppress(OSError):
                store.remove(name)

    @contextlib.contextmanager
    def _warn_on_failure(self, store: Store | None, warn: Warn, writing: bool = False) -> Iterator[None]:
        """Turn a store's OSError into a warning. `store` is None while the shared one is being opened."""
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not writing:
                return
            cause = error.strerror or error
            if store is self.local:
                warn("cache-unavailable", f"the cache in {self._settings.dir} can't be used: {cause}")
                return
            shared = f"the shared cache {public_url(self._settings.remote or '')}"
            with self._lock:
                if writing and self._can_push:
                    self._can_push = False
                    warn(
                        "cache-unavailable",
                        f"{shared} can't be written to: {cause}. project.cache.push=false only reads it.",
                    )
                elif not writing and self._can_read_shared:
                    self._can_read_shared = False
                    warn("cache-unavailable", f"{shared} can't be read: {cause}")


def repeats_a_secret(job: Job, entry: Entry, folder: Path) -> bool:
    """Whether a result holds a variable's credential, in its details or in its files under `folder`.

    Later jobs need both as they are, so such a result is kept out of the caches.
    """
    if not job.env_texts:
        return False
    secrets = Secrets(job)
    reported = [entry.details, entry.checks, entry.summary]
    if secrets.hide_echoes(reported) != reported:
        return True
    return any(secrets.are_in(folder / file.path) for file in entry.files)


def clear_debris(project: Project) -> None:
    """Remove what this project's interrupted builds left in the cache and among the downloads."""
    for path in scratch_in(Cache(project).local.scratch):
        discard(path)
    clear_partial_downloads(project.root / DOWNLOADS)


def copy_and_verify(copy: Callable[[], None], file: OutputFile, target: Path) -> bool:
    """Call `copy`, and return whether it has put the file's content at `target`."""
    steps: list[Callable[[], str | None]] = [copy, partial(digest_file, target)]
    _, digest = counted_map(lambda step: step(), steps, [file.size, file.size], threads=1)
    return digest == file.blake3


def blob_name(file: OutputFile) -> str:
    """The name of a file's content in a store."""
    return f"{_BLOBS}/{file.blake3[:2]}/{file.blake3}"


def _device_of(path: Path) -> int:
    """The disk that a folder is on, or will be made on."""
    return next(each for each in (path, *path.absolute().parents) if each.exists()).stat().st_dev


def _own_size(status: os.stat_result) -> int:
    """The bytes that removing a file would free."""
    if is_shared(status):
        return 0
    return status.st_size


def _key(*groups: Facts) -> str:
    return digest_json([sorted(facts.items()) for facts in groups])[:32]


def _entry_folder(build: Facts) -> str:
    declared = {key: value for key, value in build.items() if key not in CONTENT_FACTS}
    return f"{_ENTRIES}/{_key(declared)}/{_key(build)}"


def _entry_name(entry: Entry) -> str:
    return f"{_entry_folder(entry.build)}/{_key(entry.build_found, entry.check, entry.check_found)}.json"


def _encode_entry(entry: Entry) -> bytes:
    body = msgspec.json.encode(entry)
    return msgspec.json.encode(_EntryFile(digest_bytes(body), msgspec.Raw(body)))


def _verified_body(content: bytes) -> bytes | None:
    """The JSON of the entry in a stored file, or None if the file is corrupt."""
    try:
        stored = msgspec.json.decode(content, type=_EntryFile)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        return None
    body = bytes(stored.entry)
    if digest_bytes(body) != stored.blake3:
        return None
    return body


def _decode_entry(content: bytes) -> Entry | None:
    """The entry in a stored file. None if it is corrupt, of an unknown form, or names unsafe paths."""
    body = _verified_body(content)
    if body is None:
        return None
    try:
        entry = msgspec.json.decode(body, type=Entry)
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None
    if entry.files and all(stays_inside(file.path) and file.blake3.isalnum() for file in entry.files):
        return entry
    return None

"""A scratch project on a Dask worker. It is kept for a while, so that the next job finds its model loaded."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from weightsmith.engine.cluster.code import unbundle
from weightsmith.engine.cluster.messages import Parcel, Shipped
from weightsmith.engine.run.workers import Workers
from weightsmith.storage.digests import digest_file
from weightsmith.storage.ownership import PROCESS_PREFIX, discard, temporary_path
from weightsmith.storage.stamps import Stamp, stamp
from weightsmith.storage.store import Store, make_executable

IDLE_SECONDS = 30


class CorruptInputError(Exception):
    """Its argument is the file's site path."""


class Site:
    def __init__(self, key: str, scratch: Path) -> None:
        self.key = key
        self._folder = scratch.resolve() / f"{PROCESS_PREFIX}{os.urandom(4).hex()}"
        # Every site path of a parcel is below it.
        self.top = self._folder / "top"
        self.log = self._folder / "log"
        self.workers = Workers(1)
        self._laid: dict[str, tuple[Shipped, Stamp]] = {}
        self._code: Shipped | None = None
        self._modules: set[str] = set()
        self._extras = ""

    def lay_out(self, parcel: Parcel, store: Store) -> None:
        """Leave exactly the parcel's files, so that a job can't come to lean on an earlier one's."""
        if parcel.code and parcel.code != self._code:
            self._lay_code(parcel.code, store)
        if parcel.extras != self._extras:
            # The model was loaded before some of these files arrived or changed, so it is loaded again.
            self.workers.retire()
            self._extras = parcel.extras
        wanted = {shipped.file.path: shipped for shipped in parcel.files}
        for site_path in self._laid.keys() - wanted.keys() - self._modules:
            discard(self.top / site_path)
            del self._laid[site_path]
        for site_path, shipped in wanted.items():
            if self._laid.get(site_path) != (shipped, stamp(self.top / site_path)):
                self._fetch(shipped, store, self.top / site_path)
                self._laid[site_path] = shipped, stamp(self.top / site_path)
        for site_path in (parcel.request.root, parcel.request.staging, *parcel.folders):
            (self.top / site_path).mkdir(parents=True, exist_ok=True)
        self.log.write_bytes(b"")

    def close(self) -> None:
        self.workers.close()
        discard(self._folder)

    def _lay_code(self, code: Shipped, store: Store) -> None:
        self.workers.retire()
        for site_path in self._modules:
            discard(self.top / site_path)
        with temporary_path(self._folder) as file:
            self._fetch(code, store, file)
            modules = dict(unbundle(file.read_bytes()))
        for site_path, content in modules.items():
            (self.top / site_path).parent.mkdir(parents=True, exist_ok=True)
            (self.top / site_path).write_bytes(content)
        self._code, self._modules = code, set(modules)

    def _fetch(self, shipped: Shipped, store: Store, target: Path) -> None:
        discard(target)
        if shipped.file.size:
            with contextlib.suppress(FileNotFoundError):
                store.download(shipped.name, target)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch()
        if not target.is_file() or digest_file(target) != shipped.file.blake3:
            raise CorruptInputError(shipped.file.path)
        if shipped.file.executable:
            make_executable(target)


class Sites:
    def __init__(self) -> None:
        self._idle: dict[Site, threading.Timer] = {}
        self._busy = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def taken(self, key: str, scratch: Path, most: int) -> Iterator[Site]:
        """A site for one job at a time. There are never more than `most`, as each may hold a model."""
        with self._lock:
            site = next((idle for idle in self._idle if idle.key == key), None)
            if site:
                self._idle.pop(site).cancel()
            self._busy += 1
            surplus = list(self._idle)[: max(len(self._idle) + self._busy - most, 0)]
        for other in surplus:
            self._close_if_idle(other)
        site = site or Site(key, scratch)
        try:
            yield site
        finally:
            timer = threading.Timer(IDLE_SECONDS, self._close_if_idle, [site])
            timer.daemon = True
            with self._lock:
                self._busy -= 1
                self._idle[site] = timer
            timer.start()

    def _close_if_idle(self, site: Site) -> None:
        with self._lock:
            timer = self._idle.pop(site, None)
        if timer:
            timer.cancel()
            site.close()

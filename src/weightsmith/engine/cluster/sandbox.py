"""A scratch project on a Dask worker. It is kept for a while, so that the next job finds its model loaded."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from weightsmith.engine.cluster.messages import Parcel, ShippedFile
from weightsmith.engine.cluster.packing import unpack_code
from weightsmith.engine.run.workers import Workers
from weightsmith.storage.digests import digest_file
from weightsmith.storage.ownership import PROCESS_PREFIX, discard, temporary_path
from weightsmith.storage.stamps import Stamp, stamp
from weightsmith.storage.store import Store, make_executable

IDLE_SECONDS = 30


class CorruptInputError(Exception):
    """An input is missing from the shared store, or has the wrong digest."""

    def __init__(self, mirror_path: str) -> None:
        super().__init__(mirror_path)
        self.mirror_path = mirror_path


class Sandbox:
    """A folder that mirrors the inputs of one model's jobs, and the process that runs those jobs."""

    def __init__(self, key: str, scratch: Path) -> None:
        self.key = key
        self._folder = scratch.resolve() / f"{PROCESS_PREFIX}{os.urandom(4).hex()}"
        # Every mirror path of a parcel is below it.
        self.top = self._folder / "top"
        self.log = self._folder / "log"
        self.workers = Workers(1)
        # By mirror path, with the stamp that each file had when it arrived.
        self._fetched: dict[str, tuple[ShippedFile, Stamp]] = {}
        self._code: ShippedFile | None = None
        self._modules: set[str] = set()
        self._extras_digest = ""

    def prepare(self, parcel: Parcel, store: Store) -> None:
        """Make the sandbox hold exactly the parcel's files, so that no job depends on an earlier one's."""
        if parcel.code and parcel.code != self._code:
            self._replace_code(parcel.code, store)
        if parcel.extras_digest != self._extras_digest:
            # The model was loaded before some of these files arrived or changed, so it is loaded again.
            self.workers.retire()
            self._extras_digest = parcel.extras_digest
        self._sync_files(parcel.files, store)
        for mirror_path in (parcel.request.root, parcel.request.staging, *parcel.folders):
            (self.top / mirror_path).mkdir(parents=True, exist_ok=True)
        self.log.write_bytes(b"")

    def close(self) -> None:
        """End the process and remove the folder."""
        self.workers.close()
        discard(self._folder)

    def _sync_files(self, files: list[ShippedFile], store: Store) -> None:
        wanted = {shipped.file.path: shipped for shipped in files}
        for mirror_path in self._fetched.keys() - wanted.keys() - self._modules:
            discard(self.top / mirror_path)
            del self._fetched[mirror_path]
        for mirror_path, shipped in wanted.items():
            target = self.top / mirror_path
            if self._fetched.get(mirror_path) != (shipped, stamp(target)):
                _fetch(shipped, store, target)
                self._fetched[mirror_path] = (shipped, stamp(target))

    def _replace_code(self, code: ShippedFile, store: Store) -> None:
        self.workers.retire()
        for mirror_path in self._modules:
            discard(self.top / mirror_path)
        with temporary_path(self._folder) as file:
            _fetch(code, store, file)
            modules = unpack_code(file.read_bytes())
        for mirror_path, content in modules.items():
            target = self.top / mirror_path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        self._code = code
        self._modules = set(modules)


class SandboxPool:
    """The sandboxes of one Dask worker. One that stays idle for `IDLE_SECONDS` is closed."""

    def __init__(self) -> None:
        # The longest idle comes first.
        self._idle: dict[Sandbox, threading.Timer] = {}
        self._busy_count = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def acquire(self, key: str, scratch: Path, limit: int) -> Iterator[Sandbox]:
        """Lend a sandbox to one job. There are never more than `limit`, since each may hold a model."""
        with self._lock:
            sandbox = self._take_idle(key)
            self._busy_count += 1
            excess = max(len(self._idle) + self._busy_count - limit, 0)
            surplus = list(self._idle)[:excess]
        for other in surplus:
            self._close_if_idle(other)
        if sandbox is None:
            sandbox = Sandbox(key, scratch)
        try:
            yield sandbox
        finally:
            timer = threading.Timer(IDLE_SECONDS, self._close_if_idle, [sandbox])
            timer.daemon = True
            with self._lock:
                self._busy_count -= 1
                self._idle[sandbox] = timer
            timer.start()

    def _take_idle(self, key: str) -> Sandbox | None:
        for sandbox in self._idle:
            if sandbox.key == key:
                self._idle.pop(sandbox).cancel()
                return sandbox
        return None

    def _close_if_idle(self, sandbox: Sandbox) -> None:
        with self._lock:
            timer = self._idle.pop(sandbox, None)
        if timer:
            timer.cancel()
            sandbox.close()


def _fetch(shipped: ShippedFile, store: Store, target: Path) -> None:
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

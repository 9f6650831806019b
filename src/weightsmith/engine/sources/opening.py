"""Checkpoints, opened and hashed once for all the artifacts that are made from them."""

import contextlib
import dataclasses
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from weightsmith.checkpoints.open import checkpoint_files
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.errors import WeightsmithError, nearest
from weightsmith.schema.source import Source, is_url
from weightsmith.storage.digests import sha256_file
from weightsmith.storage.paths import portable_path
from weightsmith.storage.remote import wrong_pin
from weightsmith.storage.stamps import Stamp, settled_stamp, stamp
from weightsmith.tensors.digests import DigestingTensor
from weightsmith.tensors.tensor import Array, StreamTensor, Tensor
from weightsmith.transforms.source import LoadedSource, load_source

_MOST_OPEN = 8


class OpenSource:
    """A source's files on this machine, stamped before anything is read from them."""

    def __init__(self, spec: Source, root: Path, downloads: Downloads, activity: Activity) -> None:
        self.spec = spec
        self.bytes_read = 0
        self._root = root
        # The local file or folder for each of the recipe's paths and URLs.
        self.locations = {path: self._locate(path, downloads, activity) for path in spec.paths}
        self.stamps: dict[str, Stamp] = {}
        self.files: list[Path] = []
        for location in self.locations.values():
            # A folder's stamp shows a shard that is added, and an index's one that is named.
            self.stamps[portable_path(location, root)] = settled_stamp(location)
            for file in checkpoint_files(location):
                self.stamps.setdefault(portable_path(file, root), settled_stamp(file))
                self.files.append(file)

    @property
    def size(self) -> int:
        return sum(found[0] for file in self.files if (found := self.stamps[portable_path(file, self._root)]))

    def is_unchanged(self) -> bool:
        return all(stamp(self._root / path) == was for path, was in self.stamps.items())

    def check_pin(self, activity: Activity) -> None:
        path = self.locations[self.spec.path]
        # A download is held to its pin on arrival.
        if self.spec.sha256 is None or is_url(self.spec.path):
            return
        if path.is_dir():
            raise WeightsmithError(
                f"source.sha256 pins a file, and {self.spec.path} is a folder: name its index"
            )
        activity.set("checking sha256")
        if (actual := sha256_file(path)) != self.spec.sha256.lower():
            raise wrong_pin(self.spec.path, actual, self.spec.sha256)

    @cached_property
    def loaded(self) -> LoadedSource:
        """Its tensors remember their digests from the first time that anyone streams them."""
        return self._load(self._digesting)

    @cached_property
    def loaded_without_digests(self) -> LoadedSource:
        return self._load(self._counting)

    def _load(self, wrap: Callable[[Tensor], Tensor]) -> LoadedSource:
        loaded = load_source(self.spec, self.locations.__getitem__)
        return dataclasses.replace(loaded, weights=loaded.weights.map(lambda _, tensor: wrap(tensor)))

    def _counting(self, tensor: Tensor) -> Tensor:
        def pieces() -> Iterator[Array]:
            for chunk in tensor.chunks():
                self._count(chunk.nbytes)
                yield chunk

        return StreamTensor(tensor.dtype, tensor.shape, pieces)

    def _digesting(self, tensor: Tensor) -> Tensor:
        digesting = DigestingTensor(tensor)
        digesting.on_read = self._count
        return digesting

    def _count(self, size: int) -> None:
        self.bytes_read += size

    def _locate(self, path: str, downloads: Downloads, activity: Activity) -> Path:
        is_main = path == self.spec.path
        if is_url(path):
            return downloads.locate(path, self.spec.sha256 if is_main else None, activity)
        if not (self._root / path).exists():
            raise missing_file("source.path" if is_main else "source.mask.path", path, self._root)
        return self._root / path


class Sources:
    def __init__(self, root: Path, refresh: bool, download: bool = True) -> None:
        self._root = root
        self._downloads = Downloads(root, refresh, download)
        self._open: dict[Source, OpenSource] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._lock = threading.Lock()

    def open(self, spec: Source, activity: Activity) -> OpenSource:
        with self._lock:
            lock = self._locks.setdefault(spec.path, threading.Lock())
        with lock:
            source = self._open.get(spec)
            if source is None or not source.is_unchanged():
                source = OpenSource(spec, self._root, self._downloads, activity)
                source.check_pin(activity)
        with self._lock:
            self._open.pop(spec, None)
            self._open[spec] = source
            if len(self._open) > _MOST_OPEN:
                del self._open[next(iter(self._open))]
        return source


@contextlib.contextmanager
def local_checkpoint(path: str, activity: Activity | None = None) -> Iterator[Path]:
    """For commands without a project: a path as it is, or a URL's download, which lasts for the block."""
    if not is_url(path):
        yield Path(path)
        return
    with tempfile.TemporaryDirectory(prefix="weightsmith-") as folder:
        yield Downloads(Path(folder)).locate(path, None, activity or Activity())


def missing_file(key: str, path: str, root: Path) -> WeightsmithError:
    full = root / path
    hint = "Paths are relative to the folder of dodo.py."
    if full.is_symlink():
        hint = "It is a link to a file that is not there."
    elif full.parent.is_dir() and (
        match := nearest(full.name, (file.name for file in full.parent.iterdir()))
    ):
        hint = f"Did you mean '{Path(path).with_name(match).as_posix()}'?"
    return WeightsmithError(
        f"{key}: {path} does not exist. {hint}" if key else f"{path} does not exist. {hint}"
    )

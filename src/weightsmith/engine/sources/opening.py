"""Checkpoints, opened and hashed once for all the artifacts that are made from them."""

import contextlib
import dataclasses
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from weightsmith.checkpoints.adapters import adapter_files
from weightsmith.checkpoints.open import checkpoint_files
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.adapters import AdapterLayout
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.globs import globs_in, without_globs
from weightsmith.engine.sources.pins import check_local_pin
from weightsmith.errors import WeightsmithError, nearest
from weightsmith.schema.source import Part, Source, is_url
from weightsmith.storage.paths import expand, portable_path
from weightsmith.storage.stamps import Stamp, settled_stamp, stamp
from weightsmith.tensors.batches import read_small
from weightsmith.tensors.digests import DigestingTensor
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.transforms.source import LoadedSource, load_source

_MOST_OPEN = 8


class _CountedTensor(Tensor):
    __slots__ = ("_source", "_tensor")

    def __init__(self, tensor: Tensor, source: "OpenSource") -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor, self._source = tensor, source

    def chunks(self) -> Iterator[Array]:
        for chunk in self._tensor.chunks():
            self._source.bytes_read += chunk.nbytes
            yield chunk

    @classmethod
    def read_batch(cls, tensors: Sequence[Self]) -> list[bytes]:
        batch = read_small([tensor._tensor for tensor in tensors])
        tensors[0]._source.bytes_read += sum(map(len, batch))
        return batch


class OpenSource:
    """A source's files on this machine, stamped before anything is read from them."""

    def __init__(
        self, spec: Source, root: Path, downloads: Downloads, activity: Activity, outputs: Sequence[str] = ()
    ) -> None:
        """Globs don't lead into the folders in `outputs`."""
        self.bytes_read = 0
        self._root, self._outputs = root, outputs
        # The files that each glob covers. Listed first, so that one that appears meanwhile is a change.
        self.globs = {pattern: expand(pattern, root, outputs) for pattern in globs_in(spec, root)}
        # The source with the matches of each glob in its place.
        self.spec = without_globs(spec, root, outputs)
        self._parts = self.spec.parts()
        # The local file or folder for each of the recipe's paths and URLs.
        self.locations = {part.path: self._locate(part, downloads, activity) for part in self._parts}
        self.stamps: dict[str, Stamp] = {}
        self._files: dict[Part, list[Path]] = {}
        for part in self._parts:
            location = self.locations[part.path]
            # A new shard changes the folder's stamp, and a newly listed one changes the index's.
            self.stamps.setdefault(portable_path(location, root), settled_stamp(location))
            self._files[part] = (adapter_files if part.role == "adapter" else checkpoint_files)(location)
            for file in self._files[part]:
                self.stamps.setdefault(portable_path(file, root), settled_stamp(file))
        self.files = list(dict.fromkeys(file for files in self._files.values() for file in files))

    @property
    def main(self) -> Path:
        """The checkpoint's file or folder, or the first of those that are averaged."""
        return self.locations[self._parts[0].path]

    @property
    def size(self) -> int:
        """What an artifact's size is compared with. Of the checkpoints in an average, only one counts."""
        others = [part for part in self._parts if part.role != "checkpoint"]
        files = {file for part in (self._parts[0], *others) for file in self._files[part]}
        return sum(found[0] for file in files if (found := self.stamps[portable_path(file, self._root)]))

    def is_unchanged(self) -> bool:
        return all(stamp(self._root / path) == was for path, was in self.stamps.items()) and all(
            expand(pattern, self._root, self._outputs) == was for pattern, was in self.globs.items()
        )

    def check_pin(self, activity: Activity) -> None:
        for part in self._parts:
            # A download is held to its pin on arrival.
            if part.sha256 and not is_url(part.path):
                check_local_pin(part.path, part.sha256, self._root, activity)

    @cached_property
    def loaded(self) -> LoadedSource:
        """Its tensors remember their digests from the first time that anyone streams them."""
        return self._load(lambda tensor: DigestingTensor(_CountedTensor(tensor, self)))

    @cached_property
    def loaded_without_digests(self) -> LoadedSource:
        return self._load(lambda tensor: _CountedTensor(tensor, self))

    def _load(self, wrap: Callable[[Tensor], Tensor]) -> LoadedSource:
        loaded = load_source(self.spec, self.locations.__getitem__)
        return dataclasses.replace(loaded, weights=loaded.weights.wrap(wrap))

    def _locate(self, part: Part, downloads: Downloads, activity: Activity) -> Path:
        if is_url(part.path):
            return downloads.locate(
                part.path, part.sha256, activity, AdapterLayout() if part.role == "adapter" else None
            )
        if not (self._root / part.path).exists():
            raise missing_file(part.key, part.path, self._root)
        return self._root / part.path


class Sources:
    def __init__(self, root: Path, downloads: Downloads, outputs: Sequence[str] = ()) -> None:
        self._root, self._outputs = root, outputs
        self.downloads = downloads
        self._open: dict[Source, OpenSource] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._lock = threading.Lock()

    def open(self, spec: Source, activity: Activity) -> OpenSource:
        with self._lock:
            lock = self._locks.setdefault(spec.parts()[0].path, threading.Lock())
        with lock:
            source = self._open.get(spec)
            if source is None or not source.is_unchanged():
                source = OpenSource(spec, self._root, self.downloads, activity, self._outputs)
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

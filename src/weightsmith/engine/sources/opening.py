"""Checkpoints, opened and hashed once for all the artifacts that are made from them."""

import contextlib
import dataclasses
import glob
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from weightsmith.checkpoints.adapters import adapter_files
from weightsmith.checkpoints.components import component_folders
from weightsmith.checkpoints.folders import natural_order
from weightsmith.checkpoints.open import checkpoint_files, open_checkpoint
from weightsmith.checkpoints.part_names import names_a_first_rank
from weightsmith.checkpoints.parts.unjoined import accounts_for_its_ranks
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads, check_local_pin
from weightsmith.engine.sources.layouts import AdapterLayout, CheckpointLayout
from weightsmith.engine.sources.remote_documents import prefetch_documents
from weightsmith.errors import WeightsmithError, nearest
from weightsmith.schema.source import Averaged, Source, SourcePart, is_url
from weightsmith.storage.paths import expand, glob_matches, portable_path
from weightsmith.storage.stamps import Stamp, stable_stamp, stamp
from weightsmith.storage.urls import public_url
from weightsmith.tensors.digests import DigestingTensor
from weightsmith.transforms.source import LoadedSource, load_source
from weightsmith.transforms.source_model import SourceModel

# How many sources stay open. The one that was used longest ago is dropped first.
_MAX_OPEN = 8


class OpenSource:
    """A source's files on this machine, stamped before anything is read from them.

    Its globs don't lead into the folders in `outputs`.
    """

    def __init__(
        self, spec: Source, root: Path, downloads: Downloads, activity: Activity, outputs: Sequence[str] = ()
    ) -> None:
        self._root = root
        self.outputs = outputs
        self._loaded: dict[tuple[str, bool], LoadedSource] = {}
        self._lock = threading.Lock()
        # The files that each glob covers. Listed first, so that one that appears meanwhile is a change.
        self.globs = {pattern: expand(pattern, root, outputs) for pattern in _globs_in(spec, root)}
        # The source with the matches of each glob in its place.
        self.spec = _expand_globs(spec, root, outputs)
        self._parts = self.spec.parts()
        # The local file or folder for each of the recipe's paths and URLs.
        self.locations = {part.path: self._locate(part, downloads, activity) for part in self._parts}
        self.stamps: dict[str, Stamp] = {}
        self._files = {part: self._list_and_stamp(part) for part in self._parts}
        self.files = list(dict.fromkeys(file for files in self._files.values() for file in files))

    @property
    def main(self) -> Path:
        """The checkpoint's file or folder, or the first of those that are averaged."""
        return self.locations[self._parts[0].path]

    @property
    def size(self) -> int:
        """The bytes that an artifact's size is compared with. Of an average's checkpoints, one counts."""
        others = [part for part in self._parts if part.role != "checkpoint"]
        files = {file for part in (self._parts[0], *others) for file in self._files[part]}
        stamps = [self.stamps[portable_path(file, self._root)] for file in files]
        return sum(size for size, *_ in filter(None, stamps))

    def is_unchanged(self) -> bool:
        """Whether no file has been touched, and no glob matches other files, since it was opened."""
        if any(stamp(self._root / path) != before for path, before in self.stamps.items()):
            return False
        return all(
            expand(pattern, self._root, self.outputs) == before for pattern, before in self.globs.items()
        )

    def check_pin(self, activity: Activity) -> None:
        """Check the pins of the local parts. A download was checked when it arrived."""
        for part in self._parts:
            if part.sha256 and not is_url(part.path):
                check_local_pin(part.path, part.sha256, self._root, activity, self._variant_of(part))

    def load(self, model: SourceModel, with_digests: bool = True) -> LoadedSource:
        """The weights. Each tensor remembers its digest from the first time that anyone streams it."""
        key = model.key(), with_digests
        with self._lock:
            if key not in self._loaded:
                loaded = load_source(self.spec, self.locations.__getitem__, model)
                self._loaded[key] = _with_digests(loaded) if with_digests else loaded
            return self._loaded[key]

    def _locate(self, part: SourcePart, downloads: Downloads, activity: Activity) -> Path:
        if is_url(part.path):
            layout = AdapterLayout() if part.role == "adapter" else CheckpointLayout(self._variant_of(part))
            local = downloads.locate(part.path, part.sha256, activity, layout)
            if part.role == "checkpoint":
                _refuse_lone_rank(part, local, self.spec.member)
            if downloads.take_new(part.path) and part.role != "mask":
                activity.set("looking for its licence")
                prefetch_documents(part.path, local, downloads)
            return local
        if not (self._root / part.path).exists():
            raise missing_file(part.key, part.path, self._root)
        return self._root / part.path

    def _list_and_stamp(self, part: SourcePart) -> list[Path]:
        location = self.locations[part.path]
        # A new shard changes the folder's stamp, and a newly listed one changes the index's.
        self._stamp(location)
        if part.role == "adapter":
            files = adapter_files(location)
        else:
            for folder in component_folders(location):
                self._stamp(folder)
            files = checkpoint_files(location, self._variant_of(part))
        for file in files:
            self._stamp(file)
        return files

    def _variant_of(self, part: SourcePart) -> str | None:
        return self.spec.variant if part.role == "checkpoint" else None

    def _stamp(self, path: Path) -> None:
        self.stamps.setdefault(portable_path(path, self._root), stable_stamp(path))


class Sources:
    """One command's open sources, so that the artifacts of a recipe share one."""

    def __init__(self, root: Path, downloads: Downloads, outputs: Sequence[str] = ()) -> None:
        self._root = root
        self.outputs = outputs
        self.downloads = downloads
        self._open: dict[Source, OpenSource] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._lock = threading.Lock()

    def open(self, spec: Source, activity: Activity) -> OpenSource:
        """The source as it was opened before if its files are unchanged, or else opened and checked anew."""
        with self._lock:
            source_lock = self._locks.setdefault(spec.parts()[0].path, threading.Lock())
        with source_lock:
            source = self._open.get(spec)
            if source is None or not source.is_unchanged():
                source = OpenSource(spec, self._root, self.downloads, activity, self.outputs)
                source.check_pin(activity)
        with self._lock:
            # Move it to the end, as the most recently used.
            self._open.pop(spec, None)
            self._open[spec] = source
            if len(self._open) > _MAX_OPEN:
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
    """The error for a path that does not exist. `key` is where the recipe names it, and may be empty."""
    message = f"{path} does not exist. {_missing_file_hint(path, root)}"
    if key:
        message = f"{key}: {message}"
    return WeightsmithError(message)


def _with_digests(loaded: LoadedSource) -> LoadedSource:
    # A tensor that is among both sets of weights gets one wrapper.
    wrap = cache(DigestingTensor)
    rounded = loaded.rounded and loaded.rounded.wrap(wrap)
    return dataclasses.replace(loaded, weights=loaded.weights.wrap(wrap), rounded=rounded)


def _missing_file_hint(path: str, root: Path) -> str:
    full = root / path
    if full.is_symlink():
        return "It is a link to a file that is not there."
    if full.parent.is_dir():
        neighbours = [file.name for file in full.parent.iterdir()]
        if match := nearest(full.name, neighbours):
            return f"Did you mean '{Path(path).with_name(match).as_posix()}'?"
    return "Paths are relative to the folder of dodo.py."


def _refuse_lone_rank(part: SourcePart, local: Path, member: str | None) -> None:
    """A download lacks the neighbours that show whether a first rank is a whole model."""
    *_, above, name = part.path.partition("?")[0].rstrip("/").split("/")
    if not (names_a_first_rank(name) or (local.is_file() and names_a_first_rank(above))):
        return
    try:
        checkpoint = open_checkpoint(local, member)
    except WeightsmithError:
        # Loading it says what is wrong, and a command may still be able to use it.
        return
    if not accounts_for_its_ranks(checkpoint):
        raise WeightsmithError(
            f"{part.key}: {public_url(part.path)} is named like the first of several ranks, and a URL "
            "doesn't show whether the others hold other weights. Download the folder with all the ranks, and "
            "give the file's path in that."
        )


def _globs_in(source: Source, root: Path) -> list[str]:
    """The globs in `source.average`. A file may have brackets in its name, so a path that exists is none."""
    if not source.average:
        return []
    local_paths = [checkpoint.path for checkpoint in source.checkpoints() if not is_url(checkpoint.path)]
    return [path for path in local_paths if glob.has_magic(path) and not (root / path).exists()]


def _expand_globs(source: Source, root: Path, outputs: Sequence[str]) -> Source:
    """The source with each glob in `average` replaced by its matches, which each get the glob's share."""
    if not source.average:
        return source
    globs = _globs_in(source, root)
    expanded: list[Averaged] = []
    for checkpoint in source.checkpoints():
        if is_url(checkpoint.path) and "*" in checkpoint.path.partition("?")[0]:
            raise WeightsmithError(
                f"source.average: {public_url(checkpoint.path)} is a glob, and those match only local files. "
                "List each URL."
            )
        if checkpoint.path in globs:
            expanded += _matches_of(checkpoint, root, outputs)
        else:
            expanded.append(checkpoint)
    if globs:
        _refuse_repeats([checkpoint.path for checkpoint in expanded if not is_url(checkpoint.path)], root)
    return replace(source, average=tuple(expanded))


def _matches_of(checkpoint: Averaged, root: Path, outputs: Sequence[str]) -> list[Averaged]:
    """The checkpoints that a glob stands for. epoch_10 comes after epoch_9, on every file system."""
    pattern = checkpoint.path
    matches = glob_matches(pattern, root, outputs)
    if not matches:
        raise WeightsmithError(f"source.average: '{pattern}' matches no file in {root.resolve()}")
    if checkpoint.sha256 and len(matches) > 1:
        raise WeightsmithError(f"source.average: sha256 pins one file, and '{pattern}' matches several")
    return [replace(checkpoint, path=match) for match in sorted(matches, key=natural_order)]


def _refuse_repeats(paths: list[str], root: Path) -> None:
    """A glob easily takes in a link such as last.pt, and then one checkpoint would count twice."""
    by_real_path: dict[str, str] = {}
    for path in paths:
        real_path = os.path.realpath(root / path)
        if first := by_real_path.get(real_path):
            problem = f"{path} is named twice" if first == path else f"{first} and {path} are one file"
            raise WeightsmithError(
                f"source.average: {problem}. Narrow the glob, or use `share` to give a checkpoint more "
                "weight."
            )
        by_real_path[real_path] = path

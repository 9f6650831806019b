"""The files that a job turns out to read, which a worker must be sent.

Only a run shows them. So a worker reports what it has looked for, gets what this machine has there, and
runs the job again. Each round sends more than was missed, so that a thousand images take a few rounds.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from weightsmith.storage.paths import is_loop, walk_with_links
from weightsmith.tracking.facts import Facts, Observer, kind_of, name_of
from weightsmith.tracking.path_names import HUB, TORCH, anchor_of, anchor_path, escape, is_utf8

# After this many missed data files with one suffix, their neighbours with that suffix are sent too.
_MISSES_BEFORE_NEIGHBOURS = 3


class ExtraInputs(NamedTuple):
    """What a worker is sent beyond the job's declared inputs."""

    files: frozenset[Path]
    # Files and folders that were only listed or tested for. The worker gets empty ones in their place.
    placeholders: frozenset[Path]
    # The download caches that they are in: each one's variable, and its folder.
    caches: dict[str, str]


class MissingInputs:
    """Collects the extra inputs for all the jobs of one model."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._files: set[Path] = set()
        self._placeholders: set[Path] = set()
        self._anchors: set[str] = set()
        self._missed_by_suffix = defaultdict[str, set[Path]](set)
        self._lock = threading.Lock()

    def extras(self) -> ExtraInputs:
        """What has been collected so far."""
        with self._lock:
            caches = {anchor.removeprefix("$"): anchor_path(anchor) for anchor in self._anchors}
            return ExtraInputs(frozenset(self._files), frozenset(self._placeholders), caches)

    def expect(self, keys: Iterable[str]) -> None:
        """Add what the last build read, except downloads: a worker may well have its own copy of those."""
        with self._lock:
            for key in keys:
                if _can_be_sent(key) and not anchor_of(name_of(key)):
                    self._add(key)

    def add_missed(self, found: Facts) -> None:
        """Add the files that a job found to be different on a worker, and others that it may read next."""
        keys = [key for key in found if _can_be_sent(key) and found[key] != self._observer.observe(key)]
        with self._lock:
            for key in keys:
                self._add(key)
                self._add_related(key)

    def _add(self, key: str) -> None:
        kind = key.partition(":")[0]
        path = self._observer.path(name_of(key))
        if kind == "folder" and path.is_dir():
            self._placeholders |= {path, *self._entries_below(path)}
        elif kind in ("read", "code", "log") and _is_visible_file(path):
            self._files.add(path)
        elif path.is_dir() or _is_visible_file(path):
            self._placeholders.add(path)

    def _add_related(self, key: str) -> None:
        kind = key.partition(":")[0]
        name = name_of(key)
        path = self._observer.path(name)
        anchor = anchor_of(name)
        if anchor and path.exists():
            self._anchors.add(anchor)
            if anchor == HUB and name != HUB:
                self._add_hub_repository(name)
            elif path.is_file():
                self._files.add(path)
        elif kind in ("read", "code") and path in self._files:
            self._add_neighbours(path, is_code=kind == "code")

    def _add_hub_repository(self, name: str) -> None:
        """Add all of the repository in the Hugging Face cache that `name` is in."""
        repository = self._observer.path("/".join(name.split("/")[:2]))
        for part in ("refs", "snapshots"):
            self._files.update(walk_with_links(repository / part))

    def _add_neighbours(self, path: Path, is_code: bool) -> None:
        """Add the files with the same suffix near a missed one, once the job seems to read many of them."""
        missed = self._missed_by_suffix[path.suffix]
        missed.add(path)
        was_listed = path in self._placeholders
        if not (is_code or was_listed or len(missed) >= _MISSES_BEFORE_NEIGHBOURS):
            return
        folder = Path(os.path.commonpath([file.parent for file in missed]))
        if self._observer.root.is_relative_to(folder):
            folder = path.parent
        for entry in self._entries_below(folder):
            if entry.suffix == path.suffix and _is_visible_file(entry):
                self._files.add(entry)

    def _entries_below(self, top: Path) -> Iterator[Path]:
        """All that is below a folder, or only its own entries if that would take in the whole project."""
        for parent, folders, names in os.walk(top, followlinks=True):
            folders[:] = [
                name
                for name in folders
                if os.path.join(parent, name) not in self._observer.outputs
                and not is_loop(Path(parent, name))
            ]
            yield from (Path(parent, name) for name in (*folders, *names) if is_utf8(escape(name)))
            if self._observer.root.is_relative_to(top):
                return


def _can_be_sent(key: str) -> bool:
    """Whether a fact names a path that a sandbox can mirror. For an absolute one, a worker needs its own."""
    name = name_of(key)
    is_relative = anchor_of(name) in (None, HUB, TORCH) and not os.path.isabs(name)
    return kind_of(key).is_path and is_relative and is_utf8(name)


def _is_visible_file(path: Path) -> bool:
    """A hidden file, such as .env, may hold secrets. It is sent only if `deps` names it."""
    return path.is_file() and not path.name.startswith(".")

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

from weightsmith.engine.facts import Facts, Observer, kind_of, name_of
from weightsmith.engine.places import HUB, TORCH, anchor_of, anchor_path, is_utf8, storable
from weightsmith.storage.paths import is_loop, walk_with_links


class Extras(NamedTuple):
    files: frozenset[Path]
    # Files and folders that were only listed or tested. Empty ones stand in for them.
    stand_ins: frozenset[Path]
    # The download caches among them: each one's variable, and its folder.
    caches: dict[str, str]


class Wanted:
    """For all the jobs of one model."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._files: set[Path] = set()
        self._stand_ins: set[Path] = set()
        self._anchors: set[str] = set()
        self._missed = defaultdict[str, set[Path]](set)
        self._lock = threading.Lock()

    def extras(self) -> Extras:
        with self._lock:
            caches = {anchor.removeprefix("$"): anchor_path(anchor) for anchor in self._anchors}
            return Extras(frozenset(self._files), frozenset(self._stand_ins), caches)

    def expect(self, keys: Iterable[str]) -> None:
        """Send what the last build read. A worker may well have its own copy of a download."""
        with self._lock:
            for key in (key for key in keys if _can_travel(key) and not anchor_of(name_of(key))):
                self._add(key)

    def add_missed(self, found: Facts) -> None:
        """`found` is what a job met on a worker."""
        keys = [key for key in found if _can_travel(key) and found[key] != self._observer.observe(key)]
        with self._lock:
            for key in keys:
                self._add(key)
                self._add_similar(key)

    def _add(self, key: str) -> None:
        path, kind = self._observer.path(name_of(key)), key.partition(":")[0]
        if kind == "folder" and path.is_dir():
            self._stand_ins |= {path, *self._below(path)}
        elif kind in ("read", "code", "log") and _is_sendable(path):
            self._files.add(path)
        elif path.is_dir() or _is_sendable(path):
            self._stand_ins.add(path)

    def _add_similar(self, key: str) -> None:
        name, kind = name_of(key), key.partition(":")[0]
        path, anchor = self._observer.path(name), anchor_of(name)
        if anchor and path.exists():
            self._anchors.add(anchor)
            if anchor == HUB and name != HUB:
                repository = self._observer.path("/".join(name.split("/")[:2]))
                self._files |= {
                    file for part in ("refs", "snapshots") for file in walk_with_links(repository / part)
                }
            elif path.is_file():
                self._files.add(path)
        elif kind in ("read", "code") and path in self._files:
            missed = self._missed[path.suffix]
            missed.add(path)
            if kind == "code" or len(missed) > 2 or path in self._stand_ins:
                common = Path(os.path.commonpath([each.parent for each in missed]))
                folder = path.parent if self._observer.root.is_relative_to(common) else common
                similar = (each for each in self._below(folder) if each.suffix == path.suffix)
                self._files |= set(filter(_is_sendable, similar))

    def _below(self, top: Path) -> Iterator[Path]:
        """All that is below a folder, or only what is in it if that would take in the whole project."""
        for parent, folders, names in os.walk(top, followlinks=True):
            folders[:] = [
                name
                for name in folders
                if os.path.join(parent, name) not in self._observer.outputs
                and not is_loop(Path(parent, name))
            ]
            yield from (Path(parent, name) for name in (*folders, *names) if is_utf8(storable(name)))
            if self._observer.root.is_relative_to(top):
                return


def _can_travel(key: str) -> bool:
    """A worker can't be given a file at an absolute path. It must have its own."""
    name = name_of(key)
    is_placed = anchor_of(name) in (None, HUB, TORCH) and not os.path.isabs(name)
    return kind_of(key).is_path and is_placed and is_utf8(name)


def _is_sendable(path: Path) -> bool:
    """A hidden file, such as .env, may hold secrets. It travels only if `deps` names it."""
    return path.is_file() and not path.name.startswith(".")

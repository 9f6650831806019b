"""A command's input folder holds copies only. The large ones are made when a Python program asks for them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

# What the checkpoint's name is replaced with, in its own name and in those that start like it.
STEM = "input"


class InputFolder(NamedTuple):
    path: str
    # The checkpoint's folder, and its name without the suffixes.
    source: str
    stem: str

    def original(self, path: str) -> str | None:
        """What a path in this folder stands for."""
        if not f"{path}{os.sep}".startswith(self.path + os.sep):
            return None
        name = path[len(self.path) + 1 :]
        first = name.partition(os.sep)[0]
        if first.partition(".")[0] == STEM:
            twin, own = (os.path.join(self.source, each) for each in (self.stem + first[len(STEM) :], first))
            if os.path.lexists(twin) or not os.path.lexists(own):
                return twin + name[len(first) :]
        return os.path.normpath(os.path.join(self.source, name))

    def places_of(self, original: str) -> list[str]:
        """The paths in this folder that stand for a file or folder beside the checkpoint."""
        name = os.path.relpath(original, self.source)
        paths = [os.path.join(self.path, each) for each in (name, STEM + name[len(self.stem) :])]
        return [path for path in dict.fromkeys(paths) if self.original(path) == original]

    def provide(self, path: str, kind: str) -> Iterator[str]:
        """Make `path` like its original, before it is used. Yields a file just before it is copied."""
        original = self.original(path)
        if original is None or not os.path.isdir(os.path.dirname(original)):
            return
        os.makedirs(path if os.path.isdir(original) else os.path.dirname(path), exist_ok=True)
        if kind == "list" and os.path.isdir(original):
            for entry in os.scandir(original):
                for place in (each for each in self.places_of(entry.path) if not os.path.lexists(each)):
                    _stand_in(place, entry.is_dir())
        elif kind != "overwrite" and os.path.isfile(original) and _is_missing(path):
            import shutil

            yield original
            shutil.copy(original, path)


def _stand_in(path: str, is_folder: bool) -> None:
    if is_folder:
        os.mkdir(path)
    else:
        open(path, "x").close()
        os.utime(path, (0, 0))


def _is_missing(path: str) -> bool:
    return not os.path.exists(path) or os.path.getmtime(path) == os.path.getsize(path) == 0

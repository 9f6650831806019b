"""Copying a large result towards the local cache while the digests that will name its files are taken.

It only saves time: `Cache.keep` stores whatever is missing, and reports why it can't.
"""

import contextlib
import os
from pathlib import Path
from typing import Self

from weightsmith.engine.cache.cache import blob_name
from weightsmith.engine.entry import OutputFile
from weightsmith.storage.atomic import remove_path
from weightsmith.storage.paths import files_under
from weightsmith.storage.store import FolderStore, copy_file

_LEAST_BYTES = 4 << 20


class EarlyCopy:
    def __init__(self, store: FolderStore, most_bytes: int) -> None:
        self._store, self._most_bytes = store, most_bytes
        self._scratch = store.scratch / os.urandom(8).hex()
        self._copied: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            remove_path(self._scratch)

    def make(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            names = files_under(folder)
            if _LEAST_BYTES <= sum((folder / name).stat().st_size for name in names) <= self._most_bytes:
                for name in names:
                    copy_file(folder / name, self._scratch / name)
                    self._copied.add(name)

    def file_under(self, files: list[OutputFile]) -> None:
        with contextlib.suppress(OSError):
            for file in files:
                if file.path in self._copied:
                    self._store.move_in(blob_name(file), self._scratch / file.path)

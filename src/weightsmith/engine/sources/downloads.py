"""Checkpoints that a URL names: which files to download, and when to look again."""

import threading
from pathlib import Path

from weightsmith.checkpoints.folders import entry_file, is_distributed_folder
from weightsmith.checkpoints.open import checkpoint_files
from weightsmith.engine.activity import Activity
from weightsmith.engine.project.state import STATE_FOLDER
from weightsmith.errors import WeightsmithError
from weightsmith.storage.remote import downloaded, fetch
from weightsmith.storage.urls import public_url

DOWNLOADS = f"{STATE_FOLDER}/downloads"


class NotDownloadedError(WeightsmithError):
    """Only the network could tell, and this command does not use it."""


class Downloads:
    """One command's downloads. It asks about a URL once at most, so all artifacts see the same file."""

    def __init__(self, root: Path, refresh: bool = False, allowed: bool = True) -> None:
        self._folder = root / DOWNLOADS
        self._refresh, self._allowed = refresh, allowed
        self._asked: dict[tuple[str, str | None], WeightsmithError | None] = {}
        self._locks: dict[str, threading.Lock] = {}

    def locate(self, url: str, sha256: str | None, activity: Activity) -> Path:
        if not self._allowed:
            if path := downloaded(url, sha256, self._folder):
                return path
            raise NotDownloadedError(f"{public_url(url)} is not downloaded")
        with self._locks.setdefault(url, threading.Lock()):
            if failure := self._asked.get((url, sha256)):
                raise WeightsmithError(str(failure))
            refresh = self._refresh and (url, sha256) not in self._asked
            try:
                path = fetch(url, sha256, self._folder, refresh, activity.set, _CheckpointLayout())
            except WeightsmithError as error:
                self._asked[url, sha256] = error
                raise
            self._asked[url, sha256] = None
            return path


class _CheckpointLayout:
    def choose(self, folder: Path, names: list[str]) -> list[str]:
        # Empty files stand in, so that a remote folder is read by the very rules for a local one.
        for name in names:
            (folder / name).touch()
        files = checkpoint_files(folder) if is_distributed_folder(folder) else [entry_file(folder)]
        for name in names:
            (folder / name).unlink(missing_ok=True)
        return [file.name for file in files]

    def companions(self, file: Path) -> list[str]:
        if is_distributed_folder(file.parent):
            return []
        return [shard.relative_to(file.parent).as_posix() for shard in checkpoint_files(file)[1:]]

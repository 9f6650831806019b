"""Checkpoints that a URL names: when to ask the server, and when to download. Also pins of local ones."""

import threading
from pathlib import Path
from typing import Literal

from weightsmith.checkpoints.open import checkpoint_files
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.layouts import CheckpointLayout
from weightsmith.errors import WeightsmithError
from weightsmith.findings import Warn
from weightsmith.progress import counted_map
from weightsmith.storage.digests import sha256_file
from weightsmith.storage.ownership import STATE_FOLDER
from weightsmith.storage.pins import Pin
from weightsmith.storage.remote.downloads import Download, DownloadLayout, LocalCopy
from weightsmith.storage.remote.receipts import valid_receipt
from weightsmith.storage.urls import public_url

DOWNLOADS = f"{STATE_FOLDER}/downloads"

# What is done about an unpinned URL that has been downloaded before:
#   reuse     Take the copy as it is.
#   ask       Ask the server whether it has changed, but never download anything.
#   download  Ask, and fetch it again if it has changed.
#   refresh   Fetch it again without asking.
Network = Literal["reuse", "ask", "download", "refresh"]


class NotDownloadedError(WeightsmithError):
    """The source is not here or has changed on the server, and this command downloads nothing."""


class Downloads:
    """One command's downloads. It asks about a URL once at most, so all artifacts see the same file."""

    def __init__(self, root: Path, network: Network = "reuse") -> None:
        self.root = root
        self._folder = root / DOWNLOADS
        self._network = network
        # For each (URL, pin, layout) that was located before: its error, or None if it succeeded.
        self._outcomes: dict[tuple[str, str | None, str], WeightsmithError | None] = {}
        self._unpinned: set[Path] = set()
        # The URLs that a build has just downloaded, and that `take_new` has not been asked about.
        self._new: set[str] = set()
        self._locks: dict[str, threading.Lock] = {}

    def locate(
        self, url: str, sha256: str | None, activity: Activity, layout: DownloadLayout | None = None
    ) -> Path:
        """The local file or folder. Of a folder, only the checkpoint is fetched unless `layout` says more."""
        layout = layout or CheckpointLayout()
        pin = Pin(sha256, url) if sha256 else None
        download = Download(url, pin, self._folder, layout, activity.set)
        key = (url, sha256, layout.name)
        with self._locks.setdefault(url, threading.Lock()):
            if failure := self._outcomes.get(key):
                raise type(failure)(str(failure))
            is_first = key not in self._outcomes
            try:
                copy = self._obtain(download, public_url(url), is_first, activity.warn)
                if download.has_received and self._network != "reuse":
                    self._new.add(url)
            except WeightsmithError as error:
                self._outcomes[key] = error
                raise
            self._outcomes[key] = None
            if download.may_change:
                self._unpinned.add(copy.path)
            return copy.path

    def take_new(self, url: str) -> bool:
        """True once, after a build has downloaded this URL."""
        is_new = url in self._new
        self._new.discard(url)
        return is_new

    def may_change(self, local: Path) -> bool:
        """Whether a file or folder is, or lies in, a download that nothing pins."""
        return not self._unpinned.isdisjoint([local, *local.parents])

    def version_of(self, local: Path) -> str | None:
        """The commit that a download from the Hub was made at."""
        key = local.relative_to(self._folder).parts[0]
        receipt = valid_receipt(self._folder / key)
        if receipt is None:
            return None
        return receipt.version

    def _obtain(self, download: Download, shown: str, is_first: bool, warn: Warn) -> LocalCopy:
        """Reuse or fetch a download, as `Network` describes. `is_first` is False once it has been located."""
        if self._network == "refresh":
            return download.fetch(refresh=is_first)
        copy = download.find()
        if copy is None:
            if self._network == "ask":
                raise NotDownloadedError(f"{shown} is not downloaded")
            return download.fetch(refresh=False)
        if self._network == "reuse" or not is_first or not download.may_change:
            return copy

        try:
            has_changed = download.has_changed(copy.receipt)
        except WeightsmithError as error:
            warn(
                "not-checked",
                f"{shown} could not be checked for changes, so the earlier download is used: {error}",
            )
            return copy
        if has_changed is False:
            return copy
        server_cannot_tell = f"the server of {shown} doesn't say whether it has changed"
        if self._network == "ask":
            if has_changed:
                raise NotDownloadedError(f"{shown} has changed on the server")
            warn("not-checked", f"{server_cannot_tell}. `doit` downloads it again to see.")
            return copy
        copy = download.fetch(refresh=True)
        if has_changed is None and not all(copy.receipt.tags.values()):
            warn(
                "downloaded-again",
                f"{server_cannot_tell}, so each build downloads it again. Pin it with source.sha256.",
            )
        return copy


def checkpoint_digests(location: Path, variant: str | None = None) -> dict[str, str]:
    """The SHA-256 of each of a checkpoint's files, by its name in their folder."""
    files = checkpoint_files(location, variant)
    folder = location if location.is_dir() else location.parent
    names = [file.relative_to(folder).as_posix() for file in files]
    digests = counted_map(sha256_file, files, [file.stat().st_size for file in files])
    return dict(zip(names, digests, strict=True))


def check_local_pin(
    path: str, sha256: str, root: Path, activity: Activity, variant: str | None = None
) -> None:
    """Raise an error unless the checkpoint at `path` matches the pin `sha256`."""
    activity.set("checking sha256")
    Pin(sha256, path).check(checkpoint_digests(root / path, variant))

"""Checkpoints that a URL names: which files to download, and when to look again."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from weightsmith.checkpoints.folders import entry_file, is_distributed_folder
from weightsmith.checkpoints.open import checkpoint_files, open_checkpoint
from weightsmith.checkpoints.tree import tensors_in
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.pins import PINS
from weightsmith.errors import DamagedError, WeightsmithError
from weightsmith.storage.ownership import STATE_FOLDER
from weightsmith.storage.pins import Pin
from weightsmith.storage.receipts import Receipt, valid_receipt
from weightsmith.storage.remote import Download, Layout
from weightsmith.storage.urls import public_url
from weightsmith.tensors.tensor import Tensor

DOWNLOADS = f"{STATE_FOLDER}/downloads"


# What is done about an unpinned URL that has been downloaded before. "reuse" takes the copy as it is. "ask"
# asks the server whether it has changed and never downloads, and "download" also fetches what has changed.
# "refresh" fetches it again without asking.
Network = Literal["reuse", "ask", "download", "refresh"]


class NotDownloadedError(WeightsmithError):
    """Only a download could tell, and this command makes none."""


class Downloads:
    """One command's downloads. It asks about a URL once at most, so all artifacts see the same file."""

    def __init__(self, root: Path, network: Network = "reuse") -> None:
        self._root, self._network = root, network
        self._asked: dict[tuple[str, str | None, str], WeightsmithError | None] = {}
        self._changeable: set[Path] = set()
        self._locks: dict[str, threading.Lock] = {}

    def locate(self, url: str, sha256: str | None, activity: Activity, layout: Layout | None = None) -> Path:
        """The local file or folder. Of a folder, only the checkpoint is fetched unless `layout` says more."""
        layout = layout or _CheckpointLayout()
        pin = Pin(sha256, url, self._root / PINS) if sha256 else None
        download = Download(url, pin, self._root / DOWNLOADS, layout, activity.set)
        key = url, sha256, layout.name
        with self._locks.setdefault(url, threading.Lock()):
            if failure := self._asked.get(key):
                raise type(failure)(str(failure))
            try:
                is_first = key not in self._asked
                path, receipt = self._bring(download, public_url(url), is_first, activity.warnings.append)
            except WeightsmithError as error:
                self._asked[key] = error
                raise
            self._asked[key] = None
            if download.may_change:
                self._changeable.add(path)
            if pin and self._network != "ask":
                pin.accept(receipt.sha256, activity.warnings.append)
            return path

    def may_change(self, local: Path) -> bool:
        """Whether a file or folder is, or lies in, a download that nothing pins."""
        return not self._changeable.isdisjoint([local, *local.parents])

    def _bring(
        self, download: Download, shown: str, is_first: bool, warn: Callable[[str], None]
    ) -> tuple[Path, Receipt]:
        if self._network == "refresh":
            return download.fetch(refresh=is_first)
        found = download.find()
        has_changed: bool | None = False
        if found and is_first and download.may_change and self._network != "reuse":
            try:
                has_changed = download.has_changed(found[1])
            except WeightsmithError as error:
                warn(f"{shown} could not be checked for changes, so the earlier download is used: {error}")
        untold = f"the server of {shown} doesn't say whether it has changed"
        if self._network == "ask":
            if found is None or has_changed:
                raise NotDownloadedError(
                    f"{shown} {'has changed on the server' if found else 'is not downloaded'}"
                )
            if has_changed is None:
                warn(f"{untold}. `doit` downloads it again to see.")
            return found
        if found and has_changed is False:
            return found
        path, receipt = download.fetch(refresh=found is not None)
        if has_changed is None and not all(receipt.tags.values()):
            warn(f"{untold}, so each build downloads it again. Pin it with source.sha256.")
        return path, receipt

    def version_of(self, local: Path) -> str | None:
        """The commit that a download from the Hub was made at."""
        downloads = self._root / DOWNLOADS
        receipt = valid_receipt(downloads / local.relative_to(downloads).parts[0])
        return receipt.version if receipt else None

    def names_in(self, url: str, activity: Activity) -> tuple[list[str], str | None]:
        """Ask the server for a folder's files, without fetching any. The Hub also tells the commit."""
        origin, found = Download(url, None, self._root / DOWNLOADS, _CheckpointLayout(), activity.set).look()
        return [found] if isinstance(found, str) else found, origin.version


@dataclass(frozen=True)
class ChosenFiles:
    """A layout for more than a checkpoint, such as a model's configuration and tokenizer beside it.

    The files land in one folder, and from the Hub they are all of one commit. An index brings its shards.
    """

    # Says what is chosen. Another choice from the same URL needs another name.
    name: str
    # Given the names of all the files, on the Hub with those of subfolders.
    pick: Callable[[list[str]], list[str]]

    def choose(self, folder: Path, names: list[str]) -> list[str]:
        return self.pick(names)

    def companions(self, file: Path) -> list[str]:
        if not file.name.endswith(".index.json"):
            return []
        return _CheckpointLayout().companions(file)

    def verify(self, path: Path) -> None:
        _CheckpointLayout().verify(path)


class _CheckpointLayout:
    name = ""

    def choose(self, folder: Path, names: list[str]) -> list[str]:
        # Empty local files stand in for the remote ones, so that the rules for a local folder can choose
        # among them.
        for name in names:
            top, is_folder, _ = name.partition("/")
            (folder / top).mkdir(exist_ok=True) if is_folder else (folder / top).touch()
        files = checkpoint_files(folder) if is_distributed_folder(folder) else [entry_file(folder)]
        return [file.relative_to(folder).as_posix() for file in files]

    def companions(self, file: Path) -> list[str]:
        if is_distributed_folder(file.parent):
            return []
        return [shard.relative_to(file.parent).as_posix() for shard in checkpoint_files(file)[1:]]

    def verify(self, path: Path) -> None:
        try:
            for tensor in tensors_in(open_checkpoint(path).tree):
                for _ in tensor.chunks() if isinstance(tensor, Tensor) else ():
                    pass
        except DamagedError:
            raise
        except WeightsmithError:
            # The file is not damaged, so downloading it again wouldn't help. A command may still be able to
            # use it.
            return

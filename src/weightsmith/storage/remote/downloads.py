"""Sources that a URL names, as local files. A download appears whole and verified, or not at all."""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from weightsmith.errors import DamagedError, WeightsmithError
from weightsmith.progress import following
from weightsmith.storage.atomic import sync_tree
from weightsmith.storage.digests import digest_json, sha256_file
from weightsmith.storage.flat_names import is_device
from weightsmith.storage.locks import locked
from weightsmith.storage.ownership import Owned, discard
from weightsmith.storage.paths import files_under, stays_inside
from weightsmith.storage.pins import Pin
from weightsmith.storage.remote.receipts import (
    FILES,
    PARTIAL,
    RECEIPT,
    InterruptedDownloadError,
    PartialFile,
    Receipt,
    can_resume,
    clear_old_partials,
    valid_receipt,
    write_receipt,
)
from weightsmith.storage.urls import HTTP_SCHEMES, public_url, scheme_of

if TYPE_CHECKING:
    from weightsmith.storage.remote.origins import Origin

T = TypeVar("T")
# Told what is being done.
Progress = Callable[[str], None]

# The pauses between tries.
RETRY_SECONDS = (0.5, 2.0, 6.0)
# The Hub counts requests in windows of five minutes.
LONGEST_WAIT_SECONDS = 300
# How often the whole is downloaded, if it arrives damaged or is replaced on the way.
_MAX_ROUNDS = 3
# The scratch folder in which a layout chooses among a remote folder's files.
_LISTING = "listing"
_AT_A_COMMIT = re.compile(r"hf://[^@]+@[0-9a-f]{40}(/|$)")


class DownloadLayout(Protocol):
    """Says which remote files belong to a download, and whether they can be read."""

    @property
    def name(self) -> str:
        """Downloads of one URL are kept apart by this."""

    def choose(self, folder: Path, names: list[str]) -> list[str]:
        """Which of a remote folder's files to download. `folder` is empty, and stands for it in messages."""

    def companions(self, file: Path) -> list[str]:
        """The files that a downloaded one needs beside it. After an error, the download is not kept."""

    def verify(self, path: Path) -> None:
        """Raise DamagedError if the downloaded file or folder can't be read to its end."""


class LocalCopy(NamedTuple):
    """A finished download: the file or folder to open, and its receipt."""

    path: Path
    receipt: Receipt


class _ChangedDuringDownloadError(WeightsmithError):
    """A file was replaced on the server before the last one had arrived."""


class Download:
    """One URL's files below `downloads`."""

    def __init__(
        self, url: str, pin: Pin | None, downloads: Path, layout: DownloadLayout, progress: Progress
    ) -> None:
        self._url = url
        self._shown = public_url(url)
        self._pin = pin
        self._downloads = downloads
        self._layout = layout
        self._progress = progress
        self._folder = downloads / self._key(pin)
        self._scratch = downloads / PARTIAL / self._folder.name
        self._new_files = self._scratch / FILES
        self._origin: Origin | None = None
        # Whether `fetch` has brought other files than were here.
        self.has_received = False
        # The files of the download that is being replaced, by their SHA-256.
        self._previous_files: dict[str, Path] = {}

    @property
    def may_change(self) -> bool:
        """False if a pin, a commit of the Hub or an object's version fixes the content."""
        # The only query that a public URL keeps is the version.
        has_version = "?" in self._shown
        return not (self._pin or has_version or _AT_A_COMMIT.match(self._url))

    def find(self) -> LocalCopy | None:
        """The earlier download, if it is here and intact. The network is not used."""
        folders = [self._folder]
        if self._pin:
            # A pin that is added to a recipe may match what was downloaded without it.
            folders.append(self._downloads / self._key(None))
        for folder in folders:
            receipt = valid_receipt(folder)
            if receipt and (self._pin is None or self._pin.matches(receipt.sha256)):
                return LocalCopy(folder / FILES / receipt.entry, receipt)
        return None

    def has_changed(self, receipt: Receipt) -> bool | None:
        """Ask the server once whether its files differ, without fetching any. None if it can't tell."""
        from weightsmith.storage.remote.retries import describe_failure

        self._progress(f"looking up {self._shown}")
        try:
            return self._open_origin(use_copies=False).differs(receipt)
        except WeightsmithError:
            raise
        except Exception as error:
            raise WeightsmithError(describe_failure(error, self._url)) from None

    def fetch(self, refresh: bool) -> LocalCopy:
        """Download the files unless they are here. With `refresh`, unpinned ones are fetched even so."""
        refresh = refresh and self._pin is None
        with locked(self._downloads / "locks" / self._folder.name):
            if not refresh and (copy := self.find()):
                return copy
            clear_old_partials(self._downloads)
            keep_partial = False
            try:
                return self._download(refresh)
            except (InterruptedDownloadError, KeyboardInterrupt):
                keep_partial = can_resume(self._scratch)
                raise
            except WeightsmithError as error:
                raise WeightsmithError(self._with_url_for_paths(str(error))) from None
            finally:
                if not keep_partial:
                    discard(self._scratch)

    def _download(self, refresh: bool) -> LocalCopy:
        previous = valid_receipt(self._folder) if refresh else None
        if previous:
            files = self._folder / FILES
            self._previous_files = {digest: files / name for name, digest in previous.sha256.items()}
        is_resumed = can_resume(self._scratch)
        try:
            receipt = self._receive_verified(previous, use_copies=not refresh)
        except InterruptedDownloadError:
            raise
        except WeightsmithError:
            used_copy = self._origin is not None and self._origin.used_copy
            if not (is_resumed or used_copy):
                raise
            # Another program's copy, or what an earlier run left, may be old or damaged.
            discard(self._scratch)
            receipt = self._receive_verified(previous, use_copies=False)
        # The same bytes leave the old files in place, so that nothing made from them looks stale.
        if previous is None or (previous.entry, previous.sha256) != (receipt.entry, receipt.sha256):
            self._install(receipt)
            self.has_received = True
        write_receipt(self._folder, receipt, self._scratch)
        return LocalCopy(self._folder / FILES / receipt.entry, receipt)

    def _install(self, receipt: Receipt) -> None:
        """Move the receipt's files from the scratch folder to their place, replacing an earlier download."""
        for name in files_under(self._new_files):
            if name not in receipt.sha256:
                discard(self._new_files / name)
        sync_tree(self._new_files)
        discard(self._folder / RECEIPT)
        discard(self._folder / FILES)
        Owned(self._folder).move_in(self._new_files, FILES)

    def _receive_verified(self, previous: Receipt | None, use_copies: bool) -> Receipt:
        """Get files that were all on the server at one moment, that can be read, and that match the pin."""
        failed_rounds: list[dict[str, str]] = []
        while True:
            origin, listing = self._look_up(use_copies)
            if previous and origin.version and origin.version == previous.version:
                return previous
            digests: dict[str, str] = {}
            try:
                entry, was_replaced = self._receive(origin, listing, digests)
                # Two equal downloads show that the file didn't change, even if the server gives each answer a
                # new date.
                if was_replaced and digests not in failed_rounds:
                    raise _ChangedDuringDownloadError(
                        f"{self._shown} keeps changing on the server while it is downloaded. "
                        "Try again when its upload is over, or name a copy that stays as it is."
                    )
                if not (self._pin and self._pin.matches(digests)):
                    self._progress(f"reading {entry or self._shown}")
                    self._layout.verify(self._new_files / entry)
            except (DamagedError, _ChangedDuringDownloadError):
                discard(self._scratch)
                if digests in failed_rounds or len(failed_rounds) + 1 == _MAX_ROUNDS:
                    raise
                failed_rounds.append(digests)
                continue
            if self._pin:
                self._pin.check(digests)
            return Receipt(origin.version, entry, digests, tags=origin.tags)

    def _look_up(self, use_copies: bool) -> tuple["Origin", str | list[str]]:
        """Connect, and ask the server for the file's name, or the names of the folder's files."""
        self._progress(f"looking up {self._shown}")
        origin = self._with_retries(self._shown, lambda: self._open_origin(use_copies))
        self._origin = origin
        return origin, self._with_retries(self._shown, origin.look_up)

    def _receive(
        self, origin: "Origin", listing: str | list[str], digests: dict[str, str]
    ) -> tuple[str, bool]:
        """Download the files and their companions, adding each one's SHA-256 to `digests` as it arrives.

        Returns the file to open (empty for the folder), and whether the server replaced any meanwhile.
        """
        # `remote_names` has each file's name on the server, by its name here.
        if isinstance(listing, str):
            # The server's name for the file is only a label, and may be one that no folder can hold.
            entry = listing if _is_portable_name(listing) else "download"
            remote_names = {entry: listing}
        else:
            entry = ""
            remote_names = {name: name for name in self._choose(listing)}
        self._new_files.mkdir(parents=True, exist_ok=True)
        for name, remote_name in remote_names.items():
            shown = self._shown if entry else f"{name} of {self._shown}"
            digests[name] = self._receive_file(origin, remote_name, name, shown)
        # An index of components brings their indexes, and those bring their shards.
        received = list(remote_names)
        for _ in range(2):
            received = [
                name for name in dict.fromkeys(self._companions(received)) if name not in remote_names
            ]
            for name in received:
                remote_names[name] = name
                digests[name] = self._receive_file(origin, name, name, f"{name} of {self._shown}")

        def any_has_changed() -> bool:
            return any(origin.has_changed(name) for name in remote_names.values())

        return entry, self._with_retries(self._shown, any_has_changed)

    def _choose(self, names: list[str]) -> list[str]:
        folder = self._scratch / _LISTING
        discard(folder)
        folder.mkdir(parents=True)
        portable = [name for name in names if all(map(_is_portable_name, name.split("/")))]
        return self._layout.choose(folder, portable)

    def _companions(self, names: list[str]) -> list[str]:
        return [
            posixpath.join(posixpath.dirname(name), companion)
            for name in names
            for companion in self._layout.companions(self._new_files / name)
        ]

    def _receive_file(self, origin: "Origin", remote_name: str, name: str, shown: str) -> str:
        """Download one file into the scratch folder, and return its SHA-256."""
        target = PartialFile(self._scratch, name)

        def get() -> None:
            self._progress(f"downloading {name}")
            with following() as reach:
                origin.get(remote_name, target, reach)

        while True:
            size_before = target.size
            try:
                self._with_retries(shown, get)
                break
            except InterruptedDownloadError:
                # A large download may break many times. Only tries that make no progress count towards the
                # limit.
                if target.size <= size_before:
                    raise
        self._progress(f"hashing {name}")
        return sha256_file(target.path)

    def _open_origin(self, use_copies: bool) -> "Origin":
        scheme = scheme_of(self._url)
        if scheme == "hf":
            from weightsmith.storage.remote.hub import HubOrigin

            return HubOrigin(self._url, self._pin is not None, use_copies, self._previous_files)
        if scheme in HTTP_SCHEMES:
            from weightsmith.storage.remote.web import WebOrigin

            return WebOrigin(self._url)
        from weightsmith.storage.remote.origins import FsspecOrigin

        return FsspecOrigin(self._url)

    def _with_retries(self, shown: str, step: Callable[[], T]) -> T:
        """Run a step that uses the network. If it keeps failing, raise an error about `shown`."""
        from weightsmith.storage.remote import retries

        def on_retry(error: BaseException, seconds: float) -> None:
            cause = retries.describe_failure(error, self._url)
            self._progress(f"{cause}; trying again in {seconds:.0f} s")

        try:
            return retries.with_retries(step, RETRY_SECONDS, LONGEST_WAIT_SECONDS, on_retry)
        except Exception as error:
            if isinstance(error, WeightsmithError) or retries.is_disk_error(error):
                raise
            tries = len(RETRY_SECONDS) + 1
            raise retries.download_error(error, self._url, shown, tries, LONGEST_WAIT_SECONDS) from None

    def _key(self, pin: Pin | None) -> str:
        """The name of the download's folder. Any change to it makes users download their sources again."""
        key: object = self._url
        if pin:
            # Pinned content stays the same when its URL is signed anew.
            key = [self._shown, pin.value, False]
        elif "?" in self._shown:
            # Only a version is left of a URL's query, and what is stored under this key is that very version.
            key = [self._url, "version"]
        if self._layout.name:
            key = [key, self._layout.name]
        return digest_json(key)[:32]

    def _with_url_for_paths(self, message: str) -> str:
        """Reword a message about scratch files, which are gone by the time it is read, to name the URL."""
        file_name = self._shown.partition("?")[0].rstrip("/").rpartition("/")[2]
        for folder in (self._new_files, self._scratch / _LISTING):
            message = message.replace(str(folder / file_name), self._shown)
            message = message.replace(str(folder), self._shown.rstrip("/"))
        return message


def _is_portable_name(name: str) -> bool:
    """Whether every system can hold a file of this name."""
    return (
        stays_inside(name)
        and name.isprintable()
        and len(name.encode(errors="replace")) < 200
        and set(name).isdisjoint('/:*?"<>|')
        and not is_device(name)
    )

"""Sources that a URL names, as local files. A download appears whole and verified, or not at all."""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from weightsmith.errors import DamagedError, WeightsmithError
from weightsmith.storage.atomic import sync_tree
from weightsmith.storage.digests import digest_json, sha256_file
from weightsmith.storage.flat_names import is_device
from weightsmith.storage.locks import locked
from weightsmith.storage.ownership import Owned, discard
from weightsmith.storage.partials import (
    PARTIAL,
    InterruptedDownloadError,
    PartialFile,
    can_resume,
    clear_old_partials,
)
from weightsmith.storage.paths import files_under, stays_inside
from weightsmith.storage.pins import Pin
from weightsmith.storage.receipts import FILES, RECEIPT, Receipt, valid_receipt, write_receipt
from weightsmith.storage.urls import HTTP_SCHEMES, public_url, scheme_of

if TYPE_CHECKING:
    from weightsmith.storage.origins import Origin

T = TypeVar("T")
# Told what is being done, and what share of it is done if that is known.
Progress = Callable[[str, float | None], None]

# The pauses between tries.
RETRY_SECONDS = (0.5, 2.0, 6.0)
# The Hub counts requests in windows of five minutes.
LONGEST_WAIT_SECONDS = 300
# How often the whole is downloaded, if it arrives damaged or is replaced on the way.
_ROUNDS = 3
_CHOOSING = "choosing"
_AT_A_COMMIT = re.compile(r"hf://[^@]+@[0-9a-f]{40}(/|$)")


class Layout(Protocol):
    """Which files belong together."""

    @property
    def name(self) -> str:
        """Downloads of one URL are kept apart by this."""

    def choose(self, folder: Path, names: list[str]) -> list[str]:
        """Which of a remote folder's files to download. `folder` is empty, and stands for it in messages."""

    def companions(self, file: Path) -> list[str]:
        """The files that one needs beside it. An error keeps the download from being kept."""

    def verify(self, path: Path) -> None:
        """Raise DamagedError if the downloaded file or folder can't be read to its end."""


class Download:
    """One URL's files below `downloads`."""

    def __init__(
        self, url: str, pin: Pin | None, downloads: Path, layout: Layout, progress: Progress
    ) -> None:
        self._url, self._shown, self._pin = url, public_url(url), pin
        self._downloads, self._layout, self._progress = downloads, layout, progress
        self._scratch = downloads / PARTIAL / self._key(pin)
        self._files = self._scratch / FILES
        self._origin: Origin | None = None
        # The files of the download that is being replaced, by their SHA-256.
        self._earlier: dict[str, Path] = {}

    def find(self) -> tuple[Path, Receipt] | None:
        """The local file or folder, if it is here and intact. The network is not used."""
        pin = self._pin
        # A pin that is added to a recipe may fit what was downloaded without it.
        for key in dict.fromkeys([self._key(pin), self._key(pin, is_covered=False), self._key(None)]):
            receipt = valid_receipt(self._downloads / key)
            if receipt and (pin is None or pin.fits(receipt.sha256)):
                path = self._downloads / key / FILES / receipt.entry
                if receipt.is_verified or self._is_readable(path, receipt):
                    return path, receipt
        return None

    @property
    def may_change(self) -> bool:
        """False if a pin, a commit of the Hub or an object's version fixes the content."""
        return not (self._pin or "?" in self._shown or _AT_A_COMMIT.match(self._url))

    def has_changed(self, receipt: Receipt) -> bool | None:
        """Ask the server once, without fetching anything. None if it can't tell."""
        from weightsmith.storage.transfers import describe_failure

        self._progress(f"looking up {self._shown}", None)
        try:
            return self._open(use_copies=False).differs(receipt)
        except WeightsmithError:
            raise
        except Exception as error:
            raise WeightsmithError(describe_failure(error, self._url)) from None

    def fetch(self, refresh: bool) -> tuple[Path, Receipt]:
        """The local file or folder. With `refresh`, one without a pin is looked at again."""
        refresh = refresh and self._pin is None
        with locked(self._downloads / "locks" / self._scratch.name):
            if not refresh and (found := self.find()):
                return found
            clear_old_partials(self._downloads)
            may_go_on = False
            try:
                return self._download(refresh)
            except (InterruptedDownloadError, KeyboardInterrupt):
                may_go_on = can_resume(self._scratch)
                raise
            except WeightsmithError as error:
                raise WeightsmithError(self._naming_url(str(error))) from None
            finally:
                if not may_go_on:
                    discard(self._scratch)

    def look(self, use_copies: bool = False) -> tuple["Origin", str | list[str]]:
        """Ask the server for the file's name, or the names of the folder's files."""
        self._progress(f"looking up {self._shown}", None)
        origin = self._origin = self._trying(self._shown, lambda: self._open(use_copies))
        return origin, self._trying(self._shown, origin.look)

    def _download(self, refresh: bool) -> tuple[Path, Receipt]:
        before = valid_receipt(self._downloads / self._key(None)) if refresh else None
        if before:
            files = self._downloads / self._key(None) / FILES
            self._earlier = {digest: files / name for name, digest in before.sha256.items()}
        is_resumed = can_resume(self._scratch)
        try:
            receipt = self._receive_sound(before, use_copies=not refresh)
        except WeightsmithError as error:
            is_second_hand = is_resumed or (self._origin and self._origin.used_copy)
            if isinstance(error, InterruptedDownloadError) or not is_second_hand:
                raise
            # Another program's copy, or what an earlier run left, may be old or damaged.
            discard(self._scratch)
            receipt = self._receive_sound(before, use_copies=False)
        is_covered = self._pin is not None and self._pin.covers(receipt.sha256)
        folder = self._downloads / self._key(self._pin, is_covered)
        # The same bytes leave the old files in place, so that nothing made from them looks stale.
        if before is None or (before.entry, before.sha256) != (receipt.entry, receipt.sha256):
            for name in {*files_under(self._files)} - receipt.sha256.keys():
                discard(self._files / name)
            sync_tree(self._files)
            discard(folder / RECEIPT)
            discard(folder / FILES)
            Owned(folder).move_in(self._files, FILES)
        write_receipt(folder, receipt, self._scratch)
        return folder / FILES / receipt.entry, receipt

    def _receive_sound(self, before: Receipt | None, use_copies: bool) -> Receipt:
        """Files that were all on the server at one moment, that can be read, and that fit the pin."""
        earlier: list[dict[str, str]] = []
        while True:
            digests: dict[str, str] = {}
            origin, found = self.look(use_copies)
            if before and before.is_verified and origin.version and origin.version == before.version:
                return before
            try:
                entry, is_mixed = self._receive(origin, found, digests)
                # Two equal downloads show that the file didn't change, even if the server gives each answer a
                # new date.
                if is_mixed and digests not in earlier:
                    raise _MixedError(
                        f"{self._shown} keeps changing on the server while it is downloaded. "
                        "Try again when its upload is over, or name a copy that stays as it is."
                    )
                if not (self._pin and self._pin.covers(digests)):
                    self._progress(f"reading {entry or self._shown}", None)
                    self._layout.verify(self._files / entry)
            except (DamagedError, _MixedError):
                discard(self._scratch)
                if digests in earlier or len(earlier) + 1 == _ROUNDS:
                    raise
                earlier.append(digests)
                continue
            if self._pin:
                self._pin.check(digests)
            return Receipt(origin.version, entry, digests, is_verified=True, tags=origin.tags)

    def _receive(self, origin: "Origin", found: str | list[str], digests: dict[str, str]) -> tuple[str, bool]:
        """Fills `digests`. Gives the file to open, and whether any file was replaced meanwhile."""
        if isinstance(found, str):
            # The server's name for the file is only a label, and may be one that no folder can hold.
            entry = found if _is_plain_name(found) else "download"
            names = {entry: found}
        else:
            discard(folder := self._scratch / _CHOOSING)
            folder.mkdir(parents=True)
            plain = [name for name in found if all(map(_is_plain_name, name.split("/")))]
            entry, names = "", {name: name for name in self._layout.choose(folder, plain)}
        self._files.mkdir(parents=True, exist_ok=True)
        for local, name in list(names.items()):
            digests[local] = self._get(
                origin, name, local, self._shown if entry else f"{name} of {self._shown}"
            )
        for name in [name for first in names for name in self._companions(first)]:
            if name not in names:
                names[name] = name
                digests[name] = self._get(origin, name, name, f"{name} of {self._shown}")
        return entry, self._trying(self._shown, lambda: any(map(origin.has_changed, names.values())))

    def _companions(self, name: str) -> list[str]:
        return [
            posixpath.join(posixpath.dirname(name), each)
            for each in self._layout.companions(self._files / name)
        ]

    def _open(self, use_copies: bool) -> "Origin":
        if scheme_of(self._url) == "hf":
            from weightsmith.storage.hub import HubOrigin

            return HubOrigin(self._url, self._pin is not None, use_copies, self._earlier)
        if scheme_of(self._url) in HTTP_SCHEMES:
            from weightsmith.storage.web import WebOrigin

            return WebOrigin(self._url)
        from weightsmith.storage.origins import FsspecOrigin

        return FsspecOrigin(self._url)

    def _get(self, origin: "Origin", name: str, local_name: str, shown: str) -> str:
        target, stage = PartialFile(self._scratch, local_name), f"downloading {local_name}"
        self._progress(stage, None)
        while True:
            had = target.size
            try:
                self._trying(
                    shown, lambda: origin.get(name, target, lambda share: self._progress(stage, share))
                )
                break
            except InterruptedDownloadError:
                # A large download may break many times. Only tries that make no progress count towards the
                # limit.
                if target.size <= had:
                    raise
        self._progress(f"hashing {local_name}", None)
        return sha256_file(target.path)

    def _trying(self, shown: str, step: Callable[[], T]) -> T:
        from weightsmith.storage import transfers
        from weightsmith.storage.retries import with_retries

        def say(error: BaseException, seconds: float) -> None:
            cause = transfers.describe_failure(error, self._url)
            self._progress(f"{cause}; trying again in {seconds:.0f} s", None)

        try:
            return with_retries(step, RETRY_SECONDS, LONGEST_WAIT_SECONDS, say)
        except Exception as error:
            if isinstance(error, WeightsmithError) or transfers.is_disk_error(error):
                raise
            tries = len(RETRY_SECONDS) + 1
            raise transfers.download_error(error, self._url, shown, tries, LONGEST_WAIT_SECONDS) from None

    def _is_readable(self, path: Path, receipt: Receipt) -> bool:
        """For a download that was kept without being read through."""
        try:
            if not (self._pin and self._pin.covers(receipt.sha256)):
                self._layout.verify(path)
        except DamagedError:
            return False
        return True

    def _key(self, pin: Pin | None, is_covered: bool = True) -> str:
        """What a pin covers stays the same when its URL is signed anew. Shards that it doesn't may not."""
        key: object = self._url
        if pin:
            key = [self._shown if is_covered else self._url, pin.value, not is_covered]
        elif "?" in self._shown:
            # What is stored under the bare URL may be the latest version, and not the version that this URL
            # names.
            key = [self._url, "version"]
        return digest_json([key, self._layout.name] if self._layout.name else key)[:32]

    def _naming_url(self, message: str) -> str:
        """A message about files that are gone, as one about where they came from."""
        for folder in (self._files, self._scratch / _CHOOSING):
            whole = str(folder / self._shown.partition("?")[0].rstrip("/").rpartition("/")[2])
            message = message.replace(whole, self._shown).replace(str(folder), self._shown.rstrip("/"))
        return message


class _MixedError(WeightsmithError):
    """A file was replaced on the server before the last one had arrived."""


def _is_plain_name(name: str) -> bool:
    is_portable = (
        len(name.encode(errors="replace")) < 200 and not {*name} & {*'/:*?"<>|'} and not is_device(name)
    )
    return stays_inside(name) and name.isprintable() and is_portable

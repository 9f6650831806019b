"""Sources that a URL names, as local files. A download appears whole and verified, or not at all."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from weightsmith.errors import WeightsmithError
from weightsmith.storage.atomic import remove_path, replace_path, sync_tree
from weightsmith.storage.digests import digest_json, sha256_file
from weightsmith.storage.locks import locked
from weightsmith.storage.paths import stays_inside
from weightsmith.storage.receipts import FILES, Receipt, valid_receipt, write_receipt
from weightsmith.storage.urls import HTTP_SCHEMES, S3_SCHEMES, public_url, scheme_of

if TYPE_CHECKING:
    from weightsmith.storage.origins import Origin

T = TypeVar("T")
# Told what is being done, and what share of it is done if that is known.
Progress = Callable[[str, float | None], None]

# The pauses between tries.
RETRY_SECONDS = (0.5, 2.0, 6.0)
_PARTIAL = "partial"
_CREDENTIALS_HINTS = {
    "hf": "Log in with `hf auth login`, or set HF_TOKEN.",
    **dict.fromkeys(HTTP_SCHEMES, "A signed URL may have expired; passwords are read from ~/.netrc."),
    **dict.fromkeys(S3_SCHEMES, "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."),
}


class Layout(Protocol):
    """Which files belong together."""

    def choose(self, folder: Path, names: list[str]) -> list[str]:
        """Which of a remote folder's files to download. `folder` is empty, and stands for it in messages."""

    def companions(self, file: Path) -> list[str]:
        """The files that one needs beside it. An error keeps the download from being kept."""


def downloaded(url: str, sha256: str | None, downloads: Path) -> Path | None:
    """The local file or folder for `url`, if it is here and intact. The network is not used."""
    # A pin that is added to a recipe may fit what was downloaded without it.
    for key in dict.fromkeys([_key(url, sha256), _key(url, sha256, has_shards=True), _key(url, None)]):
        receipt = valid_receipt(downloads / key)
        if receipt and (not sha256 or receipt.sha256.get(receipt.entry) == sha256.lower()):
            return downloads / key / FILES / receipt.entry
    return None


def fetch(
    url: str, sha256: str | None, downloads: Path, refresh: bool, progress: Progress, layout: Layout
) -> Path:
    """The local file or folder for `url`. With `refresh`, one without a pin is looked at again."""
    refresh = refresh and sha256 is None
    key = _key(url, sha256)
    with locked(downloads / "locks" / key):
        if not refresh and (path := downloaded(url, sha256, downloads)):
            return path
        scratch = downloads / _PARTIAL / key
        try:
            return _Download(url, sha256, scratch, progress, layout).into(downloads, refresh)
        except WeightsmithError as error:
            raise WeightsmithError(_naming_url(str(error), scratch / FILES, url)) from None
        finally:
            remove_path(scratch)


def clear_partial_downloads(downloads: Path) -> None:
    remove_path(downloads / _PARTIAL)


def wrong_pin(path: str, actual: str, pin: str) -> WeightsmithError:
    return WeightsmithError(
        f"{path} has the SHA-256 {actual}, but source.sha256 is {pin}. "
        "Restore the file, or change the pin if the new content is meant."
    )


class _Download:
    def __init__(self, url: str, pin: str | None, scratch: Path, progress: Progress, layout: Layout) -> None:
        self._url, self._pin, self._progress, self._layout = url, pin, progress, layout
        self._scratch, self._files = scratch, scratch / FILES
        self._origin: Origin | None = None

    def into(self, downloads: Path, refresh: bool) -> Path:
        before = valid_receipt(downloads / _key(self._url, None)) if refresh else None
        try:
            receipt = self._receive(before, use_copies=not refresh)
        except WeightsmithError:
            if not (self._origin and self._origin.used_copy):
                raise
            # Another program's copy may be old or damaged.
            receipt = self._receive(before, use_copies=False)
        folder = downloads / _key(self._url, self._pin, has_shards=len(receipt.sha256) > 1)
        # The same bytes leave the old files in place, so that nothing made from them looks stale.
        if before is None or (before.entry, before.sha256) != (receipt.entry, receipt.sha256):
            sync_tree(self._files)
            remove_path(folder)
            folder.mkdir()
            replace_path(self._files, folder / FILES)
        write_receipt(folder, receipt, self._scratch)
        return folder / FILES / receipt.entry

    def _receive(self, before: Receipt | None, use_copies: bool) -> Receipt:
        remove_path(self._scratch)
        self._files.mkdir(parents=True)
        shown = public_url(self._url)
        self._progress(f"looking up {shown}", None)
        origin = self._origin = self._with_retries(shown, lambda: self._open(use_copies))
        found = self._with_retries(shown, origin.look)
        if before and origin.version and origin.version == before.version:
            return before
        if isinstance(found, str):
            # The server's name for the file is only a label, and may be one that no folder can hold.
            entry = found if _is_plain_name(found) else "download"
            digests = {entry: self._get(origin, found, entry, shown)}
            if self._pin and digests[entry] != self._pin.lower():
                raise wrong_pin(shown, digests[entry], self._pin)
        elif self._pin:
            raise WeightsmithError(f"source.sha256 pins a file, and {shown} is a folder: name the file")
        else:
            entry, names = "", self._layout.choose(self._files, list(filter(_is_plain_name, found)))
            digests = {name: self._get(origin, name, name, f"{name} of {shown}") for name in names}
        for name in [name for first in digests for name in self._layout.companions(self._files / first)]:
            if name not in digests:
                digests[name] = self._get(origin, name, name, f"{name} of {shown}")
        return Receipt(origin.version, entry, digests)

    def _open(self, use_copies: bool) -> "Origin":
        if scheme_of(self._url) == "hf":
            from weightsmith.storage.hub import HubOrigin

            return HubOrigin(self._url, self._pin is not None, use_copies)
        from weightsmith.storage.origins import FsspecOrigin

        return FsspecOrigin(self._url)

    def _get(self, origin: "Origin", name: str, local_name: str, shown: str) -> str:
        target, stage = self._files / local_name, f"downloading {local_name}"
        target.parent.mkdir(parents=True, exist_ok=True)
        self._progress(stage, None)
        self._with_retries(
            shown, lambda: origin.get(name, target, lambda share: self._progress(stage, share))
        )
        self._progress(f"hashing {local_name}", None)
        return sha256_file(target)

    def _with_retries(self, shown: str, step: Callable[[], T]) -> T:
        from weightsmith.storage.transfers import (
            describe_failure,
            is_denied,
            is_disk_error,
            is_transient,
            lacks_credentials,
        )

        pauses = list(RETRY_SECONDS)
        while True:
            try:
                return step()
            except WeightsmithError:
                raise
            except Exception as error:
                if is_disk_error(error):
                    raise
                cause = describe_failure(error, self._url)
                if not (pauses and is_transient(error)):
                    hint = "Check the URL."
                    if is_transient(error):
                        hint = f"It was tried {len(RETRY_SECONDS) + 1} times; check the network."
                    elif is_denied(error) or lacks_credentials(error):
                        hint = _CREDENTIALS_HINTS.get(scheme_of(self._url), "Check the credentials.")
                    raise WeightsmithError(f"{shown} can't be downloaded: {cause}. {hint}") from None
            self._progress(f"{cause}; trying again", None)
            time.sleep(pauses.pop(0))


def _key(url: str, sha256: str | None, has_shards: bool = False) -> str:
    """A pinned file stays the same when its URL is signed anew. The shards that it names may not."""
    if not sha256:
        return digest_json(url)[:32]
    return digest_json([url if has_shards else public_url(url), sha256.lower(), has_shards])[:32]


def _is_plain_name(name: str) -> bool:
    return (
        stays_inside(name) and name.isprintable() and len(name.encode()) < 200 and not {*name} & {*'/:*?"<>|'}
    )


def _naming_url(message: str, folder: Path, url: str) -> str:
    """A message about files that are gone, as one about where they came from."""
    if str(folder) not in message:
        return message
    shown = public_url(url).rstrip("/")
    whole = str(folder / shown.rpartition("/")[2])
    return message.replace(whole, shown).replace(str(folder), shown)

"""`source.sha256`: one digest that stands for a file, or for all the files of a checkpoint."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.storage.atomic import write_atomically
from weightsmith.storage.digests import digest_json
from weightsmith.storage.urls import public_url


def pin_of(digests: Mapping[str, str]) -> str:
    """One file's SHA-256, or that of what `sha256sum` prints for several in the order of their names."""
    if len(digests) == 1:
        return next(iter(digests.values()))
    lines = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
    return hashlib.sha256(lines.encode(errors="surrogateescape")).hexdigest()


class Pin:
    """Methods take each file's SHA-256 by its name, the file that the recipe names first.

    The digest of an index alone is accepted too. It says nothing about the shards, which a new training
    run changes under the very same index, so they are held to what they were when it was first seen.
    """

    def __init__(self, value: str, path: str, folder: Path) -> None:
        self.value = value.lower()
        self._shown = public_url(path) if "://" in path else path
        self._first_seen = folder / digest_json([path, self.value])[:32]

    def covers(self, digests: Mapping[str, str]) -> bool:
        return pin_of(digests) == self.value

    def fits(self, digests: Mapping[str, str]) -> bool:
        if self.covers(digests):
            return True
        return self._is_of_index(digests) and (
            not self._first_seen.is_file() or self._first_seen.read_bytes() == pin_of(digests).encode()
        )

    def check(self, digests: Mapping[str, str]) -> None:
        if self.fits(digests):
            return
        actual = pin_of(digests)
        if self._is_of_index(digests):
            raise WeightsmithError(
                f"the shards of {self._shown} have changed since source.sha256 pinned it. "
                f"Restore them, or set the pin to {actual} if the new content is meant."
            )
        whole = f", over its {len(digests)} files," if len(digests) > 1 else ""
        raise WeightsmithError(
            f"{self._shown} has{whole} the SHA-256 {actual}, but source.sha256 is {self.value}. "
            "Restore the file, or change the pin if the new content is meant."
        )

    def accept(self, digests: Mapping[str, str], warn: Callable[[str], None]) -> None:
        """Check, and remember the shards that the pin itself does not cover."""
        self.check(digests)
        if self.covers(digests):
            return
        warn(
            f"source.sha256 is the digest of the index {self._shown} alone, so its shards are pinned "
            f"only on this machine. To pin them everywhere, set it to {pin_of(digests)}."
        )
        # The project may be read-only.
        with contextlib.suppress(OSError):
            if not self._first_seen.is_file():
                write_atomically(self._first_seen, pin_of(digests).encode())

    def _is_of_index(self, digests: Mapping[str, str]) -> bool:
        return next(iter(digests.values()), None) == self.value

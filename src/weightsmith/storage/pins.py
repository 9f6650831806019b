"""`source.sha256`: one digest that stands for a file, or for all the files of a checkpoint.

`digests` is always each file's SHA-256 by its name.
"""

import hashlib
from collections.abc import Mapping

from weightsmith.errors import WeightsmithError
from weightsmith.storage.urls import public_url


def pin_of(digests: Mapping[str, str]) -> str:
    """One file's SHA-256, or that of what `sha256sum` prints for several in the order of their names."""
    if len(digests) == 1:
        return next(iter(digests.values()))
    lines = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
    return hashlib.sha256(lines.encode(errors="surrogateescape")).hexdigest()


class Pin:
    """The digest that a recipe gives for the checkpoint at a path or URL."""

    def __init__(self, value: str, path: str) -> None:
        self.value = value.lower()
        self._shown = public_url(path) if "://" in path else path

    def matches(self, digests: Mapping[str, str]) -> bool:
        return pin_of(digests) == self.value

    def check(self, digests: Mapping[str, str]) -> None:
        """Unless the files match, raise an error that gives their pin."""
        if self.matches(digests):
            return
        actual = pin_of(digests)
        if self.value in digests.values():
            # Such as the index, which stays the same when a new training run changes the shards.
            raise WeightsmithError(
                f"source.sha256 is the digest of only one of the {len(digests)} files of {self._shown}, "
                f"and a pin must cover the index and all its shards. To pin them as they are now, "
                f"set it to {actual}."
            )
        extent = f", over its {len(digests)} files," if len(digests) > 1 else ""
        raise WeightsmithError(
            f"{self._shown} has{extent} the SHA-256 {actual}, but source.sha256 is {self.value}. "
            "Restore the file, or change the pin if the new content is meant."
        )

"""Telling one version of Weightsmith's own code from another, so that an upgrade rebuilds every artifact."""

import os
from collections.abc import Iterator

import weightsmith
from weightsmith.storage.digests import digest_bytes, digest_json
from weightsmith.storage.stamps import Stamp, stamp

_PACKAGE = os.path.dirname(weightsmith.__file__)


def digest_own_code() -> str:
    """A digest of all of Weightsmith's modules, as they are on disk. It is the same on every machine."""
    digests = {}
    for name, path in _package_files():
        if name.endswith(".py"):
            with open(path, "rb", buffering=0) as file:
                # A checkout with Windows line ends is the same code.
                digests[name] = digest_bytes(file.readall().replace(b"\r\n", b"\n"))
    return digest_json(sorted(digests.items()))


def stamp_own_files() -> list[tuple[str, Stamp]]:
    """The stamps of all of Weightsmith's files, presets included. While they hold, so does the digest."""
    return sorted((name, stamp(path)) for name, path in _package_files())


def _package_files() -> Iterator[tuple[str, str]]:
    """Each file's name inside the package, with forward slashes, and its path."""
    for folder, subfolders, names in os.walk(_PACKAGE):
        if "__pycache__" in subfolders:
            subfolders.remove("__pycache__")
        inside = folder.removeprefix(_PACKAGE).replace(os.sep, "/")
        for name in names:
            yield f"{inside}/{name}", os.path.join(folder, name)

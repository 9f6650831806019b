"""Whose file is it: Python's, an installed package's, Weightsmith's or the user's?"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from functools import cache

PYTHON, LIBRARY, OURS, USER = "python", "library", "ours", "user"

_SITE_NAMES = ("site-packages", "dist-packages")
_HOOKS = os.path.dirname(os.path.realpath(__file__))
_OURS = os.path.dirname(os.path.dirname(_HOOKS))
_STANDARD = (
    os.path.dirname(os.path.realpath(os.__file__)),
    os.path.realpath(os.path.join(sys.base_prefix, "DLLs")),
)
_PROGRAMS = os.path.realpath(os.path.join(sys.prefix, "Scripts" if os.name == "nt" else "bin"))

# The top-level modules of plugins, which are followed like the user's code even where they are installed.
_followed: set[str] = set()


class _Busy(threading.local):
    """Set while a hook runs, so that what it reads itself is not reported."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


busy = _Busy()


def is_below(path: str, folder: str) -> bool:
    """Whether a normalised path is the folder or lies in it."""
    return path == folder or path.startswith(os.path.join(folder, ""))


def upward(path: str) -> Iterator[str]:
    """The path, and the folders above it."""
    while True:
        yield path
        if path == (path := os.path.dirname(path)):
            return


def follow(modules: set[str]) -> None:
    if not modules <= _followed:
        _followed.update(modules)
        origin_of.cache_clear()


@cache
def origin_of(path: str) -> str:
    if path.startswith("<"):
        return PYTHON
    with busy:
        real = _real_path(path)
        if is_below(real, _OURS):
            # Our hooks' own frames are skipped, since a hook is never the code that reads.
            return PYTHON if is_below(real, os.path.dirname(_HOOKS)) else OURS
        if (top := _installed_as(real)) is not None:
            return USER if top in _followed else LIBRARY
        return PYTHON if any(is_below(real, folder) for folder in _STANDARD) else USER


def _real_path(path: str) -> str:
    folder, name = os.path.split(path)
    # Importing torch asks about a thousand files in a few folders. Windows has links that islink misses.
    if os.name == "nt" or name in ("", os.curdir, os.pardir) or os.path.islink(path):
        return os.path.realpath(path)
    return os.path.join(_library_folder(folder) or os.path.realpath(folder), name)


@cache
def _library_folder(folder: str) -> str | None:
    """Its real path, if it is an installed package's. The links to any other may change during a job."""
    real = os.path.realpath(folder)
    return real if os.path.isabs(folder) and _installed_as(real) else None


def is_installed(path: str) -> bool:
    with busy:
        return _installed_as(os.path.realpath(path)) is not None


def _installed_as(real: str) -> str | None:
    """The top-level name of the installed package that holds a file."""
    folder, name = os.path.split(real)
    if name in _SITE_NAMES or folder == _PROGRAMS:
        return ""
    while name:
        top = name.partition(".")[0]
        if os.path.basename(folder) in _SITE_NAMES or top in _installed_in(folder) or name.endswith(".egg"):
            return top
        folder, name = os.path.split(folder)
    return None


def is_user_code(filename: str) -> bool:
    """Whether a file is neither Python's, an installed package's nor ours."""
    return origin_of(filename) == USER


def records_in(folder: str) -> list[str]:
    """The .dist-info folders that installers have left there. A source tree has none."""
    try:
        return sorted(
            os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".dist-info")
        )
    except OSError:
        return []


def modules_of(record: str) -> set[str]:
    """The top-level names that a .dist-info folder's distribution has installed beside it."""
    names = {os.path.basename(record).partition("-")[0]}
    try:
        with open(os.path.join(record, "RECORD"), encoding="utf-8", errors="replace") as file:
            return {line.partition(",")[0].partition("/")[0].partition(".")[0] for line in file} - {""}
    except OSError:
        return names


@cache
def _installed_in(folder: str) -> frozenset[str]:
    return frozenset(name for record in records_in(folder) for name in modules_of(record))

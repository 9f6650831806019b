"""Tells whose file it is: Python's, an installed package's, Weightsmith's or the user's."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from functools import cache

PYTHON = "python"
LIBRARY = "library"
OURS = "ours"
USER = "user"

_SITE_NAMES = ("site-packages", "dist-packages")
_TRACKING_FOLDER = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_WEIGHTSMITH_FOLDER = os.path.dirname(_TRACKING_FOLDER)
_STANDARD_FOLDERS = (
    os.path.dirname(os.path.realpath(os.__file__)),
    os.path.realpath(os.path.join(sys.base_prefix, "DLLs")),
)
_SCRIPTS_NAME = "Scripts" if os.name == "nt" else "bin"
_SCRIPTS_FOLDER = os.path.realpath(os.path.join(sys.prefix, _SCRIPTS_NAME))

# The top-level modules of plugins, which are tracked like the user's code even where they are installed.
_plugin_modules: set[str] = set()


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
        parent = os.path.dirname(path)
        if parent == path:
            return
        path = parent


def treat_as_user_code(modules: set[str]) -> None:
    """Give these top-level modules the origin USER, even if they are installed."""
    if not modules <= _plugin_modules:
        _plugin_modules.update(modules)
        origin_of.cache_clear()


@cache
def origin_of(path: str) -> str:
    """PYTHON, LIBRARY, OURS or USER."""
    if path.startswith("<"):
        return PYTHON
    with busy:
        real = _real_path(path)
        if is_below(real, _TRACKING_FOLDER):
            # This makes a search of the stack skip our hooks' frames: a hook is never the code that reads.
            return PYTHON
        if is_below(real, _WEIGHTSMITH_FOLDER):
            return OURS
        package = _installed_package_of(real)
        if package in _plugin_modules:
            return USER
        if package is not None:
            return LIBRARY
        if any(is_below(real, folder) for folder in _STANDARD_FOLDERS):
            return PYTHON
        return USER


def is_user_code(filename: str) -> bool:
    """Whether a file is neither Python's, an installed package's nor ours."""
    return origin_of(filename) == USER


def is_installed(path: str) -> bool:
    """Whether a path belongs to an installed package, be it a plugin or not."""
    with busy:
        return _installed_package_of(os.path.realpath(path)) is not None


def dist_infos_in(folder: str) -> list[str]:
    """The .dist-info folders that installers have left there. A source tree has none."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(os.path.join(folder, name) for name in names if name.endswith(".dist-info"))


def top_level_names(dist_info: str) -> set[str]:
    """The top-level names that a .dist-info folder's distribution has installed beside it."""
    try:
        with open(os.path.join(dist_info, "RECORD"), encoding="utf-8", errors="replace") as record:
            # Each line starts with a file's path and a comma.
            return {line.partition(",")[0].partition("/")[0].partition(".")[0] for line in record} - {""}
    except OSError:
        return {os.path.basename(dist_info).partition("-")[0]}


def _real_path(path: str) -> str:
    folder, name = os.path.split(path)
    # Importing torch asks about a thousand files in a few folders. Windows has links that islink misses.
    if os.name == "nt" or name in ("", os.curdir, os.pardir) or os.path.islink(path):
        return os.path.realpath(path)
    return os.path.join(_real_library_folder(folder) or os.path.realpath(folder), name)


@cache
def _real_library_folder(folder: str) -> str | None:
    """Its real path, if it is an installed package's. The links to any other may change during a job."""
    real = os.path.realpath(folder)
    if os.path.isabs(folder) and _installed_package_of(real):
        return real
    return None


def _installed_package_of(real: str) -> str | None:
    """The top-level name of the installed package that holds a file, or None if it is not installed.

    The name is empty for a site-packages folder itself, and for the environment's programs.
    """
    folder, name = os.path.split(real)
    if name in _SITE_NAMES or folder == _SCRIPTS_FOLDER:
        return ""
    while name:
        package = name.partition(".")[0]
        if (
            os.path.basename(folder) in _SITE_NAMES
            or package in _packages_in(folder)
            or name.endswith(".egg")
        ):
            return package
        folder, name = os.path.split(folder)
    return None


@cache
def _packages_in(folder: str) -> frozenset[str]:
    return frozenset(name for dist_info in dist_infos_in(folder) for name in top_level_names(dist_info))

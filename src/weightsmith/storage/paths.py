"""Paths as recipes and records write them: relative to the project, with forward slashes."""

import glob
import os
from pathlib import Path, PurePosixPath, PureWindowsPath


def portable_path(path: Path, root: Path) -> str:
    """Relative to `root` if it is inside, so that the project can move; otherwise absolute."""
    absolute = Path(os.path.abspath(root / path))
    return (absolute.relative_to(root) if absolute.is_relative_to(root) else absolute).as_posix()


def stays_inside(name: str) -> bool:
    """Whether a relative path stays below the folder that it is joined to, on every system."""
    parts = PurePosixPath(name).parts
    absolute = name.startswith("/") or PureWindowsPath(name).drive
    return bool(parts) and not absolute and ".." not in parts and "\\" not in name and "\0" not in name


def files_under(folder: Path) -> list[str]:
    """The files below a folder, relative to it and sorted."""
    return sorted(
        Path(parent, name).relative_to(folder).as_posix()
        for parent, _, names in os.walk(folder)
        for name in names
    )


def expand(pattern: str, root: Path) -> list[str]:
    """The files that a path, a folder or a glob names, sorted. Python's own caches don't count."""
    literal = os.path.exists(os.path.join(root, pattern))
    found: set[str] = set()
    for match in [pattern] if literal else glob.glob(pattern, root_dir=root, recursive=True):
        name = Path(match).as_posix()
        if (root / match).is_dir():
            found.update(f"{name}/{file}" for file in files_under(root / match))
        elif (root / match).is_file():
            found.add(name)
    return sorted(name for name in found if "__pycache__/" not in name)

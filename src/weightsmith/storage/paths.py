"""Paths as recipes and records write them: relative to the project, with forward slashes."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath


def portable_path(path: Path, root: Path) -> str:
    """Relative to `root` if it is inside, so that the project can move; otherwise absolute."""
    absolute = os.path.abspath(os.path.join(root, path))
    if is_inside(absolute, str(root)):
        absolute = absolute[len(str(root)) :].lstrip(os.sep) or "."
    return absolute.replace(os.sep, "/")


def is_inside(path: str, folder: str) -> bool:
    """As `Path.is_relative_to` for normalized paths, in a fraction of its time."""
    return os.path.normcase(path + os.sep).startswith(os.path.normcase(os.path.join(folder, "")))


def code_path(path: Path, root: Path, import_roots: Iterable[str]) -> str:
    """As `portable_path`, but what `../src` leads to stays relative too: a copy of both has its own."""
    absolute = Path(os.path.abspath(root / path))
    folders = (os.path.abspath(root / folder) for folder in import_roots if not os.path.isabs(folder))
    if any(absolute.is_relative_to(folder) for folder in folders):
        return Path(os.path.relpath(absolute, root)).as_posix()
    return portable_path(path, root)


def stays_inside(name: str) -> bool:
    """Whether a relative path stays below the folder that it is joined to, on every system."""
    parts = set(name.split("/")) - {"", "."}
    absolute = name.startswith("/") or (":" in name and PureWindowsPath(name).drive)
    return bool(parts) and not absolute and ".." not in parts and "\\" not in name and "\0" not in name


def files_under(folder: str | Path) -> list[str]:
    """The files below a folder, relative to it and sorted."""
    top = os.path.join(folder, "")
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(top) for name in names)
    return sorted(path[len(top) :].replace(os.sep, "/") for path in paths)


def walk_with_links(folder: Path) -> Iterator[Path]:
    """The files below a folder, also through links to folders, short of those that lead in a circle."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not is_loop(Path(parent, name)))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names)))


def is_loop(folder: Path) -> bool:
    return folder.is_symlink() and any(
        above.resolve().is_relative_to(folder.resolve()) for above in folder.parents
    )


def glob_matches(pattern: str, root: Path, avoided: Iterable[str]) -> list[str]:
    """What a glob matches, sorted. Its wildcards don't lead into `avoided` folders that it doesn't name."""
    prefixes = tuple(f"{folder}/" for folder in avoided if not pattern.startswith(f"{folder}/"))
    matches = (Path(match).as_posix() for match in glob.glob(pattern, root_dir=root, recursive=True))
    return sorted(match for match in matches if not f"{match}/".startswith(prefixes))


def expand(pattern: str, root: Path, avoided: Iterable[str] = ()) -> list[str]:
    """The files that a path, a folder or a glob names, sorted. Python's own caches don't count."""
    literal = os.path.exists(os.path.join(root, pattern))
    found: set[str] = set()
    for match in [pattern] if literal else glob_matches(pattern, root, avoided):
        name = Path(match).as_posix()
        if (root / match).is_dir():
            below = (file.relative_to(root / match).as_posix() for file in walk_with_links(root / match))
            found.update(f"{name}/{file}" for file in below)
        elif (root / match).is_file():
            found.add(name)
    return sorted(name for name in found if "__pycache__/" not in name)

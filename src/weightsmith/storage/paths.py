"""Paths as recipes and records write them: relative to the project, with forward slashes."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pathlib import Path, PureWindowsPath

from weightsmith.schema.job import MANIFEST_SUFFIX, Job
from weightsmith.storage.side_files import local_side_files

# After a folder and a slash, these stand for its side files in `expand`. The first is for a model's own
# folder, and the second for one that its checkpoint merely lies in.
ALL_SIDE_FILES = "<side files>"
SETTINGS_FILES = "<settings files>"
# Finder and Explorer leave these in any folder that they show. macOS also keeps a file's attributes in
# ._NAME, in archives and on other systems' disks.
_DESKTOP_FILE = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|[Dd]esktop\.ini")


def portable_path(path: Path, root: Path) -> str:
    """Relative to `root` if it is inside, so that the project can move; otherwise absolute."""
    absolute = os.path.abspath(os.path.join(root, path))
    if is_inside(absolute, str(root)):
        absolute = absolute[len(str(root)) :].lstrip(os.sep) or "."
    return absolute.replace(os.sep, "/")


def is_inside(path: str, folder: str) -> bool:
    """As `Path.is_relative_to` for normalized paths, in a fraction of its time."""
    return os.path.normcase(path + os.sep).startswith(os.path.normcase(os.path.join(folder, "")))


def stays_inside(name: str) -> bool:
    """Whether a relative path stays below the folder that it is joined to, on every system."""
    parts = set(name.split("/")) - {"", "."}
    if not parts or ".." in parts or "\\" in name or "\0" in name:
        return False
    has_drive = ":" in name and bool(PureWindowsPath(name).drive)
    return not (name.startswith("/") or has_drive)


def is_desktop_file(path: str) -> bool:
    """Whether macOS or Windows made this file by itself, as with .DS_Store. `path` has forward slashes."""
    return _DESKTOP_FILE.fullmatch(path.rpartition("/")[2]) is not None


def files_under(folder: str | Path) -> list[str]:
    """The files below a folder, relative to it and sorted, without desktop files."""
    top = os.path.join(folder, "")
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(top) for name in names)
    return sorted(filterfalse(is_desktop_file, (path[len(top) :].replace(os.sep, "/") for path in paths)))


def walk_with_links(folder: Path) -> Iterator[Path]:
    """The files below a folder, but for desktop files. It follows links unless they lead in a circle."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not is_loop(Path(parent, name)))
        files = (Path(parent, name) for name in sorted(names) if not is_desktop_file(name))
        yield from filter(Path.is_file, files)


def is_loop(folder: Path) -> bool:
    """Whether a folder is a link that leads back to, or above, a folder on its own path."""
    if not folder.is_symlink():
        return False
    target = folder.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in folder.parents)


def glob_matches(pattern: str, root: Path, avoided: Iterable[str]) -> list[str]:
    """What a glob matches, sorted. Its wildcards don't lead into `avoided` folders that it doesn't name."""
    prefixes = tuple(f"{folder}/" for folder in avoided if not pattern.startswith(f"{folder}/"))
    matches = (Path(match).as_posix() for match in glob.glob(pattern, root_dir=root, recursive=True))
    kept = (match for match in matches if not f"{match}/".startswith(prefixes))
    return sorted(filterfalse(is_desktop_file, kept))


def expand(pattern: str, root: Path, avoided: Iterable[str] = ()) -> list[str]:
    """The files that a path, a folder or a glob names, sorted. Python's own caches don't count."""
    folder, slash, last = pattern.rpartition("/")
    if last in (ALL_SIDE_FILES, SETTINGS_FILES):
        names = local_side_files(root / (folder + slash), root, avoided, last == ALL_SIDE_FILES)
        return [folder + slash + name for name in names]
    if os.path.exists(os.path.join(root, pattern)):
        matches = [pattern]
    else:
        matches = glob_matches(pattern, root, avoided)
    files: set[str] = set()
    for match in matches:
        path = root / match
        name = Path(match).as_posix()
        if path.is_dir():
            files.update(f"{name}/{file.relative_to(path).as_posix()}" for file in walk_with_links(path))
        elif path.is_file():
            files.add(name)
    return sorted(name for name in files if "__pycache__/" not in name)


def artifact_files(artifact: Job, path: Path, with_manifest: bool = False) -> list[Path]:
    """All the files of a published artifact, given its main file or folder."""
    folder = path.parents[len(Path(artifact.file).parts) - 1]
    manifest = folder / f"{artifact.name}{MANIFEST_SUFFIX}"
    files = [folder / file["path"] for file in json.loads(manifest.read_bytes())["files"]]
    if with_manifest:
        files.append(manifest)
    return files

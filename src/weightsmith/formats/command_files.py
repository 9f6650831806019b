"""Where a command's {input} and {output} lie: at the same relative paths in every build, on every machine.

So a tool that records its arguments gives the same bytes, and what it writes beside its input is thrown away.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from weightsmith.schema.job import MANIFEST_SUFFIX, Job
from weightsmith.storage.locks import locked
from weightsmith.storage.ownership import (
    discard,
)
from weightsmith.storage.paths import walk_with_links
from weightsmith.storage.store import copy_file

COMMAND_STAGING = ".weightsmith/staging"
_STEM = "input"
# A smaller input is copied, which costs nothing and protects it from any tool.
_LARGE = 8 << 20
_FICLONE = 0x40049409


class CommandFiles:
    def __init__(self, root: Path, folder: Path) -> None:
        self._root, self.folder = root, folder
        # The inputs that are links, so that writing to one would change the original.
        self.linked: list[Path] = []
        self._source: Path | None = None

    def output(self, file: str) -> str:
        (self.folder / "output" / file).parent.mkdir(parents=True, exist_ok=True)
        return self._relative(self.folder / "output" / file)

    def artifact_input(self, path: Path, files: list[Path]) -> str:
        """`path` is an artifact's main file or its folder, and `files` are all of its files."""
        if files == [path]:
            return self._relative(self._put(path, neutral_name(path.name)))
        top = Path(os.path.commonpath([path.parent, *files]))
        for file in files:
            self._put(file, file.relative_to(top).as_posix())
        return self._relative(self.folder / "input" / path.relative_to(top))

    def source_input(self, path: Path) -> str:
        """What stands beside a checkpoint, such as its shards or a config, stands beside {input} too."""
        self._source = path = Path(os.path.abspath(path))
        name = _STEM if path.is_dir() else neutral_name(path.name)
        if path.is_dir():
            (self.folder / "input" / name).mkdir(parents=True)
            for file in walk_with_links(path):
                self._put(file, f"{name}/{file.relative_to(path).as_posix()}")
        else:
            self._put(path, name)
        stem = path.name.removesuffix(_suffixes(path.name))
        with contextlib.suppress(OSError):
            others = [each for each in path.parent.iterdir() if not self.folder.is_relative_to(each)]
            twins = {_STEM + each.name.removeprefix(stem): each for each in others if _has_stem(each, stem)}
            for link, other in ({each.name: each for each in others} | twins).items():
                if link != name:
                    (self.folder / "input" / link).symlink_to(other, other.is_dir())
        return self._relative(self.folder / "input" / name)

    def original(self, path: str) -> str:
        """The file beside the checkpoint that a path beside {input} stands for. Other paths stay."""
        inputs = os.path.join(self.folder, "input", "")
        if self._source is None or not path.startswith(inputs):
            return path
        first, separator, rest = path.removeprefix(inputs).partition(os.sep)
        if first == _STEM and self._source.is_dir():
            first = self._source.name
        elif _has_stem(Path(first), _STEM):
            stem = self._source.name.removesuffix(_suffixes(self._source.name))
            first = stem + first.removeprefix(_STEM)
        return f"{self._source.parent / first}{separator}{rest}"

    def move_output(self, staging: Path) -> None:
        output = self.folder / "output"
        for parent, folders, names in os.walk(output):
            target = staging / Path(parent).relative_to(output)
            target.mkdir(exist_ok=True)
            for name in (*names, *(each for each in folders if Path(parent, each).is_symlink())):
                shutil.move(Path(parent, name), target / name)

    def _put(self, file: Path, name: str) -> Path:
        target = self.folder / "input" / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.stat().st_size >= _LARGE:
            if _clone(file, target):
                return target
            # Not a hard link, which would change the original's ctime. Windows may allow no link at all.
            with contextlib.suppress(OSError):
                target.symlink_to(file)
                self.linked.append(target)
                return target
        copy_file(file, target)
        shutil.copymode(file, target)
        return target

    def _relative(self, path: Path) -> str:
        return os.path.relpath(path, self._root)


@contextlib.contextmanager
def command_files(root: Path, recipe: str, artifact: str) -> Iterator[CommandFiles]:
    folder = root / COMMAND_STAGING / recipe / artifact
    with contextlib.ExitStack() as stack:
        try:
            # `weightsmith reproduce` may run the same command beside a build.
            stack.enter_context(locked(root / f"{COMMAND_STAGING}-locks" / recipe / artifact))
        except OSError:
            # It may also run in a project that can't be written to.
            folder = Path(tempfile.gettempdir(), "staging", recipe, artifact)
        discard(folder)
        stack.callback(discard, folder)
        yield CommandFiles(root, folder)


def files_of(artifact: Job, path: Path) -> list[Path]:
    """All the files of a published artifact, given its main file or folder."""
    folder = path.parents[len(Path(artifact.file).parts) - 1]
    manifest = json.loads((folder / f"{artifact.name}{MANIFEST_SUFFIX}").read_bytes())
    return [folder / file["path"] for file in manifest["files"]]


def neutral_name(name: str) -> str:
    """A name that stays the same when the file is renamed."""
    return _STEM + _suffixes(Path(name).name)


def _suffixes(name: str) -> str:
    """`.tar.gz` says what a file is, and the `.25` of `loss=0.25.ckpt` does not."""
    found = re.search(r"(?<=.)(\.7z|\.[A-Za-z][A-Za-z0-9]*)+$", name)
    return found[0] if found else ""


def _has_stem(path: Path, stem: str) -> bool:
    return path.name.startswith(f"{stem}.")


def _clone(file: Path, target: Path) -> bool:
    """Share the file's blocks until either is written to, as Btrfs and XFS can."""
    try:
        import fcntl

        with open(file, "rb") as old, open(target, "wb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
    except (ImportError, OSError):
        discard(target)
        return False
    return True

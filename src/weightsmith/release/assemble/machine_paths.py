"""Finding this machine's paths in the bytes of a release, so that none is published."""

import contextlib
import json
import os
import re
import sysconfig
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import weightsmith
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.storage.secrets import Secrets

# The rest of a path, as far as a message shows it.
_REST_OF_PATH = re.compile(rb"[^\x00-\x1f\"'\x7f-\xff]{0,120}")
_LONGEST_NAME = 255
_BLOCK = 1 << 20
# Matches text that continues a folder's name. `q` and `r` can instead be the opcodes that follow a string in
# a pickle.
_MORE_OF_A_NAME = re.compile(rb"(?!q|r...\x00)[._-]*[A-Za-z0-9]", re.DOTALL)
_ENDS_WITH_FOLDER = re.compile(rb"/[\w.-]+\Z")
# The followers of a path that counts whatever comes after it.
_ANYTHING = (b"",)


class MachinePaths:
    """Screens bytes for the folders of the project, the user and Python, for `others`, and for secrets."""

    def __init__(self, project: Project, others: Iterable[Path] = (), secrets: Secrets | None = None) -> None:
        self._secrets = secrets or Secrets()
        self._followers = _search_texts([*_local_folders(project), *others])
        # How many bytes after the start of a match are needed to decide on it.
        self._lookahead = max(map(len, self._followers), default=0) + 2 * _LONGEST_NAME

    def screen(self, name: str, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the blocks of a release's file, and raise if it holds a path of this machine or a secret."""
        # A match may span blocks. So the window keeps the bytes from `start` on, which have not been
        # searched yet, and a name's length of context before them.
        window = b""
        start = 0
        for block in self._secrets.screen(name, blocks):
            window += block
            end = max(len(window) - self._lookahead, start)
            self._refuse(name, self.find(window, start, end))
            dropped = max(end - _LONGEST_NAME, 0)
            window = window[dropped:]
            start = end - dropped
            yield block
        self._refuse(name, self.find(window, start))

    def screen_archive(self, name: str, path: Path) -> None:
        """Screen the compressed members of a file that is a zip.

        Many formats are zips, and compression hides paths from `screen`.
        """
        with (
            contextlib.suppress(zipfile.BadZipFile, zlib.error, RuntimeError),
            zipfile.ZipFile(path) as archive,
        ):
            for member in archive.infolist():
                if member.compress_type == zipfile.ZIP_STORED:
                    continue
                with archive.open(member) as stream:
                    for _ in self.screen(name, iter(partial(stream.read, _BLOCK), b"")):
                        pass

    def find(self, data: bytes, start: int = 0, end: int | None = None) -> str | None:
        """A path of this machine that begins in `data[start:end]`, as text for a message."""
        for text, followers in self._followers.items():
            stop = None if end is None else end + len(text) - 1
            position = data.find(text, start, stop)
            while position >= 0:
                after = position + len(text)
                if _is_path(data, position, after, followers):
                    rest = _REST_OF_PATH.match(data, after)
                    assert rest is not None
                    return (text + rest[0]).decode(errors="replace")
                position = data.find(text, position + 1, stop)
        return None

    def _refuse(self, name: str, path: str | None) -> None:
        if path:
            raise WeightsmithError(
                f"{name} holds a path of this machine, {path}, so it is not released. Look for it in "
                "the entries copied from the checkpoint, metadata, the model's arguments or a command's "
                "output, and make it relative or leave it out."
            )


def _local_folders(project: Project) -> list[Path]:
    return [
        project.root,
        project.artifacts_dir,
        *(project.root / folder for folder in project.settings.project.code),
        Path(weightsmith.__file__).parent,
        Path(sysconfig.get_path("purelib")),
        Path(os.path.expanduser("~")),
    ]


def _search_texts(paths: Iterable[Path]) -> dict[bytes, tuple[bytes, ...]]:
    """Map each spelling of the paths to its followers: the texts of which one must come next in a match.

    A top-level folder such as /root or /app also occurs in node names, and by chance in a few gigabytes of
    weights. So it counts only when the name of one of its entries follows.
    """
    forms: set[Path] = set()
    for path in paths:
        if path.is_absolute():
            forms |= {Path(os.path.abspath(path)), Path(os.path.realpath(path))}
    deep = {path for path in forms if len(path.parts) > 2}
    followers: dict[bytes, tuple[bytes, ...]] = {}
    for path in sorted(forms):
        if path in deep and not deep.intersection(path.parents):
            followers |= dict.fromkeys(_spellings(str(path)), _ANYTHING)
        elif len(path.parts) == 2:
            with contextlib.suppress(OSError):
                names = tuple(os.fsencode(name) for name in os.listdir(path) if len(name) > 2)
                followers |= dict.fromkeys(_spellings(f"{path}{os.sep}"), names)
    return followers


def _is_path(data: bytes, start: int, end: int, followers: tuple[bytes, ...]) -> bool:
    """Whether the match at `data[start:end]` is really the path, and not a part of some other name."""
    is_top_level = followers != _ANYTHING
    if is_top_level and _ENDS_WITH_FOLDER.search(data, max(start - _LONGEST_NAME, 0), start):
        return False
    return any(data.startswith(name, end) and _is_whole(data, start, end + len(name)) for name in followers)


def _is_whole(data: bytes, start: int, end: int) -> bool:
    """Whether the match is a whole name, unlike /home/al in /home/alice.

    In a binary file any byte may follow a string, so a match that comes after its own length is whole too.
    """
    length = end - start
    length_prefixes = ((length % 256).to_bytes(1), length.to_bytes(4, "little"))
    return data.endswith(length_prefixes, 0, start) or not _MORE_OF_A_NAME.match(data, end)


def _spellings(path: str) -> list[bytes]:
    """The path as it is, with forward slashes, and with JSON's escapes."""
    quoted = (json.dumps(path, ensure_ascii=escapes)[1:-1] for escapes in (True, False))
    return [os.fsencode(text) for text in (path, path.replace(os.sep, "/"), *quoted)]

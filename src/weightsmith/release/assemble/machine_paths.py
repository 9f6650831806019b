"""Finding this machine's folders in a stream of bytes."""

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

_SHOWN = re.compile(rb"[^\x00-\x1f\"'\x7f-\xff]{0,120}")
_LONGEST_NAME = 255
# Matches text that continues a folder's name. `q` and `r` can instead be the opcodes that follow a string in
# a pickle.
_MORE_OF_A_NAME = re.compile(rb"(?!q|r...\x00)[._-]*[A-Za-z0-9]", re.DOTALL)
_A_PARENT = re.compile(rb"/[\w.-]+\Z")


class MachinePaths:
    def __init__(self, project: Project, others: Iterable[Path] = (), secrets: Secrets | None = None) -> None:
        self._secrets = secrets or Secrets()
        paths = [project.root, project.artifacts_dir, Path(weightsmith.__file__).parent, *others]
        paths += [project.root / folder for folder in project.settings.project.code]
        paths += [Path(sysconfig.get_path("purelib")), Path(os.path.expanduser("~"))]
        forms = {
            Path(form(path))
            for path in paths
            if path.is_absolute()
            for form in (os.path.abspath, os.path.realpath)
        }
        deep = {path for path in forms if len(path.parts) > 2}
        # Maps each path to the texts that may follow it in a match. A short path such as /root or /app also
        # occurs in node names, and by chance in a few gigabytes of weights. So it counts only when the name
        # of one of its entries follows.
        self._texts: dict[bytes, tuple[bytes, ...]] = {}
        for path in sorted(forms):
            if path in deep and not deep.intersection(path.parents):
                self._texts |= dict.fromkeys(_spellings(str(path)), (b"",))
            elif len(path.parts) == 2:
                with contextlib.suppress(OSError):
                    names = tuple(os.fsencode(name) for name in os.listdir(path) if len(name) > 2)
                    self._texts |= dict.fromkeys(_spellings(f"{path}{os.sep}"), names)
        # How many bytes after the start of a match are needed to decide on it.
        self._reach = max(map(len, self._texts), default=0) + 2 * _LONGEST_NAME

    def screen(self, name: str, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the blocks of a release's file, and raise if it holds a path of this machine or a secret."""
        seen, start = b"", 0
        for block in self._secrets.screen(name, blocks):
            seen += block
            end = max(len(seen) - self._reach, start)
            self._refuse(name, self.find(seen, start, end))
            cut = max(end - _LONGEST_NAME, 0)
            seen, start = seen[cut:], end - cut
            yield block
        self._refuse(name, self.find(seen, start))

    def screen_archive(self, name: str, path: Path) -> None:
        """Screen a zip's compressed members.

        Many formats are zips, and compression hides paths from `screen`.
        """
        with (
            contextlib.suppress(zipfile.BadZipFile, zlib.error, RuntimeError),
            zipfile.ZipFile(path) as archive,
        ):
            for member in archive.infolist():
                if member.compress_type != zipfile.ZIP_STORED:
                    with archive.open(member) as stream:
                        for _ in self.screen(name, iter(partial(stream.read, 1 << 20), b"")):
                            pass

    def find(self, data: bytes, start: int = 0, end: int | None = None) -> str | None:
        """A path of this machine that begins in `data[start:end]`, as text for a message."""
        for text, followers in self._texts.items():
            at, stop = start - 1, None if end is None else end + len(text) - 1
            while (at := data.find(text, at + 1, stop)) >= 0:
                after = at + len(text)
                if followers != (b"",) and _A_PARENT.search(data, max(at - _LONGEST_NAME, 0), at):
                    continue
                if any(data.startswith(n, after) and _is_whole(data, at, after + len(n)) for n in followers):
                    rest = _SHOWN.match(data, after)
                    return (text + (rest[0] if rest else b"")).decode(errors="replace")
        return None

    def _refuse(self, name: str, path: str | None) -> None:
        if path:
            raise WeightsmithError(
                f"{name} holds a path of this machine, {path}, so it is not released. Look for it in "
                "the entries copied from the checkpoint, metadata, the model's arguments or a command's "
                "output, and make it relative or leave it out."
            )


def _is_whole(data: bytes, start: int, end: int) -> bool:
    """Whether the match is a whole name, unlike /home/al in /home/alice.

    In a binary file any byte may follow a string, so a match that comes after its own length is whole too.
    """
    lengths = (((end - start) % 256).to_bytes(1), (end - start).to_bytes(4, "little"))
    return data.endswith(lengths, 0, start) or not _MORE_OF_A_NAME.match(data, end)


def _spellings(path: str) -> list[bytes]:
    """The path as it is, with forward slashes, and with JSON's escapes."""
    quoted = (json.dumps(path, ensure_ascii=escapes)[1:-1] for escapes in (True, False))
    return [os.fsencode(text) for text in (path, path.replace(os.sep, "/"), *quoted)]

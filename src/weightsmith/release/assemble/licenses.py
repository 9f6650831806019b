"""Where the sources' licence files go in a release.

Each part of a release that may be uploaded by itself gets them: a recipe's folder, an artifact that is a
folder, and the top if every model has the same.
"""

import hashlib
import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence

from weightsmith.engine.sources.origins import FoundOrigin
from weightsmith.release.manifest import File
from weightsmith.storage.side_files import is_license


class LicenseCopies:
    """Chooses paths for the copies, among the files of the artifacts. No file takes another's place."""

    def __init__(self, files: Iterable[File]) -> None:
        self._digests = {file.path: file.sha256 for file in files}
        # In lower case, since some file systems ignore the difference. Folders count too.
        self._taken = {part for path in self._digests for part in _with_folders(path.casefold())}
        # The content of each copy, by its path in the release.
        self.contents: dict[str, bytes] = {}

    def add(self, folder: str, origin: FoundOrigin) -> list[str]:
        """Put an origin's files in `folder`, which ends in a slash or is empty. Returns their paths."""
        paths = [self._place(folder, name, content, origin.role) for name, content in origin.licenses.items()]
        return list(dict.fromkeys(paths))

    def add_to_artifact(self, folder: str, origins: Sequence[FoundOrigin]) -> None:
        """Add the files that an artifact's folder lacks. A kind has usually copied most of them."""
        present = {
            digest
            for path, digest in self._digests.items()
            if path.startswith(folder) and any(map(is_license, path.removeprefix(folder).split("/")))
        }
        for origin in origins:
            for name, content in origin.licenses.items():
                if hashlib.sha256(content).hexdigest() not in present:
                    self._place(folder, name, content, origin.role)

    def _place(self, folder: str, name: str, content: bytes, role: str) -> str:
        digest = hashlib.sha256(content).hexdigest()
        paths = (folder + candidate for candidate in _names_for(name, role))
        path = next(
            path for path in paths if self._digests.get(path) == digest or path.casefold() not in self._taken
        )
        if path not in self._digests:
            self._digests[path] = digest
            self._taken.add(path.casefold())
            self.contents[path] = content
        return path


def _names_for(name: str, role: str) -> Iterator[str]:
    """A file's own name, and then others, such as LICENSE-adapter.md. A subfolder's name goes before it."""
    name = re.sub(r"[/\\:]", "-", name)
    yield name
    stem, suffix = posixpath.splitext(name)
    yield f"{stem}-{role}{suffix}"
    for number in itertools.count(2):
        yield f"{stem}-{role}-{number}{suffix}"


def _with_folders(path: str) -> Iterator[str]:
    while path:
        yield path
        path = posixpath.dirname(path)

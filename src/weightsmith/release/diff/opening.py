"""Finding the release in a folder or an archive, and making sure that its manifest tells the truth."""

import contextlib
import json
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError, listing
from weightsmith.release.manifest import (
    ARCHIVE_SUFFIXES,
    CHECKSUMS,
    MANIFEST,
    PROVENANCE,
    SIGNATURE_FILES,
    Release,
)
from weightsmith.storage.paths import stays_inside
from weightsmith.text import escape_controls

if TYPE_CHECKING:
    from weightsmith.release.verify.folder import Problem

_ARCHIVE_ERRORS = (EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, NotImplementedError)


@dataclass(frozen=True)
class OpenRelease:
    """A release whose files are those that its manifest lists."""

    # What to call it in messages.
    name: str
    folder: Path
    release: Release
    # The manifest as it is stored, with any keys that `Release` lacks.
    manifest: dict[str, Any]


def is_release(path: Path) -> bool:
    """Whether this is a release's folder or archive. It may be damaged."""
    if path.is_dir():
        has_marks = (path / PROVENANCE).is_file() and (path / CHECKSUMS).is_file()
        return has_marks or _is_our_manifest(path / MANIFEST)
    if not (path.is_file() and path.name.endswith(ARCHIVE_SUFFIXES)):
        return False
    with contextlib.suppress(OSError, *_ARCHIVE_ERRORS):
        return _has_release_files(name for name, _ in _members(path))
    return False


@contextlib.contextmanager
def open_release(path: Path, name: str) -> Iterator[OpenRelease]:
    """Verify a release's folder, or a temporary copy of its archive. The signature is not checked."""
    if path.is_dir():
        yield _verified(path, name)
        return
    with tempfile.TemporaryDirectory(prefix="weightsmith-") as folder:
        try:
            _unpack(path, Path(folder), name)
        except _ARCHIVE_ERRORS as error:
            raise WeightsmithError(f"{name} is damaged: {error}. Download or copy it again.") from None
        yield _verified(Path(folder), name)


def _is_our_manifest(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        head = file.read(4096)
    return b'"weightsmith"' in head and b'"overrides"' in head


def _has_release_files(names: Iterable[str]) -> bool:
    """Whether an archive has one folder with a release's files. Most others are told by their first name."""
    tops = set()
    missing = {PROVENANCE, CHECKSUMS}
    for name in names:
        top, _, inner = name.partition("/")
        tops.add(top)
        if not inner or len(tops) > 1:
            return False
        missing.discard(inner)
        if not missing:
            return True
    return False


def _members(archive: Path) -> Iterator[tuple[str, Callable[[], IO[bytes] | None]]]:
    """The name of each regular file, and a function that opens it."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                if not info.is_dir():
                    yield info.filename, partial(zipped.open, info)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile():
                yield member.name.removeprefix("./"), partial(tar.extractfile, member)


def _unpack(archive: Path, folder: Path, shown: str) -> None:
    """Write the files of the archive's one folder. No links are made, so nothing lands elsewhere."""
    tops = set()
    for name, open_member in _members(archive):
        top, _, inner = name.partition("/")
        tops.add(top)
        if len(tops) > 1 or not (inner and stays_inside(inner)):
            raise WeightsmithError(f"{shown} is refused: {name!r} is outside the release's folder")
        (folder / inner).parent.mkdir(parents=True, exist_ok=True)
        content = open_member()
        assert content is not None
        with content, open(folder / inner, "wb") as file:
            shutil.copyfileobj(content, file)


def _verified(folder: Path, name: str) -> OpenRelease:
    from weightsmith.release.verify.folder import verify_files

    result = verify_files(folder)
    digests = {file.path: file.sha256 for file in result.release.files} if result.release else {}
    problems = [problem for problem in result.problems if not _is_harmless(problem, folder, digests)]
    if problems or result.release is None:
        found = listing([f"{escape_controls(problem.path)} is {problem.kind}" for problem in problems], 3)
        raise WeightsmithError(
            f"{name} is not as it was released, so its manifest can't be trusted: "
            f"{found or f'{MANIFEST} is changed'}. Restore it, or compare the artifacts themselves."
        )
    return OpenRelease(name, folder, result.release, json.loads((folder / MANIFEST).read_bytes()))


def _is_harmless(problem: "Problem", folder: Path, digests: dict[str, str]) -> bool:
    """A clone or a download of a release has hidden files besides, and may be made of links."""
    from weightsmith.inspection.folders import is_hidden
    from weightsmith.storage.digests import sha256_file

    path = folder / problem.path
    if problem.kind == "extra":
        is_signature = problem.path in SIGNATURE_FILES and path.is_file()
        return is_signature or any(map(is_hidden, problem.path.split("/")))
    if not (problem.kind == "changed" and path.is_symlink() and path.is_file()):
        return False
    # These two have been read through their links, and checked against each other.
    if problem.path in (MANIFEST, CHECKSUMS):
        return bool(digests)
    return sha256_file(path) == digests.get(problem.path)

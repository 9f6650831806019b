"""Staging a release, packing its archive, and moving both into the releases folder.

This is the only code that changes that folder. It adds, and never replaces. An archive's bytes don't depend
on times, owners, the umask or listing order.
"""

import contextlib
import filecmp
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from zlib_ng import gzip_ng

from weightsmith.errors import WeightsmithError, listing
from weightsmith.release.manifest import ARCHIVE_SUFFIXES, CHECKSUMS, PUBLIC_KEY, SIGNATURE
from weightsmith.release.verify.folder import compare_folder
from weightsmith.release.verify.signing import SigningKey, signature_fault
from weightsmith.storage.atomic import TEMPORARY_PREFIX, sync_path, sync_tree
from weightsmith.storage.digests import digest_json
from weightsmith.storage.ownership import Owned, discard, remove_if_empty
from weightsmith.storage.paths import portable_path

# The time of every member. It is the earliest that a zip can hold, and some tools refuse older files.
_ZIP_DATE = (1980, 1, 1, 0, 0, 0)
_TAR_MTIME = 315_532_800
# Weights gain next to nothing from a higher level, which is several times slower.
_GZIP_LEVEL = 3
_ZIP_SYSTEM_UNIX = 3
_BLOCK = 1 << 20

_REMEDY = "A release is never replaced: choose another release.version, or remove that one yourself."
_DIFFERENCES = {"missing": "it lacks {}", "extra": "it also has {}"}


class _FileToPack(NamedTuple):
    name: str
    path: Path
    mode: int


@contextlib.contextmanager
def staging(root: Path, target: Path) -> Iterator[Path]:
    """Yield an empty folder with the name of `target`, on its file system. It is removed afterwards."""
    # Each project has its own staging area, guarded by its lock. Anything found there was left by a crash.
    area = target.parent / f"{TEMPORARY_PREFIX}{digest_json(str(root))[:16]}"
    had_parent = target.parent.exists()
    discard(area)
    try:
        (area / target.name).mkdir(parents=True)
        yield area / target.name
    finally:
        discard(area)
        if not had_parent:
            remove_if_empty(target.parent)


def write_archive(folder: Path, names: Sequence[str], executables: Collection[str], target: Path) -> None:
    """Pack the named files under the folder's own name. The suffix of `target` chooses zip or tar.gz."""
    members = []
    for name in sorted(names):
        mode = 0o755 if name in executables else 0o644
        members.append(_FileToPack(f"{folder.name}/{name}", folder / name, mode))
    if target.suffix == ".zip":
        _write_zip(members, target)
    else:
        _write_tar(members, target)


def publish(
    folder: Path,
    digests: Mapping[str, str],
    archive: Path | None,
    key: SigningKey | None,
    target: Path,
    root: Path,
) -> bool:
    """Sign the staged `folder`, and move it and its archive to `target`. Returns whether the release is new.

    An existing release with the same content can still gain an archive or a signature.
    """
    exists = _is_occupied(target)
    if exists:
        _require_same_folder(target, digests, root)
    _require_same_archives(folder, archive, target, exists, root)
    is_signed = exists and (target / SIGNATURE).exists()
    if key and is_signed:
        _require_signed_with(key, target, root)

    if key and not is_signed:
        key.sign(folder)
    if not exists:
        sync_tree(folder)
        remove_if_empty(target)
        # This fails if another project has just published the same version.
        Owned(target.parent).move_in(folder, target.name)
    elif key and not is_signed:
        _move_in_signature(folder, target)
    if archive and not os.path.lexists(target.with_name(archive.name)):
        sync_path(archive)
        Owned(target.parent).move_in(archive, archive.name)
    sync_path(target.parent)
    return not exists


def _is_occupied(target: Path) -> bool:
    """Whether anything but an empty folder is there."""
    if not os.path.lexists(target):
        return False
    return target.is_symlink() or not target.is_dir() or any(target.iterdir())


def _require_same_folder(target: Path, digests: Mapping[str, str], root: Path) -> None:
    name = portable_path(target, root)
    if not target.is_dir():
        raise WeightsmithError(f"{name} exists, and is not a folder. {_REMEDY}")
    if problems := compare_folder(target, digests):
        # Name the artifacts first. The top-level files differ only because they do.
        problems.sort(key=lambda problem: "/" not in problem.path)
        texts = [_DIFFERENCES.get(problem.kind, "{} differs").format(problem.path) for problem in problems]
        raise WeightsmithError(f"{name} exists with other content: {listing(texts, 3)}. {_REMEDY}")


def _require_same_archives(
    folder: Path, archive: Path | None, target: Path, has_same_folder: bool, root: Path
) -> None:
    """Raise if an archive of this version, of either kind, holds another release than the staged one."""
    for suffix in ARCHIVE_SUFFIXES:
        existing = target.with_name(target.name + suffix)
        if not os.path.lexists(existing):
            continue
        if archive and archive.name == existing.name:
            is_same = _is_same_file(archive, existing)
        else:
            # The release's folder may have been deleted, so compare with the checksums in the archive.
            checksums = (folder / CHECKSUMS).read_bytes()
            is_same = has_same_folder or _has_member(existing, f"{target.name}/{CHECKSUMS}", checksums)
        if not is_same:
            raise WeightsmithError(f"{portable_path(existing, root)} exists with other content. {_REMEDY}")


def _require_signed_with(key: SigningKey, target: Path, root: Path) -> None:
    if fault := signature_fault(target, target / SIGNATURE, key.public):
        raise WeightsmithError(
            f"{portable_path(target, root)} has a signature already, and {fault}. "
            f"To sign it anew, remove its {SIGNATURE}."
        )


def _move_in_signature(folder: Path, target: Path) -> None:
    for name in (PUBLIC_KEY, SIGNATURE):
        sync_path(folder / name)
        if not _is_same_file(folder / name, target / name):
            Owned(target).move_in(folder / name, name)
    sync_path(target)


def _is_same_file(staged: Path, existing: Path) -> bool:
    return existing.is_file() and filecmp.cmp(staged, existing, shallow=False)


def _has_member(archive: Path, name: str, content: bytes) -> bool:
    """Whether the archive has a file with this name and content. A damaged archive has none."""
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped, zipped.open(name) as stream:
                return stream.read(len(content) + 1) == content
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.name == name:
                    file = tar.extractfile(member)
                    return file is not None and file.read(len(content) + 1) == content
        return False
    except (OSError, EOFError, KeyError, tarfile.TarError, zipfile.BadZipFile, zlib.error):
        return False


def _write_tar(members: list[_FileToPack], target: Path) -> None:
    with (
        open(target, "wb") as file,
        gzip_ng.GzipNGFile("", "wb", _GZIP_LEVEL, file, mtime=0) as packed,  # type: ignore[no-untyped-call]
        tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive,
    ):
        for name, path, mode in members:
            info = tarfile.TarInfo(name)
            info.size = path.stat().st_size
            info.mode = mode
            info.mtime = _TAR_MTIME
            with open(path, "rb") as content:
                archive.addfile(info, content)


def _write_zip(members: list[_FileToPack], target: Path) -> None:
    # Not compressed: zipfile uses the system's zlib, whose output differs from one system to another.
    with zipfile.ZipFile(target, "w", zipfile.ZIP_STORED) as archive:
        for name, path, mode in members:
            info = zipfile.ZipInfo(name, _ZIP_DATE)
            info.create_system = _ZIP_SYSTEM_UNIX
            info.external_attr = (stat.S_IFREG | mode) << 16
            info.file_size = path.stat().st_size
            with open(path, "rb") as content, archive.open(info, "w") as packed:
                shutil.copyfileobj(content, packed, _BLOCK)

"""Packs a release into one file. Its bytes don't depend on times, owners, the umask or listing order."""

import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path

from zlib_ng import gzip_ng

# The earliest time that a zip can hold; some tools refuse older files.
_DATE, _SECONDS = (1980, 1, 1, 0, 0, 0), 315_532_800
# Weights gain next to nothing from a higher level, which is several times slower.
_LEVEL = 3
_BLOCK = 1 << 20
_UNIX = 3


def write_archive(folder: Path, names: Sequence[str], executables: Collection[str], target: Path) -> None:
    """Pack the named files under the folder's own name. The suffix of `target` chooses zip or tar.gz."""
    members = [
        (f"{folder.name}/{name}", folder / name, 0o755 if name in executables else 0o644)
        for name in sorted(names)
    ]
    (_write_zip if target.suffix == ".zip" else _write_tar)(members, target)


def has_member(archive: Path, name: str, content: bytes) -> bool:
    """Whether the archive has this file. A damaged one has none."""
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped, zipped.open(name) as member:
                return member.read(len(content) + 1) == content
        with tarfile.open(archive) as packed:
            file = next((packed.extractfile(each) for each in packed if each.name == name), None)
            return file is not None and file.read(len(content) + 1) == content
    except (OSError, EOFError, KeyError, tarfile.TarError, zipfile.BadZipFile, zlib.error):
        return False


def _write_tar(members: list[tuple[str, Path, int]], target: Path) -> None:
    with (
        open(target, "wb") as file,
        gzip_ng.GzipNGFile("", "wb", _LEVEL, file, mtime=0) as packed,  # type: ignore[no-untyped-call]
        tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive,
    ):
        for name, path, mode in members:
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = path.stat().st_size, mode, _SECONDS
            with open(path, "rb") as content:
                archive.addfile(member, content)


def _write_zip(members: list[tuple[str, Path, int]], target: Path) -> None:
    # Not compressed: zipfile uses the system's zlib, whose output differs from one system to another.
    with zipfile.ZipFile(target, "w", zipfile.ZIP_STORED) as archive:
        for name, path, mode in members:
            member = zipfile.ZipInfo(name, _DATE)
            member.create_system, member.external_attr = _UNIX, (stat.S_IFREG | mode) << 16
            member.file_size = path.stat().st_size
            with open(path, "rb") as content, archive.open(member, "w") as packed:
                shutil.copyfileobj(content, packed, _BLOCK)

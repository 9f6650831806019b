"""Tar archives, and files compressed with gzip, bzip2 or xz. Nothing is ever unpacked under its own name."""

import importlib
import io
import lzma
import tarfile
import zlib
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import FileBlob, InnerFile, Scratch, SourceFile
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.sniff import COMPRESSIONS, HEAD_BYTES
from weightsmith.storage.paths import is_desktop_file

_STEP = 1 << 20
# tarfile reads a long name or an extended header whole, and keeps it.
_LONGEST_HEADER = 1 << 16


def tar_members(file: SourceFile) -> dict[str, SourceFile]:
    """The regular files by name. Links, devices, files with holes and macOS's ._NAME are passed over."""
    with file.open() as stream:
        try:
            with tarfile.open(fileobj=_HeaderStream(stream), mode="r:") as archive:
                members = _regular_files(file, archive)
                _check_end_marker(file, archive.offset)
        except (tarfile.TarError, ValueError, OverflowError, LookupError, RecursionError):
            raise Malformed("it starts as a tar archive, but is truncated or corrupt") from None
    return members


def decompressed(file: SourceFile) -> SourceFile:
    """The file's content, in a temporary file, because a compressed stream has no random access."""
    head = file.read_bytes(0, min(file.size, HEAD_BYTES))
    [module] = [name for signature, name in COMPRESSIONS.items() if head.startswith(signature)]
    # A small file of a small model may well be mostly zeros.
    most = max(limits.INFLATION * file.size, 16 * _STEP)
    scratch = Scratch()
    with file.open() as stream:
        try:
            with importlib.import_module(module).open(stream) as content:
                while piece := content.read(_STEP):
                    if scratch.size + len(piece) > most:
                        raise PastLimit(limits.INFLATION, "unpacked bytes for each packed one")
                    scratch.append(np.frombuffer(piece, np.uint8))
        except (OSError, EOFError, lzma.LZMAError, zlib.error):
            raise Malformed("it is compressed, and is truncated or corrupt") from None
    if not scratch.size:
        raise Malformed("it is compressed, and empty")
    return InnerFile(file.path, scratch.size, lambda: nullcontext(scratch.read))


def _regular_files(file: SourceFile, archive: tarfile.TarFile) -> dict[str, SourceFile]:
    members: dict[str, SourceFile] = {}
    for count, entry in enumerate(archive):
        if count >= limits.MEMBERS:
            raise PastLimit(limits.MEMBERS, "files in an archive")
        if entry.size < 0 or entry.offset_data + entry.size > file.size:
            raise tarfile.ReadError
        if entry.isreg() and not entry.issparse() and not is_desktop_file(entry.name):
            blob = FileBlob(file, entry.offset_data, entry.size)
            members[entry.name] = InnerFile(Path(f"{file.path}/{entry.name}"), entry.size, blob.reader)
    return members


def _check_end_marker(file: SourceFile, offset: int) -> None:
    """Require the closing block of zeros. tarfile also takes a corrupt or missing header for the end."""
    if offset + tarfile.BLOCKSIZE > file.size or any(file.read_bytes(offset, tarfile.BLOCKSIZE)):
        raise tarfile.ReadError


class _HeaderStream(io.RawIOBase):
    """The stream that tarfile reads. It reads only headers, so all of it is held to their limits."""

    def __init__(self, stream: io.RawIOBase) -> None:
        self._stream = stream
        self._total = 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: int = -1, /) -> bytes:
        self._total += size
        if not 0 <= size <= _LONGEST_HEADER:
            raise PastLimit(_LONGEST_HEADER, "bytes for a tar header")
        if self._total > limits.DESCRIPTION_BYTES:
            raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of tar headers")
        return self._stream.read(size) or b""

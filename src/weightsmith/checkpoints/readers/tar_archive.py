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

_STEP = 1 << 20
# tarfile reads a long name or an extended header whole, and keeps it.
_LONGEST_HEADER = 1 << 16


def tar_members(file: SourceFile) -> dict[str, SourceFile]:
    """The regular files by name. Links, devices and files with holes are passed over."""
    members: dict[str, SourceFile] = {}
    with file.open() as stream:
        headers = _Headers(stream)
        try:
            with tarfile.open(fileobj=headers, mode="r:") as archive:
                for count, entry in enumerate(archive):
                    if count >= limits.MEMBERS:
                        raise PastLimit(limits.MEMBERS, "files in an archive")
                    if entry.size < 0 or entry.offset_data + entry.size > file.size:
                        raise tarfile.ReadError
                    if entry.isreg() and not entry.issparse():
                        blob, name = FileBlob(file, entry.offset_data, entry.size), entry.name
                        members[name] = InnerFile(Path(f"{file.path}/{name}"), entry.size, blob.reader)
                # tarfile takes a spoiled or missing header for the end, which a block of zeros marks.
                if archive.offset + tarfile.BLOCKSIZE > file.size or any(
                    file.read_bytes(archive.offset, tarfile.BLOCKSIZE)
                ):
                    raise tarfile.ReadError
        except (tarfile.TarError, ValueError, OverflowError, LookupError, RecursionError):
            raise Malformed("it starts as a tar archive, but is truncated or corrupt") from None
    return members


class _Headers(io.RawIOBase):
    """What tarfile sees. It reads nothing but headers, so all that it reads counts as description."""

    def __init__(self, stream: io.RawIOBase) -> None:
        self._stream, self._total = stream, 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: int = -1, /) -> bytes:
        self._total += size
        if not 0 <= size <= _LONGEST_HEADER:
            raise PastLimit(_LONGEST_HEADER, "bytes for a tar header")
        if self._total > limits.DESCRIPTION_BYTES:
            raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of tar headers")
        return self._stream.read(size) or b""


def decompressed(file: SourceFile) -> SourceFile:
    """A compressed stream has no random access, so its content goes to a temporary file."""
    head = file.read_bytes(0, min(file.size, HEAD_BYTES))
    module = next(name for signature, name in COMPRESSIONS.items() if head.startswith(signature))
    # A small file of a small model may well be mostly zeros.
    most, scratch = max(limits.INFLATION * file.size, 16 * _STEP), Scratch()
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

"""Tells what kind of file a path is by its first bytes. Its suffix is ignored."""

import codecs
import re
import stat
from pathlib import Path
from typing import Literal

from weightsmith.errors import WeightsmithError

Kind = Literal["zip", "legacy", "pickle", "safetensors", "npy", "gguf", "json", "onnx", "tar", "compressed"]

HEAD_BYTES = 512
# The module of the standard library for each signature.
COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}

# The number that torch.save pickled first before torch 1.6, and its start as protocols 0 and 1 spell it.
_LEGACY_MAGIC_TEXT = b"L1195470371460388013"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# ir_version, then one of ModelProto's other fields.
_ONNX = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")
# The first character of text may follow a byte order mark, zeros and spaces.
_TEXT_START = rb"[\xef\xbb\xbf\xfe\xff]{0,3}[\0\s]*"
_JSON = re.compile(_TEXT_START + rb"\{")
_MARKUP = re.compile(_TEXT_START + b"<")
# Protocols 2 to 5 start with their number. For 0 and 1, this is the start of a dict.
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\(dp\d|\}q[\0\1][(XU]")
_UNPACK = "Unpack it, and use the checkpoint inside."
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, not the file that it points to. Run: git lfs pull",
    b"/annex/objects/": "a git-annex pointer, not the file that it points to. Run: git annex get",
    b"\x28\xb5\x2f\xfd": f"compressed with zstd. {_UNPACK}",
    b"7z\xbc\xaf": f"a 7-Zip archive. {_UNPACK}",
    b"Rar!": f"a RAR archive. {_UNPACK}",
    b"\x89HDF": "an HDF5 file, as Keras writes. Save its weights as .npz or safetensors.",
}


def sniff(path: Path) -> Kind:
    """The kind of the file. If it is of no known kind, the error says what it seems to be."""
    head = _head(path)
    if kind := kind_of(head):
        return kind
    raise not_a_checkpoint(path, head)


def not_a_checkpoint(path: Path, head: bytes) -> WeightsmithError:
    """The error for a file of no known kind that starts with `head`."""
    return WeightsmithError(f"{path} is {_describe_other_file(head)}")


def kind_of(head: bytes) -> Kind | None:
    """The kind of a file whose first HEAD_BYTES are `head`, or None if it is unknown."""
    # A tar starts with its first member's name, which can be anything.
    if head[257:265] in (b"ustar\x0000", b"ustar  \0") and re.fullmatch(rb" *[0-7]+[\0 ]+", head[148:156]):
        return "tar"
    # safetensors is tested early, because the length that it starts with can look like any other signature.
    if head[8:9] == b"{" and head[5:8] == bytes(3) and not head.startswith(b"PK\x03\x04"):
        return "safetensors"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if (head.startswith(b"\x80") and _LEGACY_MAGIC in head[:24]) or head.startswith(_LEGACY_MAGIC_TEXT):
        return "legacy"
    if _PICKLE.match(head):
        return "pickle"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith(b"GGUF"):
        return "gguf"
    if _ONNX.match(head):
        return "onnx"
    if _JSON.match(head):
        return "json"
    if head.startswith(tuple(COMPRESSIONS)):
        return "compressed"
    return None


def is_onnx(path: Path) -> bool:
    """Whether the path is an ONNX file. It raises as `sniff` does for a file of no known kind."""
    return not path.is_dir() and sniff(path) == "onnx"


def _head(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise WeightsmithError(f"{path} is not a regular file. Save the checkpoint to one first.")
        with path.open("rb") as stream:
            return stream.read(HEAD_BYTES)
    except FileNotFoundError:
        message = f"{path} does not exist"
        if path.is_symlink():
            message += f": it is a link to {path.readlink()}, which is missing"
        raise WeightsmithError(message) from None
    except OSError as error:
        raise WeightsmithError(f"{path} can't be read: {error.strerror}") from None


def _describe_other_file(head: bytes) -> str:
    if not head:
        return "empty (0 bytes). Download, copy or save it again."
    for signature, description in _OTHER_FILES.items():
        if head.removeprefix(codecs.BOM_UTF8).startswith(signature):
            return description
    text = head.decode("utf-8-sig", "replace").lstrip()
    if _MARKUP.match(head):
        page = "an HTML page"
        if text.startswith("<?xml") and "<html" not in text:
            page = "an XML document"
        return f"{page}, not a checkpoint. The download probably gave a web page: use the file's direct link."
    if not any(head):
        return "damaged: it starts with zeros, as an unfinished download does. Download or copy it again."
    first_line = text.partition("\n")[0].strip()[:60]
    if first_line and first_line.isprintable() and "\ufffd" not in text[:-1] and "\0" not in text:
        return f"text, not a checkpoint. It starts: {first_line!r}"
    return (
        f"not a checkpoint, or is truncated or corrupt: it starts with {head[:8].hex(' ')}. "
        "Files of torch.save, safetensors and .npz are read."
    )

"""Dotted names of tensors and modules as the names of files in one folder."""

import re
import unicodedata
from collections.abc import Iterable

from weightsmith.errors import WeightsmithError

# What a path would misread on some system. Names like `dense/kernel:0` are common.
_UNSAFE = re.compile(r'[./\\:*?"<>|\x00-\x1f\ud800-\udfff]')
# Windows opens a device for these, in any folder and with any suffix.
_DEVICE = re.compile(r"(aux|con|conin\$|conout\$|nul|prn|(com|lpt)[0-9¹²³]) *", re.IGNORECASE)
_MAX_NAME_BYTES = 255


def dashed(name: str) -> str:
    """`layer1.0.conv1` as `layer1-0-conv1`. The result has no dot, and can't leave its folder."""
    return _UNSAFE.sub("-", name) or "-"


def file_stem(name: str) -> str:
    """`dashed`, for what comes before a file name's first dot. `aux` becomes `aux-`."""
    stem = dashed(name)
    if is_device(stem):
        return f"{stem}-"
    return stem


def is_device(file: str) -> bool:
    """Whether Windows reserves this file name for a device."""
    return _DEVICE.fullmatch(file.partition(".")[0]) is not None


def folded(file: str) -> str:
    """The name as a file system that ignores letter case and Unicode forms sees it."""
    return unicodedata.normalize("NFC", file).casefold()


def check_file_names(files: Iterable[tuple[str, str]], remedy: str) -> None:
    """Raise an error unless every file system can hold all these files side by side.

    Each file comes with its owner, such as a tensor's name, for the message.
    """
    seen: dict[str, tuple[str, str]] = {}
    for file, owner in files:
        if len(file.rpartition("/")[2].encode()) > _MAX_NAME_BYTES:
            raise WeightsmithError(
                f"'{owner}' makes a file name of more than {_MAX_NAME_BYTES} bytes. {remedy}"
            )
        key = folded(file)
        if key in seen:
            other_file, other_owner = seen[key]
            clash = f"'{other_owner}' and '{owner}' would both be written to {file}"
            if other_file != file:
                clash += " on a file system that ignores letter case"
            raise WeightsmithError(f"{clash}. {remedy}")
        seen[key] = (file, owner)

"""Names for the files that a job was seen to read, which still hold in a copy of the project or elsewhere.

A name is a path relative to the project, an absolute path, or a path below one of these anchors:

    $HF_HUB_CACHE, $TORCH_HOME    where Hugging Face and torch keep downloads
    $SITE                         where a plugin is installed
    ~                             the home folder, for the hidden folders in it
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from weightsmith.tracking.modules import usual_path

HUB, TORCH, SITE, HOME = "$HF_HUB_CACHE", "$TORCH_HOME", "$SITE", "~"
ANCHORS = (HUB, TORCH, SITE, HOME)
# Stands for a byte of a name that is not UTF-8, which no record could hold. No path has a NUL.
_BYTE = "\0"


def anchor_of(name: str) -> str | None:
    """The part of a name that leads to different folders on different machines."""
    first, _, rest = name.partition("/")
    return None if first not in ANCHORS else f"{SITE}/{rest.partition('/')[0]}" if first == SITE else first


def anchor_path(anchor: str, environment: Mapping[str, str] = os.environ) -> str:
    if anchor.startswith(SITE):
        paths = [os.path.join(folder, anchor.partition("/")[2]) for folder in usual_path()]
        return next(filter(os.path.exists, paths), paths[-1])
    cache = environment.get("XDG_CACHE_HOME") or "~/.cache"
    hub = environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE")
    folders = {
        HUB: hub or f"{environment.get('HF_HOME') or f'{cache}/huggingface'}/hub",
        TORCH: environment.get("TORCH_HOME") or f"{cache}/torch",
        HOME: "~",
    }
    return os.path.abspath(os.path.expanduser(folders[anchor]))


def locate(name: str, root: Path, environment: Mapping[str, str] = os.environ) -> Path:
    name = re.sub(f"{_BYTE}(..)", lambda match: chr(0xDC00 + int(match[1], 16)), name)
    if anchor := anchor_of(name):
        return Path(anchor_path(anchor, environment) + name.removeprefix(anchor))
    return Path(os.path.abspath(root / name))


def storable(name: str) -> str:
    return re.sub("[\udc80-\udcff]", lambda match: f"{_BYTE}{ord(match[0]) - 0xDC00:02x}", name)


def is_utf8(name: str) -> bool:
    return _BYTE not in name


def shown(name: str) -> str:
    return name.replace(_BYTE, "\\x")

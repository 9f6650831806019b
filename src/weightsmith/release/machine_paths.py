"""Finding this machine's folders in a stream of bytes."""

import contextlib
import json
import os
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import weightsmith
from weightsmith.engine.project import Project

_SHOWN = re.compile(rb"[^\x00-\x1f\"'\x7f-\xff]{0,120}")
_LONGEST_NAME = 255


class MachinePaths:
    def __init__(self, project: Project, others: Iterable[Path] = ()) -> None:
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
        # Each text, with what must follow it. /root or /app alone turns up in ONNX's node names, and by
        # chance in a few gigabytes of weights, so it counts only before the name of something in it.
        self._texts: dict[bytes, tuple[bytes, ...]] = {}
        for path in sorted(forms):
            if path in deep and not deep.intersection(path.parents):
                self._texts |= dict.fromkeys(_spellings(str(path)), (b"",))
            elif len(path.parts) == 2:
                with contextlib.suppress(OSError):
                    names = tuple(os.fsencode(name) for name in os.listdir(path) if len(name) > 2)
                    self._texts |= dict.fromkeys(_spellings(f"{path}{os.sep}"), names)
        # How much of one block the search of the next must see again.
        self.overlap = max(map(len, self._texts), default=0) + _LONGEST_NAME

    def find(self, data: bytes) -> str | None:
        """The first such path, for a message."""
        for text, followers in self._texts.items():
            start = -1
            while (start := data.find(text, start + 1)) >= 0:
                if data.startswith(followers, start + len(text)):
                    rest = _SHOWN.match(data, start + len(text))
                    return (text + (rest[0] if rest else b"")).decode(errors="replace")
        return None


def _spellings(path: str) -> list[bytes]:
    """As it is, with forward slashes, and as JSON escapes it."""
    quoted = (json.dumps(path, ensure_ascii=escapes)[1:-1] for escapes in (True, False))
    return [os.fsencode(text) for text in (path, path.replace(os.sep, "/"), *quoted)]

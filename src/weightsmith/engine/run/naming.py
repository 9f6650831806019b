"""Choosing the name of a path that a job has read, so that a copy of the project watches the right file."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

import msgspec

from weightsmith.engine.places import ANCHORS, HOME, HUB, SITE, TORCH, anchor_path, storable
from weightsmith.engine.run.execute import JobRequest
from weightsmith.tracking.hooks.origins import is_below, is_installed
from weightsmith.tracking.modules import usual_path

# Files of these kinds may spell out where other files are.
_TEXT_SUFFIXES = (".py", ".sh", ".json", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".txt", ".csv", ".env")
_MOST_TEXT = 1 << 20


class Naming:
    """Code gets to /srv/lib from /srv/project in one of two ways: by its own location, or by that text.

    In a copy of both folders, the first way leads to the copy and the second to the original. So a path is
    named absolutely if something that the job read spells it out, and else relative to the project. Where
    that is unclear, it gets both names.
    """

    def __init__(
        self, request: JobRequest, environment: Mapping[str, str], files: Iterable[str], values: Iterable[str]
    ) -> None:
        """`files` are those that the job read, and `values` its variables and the places of its modules."""
        self._root = request.root
        self._anchors = {anchor: anchor_path(anchor, environment) for anchor in (HUB, TORCH, HOME)}
        relative = [folder for folder in request.import_roots if not os.path.isabs(folder)]
        self._import_roots = [os.path.abspath(os.path.join(request.root, folder)) for folder in relative]
        job = json.dumps(msgspec.to_builtins(request.plan.job), ensure_ascii=False)
        texts = [job, *request.import_roots, *values, *(_text_of(file) for file in files)]
        text = "\n".join(texts).replace("\\\\", "/").replace("\\", "/")
        self._text = text.replace("~/", f"{Path(self._anchors[HOME]).as_posix()}/")
        self._ways: dict[tuple[str, str], tuple[bool, bool]] = {}

    def names(self, path: str) -> list[str]:
        if anchored := self._anchored(path):
            return [storable(anchored)]
        absolute = Path(path).as_posix()
        try:
            common = os.path.commonpath([self._root, path])
        except ValueError:
            return [storable(absolute)]
        relative = Path(os.path.relpath(path, self._root)).as_posix()
        relative = f"./{relative}" if relative.partition("/")[0] in ANCHORS else relative
        branch = next(iter(Path(path).relative_to(common).parts), "")
        if (common, branch) not in self._ways:
            self._ways[common, branch] = self._ways_to(common, branch)
        is_relative, is_absolute = self._ways[common, branch]
        if common != self._root and any(is_below(path, folder) for folder in self._import_roots):
            is_relative, is_absolute = True, is_absolute and common != os.path.dirname(common)
        return [storable(name) for name, used in ((relative, is_relative), (absolute, is_absolute)) if used]

    def _anchored(self, path: str) -> str | None:
        home = self._anchors[HOME]
        areas = [(HUB, self._anchors[HUB]), (TORCH, os.path.join(self._anchors[TORCH], "hub"))]
        for anchor, area in areas:
            if is_below(path, area) and not is_below(self._root, area):
                return f"{anchor}/{Path(path).relative_to(self._anchors[anchor]).as_posix()}"
        if is_installed(path):
            folders = [folder for folder in usual_path() if is_below(path, folder)]
            return f"{SITE}/{Path(path).relative_to(max(folders, key=len)).as_posix()}" if folders else None
        if path.startswith(os.path.join(home, ".")) and os.path.commonpath([self._root, path]) in (
            home,
            *map(str, Path(home).parents),
        ):
            return f"{HOME}/{Path(path).relative_to(home).as_posix()}"
        return None

    def _ways_to(self, common: str, branch: str) -> tuple[bool, bool]:
        """Whether the code may have got to `common/branch` by its own location, and whether by that text."""
        is_inside = common == self._root
        if common == os.path.dirname(common) or self._spells(Path(common, branch).as_posix(), r"(?![\w.-])"):
            return is_inside, True
        is_unclear = self._spells(Path(common).as_posix(), r"/?(?![\w./-])")
        return True, is_unclear or (common == self._anchors[HOME] and not is_inside)

    def _spells(self, path: str, ending: str) -> bool:
        return re.search(rf"(?<![\w.-]){re.escape(path)}{ending}", self._text) is not None


@lru_cache(maxsize=10_000)
def _text_of(path: str) -> str:
    """The lines of a small text file that may hold an absolute path."""
    try:
        if not path.endswith(_TEXT_SUFFIXES) or os.path.getsize(path) > _MOST_TEXT:
            return ""
        lines = Path(path).read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return ""
    return "\n".join(line for line in lines if "/" in line or "\\" in line)

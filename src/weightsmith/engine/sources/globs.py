"""The checkpoints that the globs in `source.average` stand for."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from weightsmith.checkpoints.folders import natural_order
from weightsmith.errors import WeightsmithError
from weightsmith.schema.source import Averaged, Source, is_url
from weightsmith.storage.paths import glob_matches
from weightsmith.storage.urls import public_url


def globs_in(source: Source, root: Path) -> list[str]:
    """A file may have brackets in its name, so a path that exists is no glob."""
    paths = [each.path for each in source.checkpoints()] if source.average else []
    return [
        path for path in paths if not is_url(path) and glob.has_magic(path) and not (root / path).exists()
    ]


def without_globs(source: Source, root: Path, outputs: Sequence[str]) -> Source:
    """Each match gets its glob's share. epoch_10 comes after epoch_9, on every file system."""
    if not source.average:
        return source
    globs = globs_in(source, root)
    checkpoints: list[Averaged] = []
    for each in source.checkpoints():
        if is_url(each.path) and "*" in each.path.partition("?")[0]:
            raise WeightsmithError(
                f"source.average: {public_url(each.path)} is a glob, and those match only local files. "
                "List each URL."
            )
        matches = glob_matches(each.path, root, outputs) if each.path in globs else [each.path]
        if not matches:
            raise WeightsmithError(f"source.average: '{each.path}' matches no file in {root.resolve()}")
        if each.sha256 and len(matches) > 1:
            raise WeightsmithError(f"source.average: sha256 pins one file, and '{each.path}' matches several")
        checkpoints += [replace(each, path=match) for match in sorted(matches, key=natural_order)]
    _refuse_repeats([each.path for each in checkpoints if not is_url(each.path)], root, globs)
    return replace(source, average=tuple(checkpoints))


def _refuse_repeats(paths: list[str], root: Path, globs: list[str]) -> None:
    """A glob easily takes in a link such as last.pt, and one checkpoint would count twice."""
    seen: dict[str, str] = {}
    for path in paths if globs else ():
        real = os.path.realpath(root / path)
        if real in seen:
            twice = (
                f"{path} is named twice" if seen[real] == path else f"{seen[real]} and {path} are one file"
            )
            raise WeightsmithError(
                f"source.average: {twice}. Narrow the glob, or use `share` to give a checkpoint more weight."
            )
        seen[real] = path

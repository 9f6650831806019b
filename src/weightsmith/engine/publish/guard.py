"""Refusing to write over an input, over another artifact, or outside the recipe's folder."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from weightsmith.engine.publish.folder import overlap, units_of
from weightsmith.errors import WeightsmithError
from weightsmith.schema.job import MANIFEST_SUFFIX, Job
from weightsmith.schema.source import parts_of
from weightsmith.storage.paths import is_inside
from weightsmith.storage.stamps import Stamp


class OverwriteGuard:
    """Checks one artifact's file names: its main file before the job runs, and all of them afterwards."""

    def __init__(self, root: Path, artifacts_dir: Path, job: Job, siblings: Sequence[Job]) -> None:
        self._root = root
        self._artifacts_dir = str(artifacts_dir)
        self._job = job
        self._siblings = siblings
        # The units that were last compared with the siblings. Most artifacts have the same ones both times.
        self._compared_units: list[str] = []

    def refuse_overwrites(self, names: list[str], inputs: Mapping[str, Stamp]) -> None:
        """Raise if publishing these files would do harm. `names` are relative to the recipe's folder."""
        job = self._job
        units = [*units_of(job, names), job.name + MANIFEST_SUFFIX]
        if not all(_is_vacant(self._artifacts_dir, f"{job.recipe}/{unit}") for unit in units):
            self._protect_inputs(units, inputs)
        if units != self._compared_units:
            self._protect_siblings(units)
            self._compared_units = units

    def _protect_inputs(self, units: list[str], stamps: Mapping[str, Stamp]) -> None:
        """Refuse files that would replace an input, or land outside the recipe's folder."""
        job = self._job
        resolve = functools.cache(os.path.realpath)

        def resolve_folder(path: str) -> str:
            """Where the name itself is, also if it is a link."""
            folder, name = os.path.split(path)
            return os.path.join(resolve(folder), name)

        names = {path for path, stamp in stamps.items() if stamp}
        names.update(part.path for part in parts_of(job.spec.source))
        # An input that is a link must be spared itself, and so must the file that it leads to.
        inputs = {}
        for name in names:
            path = str(self._root / name)
            inputs[resolve(path)] = path
            inputs[resolve_folder(path)] = path

        recipe_folder = os.path.join(resolve(self._artifacts_dir), job.recipe)
        for unit in units:
            target = os.path.join(self._artifacts_dir, job.recipe, unit)
            real_target = resolve_folder(target)
            if not is_inside(real_target, recipe_folder):
                raise WeightsmithError(f"{target} leads out of the recipe's folder through a link")
            for real_input, path in inputs.items():
                if is_inside(real_input, real_target):
                    raise WeightsmithError(
                        f"writing {unit} would overwrite its input {path}. Choose another file."
                    )

    def _protect_siblings(self, units: list[str]) -> None:
        """Refuse another artifact's main file or manifest. Case is ignored, as some file systems do."""
        for unit in units:
            folded = unit.casefold()
            top = folded.partition("/")[0]
            for other in self._siblings:
                main = other.file.casefold()
                is_main = main.startswith(top) and overlap(folded, main)
                is_manifest = top == other.name.casefold() + MANIFEST_SUFFIX
                if (is_main or is_manifest) and other.name != self._job.name:
                    raise WeightsmithError(
                        f"it and '{other.name}' would both write {unit}. Give one another file."
                    )


def _is_vacant(folder: str, name: str) -> bool:
    """Whether nothing below `folder` has this name yet, and no link or `..` lies on the way to it."""
    path = folder
    for part in name.split("/"):
        path = os.path.join(path, part)
        if part == ".." or os.path.islink(path):
            return False
    return not os.path.exists(path)

"""Refusing to write over an input, or over another artifact."""

import functools
import os
from collections.abc import Sequence

from weightsmith.engine.publish.units import overlap, units_of
from weightsmith.engine.staleness.assessment import BuildContext
from weightsmith.engine.staleness.dependencies import Dependencies
from weightsmith.errors import WeightsmithError
from weightsmith.schema.job import MANIFEST_SUFFIX, Job
from weightsmith.schema.source import parts_of
from weightsmith.storage.paths import is_inside


class Guard:
    """Names are of one artifact's files, relative to its recipe's folder."""

    def __init__(self, context: BuildContext, dependencies: Dependencies, siblings: Sequence[Job]) -> None:
        self._context, self._dependencies, self._job = context, dependencies, dependencies.plan.job
        self.siblings = siblings
        # The units that no sibling was found to have.
        self._unshared: list[str] = []

    def protect_own_recipe(self, names: list[str]) -> None:
        """This job's inputs, as far as they have been stamped, and the recipe's other artifacts."""
        job, top = self._job, str(self._context.project.artifacts_dir)
        units = [*units_of(job, names), job.name + MANIFEST_SUFFIX]
        if not all(_is_vacant(top, f"{job.recipe}/{unit}") for unit in units):
            self._protect_inputs(top, units)
        if units != self._unshared:
            self._protect_siblings(units)
            self._unshared = units

    def _protect_inputs(self, top: str, units: list[str]) -> None:
        """Refuse files that would replace an input, or land outside the recipe's folder."""
        job, resolve = self._job, functools.cache(os.path.realpath)

        def place(path: str) -> str:
            """Where the name itself is, also if it is a link."""
            folder, name = os.path.split(path)
            return os.path.join(resolve(folder), name)

        stamped = [path for path, found in self._dependencies.stamps.items() if found]
        sources = {*stamped, *(part.path for part in parts_of(job.spec.source))}
        paths = (str(self._context.project.root / path) for path in sources)
        inputs = {form: path for path in paths for form in (resolve(path), place(path))}
        for unit in units:
            target = os.path.join(top, job.recipe, unit)
            real = place(target)
            if not is_inside(real, os.path.join(resolve(top), job.recipe)):
                raise WeightsmithError(f"{target} leads out of the recipe's folder through a link")
            for form, path in inputs.items():
                if is_inside(form, real):
                    raise WeightsmithError(
                        f"writing {unit} would overwrite its input {path}. Choose another file."
                    )

    def _protect_siblings(self, units: list[str]) -> None:
        """Names are compared as on a file system that ignores case."""
        for unit in units:
            folded = unit.casefold()
            first = folded.partition("/")[0]
            for other in self.siblings:
                main = other.file.casefold()
                is_main = main.startswith(first) and overlap(folded, main)
                is_manifest = first == other.name.casefold() + MANIFEST_SUFFIX
                if (is_main or is_manifest) and other.name != self._job.name:
                    raise WeightsmithError(
                        f"it and '{other.name}' would both write {unit}. Give one another file."
                    )


def _is_vacant(path: str, name: str) -> bool:
    """Whether nothing below `path` has this name yet, and no link or `..` lies on the way to it."""
    for part in name.split("/"):
        path = os.path.join(path, part)
        if part == ".." or os.path.islink(path):
            return False
    return not os.path.exists(path)

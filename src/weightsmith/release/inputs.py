"""The sources, code, data and libraries behind a recipe's artifacts, named the same on every machine."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from weightsmith.engine.activity import Activity
from weightsmith.engine.facts import Facts
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.opening import OpenSource
from weightsmith.engine.staleness.records import Records
from weightsmith.formats.registry import format_of
from weightsmith.release.manifest import File, RecipeInputs
from weightsmith.release.recorded import ELSEWHERE, public
from weightsmith.schema.source import is_url
from weightsmith.storage.digests import sha256_file
from weightsmith.storage.paths import portable_path
from weightsmith.tensors.parallel import parallel_map


def source_files(project: Project, plans: Sequence[Plan]) -> list[tuple[str, Path]]:
    """The files of one recipe's source, each with its public name; none if no plan reads it."""
    spec = plans[0].job.spec.source
    reads_weights = any(plan.uses_weights or plan.uses_model or plan.compares for plan in plans)
    if isinstance(spec, str) or not (reads_weights or any(plan.uses_source_file for plan in plans)):
        return []
    spec = spec if reads_weights else spec.bare()
    root = project.root
    source = OpenSource(spec, root, Downloads(root), Activity(), project.outputs)
    named: dict[Path, str] = {}
    # A file that the recipe names comes before one that merely stands beside such a file.
    for path, location in source.locations.items():
        named[location] = public(path, root)
    for location, name in list(named.items()):
        base, prefix = (location, name) if location.is_dir() else (location.parent, name.rpartition("/")[0])
        for file in source.files:
            if file.is_relative_to(base):
                below = file.relative_to(base).as_posix()
                named.setdefault(file, f"{prefix.rstrip('/')}/{below}" if prefix else below)
    return [(named.get(file, ELSEWHERE + file.name), file) for file in dict.fromkeys(source.files)]


class InputFinder:
    """Reads the records of builds. A file that recipes share is hashed once."""

    def __init__(self, project: Project) -> None:
        self._project, self._root = project, project.root
        self._records = Records(project)
        self._import_roots = project.settings.project.code
        self._digests: dict[Path, str] = {}

    def of(self, plans: Sequence[Plan]) -> RecipeInputs:
        """`plans` are of one recipe, parents included. Those that were not built add nothing."""
        facts: Facts = {}
        for plan in plans:
            if record := self._records.load(plan.job.recipe, plan.job.name):
                entry = record.entry
                facts |= entry.build | entry.build_found | entry.check | entry.check_found

        def names(*kinds: str) -> list[str]:
            return sorted(key for key, value in facts.items() if key.partition(":")[0] in kinds and value)

        code = [key.removeprefix("code:") for key in names("code")] + self._programs(plans)
        data = [key.removeprefix("file:") for key in names("file")]
        return RecipeInputs(
            sources=self.describe(source_files(self._project, plans)),
            code=sorted(self._describe_paths(code)),
            data=sorted(self._describe_paths(path for path in data if path not in code)),
            libraries=dict(
                sorted((key.partition(":")[2], facts[key]) for key in names("library", "imports"))
            ),
            environment=sorted(key.removeprefix("env:") for key in facts if key.startswith("env:")),
        )

    def describe(self, files: Sequence[tuple[str, Path]]) -> list[File]:
        new = [path for _, path in files if path not in self._digests]
        self._digests |= zip(new, parallel_map(sha256_file, new), strict=True)
        return [File(name, path.stat().st_size, self._digests[path]) for name, path in files]

    def outside_paths(self) -> list[Path]:
        """The files seen so far that are not in the project."""
        return [path for path in self._digests if not path.is_relative_to(self._root)]

    def _describe_paths(self, paths: Iterable[str]) -> set[File]:
        found = [path for path in paths if not is_url(path) and (self._root / path).is_file()]
        return set(self.describe([(self._name(path), self._root / path) for path in found]))

    def _name(self, path: str) -> str:
        if not os.path.isabs(path):
            return path
        for folder in self._import_roots:
            if Path(path).is_relative_to(base := os.path.abspath(self._root / folder)):
                return f"{public(folder, self._root)}/{Path(path).relative_to(base).as_posix()}"
        return ELSEWHERE + Path(path).name

    def _programs(self, plans: Sequence[Plan]) -> list[str]:
        """A command's scripts, and its program if that is the project's own and not the machine's."""
        paths = (path for plan in plans for path in format_of(plan.job).implied_files(self._root).values())
        return [
            portable_path(path, self._root)
            for path in paths
            if path.is_relative_to(self._root) and not path.is_relative_to(sys.prefix)
        ]

"""The sources, code, data and libraries behind a recipe's artifacts, named the same on every machine."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from weightsmith.engine.activity import Activity
from weightsmith.engine.facts import Facts, kind_of, name_of
from weightsmith.engine.places import locate, shown
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.records import Records
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import find_kind_files
from weightsmith.engine.sources.opening import OpenSource
from weightsmith.formats.registry import format_of
from weightsmith.release.manifest import File, RecipeInputs
from weightsmith.release.recorded import ELSEWHERE, public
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
    beside = []
    if plans[0].job.spec.kind and any(plan.uses_kind or plan.compares for plan in plans):
        found = find_kind_files(plans[0].job.spec, source, root, Downloads(root), Activity())
        beside = [(public(found.origins[name], root), file) for name, file in found.files.items()]
    return [(named.get(file, ELSEWHERE + file.name), file) for file in dict.fromkeys(source.files)] + beside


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
                facts |= entry.build | entry.check | entry.found

        def names(listed_as: str) -> list[str]:
            return sorted(name_of(key) for key in facts if kind_of(key).listed_as == listed_as and facts[key])

        code = self._describe_paths(names("code") + self._programs(plans))
        # A hidden file that `deps` doesn't name, such as .env, may hold secrets that its digest gives away.
        data = [name for name in names("data") if f"file:{name}" in facts or Path(name).name[:1] != "."]
        sources = self.describe(source_files(self._project, plans))
        libraries = {
            f"{Path(name_of(key)).name} (elsewhere)" if kind_of(key).is_path else name_of(key): version
            for key, version in facts.items()
            if kind_of(key).listed_as == "libraries" and version
        }
        return RecipeInputs(
            sources=sources,
            code=sorted(code),
            data=sorted(self._describe_paths(data) - code - set(sources)),
            libraries=dict(sorted(libraries.items())),
            environment=sorted(name_of(key) for key in facts if kind_of(key).listed_as == "environment"),
        )

    def describe(self, files: Sequence[tuple[str, Path]]) -> list[File]:
        new = [path for _, path in files if path not in self._digests]
        self._digests |= zip(new, parallel_map(sha256_file, new), strict=True)
        return [File(name, path.stat().st_size, self._digests[path]) for name, path in files]

    def outside_paths(self) -> list[Path]:
        """The files seen so far that are not in the project."""
        return [path for path in self._digests if not path.is_relative_to(self._root)]

    def _describe_paths(self, paths: Iterable[str]) -> set[File]:
        files = {locate(name, self._root): name for name in sorted(paths, key=os.path.isabs, reverse=True)}
        found = [(self._name(name), path) for path, name in files.items() if path.is_file()]
        return set(self.describe(found))

    def _name(self, path: str) -> str:
        if not os.path.isabs(path):
            return shown(path)
        if Path(path).is_relative_to(self._root):
            return portable_path(Path(path), self._root)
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

"""The sources, code, data and libraries behind a recipe's artifacts, named the same on every machine."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from weightsmith.engine.activity import Activity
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
from weightsmith.threads import parallel_map
from weightsmith.tracking.facts import Facts, kind_of, name_of
from weightsmith.tracking.path_names import display_name, locate


def open_source(project: Project, plans: Sequence[Plan]) -> OpenSource | None:
    """As much of one recipe's source as its plans read, if they read any."""
    spec = plans[0].job.spec
    reads_weights = any(plan.uses_weights or plan.uses_model or plan.compares for plan in plans)
    reads_file = any(plan.uses_source_file for plan in plans)
    if isinstance(spec.source, str) or not (reads_weights or reads_file):
        return None
    source_spec = spec.source if reads_weights else spec.source.bare()
    return OpenSource(source_spec, project.root, Downloads(project.root), Activity(), project.outputs)


def source_files(project: Project, plans: Sequence[Plan]) -> list[tuple[str, Path]]:
    """The files of one recipe's source, each with its public name; none if no plan reads the source."""
    root = project.root
    spec = plans[0].job.spec
    source = open_source(project, plans)
    if source is None:
        return []
    names = _public_names(source, root)
    files = [(names.get(file, ELSEWHERE + file.name), file) for file in dict.fromkeys(source.files)]
    if any(plan.reads_model_files for plan in plans):
        kind_files = find_kind_files(spec, source, root, Downloads(root), Activity())
        files += [(public(kind_files.origins[name], root), file) for name, file in kind_files.files.items()]
    return list(dict.fromkeys(files))


def _public_names(source: OpenSource, root: Path) -> dict[Path, str]:
    """Name the source's files after the paths and URLs in the recipe.

    A file that the recipe names keeps that name. Any other, such as a shard, is named after the folder that
    the recipe names, or after the folder of the file that it stands beside.
    """
    in_recipe = {location: public(path, root) for path, location in source.locations.items()}
    names = dict(in_recipe)
    for location, name in in_recipe.items():
        if location.is_dir():
            folder, folder_name = location, name
        else:
            folder, folder_name = location.parent, name.rpartition("/")[0]
        prefix = f"{folder_name.rstrip('/')}/" if folder_name else ""
        for file in source.files:
            if file.is_relative_to(folder):
                names.setdefault(file, prefix + file.relative_to(folder).as_posix())
    return names


class InputFinder:
    """Finds a recipe's inputs in the records of its builds. A file that recipes share is hashed once."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._root = project.root
        self._records = Records(project)
        self._import_roots = project.settings.project.code
        self._digests: dict[Path, str] = {}

    def inputs_of(self, plans: Sequence[Plan]) -> RecipeInputs:
        """The inputs of one recipe's plans, parents included. A plan that was not built adds nothing."""
        facts = self._recorded_facts(plans)
        code = self._describe_paths(_listed_as("code", facts) + self._programs(plans))
        named_sources = source_files(self._project, plans)
        sources = self.describe(named_sources)
        # Code may read a source's file too, and knows a download only by the place of its local copy.
        source_paths = {path for _, path in named_sources}
        read = [path for path in _listed_as("data", facts) if locate(path, self._root) not in source_paths]
        # A hidden file that `deps` doesn't name, such as .env, may hold secrets that its digest gives away.
        data_paths = [path for path in read if f"file:{path}" in facts or not Path(path).name.startswith(".")]
        return RecipeInputs(
            sources=sources,
            code=sorted(code),
            data=sorted(self._describe_paths(data_paths) - code - set(sources)),
            libraries=_libraries(facts),
            environment=sorted(name_of(key) for key in facts if kind_of(key).listed_as == "environment"),
        )

    def describe(self, files: Sequence[tuple[str, Path]]) -> list[File]:
        """The size and SHA-256 of each file, given with its public name."""
        new = [path for _, path in files if path not in self._digests]
        self._digests.update(zip(new, parallel_map(sha256_file, new), strict=True))
        return [File(name, path.stat().st_size, self._digests[path]) for name, path in files]

    def outside_paths(self) -> list[Path]:
        """The files seen so far that are not in the project."""
        return [path for path in self._digests if not path.is_relative_to(self._root)]

    def _recorded_facts(self, plans: Sequence[Plan]) -> Facts:
        facts: Facts = {}
        for plan in plans:
            if record := self._records.load(plan.job.recipe, plan.job.name):
                entry = record.entry
                facts |= entry.build | entry.check | entry.found
        return facts

    def _describe_paths(self, paths: Iterable[str]) -> set[File]:
        # A file may be known by an absolute and by a relative path. The relative one comes last, and wins.
        files = {locate(path, self._root): path for path in sorted(paths, key=os.path.isabs, reverse=True)}
        named = [(self._public_name(path), file) for file, path in files.items() if file.is_file()]
        return set(self.describe(named))

    def _public_name(self, path: str) -> str:
        if not os.path.isabs(path):
            return display_name(path)
        file = Path(path)
        if file.is_relative_to(self._root):
            return portable_path(file, self._root)
        for import_root in self._import_roots:
            folder = os.path.abspath(self._root / import_root)
            if file.is_relative_to(folder):
                return f"{public(import_root, self._root)}/{file.relative_to(folder).as_posix()}"
        return ELSEWHERE + file.name

    def _programs(self, plans: Sequence[Plan]) -> list[str]:
        """A command's scripts, and its program if that is the project's own and not the machine's."""
        paths = (path for plan in plans for path in format_of(plan.job).implied_files(self._root).values())
        return [
            portable_path(path, self._root)
            for path in paths
            if path.is_relative_to(self._root) and not path.is_relative_to(sys.prefix)
        ]


def _listed_as(group: str, facts: Facts) -> list[str]:
    """The paths that a release lists as "code" or as "data", without those that were looked for in vain."""
    return sorted(name_of(key) for key, value in facts.items() if value and kind_of(key).listed_as == group)


def _libraries(facts: Facts) -> dict[str, str | None]:
    """The libraries' versions by name. The folder of one that is installed elsewhere is left out."""
    versions: dict[str, str | None] = {}
    for key, version in facts.items():
        if kind_of(key).listed_as != "libraries" or not version:
            continue
        name = name_of(key)
        if kind_of(key).is_path:
            name = f"{Path(name).name} (elsewhere)"
        versions[name] = version
    return dict(sorted(versions.items()))

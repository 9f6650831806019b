"""Builds a release again from what it records, with nothing from any earlier build."""

import contextlib
import hashlib
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

import weightsmith
from weightsmith.engine.activity import Activity
from weightsmith.engine.builder import Builder
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.project.scratch import ScratchProject
from weightsmith.errors import WeightsmithError, listing
from weightsmith.release.assemble.documents import documents
from weightsmith.release.inputs import InputFinder, source_files
from weightsmith.release.manifest import CARD, MANIFEST, PROVENANCE, REPORT, File, RecipeInputs, Release
from weightsmith.release.origins import find_origins, recorded_metadata
from weightsmith.release.recorded import ELSEWHERE, changed_variables
from weightsmith.release.report.page import is_drawn_by_other_matplotlib
from weightsmith.release.reproduce.comparison import (
    RebuiltArtifact,
    changed_inputs,
    changed_libraries,
    compare_artifact,
)
from weightsmith.release.reproduce.plans import RebuildPlanner, RebuildPlans
from weightsmith.schema.settings import CacheSettings, ProjectSettings
from weightsmith.schema.source import is_url
from weightsmith.storage.libraries import library_version
from weightsmith.storage.paths import portable_path
from weightsmith.tracking.path_names import locate


class RebuiltRecipe(msgspec.Struct, frozen=True):
    """How one recipe's rebuilt artifacts compare with the released ones."""

    name: str
    artifacts: list[RebuiltArtifact]
    # Inputs and libraries that are not the recorded ones.
    changes: list[str]
    # What else could explain a difference.
    hints: list[str]


class Reproduction:
    """Rebuilds a release in the folder `scratch`, with the sources and code of `project`.

    `release` is the manifest of `folder`, whose files have been verified. The constructor plans every recipe,
    so a mistake is raised before anything is built.
    """

    def __init__(
        self, release: Release, folder: Path, project: Project, scratch: Path, overrides: Sequence[str]
    ) -> None:
        _refuse_stray_files(release, folder)
        self._release = release
        self._folder = folder
        self._project = project
        # The paths of the files that have or state another licence than the sources do.
        self._changed_licenses: list[str] = []
        self._planner = RebuildPlanner(release, folder, project, overrides)
        self._chained = self._planner.chained
        self._scratch = _scratch_project(project, scratch, folder, self._planner.import_roots())
        self._plans = {name: self._planner.plan(name, self._scratch.artifacts_dir) for name in release.models}
        self._finder = InputFinder(self._scratch)

    def rebuild(self, hash_seed: int) -> Iterator[RebuiltRecipe]:
        """Build each recipe under this PYTHONHASHSEED, and yield how it compares."""
        with _hash_seed(hash_seed), contextlib.closing(Builder(self._scratch, network="reuse")) as builder:
            for name in self._chained.build_order():
                failures = _build_all(builder, self._plans[name])
                yield self._compare(name, failures)

    def changed_documents(self) -> list[str] | None:
        """The licence files that `rebuild` found changed, and the documents that come out differently now.

        Returns None if another version wrote or drew the documents, so that they can't be compared.
        """
        changed = list(dict.fromkeys(self._changed_licenses))
        if self._release.weightsmith != weightsmith.__version__:
            return changed or None
        page = self._folder / REPORT
        if page.is_file() and is_drawn_by_other_matplotlib(page):
            return changed or None
        for name, content in documents(self._release, self._folder).items():
            path = self._folder / name
            if name not in changed and (not path.is_file() or path.read_bytes() != content):
                changed.append(name)
        return changed

    def _compare(self, name: str, failures: Mapping[str, str]) -> RebuiltRecipe:
        model = self._release.models[name]
        plans = self._plans[name].plans
        inputs = self._present_inputs(name, model.inputs) if failures else self._inputs_read(name, plans)
        changes = changed_inputs(model.inputs, inputs)

        released = self._folder / name
        rebuilt = self._scratch.artifacts_dir / name
        artifacts = []
        for plan in plans:
            if plan.job.name not in model.artifacts:
                continue
            if plan.job.name in failures:
                artifacts.append(RebuiltArtifact(plan.task, "failed", failures[plan.job.name].splitlines()))
            else:
                artifacts.append(compare_artifact(plan, released, rebuilt, same_inputs=not changes))

        for variable in changed_variables(model.recipe):
            changes.append(f"the variable ${variable} has another value")
        changes += self._changed_libraries(model.inputs, inputs)
        if not failures:
            changes += self._compare_licenses(name, plans)
        return RebuiltRecipe(name, artifacts, changes, self._hints(name))

    def _compare_licenses(self, name: str, plans: Sequence[Plan]) -> list[str]:
        """Note the recipe's licence files that are not its source's. Returns lines about them."""
        recorded = self._release.models[name].origins
        # A source that was rebuilt too has its licence compared with the recipe that made it.
        if recorded is None or self._chained.upstream_recipes(name):
            return []
        try:
            origins = find_origins(self._project, plans)
        except WeightsmithError as error:
            return [f"the licence was not compared: {error}"]
        digests = {file.path: file.sha256 for file in self._release.files}
        released = {digests[path]: path for origin in recorded for path in origin.files}
        present = {
            hashlib.sha256(content).hexdigest(): f"{name}/{file}"
            for origin in origins
            for file, content in origin.licenses.items()
        }
        stated = {str(origin.metadata["license"]) for origin in recorded if "license" in origin.metadata}
        found = (recorded_metadata(origin, self._project.root) for origin in origins)
        now_stated = {str(metadata["license"]) for metadata in found if "license" in metadata}
        if (released or stated) and not (present or now_stated):
            # As when an override names a copy of the checkpoint alone.
            return ["the licence was not compared: the source has none beside it here"]
        changed = [path for digest, path in released.items() if digest not in present]
        changed += [path for digest, path in present.items() if digest not in released]
        if stated != now_stated:
            changed.append(CARD)
        self._changed_licenses += changed
        return ["the source's licence is not the released one"] if changed else []

    def _changed_libraries(self, recorded: RecipeInputs, current: RecipeInputs) -> list[str]:
        recorded_versions = recorded.libraries | {"weightsmith": self._release.weightsmith}
        installed = {library: library_version(library) for library in recorded_versions}
        installed |= current.libraries
        installed["weightsmith"] = weightsmith.__version__
        return changed_libraries(recorded_versions, installed)

    def _hints(self, name: str) -> list[str]:
        hints = []
        for variable in self._release.models[name].inputs.environment:
            hints.append(f"its code reads ${variable}, whose value is not recorded")
        for override in self._planner.overrides_of(name):
            hints.append(f"{override.text} is not what was recorded")
        for upstream in self._chained.upstream_recipes(name):
            hints.append(f"it starts from {upstream}, which was rebuilt too")
        return hints

    def _rebuilt_sources(self, name: str) -> dict[str, Path]:
        """The rebuilt copy of each source that is an artifact of the release, by its recorded path."""
        links = self._chained.links[name]
        return {source: self._scratch.artifacts_dir / path for source, path in links.items()}

    def _inputs_read(self, name: str, plans: Sequence[Plan]) -> RecipeInputs:
        """What the recipe's rebuild read. A source that was rebuilt too keeps its recorded path."""
        inputs = self._finder.inputs_of(plans)
        recorded_paths = {file: source for source, file in self._rebuilt_sources(name).items()}
        sources = [
            (recorded_paths.get(file, path), file) for path, file in source_files(self._scratch, plans)
        ]
        return msgspec.structs.replace(inputs, sources=self._finder.describe(sources))

    def _present_inputs(self, name: str, recorded: RecipeInputs) -> RecipeInputs:
        """The recorded inputs as they are here, since a failed build leaves no record of what it read."""
        rebuilt_sources = self._rebuilt_sources(name)

        def describe(files: list[File]) -> list[File]:
            unreachable = []
            present = []
            for file in files:
                if is_url(file.path) or file.path.startswith(ELSEWHERE):
                    unreachable.append(file)
                    continue
                path = rebuilt_sources.get(file.path) or locate(file.path, self._scratch.root)
                if path.is_file():
                    present.append((file.path, path))
            return unreachable + self._finder.describe(present)

        return RecipeInputs(
            describe(recorded.sources), describe(recorded.code), describe(recorded.data), {}, []
        )


def another_hash_seed() -> int:
    """A random hash seed other than that of normal builds, which use 0 or the environment's."""
    while True:
        seed = random.SystemRandom().randrange(1, 2**32)
        if str(seed) != os.environ.get("PYTHONHASHSEED"):
            return seed


def _refuse_stray_files(release: Release, folder: Path) -> None:
    """Refuse a file that no recipe makes, because it would pass without ever being compared."""
    artifacts = [artifact for model in release.models.values() for artifact in model.artifacts.values()]
    made = {CARD, PROVENANCE, REPORT}
    for artifact in artifacts:
        made.update([artifact.manifest, *artifact.files])
    digests = {file.path: file.sha256 for file in release.files}
    origins = [origin for model in release.models.values() for origin in model.origins or ()]
    license_digests = {digests[path] for origin in origins for path in origin.files}
    made.update(path for path in release.licenses if digests[path] in license_digests)
    if strays := [ascii(file.path) for file in release.files if file.path not in made]:
        raise WeightsmithError(f"{folder / MANIFEST} was edited: no recipe makes {listing(strays, 3)}")
    if not artifacts:
        raise WeightsmithError(f"{folder / MANIFEST} was edited: it has no artifact")


def _scratch_project(project: Project, scratch: Path, release: Path, import_roots: Sequence[str]) -> Project:
    """The project with its artifacts and records in `scratch`, and with no cache or cluster."""
    no_cache = CacheSettings(dir=str(scratch / "cache"), max_size=0)
    own = project.settings.project
    settings = ProjectSettings(
        str(scratch / "artifacts"),
        tuple(import_roots),
        max_memory=own.max_memory,
        device=own.device,
        cache=no_cache,
    )
    scratch_project = ScratchProject(project, settings, state_root=scratch)
    # Keep globs such as **/*.json from matching the release or the rebuild, like the project's artifacts.
    scratch_project.outputs += (portable_path(release, project.root), portable_path(scratch, project.root))
    return scratch_project


def _build_all(builder: Builder, recipe: RebuildPlans) -> dict[str, str]:
    """Build one recipe's artifacts. Returns the reason for each one that failed, by name."""
    jobs = [plan.job for plan in recipe.plans]
    failures: dict[str, str] = {}
    for plan in recipe.plans:
        name = plan.job.name
        failed_needs = [needed for needed in plan.job.needs if needed.name in failures]
        if name in recipe.unsupported:
            failures[name] = recipe.unsupported[name]
        elif failed_needs:
            failures[name] = f"{failed_needs[0].task} failed: {failures[failed_needs[0].name]}"
        else:
            result = builder.build(plan, Activity(plan.task), jobs).result
            if result.outcome == "failed":
                failures[name] = result.reason
    return failures


@contextlib.contextmanager
def _hash_seed(seed: int) -> Iterator[None]:
    """Set PYTHONHASHSEED for the workers that start inside the block."""
    before = os.environ.get("PYTHONHASHSEED")
    os.environ["PYTHONHASHSEED"] = str(seed)
    try:
        yield
    finally:
        del os.environ["PYTHONHASHSEED"]
        if before is not None:
            os.environ["PYTHONHASHSEED"] = before

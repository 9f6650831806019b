"""Building a release again from what it records, with nothing from any earlier build."""

import contextlib
import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

import weightsmith
from weightsmith.engine.activity import Activity
from weightsmith.engine.builder import Builder
from weightsmith.engine.places import locate
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.planning import plan_job
from weightsmith.engine.project.project import Project
from weightsmith.engine.project.state import State
from weightsmith.engine.publish.manifest import read_manifest
from weightsmith.errors import WeightsmithError, listing, suggestion
from weightsmith.formats.registry import viewer_of
from weightsmith.recipes.names import check_name
from weightsmith.recipes.overrides import Override, apply_override, parse_override
from weightsmith.recipes.plain_data import strings_in
from weightsmith.recipes.recipe import read_recipe
from weightsmith.release.assemble.documents import documents, listed_artifact
from weightsmith.release.inputs import InputFinder, source_files
from weightsmith.release.manifest import (
    CARD,
    MANIFEST,
    PROVENANCE,
    REPORT,
    File,
    Model,
    RecipeInputs,
    Release,
)
from weightsmith.release.recorded import (
    ELSEWHERE,
    changed_variables,
    public,
    recipe_data,
    with_private_parts,
    with_variables,
)
from weightsmith.release.report.page import is_drawn_otherwise
from weightsmith.release.reproduce.comparison import (
    RebuiltArtifact,
    changed_inputs,
    changed_libraries,
    compare_artifact,
)
from weightsmith.release.reproduce.plans import Chains
from weightsmith.release.source_parts import recorded_parts
from weightsmith.schema.job import EnvText
from weightsmith.schema.settings import CacheSettings, ProjectSettings, Settings
from weightsmith.schema.source import is_url
from weightsmith.storage.libraries import library_version
from weightsmith.storage.paths import portable_path
from weightsmith.storage.pins import pin_of
from weightsmith.storage.secrets import PLACEHOLDER


class Rebuilt(msgspec.Struct, frozen=True):
    """One recipe's result."""

    name: str
    artifacts: list[RebuiltArtifact]
    # Inputs and libraries that are not the recorded ones.
    changes: list[str]
    # What else could explain a difference.
    hints: list[str]


class _ScratchProject(Project):
    """The project's sources and code, with artifacts and records elsewhere, and no cache or cluster."""

    def __init__(self, root: Path, scratch: Path, import_roots: Sequence[str]) -> None:
        cache = CacheSettings(dir=str(scratch / "cache"), max_size=0)
        self._fixed = Settings(ProjectSettings(str(scratch / "artifacts"), tuple(import_roots), cache=cache))
        super().__init__(root)
        self.state = State(scratch)

    def _settings(self) -> Settings:
        return self._fixed


class Reproduction:
    """`release` is the manifest of `folder`, whose files have been verified."""

    def __init__(
        self, release: Release, folder: Path, project: Project, scratch: Path, overrides: Sequence[str]
    ) -> None:
        self._release, self._folder, self._project = release, folder, project
        _require_nothing_else(release, folder)
        self._chains = Chains(release)
        # Toolchains belong to this machine, like programs on PATH, so their overrides apply to `project`.
        self._overrides = [parse_override(text) for text in overrides if not is_about_toolchains(text)]
        for override in self._overrides:
            is_recipes = override.keys[0] in release.models and len(override.keys) > 1
            if not is_recipes and override.keys != ("project", "code"):
                hint = suggestion(override.keys[0], release.models)
                raise WeightsmithError(
                    f"override {override.text}: only project.code, project.toolchains and the keys of the "
                    f"release's recipes can be set here.{hint}"
                )
        self._scratch = _ScratchProject(project.root, scratch, self._import_roots())
        # Keep globs such as **/*.json from matching the project's artifacts, the release or the rebuild.
        ours = (portable_path(each, project.root) for each in (folder, scratch))
        self._scratch.outputs = (*project.outputs, *ours)
        self._plans = {name: self._plan(name, model) for name, model in release.models.items()}
        self._finder = InputFinder(self._scratch)

    def rebuild(self, hash_seed: int) -> Iterator[Rebuilt]:
        with _hash_seed(hash_seed), contextlib.closing(Builder(self._scratch, network="reuse")) as builder:
            for name in self._chains.order():
                yield self._rebuild(name, self._release.models[name], builder)

    def changed_documents(self) -> list[str] | None:
        """The names of the top-level files that come out differently when they are generated again.

        Returns None if another version wrote or drew them, so that they can't be compared.
        """
        page = self._folder / REPORT
        if self._release.weightsmith != weightsmith.__version__ or (
            page.is_file() and is_drawn_otherwise(page)
        ):
            return None
        contents = documents(self._release, self._folder)
        stored = {name: self._folder / name for name in contents}
        return [
            name for name, path in stored.items() if not path.is_file() or path.read_bytes() != contents[name]
        ]

    def _overrides_of(self, name: str) -> list[Override]:
        return [override for override in self._overrides if override.keys[0] == name]

    def _import_roots(self) -> list[str]:
        own = self._project.settings.project.code
        data = {"code": with_private_parts(self._release.import_roots, own, self._project.root)}
        for override in self._overrides_of("project"):
            apply_override(data, override, override.keys[1:])
        roots = [str(each) for each in (data["code"] if isinstance(data["code"], list) else [data["code"]])]
        if elsewhere := [folder for folder in roots if folder.startswith(ELSEWHERE)]:
            raise _not_found("project.code", elsewhere[0])
        return roots

    def _plan(self, name: str, model: Model) -> list[Plan]:
        check_name(name, "a recipe")
        recorded, root = self._recorded_recipe(name, model), self._project.root
        data = with_variables(recorded)
        if any(ELSEWHERE in text or is_url(text) or PLACEHOLDER.search(text) for _, text in strings_in(data)):
            data = with_private_parts(data, self._own_recipe(name), root)
        self._follow_chains(name, data.get("source"))
        for each, artifact in model.artifacts.items():
            manifest = read_manifest(self._folder / artifact.manifest) or {}
            data["artifacts"][each] |= viewer_of(manifest["format"]).former_defaults(manifest["options"])
        for override in self._overrides_of(name):
            apply_override(data, override, override.keys[1:])
        for key, text in strings_in(data):
            if text.startswith(ELSEWHERE) or f"={ELSEWHERE}" in text:
                raise _not_found(f"{name}.{key}", text)
            if unset := PLACEHOLDER.search(text):
                raise WeightsmithError(
                    f"{name}.{key} came from ${unset['name']}, and a release records no variable's value. "
                    f"Set that variable as it was, or add: {name}.{key}=VALUE"
                )
        source, digests = data.get("source"), {file.path: file.sha256 for file in model.inputs.sources}
        named = [public(part["path"], root) for part in recorded_parts(source)]
        for part in recorded_parts(source):
            can_be_pinned = part is source or part in (source.get("average") or ())
            # The release doesn't record which files are an index's shards and which the kind read.
            can_be_pinned &= not (data.get("kind") and str(part["path"]).endswith(".index.json"))
            if can_be_pinned and is_url(str(part["path"])) and not part.get("sha256"):
                part["sha256"] = _recorded_pin(public(part["path"], root), named, digests)
        origin = (
            f"{name}, as overridden" if self._overrides_of(name) else f"{self._folder / MANIFEST}: {name}"
        )
        recipe = read_recipe(name, data, origin, root, _env_texts(recorded, data)).only(model.artifacts)
        # Every job runs in a worker, because a running process can't change its hash seed.
        plans = (plan_job(job, self._project.toolchains.get(job.format)) for job in recipe.jobs.values())
        return [msgspec.structs.replace(plan, needs_worker=True) for plan in plans]

    def _follow_chains(self, name: str, source: Any) -> None:
        """Where the source reads another artifact of the release, make it read the rebuilt copy."""
        for part in recorded_parts(source):
            if path := self._chains.in_release(name, str(part["path"])):
                part["path"] = str(self._scratch.artifacts_dir / path)

    def _recorded_recipe(self, name: str, model: Model) -> Any:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if model.artifacts and all(
                artifact == listed_artifact(name, each, read_manifest(self._folder / artifact.manifest) or {})
                for each, artifact in model.artifacts.items()
            ):
                return recipe_data(model.recipe)
        raise WeightsmithError(
            f"{self._folder / MANIFEST} was edited: its {name} doesn't fit the artifacts' manifests"
        )

    def _own_recipe(self, name: str) -> dict[str, Any] | None:
        """The recipe of that name in the project as it is today, if it has one."""
        with contextlib.suppress(WeightsmithError):
            for planned in self._project.recipes_named(name)[:1]:
                recipes = self._project.compose(planned.stem)
                return next((recipe.resolved for recipe in recipes if recipe.name == name), None)
        return None

    def _rebuild(self, name: str, model: Model, builder: Builder) -> Rebuilt:
        plans, failures = self._plans[name], dict[str, str]()
        for plan in plans:
            job = plan.job
            if failed := next((other for other in job.needs if other.name in failures), None):
                failures[job.name] = f"{failed.task} failed: {failures[failed.name]}"
                continue
            result = builder.build(plan, Activity(plan.task), [each.job for each in plans]).result
            if result.outcome == "failed":
                failures[job.name] = result.reason
        inputs = self._inputs(name, model.inputs, plans, bool(failures))
        changes = changed_inputs(model.inputs, inputs)
        released, rebuilt = self._folder / name, self._scratch.artifacts_dir / name
        artifacts = [
            RebuiltArtifact(plan.task, "failed", failures[plan.job.name].splitlines())
            if plan.job.name in failures
            else compare_artifact(plan, released, rebuilt, same_inputs=not changes)
            for plan in plans
            if plan.job.name in model.artifacts
        ]
        recorded = model.inputs.libraries | {"weightsmith": self._release.weightsmith}
        installed = {each: library_version(each) for each in recorded} | inputs.libraries
        installed["weightsmith"] = weightsmith.__version__
        changes += [f"the variable ${each} has another value" for each in changed_variables(model.recipe)]
        changes += changed_libraries(recorded, installed)
        hints = [f"its code reads ${each}, whose value is not recorded" for each in model.inputs.environment]
        hints += [f"{each.text} is not what was recorded" for each in self._overrides_of(name)]
        hints += [f"it starts from {each}, which was rebuilt too" for each in self._chains.makers(name)]
        return Rebuilt(name, artifacts, changes, hints)

    def _inputs(
        self, name: str, recorded: RecipeInputs, plans: Sequence[Plan], has_failed: bool
    ) -> RecipeInputs:
        root = self._project.root
        twins = {
            source: self._scratch.artifacts_dir / path for source, path in self._chains.links[name].items()
        }
        if not has_failed:
            found = self._finder.of(plans)
            as_recorded = {twin: source for source, twin in twins.items()}
            files = [
                (as_recorded.get(path, shown), path) for shown, path in source_files(self._scratch, plans)
            ]
            return msgspec.structs.replace(found, sources=self._finder.describe(files))

        # A failed build leaves no record of what it read, so look at the files that the release names.
        def look(files: list[File]) -> list[File]:
            unreachable = [file for file in files if is_url(file.path) or file.path.startswith(ELSEWHERE)]
            paths = [(f.path, twins.get(f.path, locate(f.path, root))) for f in files if f not in unreachable]
            return unreachable + self._finder.describe(
                [(shown, path) for shown, path in paths if path.is_file()]
            )

        return RecipeInputs(look(recorded.sources), look(recorded.code), look(recorded.data), {}, [])


def _env_texts(recorded: Any, data: Any) -> list[EnvText]:
    """The rebuilt manifests get the recorded placeholders, so another person's token changes nothing."""
    now, texts = dict(strings_in(data)), []
    for key, shown in strings_in(recorded):
        if key in now and (names := [found["name"] for found in PLACEHOLDER.finditer(shown)]):
            texts.append(EnvText(now[key], shown, {name: os.environ.get(name, "") for name in names}))
    return texts


def _recorded_pin(url: str, named: list[str], digests: dict[str, str]) -> str | None:
    """The `sha256` pin for a URL, from the recorded digests.

    `named` lists the paths of all the source's parts. An index's shards are taken to be the files in its
    folder that belong to no other part.
    """
    if not url.endswith(".index.json") or url not in digests:
        return digests.get(url)
    folder, others = f"{url.rpartition('/')[0]}/", [path.rstrip("/") for path in named if path != url]
    if any(folder == f"{path}/" or (path.startswith(folder) and path.endswith(".json")) for path in others):
        # Two parts share the folder, and the release doesn't say which owns each shard. A change still shows
        # when the inputs are compared.
        return None
    return pin_of(
        {
            (unquote if path == url else str)(path.removeprefix(folder)): digest
            for path, digest in digests.items()
            if path.startswith(folder) and not any(f"{path}/".startswith(f"{other}/") for other in others)
        }
    )


def _require_nothing_else(release: Release, folder: Path) -> None:
    """Refuse a file that no recipe makes, because it would pass without ever being compared."""
    artifacts = [artifact for model in release.models.values() for artifact in model.artifacts.values()]
    made = {CARD, PROVENANCE, REPORT, *(path for each in artifacts for path in (each.manifest, *each.files))}
    strays = [ascii(file.path) for file in release.files if file.path not in made]
    if strays or not artifacts:
        fault = f"no recipe makes {listing(strays, 3)}" if strays else "it has no artifact"
        raise WeightsmithError(f"{folder / MANIFEST} was edited: {fault}")


def is_about_toolchains(override: str) -> bool:
    return parse_override(override).keys[:2] == ("project", "toolchains")


def another_hash_seed() -> int:
    """A random hash seed other than that of normal builds, which use 0 or the environment's."""
    while str(seed := random.SystemRandom().randrange(1, 2**32)) == os.environ.get("PYTHONHASHSEED"):
        pass
    return seed


@contextlib.contextmanager
def _hash_seed(seed: int) -> Iterator[None]:
    before = os.environ.get("PYTHONHASHSEED")
    os.environ["PYTHONHASHSEED"] = str(seed)
    try:
        yield
    finally:
        del os.environ["PYTHONHASHSEED"]
        if before is not None:
            os.environ["PYTHONHASHSEED"] = before


def _not_found(key: str, recorded: str) -> WeightsmithError:
    return WeightsmithError(
        f"{key} was outside the project ({recorded}), and a release records no absolute path. "
        f"Say where it is here, by adding: {key}=PATH"
    )

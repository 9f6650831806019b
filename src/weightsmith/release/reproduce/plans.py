"""Turns the recipes that a release records into plans that can be built on this machine.

A recorded recipe lacks absolute paths, credentials and the values of environment variables. They are taken
from the project, the environment and the command's overrides.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from weightsmith.checkpoints.folders import is_index
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.planning import plan_job
from weightsmith.engine.project.project import Project
from weightsmith.engine.publish.manifest import read_manifest
from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.formats.old_options import upgrade_options
from weightsmith.recipes.catalog import check_name
from weightsmith.recipes.overrides import Override, apply_override, parse_override
from weightsmith.recipes.plain_data import strings_in
from weightsmith.recipes.recipe import read_recipe
from weightsmith.release.assemble.documents import listed_artifact
from weightsmith.release.manifest import MANIFEST, Model, Release
from weightsmith.release.recorded import (
    ELSEWHERE,
    public,
    recipe_data,
    recorded_parts,
    with_private_parts,
    with_variables,
)
from weightsmith.schema.job import EnvText
from weightsmith.schema.source import is_url
from weightsmith.storage.pins import pin_of
from weightsmith.storage.secrets import PLACEHOLDER


class RebuildPlans(NamedTuple):
    """The plans for one recipe of a release, parents first."""

    plans: list[Plan]
    # The artifacts that this version can't make again, by name, each with the reason.
    unsupported: dict[str, str]


class ChainedSources:
    """The sources of a release's recipes that are artifacts of its other recipes.

    Such a source is recognized by its digest and the end of its path.
    """

    def __init__(self, release: Release) -> None:
        # For each recipe, maps a source's recorded path to that file's path in the release.
        self.links: dict[str, dict[str, str]] = {name: {} for name in release.models}
        paths_by_digest: dict[str, list[str]] = {}
        for file in release.files_of_artifacts():
            paths_by_digest.setdefault(file.sha256, []).append(file.path)
        for name, model in release.models.items():
            other_recipes = release.models.keys() - {name}
            for source in model.inputs.sources:
                if is_url(source.path):
                    continue
                for path in paths_by_digest.get(source.sha256, ()):
                    if source.path.endswith(f"/{path}") and _recipe_of(path) in other_recipes:
                        self.links[name][source.path] = path

    def path_in_release(self, name: str, recorded_path: str) -> str | None:
        """The path in the release of a file or folder that recipe `name` reads, if it is there."""
        for source, path in self.links[name].items():
            file = PurePosixPath(source)
            if file.is_relative_to(recorded_path):
                # For a folder, go up from the file in the release by as many levels as in the project.
                levels = len(file.relative_to(recorded_path).parts)
                parts = path.split("/")
                if levels >= len(parts):
                    return None
                return "/".join(parts[: len(parts) - levels])
        return None

    def upstream_recipes(self, name: str) -> list[str]:
        """The recipes whose artifacts recipe `name` reads."""
        return sorted({_recipe_of(path) for path in self.links[name].values()})

    def build_order(self) -> Iterator[str]:
        """Each recipe's name, after those whose artifacts it reads."""
        visited: set[str] = set()

        def visit(name: str) -> Iterator[str]:
            if name in visited:
                return
            visited.add(name)
            for upstream in self.upstream_recipes(name):
                yield from visit(upstream)
            yield name

        for name in self.links:
            yield from visit(name)


class RebuildPlanner:
    """Plans the recipes of `release`, which is in `folder`, with the sources and code of `project`."""

    def __init__(self, release: Release, folder: Path, project: Project, overrides: Sequence[str]) -> None:
        self._release = release
        self._folder = folder
        self._project = project
        self.chained = ChainedSources(release)
        # Toolchains belong to this machine, like programs on PATH, so their overrides apply to `project`.
        self._overrides = [parse_override(text) for text in overrides if not is_about_the_machine(text)]
        for override in self._overrides:
            self._check_override(override)

    def overrides_of(self, name: str) -> list[Override]:
        """The command's overrides of one recipe, or of "project"."""
        return [override for override in self._overrides if override.keys[0] == name]

    def import_roots(self) -> list[str]:
        """The release's `project.code`, as it is on this machine."""
        local_roots = self._project.settings.project.code
        settings = {"code": with_private_parts(self._release.import_roots, local_roots, self._project.root)}
        for override in self.overrides_of("project"):
            apply_override(settings, override, override.keys[1:])
        code = settings["code"]
        if not isinstance(code, list):
            code = [code]
        roots = [str(folder) for folder in code]
        for folder in roots:
            if folder.startswith(ELSEWHERE):
                raise _outside_path_error("project.code", folder)
        return roots

    def plan(self, name: str, artifacts_dir: Path) -> RebuildPlans:
        """Plan one recipe. `artifacts_dir` is where the release's artifacts are rebuilt."""
        check_name(name, "a recipe")
        root = self._project.root
        model = self._release.models[name]
        recorded = self._recorded_recipe(name, model)
        data = with_variables(recorded)
        if any(_lacks_private_part(text) for _, text in strings_in(data)):
            data = with_private_parts(data, self._local_recipe(name), root)
        self._redirect_chained_sources(name, data, artifacts_dir)
        unsupported = self._upgrade_artifacts(data)
        for override in self.overrides_of(name):
            apply_override(data, override, override.keys[1:])
        _require_complete(name, data)
        _pin_downloads(data, model, root)

        origin = f"{self._folder / MANIFEST}: {name}"
        if self.overrides_of(name):
            origin = f"{name}, as overridden"
        recipe = read_recipe(name, data, origin, root, _env_texts(recorded, data)).only(model.artifacts)
        plans = [plan_job(job, self._project.toolchains.get(job.format)) for job in recipe.jobs.values()]
        # Every job runs in a worker, because a running process can't change its hash seed.
        return RebuildPlans([msgspec.structs.replace(plan, needs_worker=True) for plan in plans], unsupported)

    def _check_override(self, override: Override) -> None:
        is_recipe_key = override.keys[0] in self._release.models and len(override.keys) > 1
        if not is_recipe_key and override.keys != ("project", "code"):
            hint = suggestion(override.keys[0], self._release.models)
            raise WeightsmithError(
                f"override {override.text}: only project.code, project.toolchains, project.max_memory, "
                f"project.device and the keys of the release's recipes can be set here.{hint}"
            )

    def _recorded_recipe(self, name: str, model: Model) -> Any:
        """The recipe's data. Raises unless the release's manifest agrees with those of its artifacts."""
        with contextlib.suppress(ValueError, LookupError, TypeError, msgspec.ValidationError):
            if model.artifacts and self._matches_manifests(name, model):
                return recipe_data(model.recipe)
        raise WeightsmithError(
            f"{self._folder / MANIFEST} was edited: its {name} doesn't fit the artifacts' manifests"
        )

    def _matches_manifests(self, name: str, model: Model) -> bool:
        for artifact_name, artifact in model.artifacts.items():
            manifest = read_manifest(self._folder / artifact.manifest) or {}
            if artifact != listed_artifact(name, artifact_name, manifest):
                return False
        return True

    def _local_recipe(self, name: str) -> dict[str, Any] | None:
        """The project's own recipe of that name, resolved. None if it has none, or a broken one."""
        with contextlib.suppress(WeightsmithError):
            planned = self._project.recipes_named(name)
            if not planned:
                return None
            for recipe in self._project.compose(planned[0].stem):
                if recipe.name == name:
                    return recipe.resolved
        return None

    def _redirect_chained_sources(self, name: str, data: dict[str, Any], artifacts_dir: Path) -> None:
        """Where the source reads another artifact of the release, make it read the rebuilt copy."""
        for part in recorded_parts(data.get("source")):
            if path := self.chained.path_in_release(name, str(part["path"])):
                part["path"] = str(artifacts_dir / path)

    def _upgrade_artifacts(self, data: dict[str, Any]) -> dict[str, str]:
        """Upgrade the options of an older release in place. Returns `RebuildPlans.unsupported`."""
        version = self._release.weightsmith
        unsupported = {}
        for name, options in data["artifacts"].items():
            upgraded = upgrade_options(options, version, (data.get("kind") or {}).get("name", ""))
            data["artifacts"][name] = upgraded.options
            if upgraded.removed_feature:
                unsupported[name] = (
                    f"an older Weightsmith made it with {upgraded.removed_feature}, which has been removed. "
                    f"Reproduce it with Weightsmith {version}."
                )
        return unsupported


def is_about_the_machine(override: str) -> bool:
    """Whether the override says how this machine builds, and not what."""
    keys = parse_override(override).keys[:2]
    return keys in (("project", "toolchains"), ("project", "max_memory"), ("project", "device"))


def _recipe_of(path_in_release: str) -> str:
    return path_in_release.partition("/")[0]


def _lacks_private_part(text: str) -> bool:
    """Whether a recorded string may have lost a folder, a URL's credentials or a variable's value."""
    return ELSEWHERE in text or is_url(text) or PLACEHOLDER.search(text) is not None


def _require_complete(name: str, data: dict[str, Any]) -> None:
    """Raise if the recipe still lacks a path or a variable's value, and say which override supplies it."""
    for key, text in strings_in(data):
        if text.startswith(ELSEWHERE) or f"={ELSEWHERE}" in text:
            raise _outside_path_error(f"{name}.{key}", text)
        if unset := PLACEHOLDER.search(text):
            raise WeightsmithError(
                f"{name}.{key} came from ${unset['name']}, and a release records no variable's value. "
                f"Set that variable as it was, or add: {name}.{key}=VALUE"
            )


def _outside_path_error(key: str, recorded: str) -> WeightsmithError:
    return WeightsmithError(
        f"{key} was outside the project ({recorded}), and a release records no absolute path. "
        f"Say where it is here, by adding: {key}=PATH"
    )


def _env_texts(recorded: Any, data: Any) -> list[EnvText]:
    """Pair each recorded string that has placeholders with the string that replaces it in `data`.

    The rebuilt manifests then get the recorded placeholders, so another person's token changes nothing.
    """
    filled_in = dict(strings_in(data))
    texts = []
    for key, recorded_text in strings_in(recorded):
        variables = [match["name"] for match in PLACEHOLDER.finditer(recorded_text)]
        if variables and key in filled_in:
            values = {variable: os.environ.get(variable, "") for variable in variables}
            texts.append(EnvText(filled_in[key], recorded_text, values))
    return texts


def _pin_downloads(data: dict[str, Any], model: Model, root: Path) -> None:
    """Pin each checkpoint that is an unpinned URL to the digest that the release records for it."""
    source = data.get("source")
    parts = recorded_parts(source)
    part_paths = [public(part["path"], root) for part in parts]
    digests = {file.path: file.sha256 for file in model.inputs.sources}
    for part in parts:
        path = str(part["path"])
        # Adapters and masks have no `sha256` key.
        is_checkpoint = part is source or part in (data["source"].get("average") or ())
        if not is_checkpoint or not is_url(path) or part.get("sha256"):
            continue
        # The release doesn't record which files are an index's shards and which the kind read.
        has_other_files = data.get("kind") or data["source"].get("lora") or data["source"].get("fold")
        if has_other_files and is_index(path):
            continue
        part["sha256"] = _recorded_pin(public(path, root), part_paths, digests)


def _recorded_pin(url: str, part_paths: Sequence[str], digests: Mapping[str, str]) -> str | None:
    """The `sha256` pin for a URL, from the recorded digests.

    `part_paths` are the paths of all the source's parts. An index's shards are taken to be the files in its
    folder that belong to no other part.
    """
    if not is_index(url) or url not in digests:
        return digests.get(url)
    folder = f"{url.rpartition('/')[0]}/"
    others = [path.rstrip("/") for path in part_paths if path != url]
    if any(folder == f"{path}/" or (path.startswith(folder) and path.endswith(".json")) for path in others):
        # Two parts share the folder, and the release doesn't say which owns each shard. A change still shows
        # when the inputs are compared.
        return None
    pinned = {}
    for path, digest in digests.items():
        belongs_to_other = any(f"{path}/".startswith(f"{other}/") for other in others)
        if path.startswith(folder) and not belongs_to_other:
            name = path.removeprefix(folder)
            # The index is recorded by its URL, which is escaped, and the shards by their file names.
            if path == url:
                name = unquote(name)
            pinned[name] = digest
    return pin_of(pinned)

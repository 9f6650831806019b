"""Assembles a release in a staging folder, from artifacts that are up to date."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from blake3 import blake3

import weightsmith
from weightsmith.engine.entry import OutputFile
from weightsmith.engine.project.plan import Plan, RecipePlan
from weightsmith.engine.project.project import Project
from weightsmith.engine.publish.manifest import manifest_bytes
from weightsmith.engine.records import Records
from weightsmith.engine.staleness.status import statuses
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.recipe import Recipe
from weightsmith.release.assemble.documents import documents, listed_artifact
from weightsmith.release.assemble.licenses import LicenseCopies
from weightsmith.release.assemble.machine_paths import MachinePaths
from weightsmith.release.assemble.publish import publish, staging, write_archive
from weightsmith.release.assemble.selection import release_folder
from weightsmith.release.card.own_card import read_own_card
from weightsmith.release.inputs import InputFinder
from weightsmith.release.manifest import File, Model, Origin, Release, ReleasedArtifact
from weightsmith.release.origins import find_origins, recorded_metadata
from weightsmith.release.recorded import public, record_overrides, record_recipe
from weightsmith.release.verify.signing import SigningKey
from weightsmith.storage.paths import portable_path, stays_inside
from weightsmith.storage.secrets import Secrets
from weightsmith.storage.store import make_executable
from weightsmith.text import counted, format_size
from weightsmith.threads import parallel_map

_BLOCK = 1 << 20


class _ReleasedRecipe(NamedTuple):
    # The recipe and its plans have only the released artifacts and their parents.
    recipe: Recipe
    plans: list[Plan]
    # The name of its file, which for a member of a family is the family's name.
    stem: str


def assemble_release(project: Project, plans: Sequence[Plan]) -> str:
    """Assemble and publish a release of these artifacts, and return a summary for the terminal.

    Call it with the project's lock held.
    """
    settings = project.settings.release
    target = release_folder(project)
    key = None
    if settings.sign:
        key = SigningKey(project.root, settings.sign.key)
    archive = None
    with staging(project.root, target) as folder:
        assembly = _Assembly(project, plans, folder)
        digests = assembly.write()
        if settings.archive:
            archive = folder.with_name(f"{folder.name}.{settings.archive}")
            write_archive(folder, list(digests), assembly.executables, archive)
        is_new = publish(folder, digests, archive, key, target, project.root)

    size = sum((target / name).stat().st_size for name in digests)
    summary = [counted(len(plans), "artifact"), format_size(size)]
    if archive:
        summary.append(archive.name)
    if key:
        summary.append("signed")
    if not is_new:
        summary.append("already there with the same content")
    return f"{portable_path(target, project.root)}/  {', '.join(summary)}"


class _Assembly:
    """Writes a release's files into the staging folder, and screens every byte on the way."""

    def __init__(self, project: Project, plans: Sequence[Plan], folder: Path) -> None:
        self._project = project
        self._folder = folder
        self._records = Records(project)
        self._tasks = {plan.task for plan in plans}
        self._recipes = _released_recipes(project, plans)
        finder = InputFinder(project)
        self._inputs = {recipe.name: finder.inputs_of(needed) for recipe, needed, _ in self._recipes}
        self._origins = {recipe.name: find_origins(project, needed) for recipe, needed, _ in self._recipes}
        card = project.settings.release.card
        self._card = read_own_card(project.root, card) if card else None
        self._secrets = _secrets_of(project, [released.recipe for released in self._recipes])
        self._machine_paths = MachinePaths(project, finder.outside_paths(), self._secrets)
        self._files: list[File] = []
        self.executables: set[str] = set()

    def write(self) -> dict[str, str]:
        """Fill the folder, and return the SHA-256 of every file by its path."""
        project = self._project
        models = {recipe.name: self._add_model(recipe, plans) for recipe, plans, _ in self._recipes}
        licenses = LicenseCopies(self._files)
        models = {name: self._with_origins(name, model, licenses) for name, model in models.items()}
        self._add_licenses(licenses)
        # Checked after hashing, to be sure that the hashed inputs are the ones that the artifacts came from.
        self._require_up_to_date()
        stems = [released.stem for released in self._recipes]
        overrides = record_overrides(project, {*models, *stems})
        release = Release(
            version=self._folder.name,
            weightsmith=weightsmith.__version__,
            overrides=[_without_secrets(text, self._secrets) for text in overrides],
            import_roots=public(project.settings.project.code, project.root),
            models=models,
            card=self._card,
            licenses=sorted(licenses.contents),
            files=sorted(self._files),
        )
        # In reverse, so that a refused path is reported in the manifest and not in a file made from it.
        for name, content in reversed(documents(release, self._folder).items()):
            self._write(name, content)
        return {file.path: file.sha256 for file in self._files}

    def _require_up_to_date(self) -> None:
        plans = [plan for released in self._recipes for plan in released.plans]
        for status in statuses(self._project, plans, just_built=True):
            if status.stale:
                raise _changed_error(f"an input or output of {status.task} ({status.reason})")

    def _add_model(self, recipe: Recipe, plans: Sequence[Plan]) -> Model:
        """Copy in a recipe's released artifacts, and return its entry for the release's manifest."""
        artifacts = {plan.job.name: self._add_artifact(plan) for plan in plans if plan.task in self._tasks}
        recorded = Secrets(recipe.resolved).hide_in(record_recipe(recipe, self._project.root))
        return Model(recorded, self._inputs[recipe.name], artifacts)

    def _with_origins(self, name: str, model: Model, licenses: LicenseCopies) -> Model:
        """The model's entry with its origins, whose licence files get their places in its folder."""
        origins: list[Origin] = []
        for found in self._origins[name]:
            metadata = recorded_metadata(found, self._project.root)
            origin = Origin(found.role, found.hub_id, metadata, licenses.add(f"{name}/", found))
            if origin not in origins:
                origins.append(origin)
        return msgspec.structs.replace(model, origins=origins)

    def _add_licenses(self, licenses: LicenseCopies) -> None:
        """Write the licence files, with further copies in the artifacts' folders and at the top."""
        for recipe, plans, _ in self._recipes:
            for plan in plans:
                folder = f"{recipe.name}/{plan.job.file}/"
                if plan.task in self._tasks and (self._folder / folder).is_dir():
                    licenses.add_to_artifact(folder, self._origins[recipe.name])
        texts = [
            {content for origin in origins for content in origin.licenses.values()}
            for origins in self._origins.values()
        ]
        # At the top, a licence would seem to cover every model.
        if all(each == texts[0] for each in texts):
            for origin in next(iter(self._origins.values())):
                licenses.add("", origin)
        for path, content in licenses.contents.items():
            self._write(path, content)

    def _add_artifact(self, plan: Plan) -> ReleasedArtifact:
        job = plan.job
        record = self._records.load(job.recipe, job.name)
        if record is None:
            raise _changed_error(f"the record of {job.task}")
        manifest = manifest_bytes(job, record.entry, record.tensors, self._project.root)
        self._write(f"{job.recipe}/{plan.manifest_file}", manifest)
        self._files += parallel_map(lambda file: self._copy(job.recipe, file), record.entry.files)
        return listed_artifact(job.recipe, job.name, json.loads(manifest))

    def _write(self, name: str, content: bytes) -> None:
        (self._folder / name).parent.mkdir(exist_ok=True)
        (self._folder / name).write_bytes(b"".join(self._machine_paths.screen(name, [content])))
        self._files.append(File(name, len(content), hashlib.sha256(content).hexdigest()))

    def _copy(self, recipe: str, file: OutputFile) -> File:
        """Copy one file in. A hard link would let later changes to the artifact reach the release."""
        name = f"{recipe}/{file.path}"
        if not stays_inside(file.path):
            raise WeightsmithError(
                f"{name} can't be released: Windows would read its name as another path. "
                "Give it a name without a backslash or a drive's colon."
            )
        target = self._folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        # The release lists the SHA-256. The BLAKE3 shows that these are the bytes that were built.
        sha256_hash = hashlib.sha256()
        blake3_hash = blake3()
        with open(self._project.artifacts_dir / name, "rb") as source, open(target, "wb") as copy:
            for block in self._machine_paths.screen(name, iter(lambda: source.read(_BLOCK), b"")):
                sha256_hash.update(block)
                blake3_hash.update(block)
                copy.write(block)
        if blake3_hash.hexdigest() != file.blake3:
            raise _changed_error(name)
        self._machine_paths.screen_archive(name, target)
        if file.executable:
            self.executables.add(name)
            make_executable(target)
        return File(name, file.size, sha256_hash.hexdigest())


def _released_recipes(project: Project, plans: Sequence[Plan]) -> list[_ReleasedRecipe]:
    """Compose the recipes of these artifacts, sorted by name."""
    artifact_names: dict[str, list[str]] = {}
    for plan in plans:
        artifact_names.setdefault(plan.job.recipe, []).append(plan.job.name)
    # A family's file is composed once for all its members.
    by_stem: dict[str, dict[str, Recipe]] = {}
    released = []
    for name in sorted(artifact_names):
        planned = next(recipe for recipe in project.recipes_named(name) if recipe.name == name)
        if planned.stem not in by_stem:
            by_stem[planned.stem] = {recipe.name: recipe for recipe in project.compose(planned.stem)}
        recipe = by_stem[planned.stem].get(name)
        if recipe is None or not _has_planned_jobs(recipe, planned):
            raise WeightsmithError(
                f"the recipe {name} resolves differently each time, so it could not be reproduced. "
                "Give what its resolver computes as an override."
            )
        recipe = recipe.only(artifact_names[name])
        needed = [planned.plans[artifact] for artifact in recipe.jobs]
        released.append(_ReleasedRecipe(recipe, needed, planned.stem))
    return released


def _has_planned_jobs(recipe: Recipe, planned: RecipePlan) -> bool:
    """Whether composing the recipe again gave the jobs that were built. Only planning adds a toolchain."""
    jobs = {name: msgspec.structs.replace(plan.job, toolchain=None) for name, plan in planned.plans.items()}
    return msgspec.msgpack.encode(recipe.jobs) == msgspec.msgpack.encode(jobs)


def _secrets_of(project: Project, recipes: list[Recipe]) -> Secrets:
    # The release records overrides of variables even if only other recipes read them, so look for secrets
    # in those recipes too.
    sets_variables = any(
        override.keys[0] == "project" and "vars" in override.text for override in project.overrides
    )
    other_recipes = project.all_recipes() if sets_variables else []
    env_texts = [*project.env_texts, *(text for recipe in recipes for text in recipe.env_texts)]
    return Secrets([recipe.resolved for recipe in recipes], project.settings, other_recipes, env_texts)


def _without_secrets(override: str, secrets: Secrets) -> str:
    key, _, value = override.partition("=")
    hidden = secrets.hide_in(value, is_variable="project.vars" in key)
    return f"{key}={secrets.hide_echoes(hidden)}"


def _changed_error(what: str) -> WeightsmithError:
    return WeightsmithError(f"{what} changed while the release was being assembled. Run the command again.")

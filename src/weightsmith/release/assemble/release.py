"""Assembles a release in a staging folder, from artifacts that are up to date."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from blake3 import blake3

import weightsmith
from weightsmith.engine.entry import OutputFile
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.publish.manifest import manifest_bytes
from weightsmith.engine.records import Records
from weightsmith.engine.staleness.status import statuses
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.recipe import Recipe
from weightsmith.release.assemble.archive import write_archive
from weightsmith.release.assemble.documents import documents, listed_artifact
from weightsmith.release.assemble.machine_paths import MachinePaths
from weightsmith.release.assemble.publish import publish, staging
from weightsmith.release.assemble.selection import release_folder
from weightsmith.release.inputs import InputFinder
from weightsmith.release.manifest import File, Model, Release
from weightsmith.release.recorded import public, record_overrides, record_recipe
from weightsmith.release.verify.signing import SigningKey
from weightsmith.storage.paths import portable_path, stays_inside
from weightsmith.storage.secrets import Secrets
from weightsmith.storage.store import make_executable
from weightsmith.tensors.parallel import parallel_map
from weightsmith.units import counted, format_size

_BLOCK = 1 << 20


def assemble_release(project: Project, plans: Sequence[Plan]) -> str:
    """Call with the project's lock held. Returns a few words on what was done."""
    settings, target = project.settings.release, release_folder(project)
    key = SigningKey(project.root, settings.sign.key) if settings.sign else None
    with staging(project.root, target) as folder:
        assembly = _Assembly(project, plans, folder)
        digests = assembly.write()
        archive = folder.with_name(f"{folder.name}.{settings.archive}") if settings.archive else None
        if archive:
            write_archive(folder, list(digests), assembly.executables, archive)
        is_new = publish(folder, digests, archive, key, target, project.root)
    size = sum((target / name).stat().st_size for name in digests)
    parts = [counted(len(plans), "artifact"), format_size(size)]
    parts += [archive.name] if archive else []
    parts += ["signed"] if key else []
    parts += [] if is_new else ["already there with the same content"]
    return f"{portable_path(target, project.root)}/  {', '.join(parts)}"


class _Assembly:
    def __init__(self, project: Project, plans: Sequence[Plan], folder: Path) -> None:
        self._project, self._folder = project, folder
        self._records = Records(project)
        self._tasks = {plan.task for plan in plans}
        self._files: list[File] = []
        self.executables: set[str] = set()

    def write(self) -> dict[str, str]:
        """Fill the folder, and return the SHA-256 of every file by its path."""
        project, finder = self._project, InputFinder(self._project)
        recipes = list(self._recipes())
        inputs = {recipe.name: finder.of(plans) for recipe, _, plans in recipes}
        secrets = self._secrets([recipe for recipe, _, _ in recipes])
        self._machine = MachinePaths(project, finder.outside_paths(), secrets)
        models = {}
        for recipe, _, plans in recipes:
            artifacts = {
                plan.job.name: listed_artifact(recipe.name, plan.job.name, json.loads(self._add(plan)))
                for plan in plans
                if plan.task in self._tasks
            }
            recorded = Secrets(recipe.resolved).hide_in(record_recipe(recipe, project.root))
            models[recipe.name] = Model(recorded, inputs[recipe.name], artifacts)
        # Checked after hashing, to be sure that the hashed inputs are the ones that the artifacts came from.
        for status in statuses(project, [plan for _, _, plans in recipes for plan in plans], just_built=True):
            if status.stale:
                raise _changed(f"an input or output of {status.task} ({status.reason})")
        overrides = record_overrides(project, {*models, *(stem for _, stem, _ in recipes)})
        release = Release(
            version=self._folder.name,
            weightsmith=weightsmith.__version__,
            overrides=[_without_secrets(text, secrets) for text in overrides],
            import_roots=public(project.settings.project.code, project.root),
            models=models,
            files=sorted(self._files),
        )
        for name, content in reversed(documents(release, self._folder).items()):
            self._write(name, content)
        return {file.path: file.sha256 for file in self._files}

    def _secrets(self, recipes: list[Recipe]) -> Secrets:
        project = self._project
        # The release records overrides of variables even if only other recipes read them, so look for secrets
        # in those recipes too.
        sets_variables = any(each.keys[0] == "project" and "vars" in each.text for each in project.overrides)
        others = project.all_recipes() if sets_variables else []
        texts = [*project.env_texts, *(each for recipe in recipes for each in recipe.env_texts)]
        return Secrets([recipe.resolved for recipe in recipes], project.settings, others, texts)

    def _recipes(self) -> Iterator[tuple[Recipe, str, list[Plan]]]:
        """Yield each recipe with only the artifacts that are needed, its file's stem and its plans."""
        wanted: dict[str, list[str]] = {}
        for task in self._tasks:
            wanted.setdefault(task.partition(":")[0], []).append(task.partition(":")[2])
        composed: dict[str, dict[str, Recipe]] = {}
        for name in sorted(wanted):
            planned = next(each for each in self._project.recipes_named(name) if each.name == name)
            if planned.stem not in composed:
                composed[planned.stem] = {each.name: each for each in self._project.compose(planned.stem)}
            recipe = composed[planned.stem].get(name)
            jobs = {
                each: msgspec.structs.replace(plan.job, toolchain=None)
                for each, plan in planned.plans.items()
            }
            if recipe is None or msgspec.msgpack.encode(recipe.jobs) != msgspec.msgpack.encode(jobs):
                raise WeightsmithError(
                    f"the recipe {name} resolves differently each time, so it could not be reproduced. "
                    "Give what its resolver computes as an override."
                )
            recipe = recipe.only(wanted[name])
            yield recipe, planned.stem, [planned.plans[each] for each in recipe.jobs]

    def _add(self, plan: Plan) -> bytes:
        """Copy an artifact in, and return its manifest."""
        job = plan.job
        record = self._records.load(job.recipe, job.name)
        if record is None:
            raise _changed(f"the record of {job.task}")
        manifest = manifest_bytes(job, record.entry, record.tensors, self._project.root)
        self._write(f"{job.recipe}/{plan.manifest_file}", manifest)
        self._files += parallel_map(lambda file: self._copy(job.recipe, file), record.entry.files)
        return manifest

    def _write(self, name: str, content: bytes) -> None:
        (self._folder / name).parent.mkdir(exist_ok=True)
        (self._folder / name).write_bytes(b"".join(self._machine.screen(name, [content])))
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
        sha256, built = hashlib.sha256(), blake3()
        with open(self._project.artifacts_dir / name, "rb") as source, open(target, "wb") as copy:
            for block in self._machine.screen(name, iter(lambda: source.read(_BLOCK), b"")):
                sha256.update(block)
                built.update(block)
                copy.write(block)
        if built.hexdigest() != file.blake3:
            raise _changed(name)
        self._machine.screen_archive(name, target)
        if file.executable:
            self.executables.add(name)
            make_executable(target)
        return File(name, file.size, sha256.hexdigest())


def _without_secrets(override: str, secrets: Secrets) -> str:
    key, _, value = override.partition("=")
    return f"{key}={secrets.hide_echoes(secrets.hide_in(value, is_variable='project.vars' in key))}"


def _changed(what: str) -> WeightsmithError:
    return WeightsmithError(f"{what} changed while the release was being assembled. Run the command again.")

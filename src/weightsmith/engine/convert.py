"""`weightsmith convert`: one artifact without a project.

The command's arguments become a job, by way of a recipe with one artifact. That is staged beside its
destination, checked, and then moved into place.
"""

import glob
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from weightsmith.engine.activity import Activity
from weightsmith.engine.convert_destination import Destination
from weightsmith.engine.disk_space import require_space
from weightsmith.engine.entry import Entry
from weightsmith.engine.publish.manifest import describe_files, manifest_bytes, read_manifest
from weightsmith.engine.results import CheckFailedError
from weightsmith.engine.run.execute import JobOutput, execute
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import find_kind_files
from weightsmith.engine.sources.opening import OpenSource
from weightsmith.engine.sources.source_model import RecipeModel
from weightsmith.errors import CheckError, NeedsModelError, WeightsmithError, nearest
from weightsmith.findings import (
    Finding,
    Severity,
    accepted_failures_in,
    notes_in,
    unaccepted_failures,
    warnings_in,
)
from weightsmith.formats.base import Details
from weightsmith.formats.materials import JobContext
from weightsmith.formats.registry import BUILT_IN, format_class, format_of
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.pipeline.artifact import Artifact
from weightsmith.recipes.overrides import apply_override, parse_override
from weightsmith.recipes.recipe import validate_recipe
from weightsmith.schema.conform import SchemaError
from weightsmith.schema.job import MANIFEST_SUFFIX, Job
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source, is_url, parts_of
from weightsmith.storage.libraries import library_version
from weightsmith.storage.ownership import temporary_path
from weightsmith.storage.paths import files_under
from weightsmith.tensors.digests import tensor_digests, weights_digest
from weightsmith.transforms.source import LoadedSource

# The names of the made-up recipe and of its artifact.
_RECIPE = "convert"
_ARTIFACT = "output"
# A recipe's line in a message: a key of the source or of an artifact, and its value.
_RECIPE_LINE = re.compile(r"`(source\.[\w.]+|drop|format): ([^`]+)`")
_USE_A_RECIPE = "convert runs no model. For that, make a project with a recipe: weightsmith init CHECKPOINT"


@dataclass(frozen=True)
class Conversion:
    """What `convert` has written."""

    # The file or folder that a consumer opens.
    path: Path
    size: int
    source_size: int
    details: Details
    summary: str
    checks: Details

    @property
    def findings(self) -> list[Finding]:
        """The failures that were accepted, the warnings and the notes."""
        by_severity = {
            Severity.FAILURE: accepted_failures_in(self.checks),
            Severity.WARNING: warnings_in(self.checks),
            Severity.NOTE: notes_in(self.checks),
        }
        return [
            Finding(each.code, _as_arguments(each.message), severity)
            for severity, found in by_severity.items()
            for each in found
        ]


def convert(
    source: str,
    destination: Path,
    settings: Sequence[str] = (),
    manifest: bool = False,
    activity: Activity | None = None,
    force: bool = False,
) -> Conversion:
    """Write and check one artifact. `settings` are KEY=VALUE overrides of its keys and of `source.*`.

    A manifest of ours that stands beside the destination already is renewed, so that it stays true.
    With `force`, files are replaced that would otherwise be protected.
    """
    job = _conversion_job(source, destination, settings)
    manifest_file = destination.with_name(destination.name + MANIFEST_SUFFIX)
    if os.path.isfile(manifest_file) and read_manifest(manifest_file):
        manifest = True
    try:
        with temporary_path(destination.parent) as area:
            return _convert_in(area, job, manifest_file, manifest, activity or Activity(), force)
    except CheckError as error:
        message = _as_arguments(_failure_message(error, job))
        raise CheckError(f"{destination} was not written: {message}") from None
    except WeightsmithError as error:
        error.args = (_as_arguments(str(error)),)
        raise
    except OSError as error:
        raise WeightsmithError(f"{destination} was not written: {error.strerror or error}") from None


def _convert_in(
    area: Path, job: Job, manifest_file: Path, writes_manifest: bool, activity: Activity, force: bool
) -> Conversion:
    """Run the job in `area`, a temporary folder beside the destination, and move its files into place."""
    staged = area / "files"
    staged.mkdir(parents=True)
    assert isinstance(job.spec.source, Source)
    # With no project to keep a download in, it goes when the temporary folder does.
    downloads = Downloads(area)
    source = OpenSource(job.spec.source, Path(), downloads, activity)

    def model_files() -> dict[str, Path]:
        return find_kind_files(job.spec, source, Path(), downloads, activity).files

    model = RecipeModel(job.spec, Path(), source.locations, model_files, import_roots=())
    source.check_pin(activity)
    main = manifest_file.parent / job.file
    destination = Destination(main, manifest_file, source.files, force)
    destination.refuse_early(is_file=bool(format_of(job).suffix))

    def open_source() -> LoadedSource:
        # Only a manifest needs the tensors' digests.
        return source.load(model, with_digests=writes_manifest)

    activity.set("reading")
    context = JobContext(Path.cwd(), open_source, locate_source=lambda: source.main, progress=activity.set)
    artifact = Artifact(job, context)
    require_space(artifact, source.size, staged, "Free some, write to another disk")
    output = execute(job, context, staged)
    size = sum((staged / name).stat().st_size for name in files_under(staged))
    if writes_manifest:
        (staged / manifest_file.name).write_bytes(_manifest_of(artifact, staged, output))

    if not source.is_unchanged():
        raise WeightsmithError("the source changed while it was read. Try again once nothing writes there.")
    activity.set("flushing to disk")
    destination.publish(staged)
    return Conversion(main, size, source.size, output.details, output.summary, output.checks)


def _failure_message(error: CheckError, job: Job) -> str:
    """Why the checks have failed. For findings that can be accepted, it gives the argument that does so."""
    accepted = format_of(job).options.check.accept
    findings = error.findings if isinstance(error, CheckFailedError) else ()
    failures = unaccepted_failures(findings, accepted)
    if not failures:
        return str(error)
    codes = dict.fromkeys([*accepted, *(failure.code for failure in failures)])
    advice = f"To write it anyway, add to the command: 'check.accept=[{','.join(codes)}]'"
    return CheckFailedError.PREFIX + "\n  ".join([*map(str, failures), advice])


def _as_arguments(message: str) -> str:
    """A message with the lines that it gives for a recipe as arguments of the command."""
    return _RECIPE_LINE.sub(lambda line: shlex.quote(f"{line[1]}={line[2]}"), message)


def _manifest_of(artifact: Artifact, staged: Path, output: JobOutput) -> bytes:
    weights = artifact.materials.selected()
    entry = Entry(
        build={f"library:{name}": library_version(name) for name in artifact.format.libraries()},
        build_found={},
        check={},
        check_found={},
        files=describe_files(staged),
        details=output.details,
        checks=output.checks,
        dropped=output.dropped,
        tensors=weights_digest(weights, tensor_digests(weights)),
        summary=output.summary,
    )
    return manifest_bytes(artifact.job, entry, entry.tensors, artifact.materials.root)


def _conversion_job(source: str, destination: Path, settings: Sequence[str]) -> Job:
    """The command's arguments as a validated job."""
    if destination.name in ("", ".."):
        raise WeightsmithError(f"{destination} is a folder. Name the file or the new folder to write.")
    recipe = _recipe_data(source, destination, settings)
    try:
        job = validate_recipe(_RECIPE, recipe, Path.cwd()).jobs[_ARTIFACT]
    except SchemaError as error:
        raise WeightsmithError(_message_for_arguments(error)) from None
    job = replace(job, file=destination.name)
    # A sharded artifact's main file is its index.
    job = replace(job, file=format_of(job).layout().main_file)
    format_of(job).validate()

    for part in parts_of(job.spec.source):
        # The checkpoints of an average may be globs, which are checked when they are expanded.
        if part.key != "source.average":
            _check_exists(part.path)
    return job


def _recipe_data(source: str, destination: Path, settings: Sequence[str]) -> dict[str, Any]:
    """The command's arguments as a recipe with one artifact."""
    artifact: dict[str, Any] = {}
    recipe: dict[str, Any] = {"source": {}, "artifacts": {_ARTIFACT: artifact}}
    for override in map(parse_override, settings):
        key = override.keys[0]
        if key in Source.__struct_fields__ and key != "path":
            raise WeightsmithError(f"{override.text}: '{key}' is a key of the source. Write source.{key}")
        target = recipe if key == "source" else artifact
        apply_override(target, override, override.keys)
        names_the_source = not isinstance(recipe.get("source"), dict) or "path" in recipe["source"]
        if names_the_source or key in ("file", "from"):
            raise WeightsmithError(f"{override.text}: the first two arguments name what is read and written")
        if key != "source" and key in ModelSpec.__struct_fields__:
            raise WeightsmithError(f"{override.text}: {_USE_A_RECIPE}")
    recipe["source"] |= _source_keys(source, recipe["source"].get("average"))
    if not artifact.get("format"):
        artifact["format"] = _format_by_suffix(destination)
    return recipe


def _source_keys(source: str, average: Any) -> dict[str, Any]:
    """The first argument as keys of the source.

    A glob stands for the average of its matches. If `source.average` is given, the argument is averaged too.
    """
    if not average:
        if not is_url(source) and glob.has_magic(source) and not os.path.exists(source):
            return {"average": [source]}
        return {"path": source}

    checkpoints = average if isinstance(average, list) else [average]
    averaged: set[str] = set()
    for checkpoint in checkpoints:
        path = checkpoint.get("path") if isinstance(checkpoint, dict) else checkpoint
        matches = [str(path), *glob.glob(str(path), recursive=True)]
        averaged.update(map(os.path.abspath, matches))
    if os.path.abspath(source) in averaged:
        return {"average": checkpoints}
    return {"average": [source, *checkpoints]}


def _format_by_suffix(destination: Path) -> str:
    """The format that a file's name asks for. The longest suffix wins, and of its formats, the first."""
    formats = {name: format_class(name) for name in BUILT_IN}
    by_suffix: dict[str, str] = {}
    for name, format_ in formats.items():
        for suffix in (format_.suffix, *format_.other_suffixes):
            if suffix and destination.name.lower().endswith(suffix):
                by_suffix.setdefault(suffix, name)
    if by_suffix:
        return by_suffix[max(by_suffix, key=len)]

    names = [
        name
        for name, format_ in formats.items()
        if issubclass(format_, WeightsFormat) and not format_.needs_kind
    ]
    suffixes = dict.fromkeys(formats[name].suffix for name in names if formats[name].suffix)
    raise WeightsmithError(
        f"the name {destination} does not tell the format. End it in one of {', '.join(suffixes)}, "
        f"or add format= with one of {', '.join(names)}."
    )


def _message_for_arguments(error: SchemaError) -> str:
    """A mistake in the made-up recipe, in terms of the keys that were typed."""
    if isinstance(error.problem, NeedsModelError):
        return f"this needs the model's code, and {_USE_A_RECIPE}"
    typed_key = error.key.removeprefix(f"artifacts.{_ARTIFACT}").removeprefix(".")
    return str(SchemaError(typed_key, error.problem))


def _check_exists(path: str) -> None:
    local = Path(path)
    if is_url(path) or local.exists():
        return
    message = f"{path} does not exist."
    if local.parent.is_dir():
        match = nearest(local.name, os.listdir(local.parent))
        if match and match != local.name:
            message += f" Did you mean '{local.with_name(match)}'?"
    raise WeightsmithError(message)

"""`weightsmith convert`: one artifact without a project.

The command's arguments become a job, in convert_arguments.py. That is staged beside its
destination, checked, and then moved into place.
"""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from weightsmith.engine.activity import Activity
from weightsmith.engine.convert_arguments import conversion_job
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
from weightsmith.errors import CheckError, WeightsmithError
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
from weightsmith.formats.registry import format_of
from weightsmith.pipeline.artifact import Artifact
from weightsmith.schema.job import MANIFEST_SUFFIX, Job
from weightsmith.schema.source import Source
from weightsmith.storage.libraries import library_version
from weightsmith.storage.ownership import temporary_path
from weightsmith.storage.paths import files_under
from weightsmith.tensors.digests import tensor_digests, weights_digest
from weightsmith.transforms.source import LoadedSource

# A recipe's line in a message: a key of the source or of an artifact, and its value.
_RECIPE_LINE = re.compile(r"`(source\.[\w.]+|drop|format): ([^`]+)`")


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
    job = conversion_job(source, destination, settings)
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

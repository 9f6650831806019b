"""Writing and checking one artifact in a staging folder: the same call here, in a worker or on a cluster."""

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from weightsmith.engine.project.plan import Plan
from weightsmith.engine.publish.manifest import strict_json
from weightsmith.engine.results import CheckFailedError
from weightsmith.errors import CheckError
from weightsmith.findings import Finding
from weightsmith.formats.materials import JobContext
from weightsmith.formats.parts import Part
from weightsmith.memory import available_memory, expected_memory
from weightsmith.pipeline.artifact import Artifact
from weightsmith.pipeline.check import check_artifact
from weightsmith.pipeline.resolve import resolve
from weightsmith.pipeline.write import Written, summary_of, write_artifact
from weightsmith.schema.job import Job
from weightsmith.storage.paths import files_under
from weightsmith.tensors.digests import tensor_digests, weights_digest
from weightsmith.tracking.facts import Facts

# Among a request's locations, this precedes the name of each file of the kind.
KIND_FILE = "<kind>/"


class ParentFile(msgspec.Struct, frozen=True):
    """The artifact that a job is made from: a `Parent` that can be sent to another process."""

    path: str
    details: dict[str, Any]
    warnings: tuple[Finding, ...] = ()
    accepted_failures: tuple[Finding, ...] = ()


class JobRequest(msgspec.Struct, frozen=True):
    """A job, and where its files are on the machine that runs it. Paths are absolute."""

    plan: Plan
    root: str
    import_roots: tuple[str, ...]
    staging: str
    log: str
    threads: int
    # The local file or folder for each path or URL of the source.
    locations: dict[str, str]
    # Every file that the job is declared to read, relative to the root if it is inside.
    reads: list[str]
    parent: ParentFile | None
    # If the files are in the staging folder already, their details: then only the checks run.
    details: dict[str, Any] | None
    # Requests with the same key can share a worker, and with it the loaded model.
    worker_key: str
    # The worker's PYTHONHASHSEED.
    hash_seed: str = "0"
    # The project's folders for artifacts, the cache and releases, in that order.
    outputs: tuple[str, ...] = ()
    # The keys of the facts that the job's last build used. A cluster's worker is sent those files.
    expected: tuple[str, ...] = ()
    # The folders that stand for download caches on a cluster, by the variable that names each.
    caches: dict[str, str] = {}
    # The size of the model that it loads. None if it loads none, and 0 if the size isn't known.
    parameters: int | None = None
    # Where it runs the model.
    device: str = "cpu"
    # The bytes that it may take. None leaves it what is free on the machine that runs it.
    max_memory: int | None = None
    # The parts that it may keep, and the published folder that has them.
    parts: dict[str, Part] = {}
    published: str = ""

    @property
    def memory(self) -> int:
        """The bytes that it is expected to take, or 0 if it loads no model."""
        if self.parameters is None:
            return 0
        return expected_memory(self.parameters, self.plan.can_stream, self.budget())

    def budget(self) -> int:
        """The bytes that it may take on this machine."""
        return available_memory() if self.max_memory is None else self.max_memory


class JobOutput(msgspec.Struct, frozen=True):
    """What a job gives besides its files. The fields become those of an `Entry`."""

    details: dict[str, Any]
    checks: dict[str, Any]
    summary: str
    dropped: dict[str, list[str]]
    # The digest of the tensors used, where they don't come from the checkpoint.
    tensors: str | None
    # What the user's code was seen to use. Only a worker tracks that.
    build_found: Facts = {}
    check_found: Facts = {}
    # For a model with components: the parts, and the names of those that were kept.
    parts: dict[str, Part] = {}
    kept: list[str] = []


def execute(
    job: Job,
    context: JobContext,
    staging: Path,
    details: dict[str, Any] | None = None,
    before_checks: Callable[[], None] = lambda: None,
) -> JobOutput:
    """Resolve, write and check a job. With `details`, its files are staged, and only the checks run."""
    artifact = Artifact(resolve(job, context), context)
    if details is None:
        # Details take the form that they have in JSON, so that a fresh result and a cached one can't differ.
        details = strict_json(write_artifact(artifact, staging).details)
        _check_staged_files(staging, job.file, context.parts.kept_files)
    before_checks()
    result = check_artifact(artifact, Written(staging, details))
    if result.failure is not None:
        raise CheckFailedError(result.failure, result.findings)
    return JobOutput(
        details=details,
        checks=strict_json(result.results()),
        summary=summary_of(artifact, details),
        dropped=dropped_by(artifact),
        tensors=_digest_of_derived_weights(artifact),
        parts={
            name: replace(part, details=strict_json(part.details))
            for name, part in context.parts.done.items()
        },
        kept=context.parts.kept,
    )


def dropped_by(artifact: Artifact) -> dict[str, list[str]]:
    """The names of the tensors, and of the checkpoint's other entries, that the artifact leaves out."""
    job, materials = artifact.job, artifact.materials
    if not artifact.format.uses().weights:
        return {}
    entries = []
    if job.parent is None and job.spec.source != "model":
        copied = artifact.format.copied_entries()
        entries = [key for key in materials.source().other_entries if key not in copied]
    selected, origin = materials.selected(), materials.origin()
    tensors = []
    if origin is not selected:
        tensors = [name for name in origin if name not in selected]
    return {"tensors": tensors, "entries": entries}


def _digest_of_derived_weights(artifact: Artifact) -> str | None:
    """The digest of weights that come from a parent or a constructor. A checkpoint's is known already."""
    job, materials = artifact.job, artifact.materials
    if not artifact.format.uses().weights or not (job.parent or job.spec.source == "model"):
        return None
    selected = materials.selected()
    return weights_digest(selected, tensor_digests(selected, materials.threads))


def _check_staged_files(staging: Path, file: str, kept: list[str]) -> None:
    """Raise CheckError unless the format has written `file`, and nothing but plain files and folders.

    The `kept` files in that folder may be links to the published ones.
    """
    may_be_links = {staging / file / name for name in kept}
    for parent, folders, names in os.walk(staging):
        for path in (Path(parent, name) for name in (*folders, *names)):
            status = path.lstat()
            if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
                raise CheckError(
                    f"{path.relative_to(staging)} is a link or a special file, not content of its own"
                )
            if stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and path not in may_be_links:
                raise CheckError(
                    f"{path.relative_to(staging)} is a hard link, so editing it would edit another file"
                )
    if not (staging / file).is_file() and not files_under(staging / file):
        raise CheckError(f"nothing was written to {file}")

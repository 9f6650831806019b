"""Writing and checking one artifact in a staging folder: the same call here, in a worker or on a cluster."""

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.engine.facts import Facts
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.publish.manifest import strict_json
from weightsmith.errors import CheckError
from weightsmith.formats.base import Format
from weightsmith.formats.checks import check_artifact
from weightsmith.formats.materials import Materials
from weightsmith.formats.writing import summary_of, write_artifact
from weightsmith.storage.paths import files_under
from weightsmith.tensors.digests import tensor_digests, weights_digest

# Among a request's locations, this precedes the name of each file of the kind.
KIND_FILE = "<kind>/"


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
    # The main file and the details of the artifact that it is made from.
    parent: tuple[str, dict[str, Any]] | None
    # If the files are in the staging folder already, their details: then only the checks run.
    details: dict[str, Any] | None
    # Requests with the same key can share a worker, and with it the loaded model.
    worker_key: str
    # The worker's PYTHONHASHSEED.
    hash_seed: str = "0"
    # The project's folders for artifacts, the cache and releases, in that order.
    outputs: tuple[str, ...] = ()
    # The facts that its last build was seen to use, by key. A cluster's worker is sent those files.
    expected: tuple[str, ...] = ()
    # The folders that stand for download caches on a cluster, by the variable that names each.
    caches: dict[str, str] = {}
    # The bytes that it is expected to take.
    memory: int = 0


class JobOutput(msgspec.Struct, frozen=True):
    details: dict[str, Any]
    checks: dict[str, Any]
    summary: str
    dropped: dict[str, list[str]]
    # The digest of the tensors used, where they don't come from the checkpoint.
    tensors: str | None
    build_found: Facts
    check_found: Facts


def execute(
    format_: Format[Any],
    materials: Materials,
    staging: Path,
    details: dict[str, Any] | None = None,
    found: Callable[[bool], Facts] = lambda checked: {},
) -> JobOutput:
    """With `details`, the files are staged already, and only the checks run.

    `found` gives what the user's code has been seen to use. It is asked before the checks and after them.
    """
    job = format_.job
    path, uses_weights = staging / job.file, format_.uses().weights
    if details is None:
        # As a later run will read them back, so that a fresh result and a cached one can't differ.
        details = strict_json(write_artifact(format_, materials, path) or {})
        _check_staged(staging, job.file)
    build_found = found(False)
    try:
        checks = strict_json(check_artifact(format_, materials, staging, details) or {})
    except CheckError as error:
        raise CheckError(f"check failed: {error}") from None
    tensors = None
    if uses_weights and (job.parent or job.spec.source == "model"):
        tensors = weights_digest(
            materials.selected(), tensor_digests(materials.selected(), materials.threads)
        )
    dropped = dropped_by(format_, materials) if uses_weights else {}
    return JobOutput(
        details, checks, summary_of(format_, details), dropped, tensors, build_found, found(True)
    )


def dropped_by(format_: Format[Any], materials: Materials) -> dict[str, list[str]]:
    """The names of the tensors, and of the checkpoint's other entries, that the artifact leaves out."""
    job, selected = format_.job, materials.selected()
    entries = []
    if job.parent is None and job.spec.source != "model":
        source = materials.source()
        copied = format_.copied_entries()
        entries = [key for key in source.other_entries if key not in copied]
    origin = materials.origin()
    tensors = [] if origin is selected else [name for name in origin if name not in selected]
    return {"tensors": tensors, "entries": entries}


def _check_staged(staging: Path, file: str) -> None:
    for parent, folders, names in os.walk(staging):
        for path in (Path(parent, name) for name in (*folders, *names)):
            status = path.lstat()
            if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
                raise CheckError(
                    f"{path.relative_to(staging)} is a link or a special file, not content of its own"
                )
            if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                raise CheckError(
                    f"{path.relative_to(staging)} is a hard link, so editing it would edit another file"
                )
    if not (staging / file).is_file() and not files_under(staging / file):
        raise CheckError(f"nothing was written to {file}")

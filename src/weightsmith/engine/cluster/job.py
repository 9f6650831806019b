"""One job on a Dask worker. Model code runs in a process of its own, so its crash is not the worker's."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from weightsmith.engine.cache import blob_name
from weightsmith.engine.cluster.messages import (
    MIRROR,
    PROGRESS_TOPIC,
    Built,
    ClusterReply,
    Corrupt,
    Lost,
    Parcel,
    RemoteFailure,
    RemoteResult,
    Unfit,
    map_paths,
)
from weightsmith.engine.cluster.sandbox import CorruptInputError, Sandbox, SandboxPool
from weightsmith.engine.entry import OutputFile, for_each_file
from weightsmith.engine.publish.manifest import describe_files
from weightsmith.engine.results import failure_message
from weightsmith.engine.run.execute import JobRequest
from weightsmith.engine.run.messages import failure_cause
from weightsmith.engine.run.process import JobFailedError
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import format_of
from weightsmith.progress import Share, listening
from weightsmith.storage.digests import digest_file
from weightsmith.storage.ownership import discard
from weightsmith.storage.paths import files_under
from weightsmith.storage.remote.store import open_shared_store
from weightsmith.storage.secrets import Secrets
from weightsmith.storage.store import FolderStore, Store
from weightsmith.storage.urls import public_url
from weightsmith.threads import in_background, usable_cores
from weightsmith.tracking.facts import WITHOUT, Facts, kind_of

_MAX_LOG_BYTES = 1 << 20
_CANCEL_POLL_SECONDS = 0.5

_sandboxes = SandboxPool()


def run_parcel(packed: bytes) -> bytes:
    """The function that Dask runs: an encoded `Parcel` in, an encoded `ClusterReply` out.

    They travel as bytes, so that Dask mistakes nothing in them for a task.
    """
    from distributed import get_worker

    worker = get_worker()
    parcel = msgspec.msgpack.decode(packed, type=Parcel)

    def progress(stage: str) -> None:
        worker.log_event(PROGRESS_TOPIC, [parcel.id, stage])

    def report_share(share: Share | None) -> None:
        worker.log_event(PROGRESS_TOPIC, [parcel.id, share and list(share)])

    parallel_jobs = worker.state.nthreads
    with _sandboxes.acquire(parcel.sandbox_key, Path(worker.local_directory), parallel_jobs) as sandbox:
        request = map_paths(parcel.request, lambda mirror_path: str(sandbox.top / mirror_path))
        request = replace(request, log=str(sandbox.log), threads=max(usable_cores() // parallel_jobs, 1))
        result: RemoteResult
        try:
            with _kill_when_cancelled(worker, sandbox), listening(report_share):
                result = _run(parcel, request, sandbox, progress)
        except CorruptInputError as error:
            result = Corrupt(error.mirror_path)
        except Exception as error:
            result = _failure_result(error, request, sandbox)
        finally:
            discard(Path(request.staging))
        log = _with_original_paths(_take_log(sandbox.log), sandbox)
    return msgspec.msgpack.encode(ClusterReply(worker.address, result, log))


def _kill_when_cancelled(worker: Any, sandbox: Sandbox) -> contextlib.AbstractContextManager[None]:
    """End the job's process if its task is cancelled, as after Ctrl-C. Dask itself can't stop a thread."""
    task = worker.state.tasks.get(worker.get_current_task())

    def watch(finished: threading.Event) -> None:
        while not finished.wait(_CANCEL_POLL_SECONDS):
            if task and task.state == "cancelled":
                sandbox.workers.close()

    return in_background(watch)


def _run(
    parcel: Parcel, request: JobRequest, sandbox: Sandbox, progress: Callable[[str], None]
) -> Built | Unfit:
    progress("fetching the inputs")
    try:
        store = open_shared_store(parcel.store, sandbox.top)
        if isinstance(store, FolderStore) and not store.folder.is_dir():
            raise OSError("there is no such folder")
        sandbox.prepare(parcel, store)
    except OSError as error:
        return Unfit(f"it can't fetch from {public_url(parcel.store)}: {error.strerror or error}")
    if reason := _unsent_file_mismatch(parcel, request):
        return Unfit(reason)

    progress("starting a worker")
    output = sandbox.workers.run(request, progress)
    output = replace(
        output,
        build_found=_portable_facts(output.build_found, request, sandbox),
        check_found=_portable_facts(output.check_found, request, sandbox),
    )
    if request.details is not None:
        # Only the checks ran, so there are no new files.
        return Built(output, [])

    _refuse_credentials(request)
    progress("sending the result")
    try:
        return Built(output, _upload_result(Path(request.staging), store, parcel.overwrite))
    except OSError as error:
        return Unfit(f"it can't write to {public_url(parcel.store)}: {error.strerror or error}")


def _failure_result(error: Exception, request: JobRequest, sandbox: Sandbox) -> RemoteFailure | Lost:
    if isinstance(error, JobFailedError):
        cause = error.cause
        found = _portable_facts(error.found, request, sandbox)
    else:
        cause = failure_cause(error)
        found = {}
    if cause == "terminated":
        return Lost()
    return RemoteFailure(_with_original_paths(failure_message(error), sandbox), found, cause)


def _unsent_file_mismatch(parcel: Parcel, request: JobRequest) -> str:
    """Describe a file that was not sent and whose copy on this worker differs; empty if all are the same."""
    for path, digest in parcel.absolute_files.items():
        if not os.path.isfile(path) or digest_file(Path(path)) != digest:
            return f"its {path} is missing or differs. Name the file by a relative path, and it is sent"
    try:
        implied = format_of(request.plan.job).implied_files(Path(request.root))
    except WeightsmithError as error:
        return str(error)
    for name, digest in parcel.implied_files.items():
        if name not in implied or digest_file(implied[name]) != digest:
            return f"{name} differs from this machine's"
    return ""


def _refuse_credentials(request: JobRequest) -> None:
    secrets = Secrets(request.plan.job)
    staging = Path(request.staging)
    if any(secrets.are_in(staging / name) for name in files_under(staging)):
        raise WeightsmithError(
            "its files hold a credential, and would come back through the shared cache. Leave that out of "
            "them, or build it here with project.cluster.address=null."
        )


def _upload_result(staging: Path, store: Store, overwrite: bool) -> list[OutputFile]:
    files = describe_files(staging)

    def upload(file: OutputFile) -> None:
        if overwrite or store.size(blob_name(file)) != file.size:
            store.upload(blob_name(file), staging / file.path)

    for_each_file(upload, files)
    return files


def _portable_facts(found: Facts, request: JobRequest, sandbox: Sandbox) -> Facts:
    """The facts under keys that mean the same on the user's machine."""
    return {_portable_key(key, request, sandbox): value for key, value in found.items()}


def _portable_key(key: str, request: JobRequest, sandbox: Sandbox) -> str:
    kind, _, name = key.partition(":")
    is_outside_root = kind_of(key).is_path and name.startswith("../")
    if not is_outside_root:
        return key.replace(f":{sandbox.top.as_posix()}/", f":{MIRROR}/", 1)
    relative, marker, excluded_names = name.partition(WITHOUT)
    path = Path(os.path.abspath(os.path.join(request.root, relative)))
    if path.is_relative_to(sandbox.top):
        return key
    # It leads out of the mirror, to a file of this worker's own.
    return f"{kind}:{path.as_posix()}{marker}{excluded_names}"


def _with_original_paths(text: str, sandbox: Sandbox) -> str:
    """A message or log with the paths that the files have on the user's machine."""
    return text.replace(str(sandbox.top), "")


def _take_log(log: Path) -> str:
    """Return the end of the log, and empty it for the next job."""
    try:
        with open(log, "r+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _MAX_LOG_BYTES, 0))
            text = file.read().decode(errors="replace")
            file.truncate(0)
            return text
    except OSError:
        return ""

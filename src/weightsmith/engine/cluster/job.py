"""One job on a Dask worker. Model code runs in a process of its own, so its crash is not the worker's."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from weightsmith.background import in_background
from weightsmith.engine.cache.cache import blob_name
from weightsmith.engine.cluster.messages import (
    PROGRESS_TOPIC,
    SITE,
    Built,
    Corrupt,
    Failed,
    Lost,
    Parcel,
    Reply,
    Unfit,
    moved,
)
from weightsmith.engine.cluster.sandbox import CorruptInputError, Site, Sites
from weightsmith.engine.entry import OutputFile
from weightsmith.engine.facts import WITHOUT, Facts, kind_of
from weightsmith.engine.failures import failure_message
from weightsmith.engine.publish.manifest import describe_files
from weightsmith.engine.run.execute import JobRequest
from weightsmith.engine.run.workers import JobFailedError
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import format_of
from weightsmith.processes import describe_exit
from weightsmith.storage.digests import digest_file
from weightsmith.storage.ownership import discard
from weightsmith.storage.paths import files_under
from weightsmith.storage.remote_store import open_shared_store
from weightsmith.storage.secrets import Secrets
from weightsmith.storage.store import FolderStore, Store
from weightsmith.storage.urls import public_url
from weightsmith.tensors.parallel import usable_cores

_LOG_BYTES = 1 << 20
_WATCH_SECONDS = 0.5

_sites = Sites()


def run_parcel(packed: bytes) -> bytes:
    """The function that Dask runs. Bytes go in and out, so that Dask takes nothing in them for a task."""
    from distributed import get_worker

    worker, parcel = get_worker(), msgspec.msgpack.decode(packed, type=Parcel)

    def progress(stage: str) -> None:
        worker.log_event(PROGRESS_TOPIC, [parcel.id, stage])

    jobs = worker.state.nthreads
    with _sites.taken(parcel.site, Path(worker.local_directory), jobs) as site:
        request = moved(parcel.request, lambda site_path: str(site.top / site_path))
        request = replace(request, log=str(site.log), threads=max(usable_cores() // jobs, 1))
        try:
            with _ended_when_unwanted(worker, site):
                result = _run(parcel, request, site, progress)
        except CorruptInputError as error:
            result = Corrupt(str(error))
        except Exception as error:
            message = _as_at_home(failure_message(error), site)
            found = _by_site_path(error.found, request, site) if isinstance(error, JobFailedError) else {}
            result = Lost() if describe_exit(-signal.SIGTERM) in message else Failed(message, found)
        finally:
            discard(Path(request.staging))
        log = _as_at_home(_take_log(site.log), site)
    return msgspec.msgpack.encode(Reply(worker.address, result, log))


def _ended_when_unwanted(worker: Any, site: Site) -> contextlib.AbstractContextManager[None]:
    """Dask can't stop a thread, so after a Ctrl-C the job would hold the worker to its end."""
    task = worker.state.tasks.get(worker.get_current_task())

    def watch(finished: threading.Event) -> None:
        while not finished.wait(_WATCH_SECONDS):
            if task and task.state == "cancelled":
                site.workers.close()

    return in_background(watch)


def _run(
    parcel: Parcel, request: JobRequest, site: Site, progress: Callable[[str], None]
) -> Built | Failed | Unfit | Corrupt | Lost:
    progress("fetching the inputs")
    try:
        store = open_shared_store(parcel.store, site.top)
        if isinstance(store, FolderStore) and not store.folder.is_dir():
            raise OSError("there is no such folder")
        site.lay_out(parcel, store)
    except OSError as error:
        return Unfit(f"it can't fetch from {public_url(parcel.store)}: {error.strerror or error}")
    if reason := _foreign_file(parcel, request):
        return Unfit(reason)
    progress("starting a worker")
    output = site.workers.run(request, progress)
    output = replace(
        output,
        build_found=_by_site_path(output.build_found, request, site),
        check_found=_by_site_path(output.check_found, request, site),
    )
    if request.details is not None:
        return Built(output, [])
    secrets, staging = Secrets(request.plan.job), Path(request.staging)
    if any(secrets.are_in(staging / name) for name in files_under(staging)):
        raise WeightsmithError(
            "its files hold a credential, and would come back through the shared cache. Leave that out of "
            "them, or build it here with project.cluster.address=null."
        )
    progress("sending the result")
    try:
        return Built(output, _send(staging, store, parcel.overwrite))
    except OSError as error:
        return Unfit(f"it can't write to {public_url(parcel.store)}: {error.strerror or error}")


def _foreign_file(parcel: Parcel, request: JobRequest) -> str:
    """Says which of the files that don't travel is not the one that the build's records will name."""
    for path, digest in parcel.in_place.items():
        if not os.path.isfile(path) or digest_file(Path(path)) != digest:
            return f"its {path} is missing or differs. Name the file by a relative path, and it is sent"
    try:
        implied = format_of(request.plan.job).implied_files(Path(request.root))
    except WeightsmithError as error:
        return str(error)
    for name, digest in parcel.implied.items():
        if name not in implied or digest_file(implied[name]) != digest:
            return f"{name} differs from this machine's"
    return ""


def _send(staging: Path, store: Store, overwrite: bool) -> list[OutputFile]:
    files = describe_files(staging)
    for file in files:
        if overwrite or store.size(blob_name(file)) != file.size:
            store.upload(blob_name(file), staging / file.path)
    return files


def _by_site_path(found: Facts, request: JobRequest, site: Site) -> Facts:
    """Relative names hold at home too, as long as they stay inside the mirror of its folders."""

    def renamed(key: str) -> str:
        kind, _, name = key.partition(":")
        if kind_of(key).is_path and name.startswith("../"):
            first, marker, rest = name.partition(WITHOUT)
            path = Path(os.path.abspath(os.path.join(request.root, first)))
            return key if path.is_relative_to(site.top) else f"{kind}:{path.as_posix()}{marker}{rest}"
        return key.replace(f":{site.top.as_posix()}/", f":{SITE}/", 1)

    return {renamed(key): value for key, value in found.items()}


def _as_at_home(text: str, site: Site) -> str:
    return text.replace(str(site.top), "")


def _take_log(log: Path) -> str:
    try:
        with open(log, "r+b") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
            text = file.read().decode(errors="replace")
            file.truncate(0)
            return text
    except OSError:
        return ""

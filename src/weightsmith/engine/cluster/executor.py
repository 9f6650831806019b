"""Running jobs on a Dask cluster, with the outcome of a local build."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from weightsmith.engine.cache import blob_name, copy_and_verify
from weightsmith.engine.cluster.messages import (
    MIRROR,
    Built,
    ClusterReply,
    Corrupt,
    RemoteFailure,
    Unfit,
    mirror_path_of,
)
from weightsmith.engine.cluster.missing_inputs import MissingInputs
from weightsmith.engine.cluster.packing import Packer
from weightsmith.engine.cluster.scheduler import Scheduler
from weightsmith.engine.cluster.versions import describe_mismatch
from weightsmith.engine.entry import OutputFile, for_each_file
from weightsmith.engine.project.project import Project
from weightsmith.engine.run.execute import JobOutput, JobRequest
from weightsmith.engine.run.process import JobFailedError
from weightsmith.errors import WeightsmithError
from weightsmith.findings import Finding
from weightsmith.storage.libraries import distributions_of, library_version
from weightsmith.storage.ownership import discard
from weightsmith.storage.paths import stays_inside
from weightsmith.storage.remote.store import open_shared_store
from weightsmith.storage.store import FolderStore, Store, make_executable
from weightsmith.storage.urls import public_url
from weightsmith.tracking.facts import WITHOUT, Facts, Observer, kind_of, name_of
from weightsmith.tracking.path_names import display_name

_MISSING_INPUT_HINT = (
    "A cluster's worker is sent no package and no file at an absolute path. A hidden file, or one whose "
    "read is not detected automatically, is sent only if `deps` names it."
)


class _Connection(NamedTuple):
    store: Store
    packer: Packer
    scheduler: Scheduler


class Cluster:
    """The executor for Dask. It connects when the first job needs it, so a restore needs no scheduler."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._location = project.settings.project.cache.remote or ""
        self._connection: _Connection | None = None
        self._connection_error: str | None = None
        self._observer = Observer(project.root, project.outputs)
        # By worker key, which is one for each model.
        self._missing_inputs: dict[str, MissingInputs] = {}
        # Each warning, and whether it has been shown.
        self._warnings: dict[Finding, bool] = {}
        self._lock = threading.Lock()

    def run(self, request: JobRequest, progress: Callable[[str], None]) -> JobOutput:
        """Run a job on a worker, and fetch its files into the request's staging folder.

        The job is submitted again if its worker proves unfit, and once more if a file arrives corrupt.
        """
        progress("connecting to the cluster")
        store = self._connect().store
        missing = self._missing_inputs.setdefault(request.worker_key, MissingInputs(self._observer))
        missing.expect(request.expected)
        unfit: dict[str, str] = {}
        overwrite = False
        while True:
            reply, sent = self._submit(request, missing, unfit, overwrite, progress)
            result = reply.result
            if isinstance(result, RemoteFailure):
                raise self._job_error(result)
            if isinstance(result, Unfit):
                unfit[reply.worker] = result.reason
                continue
            if isinstance(result, Built):
                output = replace(
                    result.output,
                    build_found=self._as_local(result.output.build_found),
                    check_found=self._as_local(result.output.check_found),
                )
                if reason := self._mismatch(output.build_found | output.check_found, sent):
                    unfit[reply.worker] = reason
                    continue
                progress("fetching the result")
                with self._explain_store_errors():
                    corrupt_file = _fetch_result(result.files, store, Path(request.staging))
                if corrupt_file is None:
                    return output
            else:
                assert isinstance(result, Corrupt)
                corrupt_file = result.mirror_path.rpartition("/")[2]
            if overwrite:
                raise WeightsmithError(
                    f"{corrupt_file} does not come out of {public_url(self._location)} as it went in. "
                    "The workers and this machine must see the same project.cache.remote."
                )
            self._warn(
                "cache-corrupt",
                f"the shared cache held a corrupt copy of {corrupt_file}, which was sent again",
            )
            overwrite = True

    def take_findings(self) -> list[Finding]:
        """The warnings that have not been shown yet."""
        with self._lock:
            new = [warning for warning, is_shown in self._warnings.items() if not is_shown]
            self._warnings |= dict.fromkeys(new, True)
        return new

    def retire(self) -> None:
        """Make the workers load their models again for the next job."""
        if self._connection:
            self._connection.packer.generation += 1

    def close(self) -> None:
        if self._connection:
            self._connection.scheduler.close()

    def _submit(
        self,
        request: JobRequest,
        missing: MissingInputs,
        unfit: dict[str, str],
        overwrite: bool,
        progress: Callable[[str], None],
    ) -> tuple[ClusterReply, set[Path]]:
        """Run the job until it misses no file that can be sent. Returns the reply and the files sent."""
        connection = self._connect()
        while True:
            extras = missing.extras()
            with self._explain_store_errors():
                parcel, sent = connection.packer.pack(request, extras, overwrite, progress)
            reply = connection.scheduler.run(parcel, unfit, progress)
            if reply.log:
                with open(request.log, "a", encoding="utf-8") as log:
                    log.write(reply.log)
            if isinstance(reply.result, Built):
                found = reply.result.output.check_found
            elif isinstance(reply.result, RemoteFailure):
                found = reply.result.found
            else:
                return reply, sent
            missing.add_missed(self._as_local(found))
            if missing.extras() == extras:
                return reply, sent

    def _job_error(self, failure: RemoteFailure) -> JobFailedError:
        """The error for a failed job, with a hint if the worker may have lacked something that is here."""
        found = self._as_local(failure.found)
        only_here = [key for key in found if found[key] is None and self._observer.observe(key) is not None]
        message = failure.message
        if failure.cause == "missing_input" or only_here:
            message += f"\n{_MISSING_INPUT_HINT}"
        return JobFailedError(message, found, failure.cause)

    def _warn(self, code: str, message: str) -> None:
        with self._lock:
            self._warnings.setdefault(Finding(code, message), False)

    def _connect(self) -> _Connection:
        """Connect on the first call. If that failed, later calls fail in the same way without waiting."""
        with self._lock:
            if self._connection is None and self._connection_error is None:
                try:
                    self._connection = self._open_connection()
                except WeightsmithError as error:
                    self._connection_error = str(error)
            if self._connection is None:
                raise WeightsmithError(self._connection_error)
            return self._connection

    def _open_connection(self) -> _Connection:
        settings = self._project.settings.project
        need = "a cluster's inputs and results travel through the shared cache"
        if not self._location:
            raise WeightsmithError(
                f"{need}. Set project.cache.remote to a folder or URL that the workers see."
            )
        if not settings.cache.push:
            raise WeightsmithError(f"{need}, which is read-only. Set project.cache.push=true.")
        with self._explain_store_errors():
            store = open_shared_store(self._location, self._project.root)
            if isinstance(store, FolderStore):
                store.folder.mkdir(parents=True, exist_ok=True)
                self._location = str(store.folder.resolve())
        scheduler = Scheduler(settings.cluster.address or "", settings.cluster.wait, self._warn)
        return _Connection(store, Packer(self._project, store, self._location), scheduler)

    @contextlib.contextmanager
    def _explain_store_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            raise WeightsmithError(
                f"files can't travel to and from the cluster through {public_url(self._location)}: "
                f"{error.strerror or error}{where}"
            ) from None

    def _as_local(self, found: Facts) -> Facts:
        """A worker's facts as a local build would have recorded them."""
        anchor = Path(self._project.root.anchor)
        mirrored_anchor = f"{MIRROR}/"
        if anchor.drive:
            mirrored_anchor += f"{mirror_path_of(anchor)}/"
        local: Facts = {}
        for remote_key, value in found.items():
            key = remote_key.replace(f":{mirrored_anchor}", f":{anchor.as_posix()}", 1)
            local[key] = value
            name = name_of(key)
            is_relative = not os.path.isabs(name) and not name.startswith(f"{MIRROR}/")
            if kind_of(key).is_path and is_relative and self._observer.observe(key) is None:
                # The job downloaded or made this file itself. It counts only once this machine has it too.
                local[key] = None
        return dict(sorted(local.items()))

    def _mismatch(self, found: Facts, sent: set[Path]) -> str:
        """Describe something that the model's code read on the worker and that differs here, if any does."""
        for key, theirs in found.items():
            ours = self._observer.observe(key)
            if theirs == ours:
                continue
            kind = kind_of(key)
            name = name_of(key)
            if kind.is_path and self._observer.path(name) in sent:
                # It has been edited here since it was sent, which the builder will notice.
                continue
            if kind.listed_as == "environment":
                return f"the model's code reads ${name}, which is not the same there"
            if kind.listed_as == "libraries":
                return describe_mismatch(name, theirs, ours)
            if kind.is_path:
                return (
                    f"the model's code reads {display_name(name.partition(WITHOUT)[0])}, which is not the "
                    "same there. Give it a relative path, and name it in `deps` if it is hidden"
                )
            if theirs is None or ours is None:
                return _describe_missing_module(name, is_here=ours is not None)
        return ""


def _describe_missing_module(name: str, is_here: bool) -> str:
    """For a module that only this machine, or only the worker, can import."""
    ours = "it" if is_here else None
    if distributions := distributions_of(name):
        ours = library_version(distributions[0])
    theirs = None if is_here else "installed"
    return describe_mismatch(name, theirs, ours)


def _fetch_result(files: list[OutputFile], store: Store, staging: Path) -> str | None:
    """Download a job's files. If one does not arrive intact, empty `staging` and return its name."""
    if not all(stays_inside(file.path) and file.blake3.isalnum() for file in files):
        raise WeightsmithError("a worker returned a file outside the artifact's folder")

    def fetch(file: OutputFile) -> bool:
        target = staging / file.path
        try:
            is_intact = copy_and_verify(lambda: store.download(blob_name(file), target), file, target)
        except FileNotFoundError:
            return False
        if file.executable:
            make_executable(target)
        return is_intact

    for file, is_intact in zip(files, for_each_file(fetch, files), strict=True):
        if not is_intact:
            for path in list(staging.iterdir()):
                discard(path)
            return file.path
    return None

"""Running jobs on a Dask cluster, with the outcome of a local build."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from weightsmith.engine.cache.cache import blob_name
from weightsmith.engine.cluster.messages import SITE, Built, Corrupt, Failed, Unfit, site_path_of
from weightsmith.engine.cluster.missing_inputs import Wanted
from weightsmith.engine.cluster.packing import Packer
from weightsmith.engine.cluster.scheduler import Scheduler
from weightsmith.engine.cluster.versions import library_difference
from weightsmith.engine.entry import OutputFile
from weightsmith.engine.facts import WITHOUT, Facts, Observer, kind_of, name_of
from weightsmith.engine.places import shown
from weightsmith.engine.project.project import Project
from weightsmith.engine.run.execute import JobOutput, JobRequest
from weightsmith.engine.run.workers import JobFailedError
from weightsmith.errors import WeightsmithError
from weightsmith.storage.digests import digest_file
from weightsmith.storage.libraries import distributions_of, library_version
from weightsmith.storage.ownership import discard
from weightsmith.storage.paths import stays_inside
from weightsmith.storage.remote_store import open_shared_store
from weightsmith.storage.store import FolderStore, Store, make_executable
from weightsmith.storage.urls import public_url


class Cluster:
    """An executor. It connects when the first job needs it, so that a restore needs no scheduler."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._location = project.settings.project.cache.remote or ""
        self._parts: tuple[Store, Packer, Scheduler] | None = None
        self._failure: str | None = None
        self._observer = Observer(project.root, project.outputs)
        self._wanted: dict[str, Wanted] = {}
        # Each warning, and whether it has been shown.
        self._warnings: dict[str, bool] = {}
        self._lock = threading.Lock()

    def run(self, request: JobRequest, progress: Callable[[str], None]) -> JobOutput:
        progress("connecting to the cluster")
        store, packer, scheduler = self._connect()
        unfit: dict[str, str] = {}
        overwrite = False
        wanted = self._wanted.setdefault(request.worker_key, Wanted(self._observer))
        wanted.expect(request.expected)
        while True:
            extras = wanted.extras()
            with self._using_store():
                parcel, sent = packer.pack(request, extras, overwrite, progress)
            reply = scheduler.run(parcel, unfit, progress)
            if reply.log:
                with open(request.log, "a", encoding="utf-8") as log:
                    log.write(reply.log)
            result = reply.result
            if isinstance(result, Built | Failed):
                found = result.found if isinstance(result, Failed) else result.output.check_found
                wanted.add_missed(self._as_local(found))
                if wanted.extras() != extras:
                    continue
            if isinstance(result, Failed):
                raise JobFailedError(result.message + _hint(result.message), self._as_local(result.found))
            if isinstance(result, Unfit):
                unfit[reply.worker] = result.reason
                continue
            if isinstance(result, Built):
                build_found, found = map(self._as_local, (result.output.build_found, found))
                output = replace(result.output, build_found=build_found, check_found=found)
                if reason := self._difference(build_found | found, sent):
                    unfit[reply.worker] = reason
                    continue
                progress("fetching the result")
                with self._using_store():
                    corrupt = _receive(result.files, store, Path(request.staging))
                if corrupt is None:
                    return output
            else:
                assert isinstance(result, Corrupt)
                corrupt = result.site_path.rpartition("/")[2]
            if overwrite:
                raise WeightsmithError(
                    f"{corrupt} does not come out of {public_url(self._location)} as it went in. "
                    "The workers and this machine must see the same project.cache.remote."
                )
            self._warn(f"the shared cache held a corrupt copy of {corrupt}, which was sent again")
            overwrite = True

    def notes(self) -> list[str]:
        with self._lock:
            new = [text for text, is_shown in self._warnings.items() if not is_shown]
            self._warnings |= dict.fromkeys(new, True)
        return new

    def retire(self) -> None:
        if self._parts:
            self._parts[1].generation += 1

    def close(self) -> None:
        if self._parts:
            self._parts[2].close()

    def _warn(self, text: str) -> None:
        with self._lock:
            self._warnings.setdefault(text, False)

    def _connect(self) -> tuple[Store, Packer, Scheduler]:
        with self._lock:
            if self._parts is None and self._failure is None:
                try:
                    self._parts = self._open()
                except WeightsmithError as error:
                    self._failure = str(error)
            if self._parts is None:
                raise WeightsmithError(self._failure)
            return self._parts

    def _open(self) -> tuple[Store, Packer, Scheduler]:
        settings = self._project.settings.project
        need = "a cluster's inputs and results travel through the shared cache"
        if not self._location:
            raise WeightsmithError(
                f"{need}. Set project.cache.remote to a folder or URL that the workers see."
            )
        if not settings.cache.push:
            raise WeightsmithError(f"{need}, which is read-only. Set project.cache.push=true.")
        with self._using_store():
            store = open_shared_store(self._location, self._project.root)
            if isinstance(store, FolderStore):
                store.folder.mkdir(parents=True, exist_ok=True)
                self._location = str(store.folder.resolve())
        scheduler = Scheduler(settings.cluster.address or "", settings.cluster.wait, self._warn)
        return store, Packer(self._project, store, self._location), scheduler

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            raise WeightsmithError(
                f"files can't travel to and from the cluster through {public_url(self._location)}: "
                f"{error.strerror or error}{where}"
            ) from None

    def _as_local(self, found: Facts) -> Facts:
        """The facts as a local build has them."""
        anchor = Path(self._project.root.anchor)
        there = f"{SITE}/{site_path_of(anchor)}/" if anchor.drive else f"{SITE}/"
        local = {key.replace(f":{there}", f":{anchor.as_posix()}", 1): value for key, value in found.items()}
        for key in local:
            # The job downloaded or made this file itself. It starts to count once this machine has it too.
            is_placed = not os.path.isabs(name_of(key)) and not name_of(key).startswith(f"{SITE}/")
            if kind_of(key).is_path and is_placed and self._observer.observe(key) is None:
                local[key] = None
        return dict(sorted(local.items()))

    def _difference(self, found: Facts, sent: set[Path]) -> str:
        """What the model's code met on the worker that it would not meet here."""
        for key, theirs in found.items():
            kind, name, ours = kind_of(key), name_of(key), self._observer.observe(key)
            # The builder looks at the files that were sent: one that differs has been edited since.
            if theirs == ours or (kind.is_path and self._observer.path(name) in sent):
                continue
            if kind.listed_as == "environment":
                return f"the model's code reads ${name}, which is not the same there"
            if kind.listed_as == "libraries":
                return library_difference(name, theirs, ours)
            if kind.is_path:
                return (
                    f"the model's code reads {shown(name.partition(WITHOUT)[0])}, which is not the same "
                    "there. Give it a relative path, and name it in `deps` if it is hidden"
                )
            if None in (theirs, ours):
                versions = [library_version(each) for each in distributions_of(name)]
                return library_difference(name, theirs and "installed", next(iter(versions), ours and "it"))
        return ""


def _receive(files: list[OutputFile], store: Store, staging: Path) -> str | None:
    """Gives the name of a file that did not arrive intact, if there is one, and then leaves none."""
    if not all(stays_inside(file.path) and file.blake3.isalnum() for file in files):
        raise WeightsmithError("a worker returned a file outside the artifact's folder")
    for file in files:
        target = staging / file.path
        with contextlib.suppress(FileNotFoundError):
            store.download(blob_name(file), target)
        if not target.is_file() or digest_file(target) != file.blake3:
            for path in list(staging.iterdir()):
                discard(path)
            return file.path
        if file.executable:
            make_executable(target)
    return None


def _hint(message: str) -> str:
    if any(
        sign in message
        for sign in ("No such file", "FileNotFoundError", "No module named", "no module", "does not exist")
    ):
        return (
            "\nA cluster's worker is sent no package, no file at an absolute path, and no hidden or unseen "
            "file that `deps` doesn't name."
        )
    return ""

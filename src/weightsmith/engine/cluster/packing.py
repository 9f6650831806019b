"""Turning a request into a parcel: its files go to the shared store, each once, under its digest."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from weightsmith.engine.cache.cache import blob_name
from weightsmith.engine.cluster.code import bundle, code_files
from weightsmith.engine.cluster.messages import Parcel, Shipped, moved, site_path_of
from weightsmith.engine.cluster.missing_inputs import Extras
from weightsmith.engine.entry import OutputFile
from weightsmith.engine.project.project import Project
from weightsmith.engine.run.execute import JobRequest
from weightsmith.formats.registry import format_of
from weightsmith.schema.job import Job
from weightsmith.schema.source import is_url
from weightsmith.storage.digests import digest_bytes, digest_file, digest_json
from weightsmith.storage.paths import expand, files_under, portable_path
from weightsmith.storage.stamps import Stamp, settled_stamp
from weightsmith.storage.store import Store

# Apart from the results, so that they can be given a shorter life.
_INPUTS = "v1/inputs"


class Packer:
    def __init__(self, project: Project, store: Store, location: str) -> None:
        self._project, self._store, self._location = project, store, location
        self._command = os.urandom(8).hex()
        # Raised when an input has changed during a job, so that the workers load their models again.
        self.generation = 0
        self._digests: dict[tuple[Path, Stamp], str] = {}
        self._bundles: dict[str, Shipped] = {}
        self._sent: set[str] = set()
        self._locks: dict[object, threading.Lock] = {}

    def pack(
        self, request: JobRequest, extras: Extras, overwrite: bool, progress: Callable[[str], None]
    ) -> tuple[Parcel, set[Path]]:
        """Also gives the files that the worker gets."""
        plan, root = request.plan, Path(request.root)
        patterns = (*plan.build_files, *plan.check_files)
        absolute = filter(os.path.isabs, patterns)
        in_place = [root / file for each in absolute for file in expand(each, root, self._project.outputs)]
        implied = format_of(plan.job).implied_files(root)
        programs = [path for path in implied.values() if not path.is_relative_to(root)]
        paths = {self._absolute(path) for path in request.reads} - {*in_place, *programs}
        paths |= {path for local in request.locations.values() if (path := self._absolute(local)).is_file()}
        paths |= {Path(request.staging, name) for name in files_under(Path(request.staging))}
        progress("sending the inputs")
        modules = self._modules(request) if plan.needs_worker else []
        paths |= {path for path in extras.files.difference(modules) if path.is_file()}
        stand_ins = sorted(extras.stand_ins - paths - set(modules))
        empty = [
            OutputFile(site_path_of(path), 0, digest_bytes(b"")) for path in stand_ins if not path.is_dir()
        ]
        code = self._send_code(modules, overwrite) if modules else None
        portable = replace(
            request,
            plan=replace(plan, job=self._without_urls(plan.job, request)),
            locations={self._label(path, request): local for path, local in request.locations.items()},
            reads=[],
            expected=(),
            caches=extras.caches,
            log="",
        )
        parcel = Parcel(
            id=os.urandom(8).hex(),
            request=moved(portable, lambda path: site_path_of(self._absolute(path))),
            store=self._location,
            files=[self._send(path, overwrite) for path in sorted(paths)]
            + [Shipped(file, "") for file in empty],
            code=code,
            in_place={str(path): self._digest(path) for path in in_place},
            implied={name: self._digest(path) for name, path in implied.items()},
            site=digest_json([self._command, request.worker_key]),
            folders=[site_path_of(path) for path in stand_ins if path.is_dir()],
            extras=digest_json([sorted(map(str, extras.files)), list(map(str, stand_ins)), self.generation]),
            overwrite=overwrite,
        )
        return parcel, paths | set(modules)

    def _absolute(self, path: str) -> Path:
        return Path(os.path.abspath(self._project.root / path))

    def _label(self, path: str, request: JobRequest) -> str:
        """A URL may hold a secret, so the worker knows a download by its file."""
        if not is_url(path):
            return path
        return portable_path(Path(request.locations.get(path, "download")), self._project.root)

    def _without_urls(self, job: Job, request: JobRequest) -> Job:
        if isinstance(job.spec.source, str):
            return job
        source = job.spec.source.with_paths(lambda path: self._label(path, request))
        parent = self._without_urls(job.parent, request) if job.parent else None
        return replace(job, spec=replace(job.spec, source=source), parent=parent)

    def _modules(self, request: JobRequest) -> list[Path]:
        settings = self._project.settings
        outputs = [settings.project.artifacts_dir, settings.project.cache.dir, settings.release.dir]
        outputs += [] if is_url(self._location) else [self._location]
        return code_files(list(map(self._absolute, request.import_roots)), list(map(self._absolute, outputs)))

    def _send_code(self, modules: list[Path], overwrite: bool) -> Shipped:
        key = digest_json([(str(file), settled_stamp(file)) for file in modules])
        with self._locks.setdefault(key, threading.Lock()):
            if overwrite or key not in self._bundles:
                content = bundle(modules)
                file = OutputFile("the model's code", len(content), digest_bytes(content))
                if overwrite or self._store.size(_input_name(file)) != file.size:
                    self._store.write(_input_name(file), content)
                self._bundles[key] = Shipped(file, _input_name(file))
            return self._bundles[key]

    def _send(self, path: Path, overwrite: bool) -> Shipped:
        status = path.stat()
        file = OutputFile(
            site_path_of(path), status.st_size, self._digest(path), bool(status.st_mode & 0o100)
        )
        # An artifact is usually among the results already.
        name = blob_name(file) if path.is_relative_to(self._project.artifacts_dir) else _input_name(file)
        with self._locks.setdefault(name, threading.Lock()):
            if overwrite or (name not in self._sent and self._store.size(name) != file.size):
                self._store.upload(name, path)
            self._sent.add(name)
        return Shipped(file, name)

    def _digest(self, path: Path) -> str:
        with self._locks.setdefault(path, threading.Lock()):
            key = path, settled_stamp(path)
            if key not in self._digests:
                self._digests[key] = digest_file(path)
            return self._digests[key]


def _input_name(file: OutputFile) -> str:
    return f"{_INPUTS}/{file.blake3[:2]}/{file.blake3}"

"""Turning a request into a parcel: its files go to the shared store, each once, under its digest.

The model's code goes as one file. Only a run shows which modules are imported, so it holds them all.
"""

import importlib.machinery
import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from weightsmith.engine.cache import blob_name
from weightsmith.engine.cluster.messages import Parcel, ShippedFile, map_paths, mirror_path_of
from weightsmith.engine.cluster.missing_inputs import ExtraInputs
from weightsmith.engine.entry import OutputFile
from weightsmith.engine.project.project import Project
from weightsmith.engine.run.execute import JobRequest
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import format_of
from weightsmith.schema.job import Job
from weightsmith.schema.source import is_url
from weightsmith.storage.digests import digest_bytes, digest_file, digest_json
from weightsmith.storage.paths import expand, files_under, is_loop, portable_path
from weightsmith.storage.stamps import Stamp, stable_stamp
from weightsmith.storage.store import Store
from weightsmith.text import format_size

# Limits on the model's code.
MOST_FILES = 20_000
MOST_BYTES = 200_000_000
MOST_FOLDERS = 50_000

_MODULE_SUFFIXES = (".py", *importlib.machinery.EXTENSION_SUFFIXES)
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")
# A folder that holds one of these is a virtual environment.
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# Inputs are stored apart from the results, so that they can be given a shorter life.
_INPUTS = "v1/inputs"


class Packer:
    """Makes the parcels of one command, and remembers what it has hashed and uploaded for them."""

    def __init__(self, project: Project, store: Store, location: str) -> None:
        self._project = project
        self._store = store
        self._location = location
        self._command_id = os.urandom(8).hex()
        # Raised when an input has changed during a job, so that the workers load their models again.
        self.generation = 0
        self._digests: dict[tuple[Path, Stamp], str] = {}
        self._code_bundles: dict[str, ShippedFile] = {}
        self._uploaded: set[str] = set()
        self._locks: dict[object, threading.Lock] = {}

    def pack(
        self, request: JobRequest, extras: ExtraInputs, overwrite: bool, progress: Callable[[str], None]
    ) -> tuple[Parcel, set[Path]]:
        """Upload a job's inputs. Returns its parcel, and the paths of the files that the worker gets."""
        root = Path(request.root)
        # These two sorts of files are not sent. The worker must have identical ones.
        absolute_files = self._files_named_by_absolute_path(request)
        implied_files = format_of(request.plan.job).implied_files(root)
        programs = [path for path in implied_files.values() if not path.is_relative_to(root)]
        paths = self._declared_inputs(request, not_sent={*absolute_files, *programs})

        progress("sending the inputs")
        modules = self._modules(request)
        code = None
        if modules:
            code = self._upload_code(modules, overwrite)
        paths |= {path for path in extras.files.difference(modules) if path.is_file()}
        placeholders = sorted(extras.placeholders - paths - set(modules))
        files = [self._upload(path, overwrite) for path in sorted(paths)]
        files += [_empty_file(path) for path in placeholders if not path.is_dir()]

        extra_names = [sorted(map(str, extras.files)), list(map(str, placeholders))]
        parcel = Parcel(
            id=os.urandom(8).hex(),
            request=self._remote_request(request, extras),
            store=self._location,
            files=files,
            code=code,
            absolute_files={str(path): self._digest(path) for path in absolute_files},
            implied_files={name: self._digest(path) for name, path in implied_files.items()},
            sandbox_key=digest_json([self._command_id, request.worker_key]),
            folders=[mirror_path_of(path) for path in placeholders if path.is_dir()],
            extras_digest=digest_json([*extra_names, self.generation]),
            overwrite=overwrite,
        )
        return parcel, paths | set(modules)

    def _files_named_by_absolute_path(self, request: JobRequest) -> list[Path]:
        root = Path(request.root)
        files = []
        for pattern in (*request.plan.build_files, *request.plan.check_files):
            if os.path.isabs(pattern):
                files += [root / file for file in expand(pattern, root, self._project.outputs)]
        return files

    def _declared_inputs(self, request: JobRequest, not_sent: set[Path]) -> set[Path]:
        """The files that the job declares, its source's files, and those that are staged for a check."""
        paths = {self._absolute(path) for path in request.reads} - not_sent
        sources = [self._absolute(local) for local in request.locations.values()]
        paths.update(path for path in sources if path.is_file())
        paths.update(Path(request.staging, name) for name in files_under(request.staging))
        return paths

    def _remote_request(self, request: JobRequest, extras: ExtraInputs) -> JobRequest:
        """The request with mirror paths, and without URLs or what only this machine uses."""
        request = replace(
            request,
            plan=replace(request.plan, job=self._without_urls(request.plan.job, request)),
            locations={self._label(path, request): local for path, local in request.locations.items()},
            reads=[],
            expected=(),
            caches=extras.caches,
            log="",
        )
        return map_paths(request, lambda path: mirror_path_of(self._absolute(path)))

    def _absolute(self, path: str) -> Path:
        return Path(os.path.abspath(self._project.root / path))

    def _label(self, path: str, request: JobRequest) -> str:
        """What the worker calls a source. A URL may hold a secret, so a download goes by its local file."""
        if not is_url(path):
            return path
        return portable_path(Path(request.locations.get(path, "download")), self._project.root)

    def _without_urls(self, job: Job, request: JobRequest) -> Job:
        if isinstance(job.spec.source, str):
            return job
        source = job.spec.source.with_paths(lambda path: self._label(path, request))
        parent = job.parent
        if parent:
            parent = self._without_urls(parent, request)
        return replace(job, spec=replace(job.spec, source=source), parent=parent)

    def _modules(self, request: JobRequest) -> list[Path]:
        """The project's modules, unless the job runs none of the user's code."""
        if not request.plan.needs_worker:
            return []
        settings = self._project.settings
        outputs = [settings.project.artifacts_dir, settings.project.cache.dir, settings.release.dir]
        if not is_url(self._location):
            outputs.append(self._location)
        roots = [self._absolute(folder) for folder in request.import_roots]
        return code_files(roots, [self._absolute(folder) for folder in outputs])

    def _upload_code(self, modules: list[Path], overwrite: bool) -> ShippedFile:
        key = digest_json([(str(file), stable_stamp(file)) for file in modules])
        with self._lock_for(key):
            if overwrite or key not in self._code_bundles:
                content = pack_code(modules)
                file = OutputFile("the model's code", len(content), digest_bytes(content))
                name = _input_name(file)
                if overwrite or self._store.size(name) != file.size:
                    self._store.write(name, content)
                self._code_bundles[key] = ShippedFile(file, name)
            return self._code_bundles[key]

    def _upload(self, path: Path, overwrite: bool) -> ShippedFile:
        status = path.stat()
        is_executable = bool(status.st_mode & stat.S_IXUSR)
        file = OutputFile(mirror_path_of(path), status.st_size, self._digest(path), is_executable)
        name = _input_name(file)
        if path.is_relative_to(self._project.artifacts_dir):
            # An artifact is usually among the results already.
            name = blob_name(file)
        with self._lock_for(name):
            if overwrite or (name not in self._uploaded and self._store.size(name) != file.size):
                self._store.upload(name, path)
            self._uploaded.add(name)
        return ShippedFile(file, name)

    def _digest(self, path: Path) -> str:
        with self._lock_for(path):
            key = (path, stable_stamp(path))
            if key not in self._digests:
                self._digests[key] = digest_file(path)
            return self._digests[key]

    def _lock_for(self, item: object) -> threading.Lock:
        """A lock for each file, so that parallel jobs hash or upload it only once."""
        return self._locks.setdefault(item, threading.Lock())


def code_files(roots: Sequence[Path], outputs: Sequence[Path]) -> list[Path]:
    """The modules below `roots`, except in hidden folders, virtual environments and `outputs`."""
    files: dict[Path, None] = {}
    size = 0
    for root in roots:
        for file in _modules_below(root, outputs):
            if file in files:
                continue
            files[file] = None
            size += file.stat().st_size
            if len(files) > MOST_FILES or size > MOST_BYTES:
                raise _too_much_code(f"{MOST_FILES:,} modules or {format_size(MOST_BYTES)} of code")
    return list(files)


def pack_code(files: Sequence[Path]) -> bytes:
    """Many modules as the content of one file."""
    return msgspec.msgpack.encode([(mirror_path_of(file), file.read_bytes()) for file in files])


def unpack_code(content: bytes) -> dict[str, bytes]:
    """The content of each module that `pack_code` was given, by its mirror path."""
    return dict(msgspec.msgpack.decode(content, type=list[tuple[str, bytes]]))


def _modules_below(root: Path, outputs: Sequence[Path]) -> Iterator[Path]:
    for count, (parent, folders, names) in enumerate(os.walk(root, followlinks=True)):
        if count > MOST_FOLDERS:
            raise _too_much_code(f"{MOST_FOLDERS:,} folders")
        here = Path(parent)
        is_environment = any(marker in names or marker in folders for marker in _ENVIRONMENT_MARKERS)
        if here != root and (is_environment or here in outputs):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if _may_hold_code(here / name))
        for name in sorted(names):
            if name.endswith(_MODULE_SUFFIXES) and not name.startswith(".") and (here / name).is_file():
                yield here / name


def _may_hold_code(folder: Path) -> bool:
    return not (folder.name.startswith(".") or folder.name in _SKIPPED_FOLDERS or is_loop(folder))


def _too_much_code(limit: str) -> WeightsmithError:
    return WeightsmithError(
        f"project.code holds more than {limit}, which is too much to send to the cluster. "
        "Set it to the folders that hold the model's code."
    )


def _empty_file(path: Path) -> ShippedFile:
    """A placeholder, which the worker makes without asking the store."""
    return ShippedFile(OutputFile(mirror_path_of(path), 0, digest_bytes(b"")), name="")


def _input_name(file: OutputFile) -> str:
    return f"{_INPUTS}/{file.blake3[:2]}/{file.blake3}"

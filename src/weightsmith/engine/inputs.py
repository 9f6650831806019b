"""One job's inputs as this process has opened them: its source, its kind's files, its parent and members.

The job's facts are collected from them. So is what runs the job: a `JobContext` in this process, or a
`JobRequest` for a worker.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.engine.activity import Activity
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.records import Record
from weightsmith.engine.run.execute import KIND_FILE, JobRequest, ParentFile
from weightsmith.engine.sources.kind_files import KindFiles, find_kind_files
from weightsmith.engine.sources.opening import OpenSource, Sources
from weightsmith.engine.sources.source_model import RecipeModel
from weightsmith.formats.materials import JobContext, Member, Parent
from weightsmith.models.kinds import registry as kinds
from weightsmith.models.kinds.base import KindSource, ModelKind
from weightsmith.pipeline.artifact import Artifact
from weightsmith.schema.model import MODEL_KEYS
from weightsmith.schema.source import Source, parts_of
from weightsmith.storage.digests import digest_json
from weightsmith.storage.paths import expand
from weightsmith.storage.stamps import Stamp, stamp
from weightsmith.tracking.facts import Facts
from weightsmith.transforms.source import LoadedSource


@dataclass(frozen=True)
class ProjectFolders:
    """The folders of a project that its jobs must know."""

    root: Path
    # The folders for artifacts, the cache and releases, in that order. Globs don't lead into them.
    outputs: tuple[str, ...] = ()
    # Where the user's modules are imported from.
    import_roots: tuple[str, ...] = ()


@dataclass(frozen=True)
class NeededArtifacts:
    """The published artifacts that a job is made from."""

    parent: Parent | None = None
    parent_record: Record | None = None
    members: Mapping[str, Member] = field(default_factory=dict)
    # The stamps of their files and manifests.
    stamps: Mapping[str, Stamp] = field(default_factory=dict)


@dataclass
class InputStamps:
    """What shows, without reading a file, whether a job's inputs have changed.

    Paths are relative to the project if they are inside it. Each was stamped before it was read.
    """

    # The files that the recipe names, and what each of its globs matched.
    files: dict[str, Stamp] = field(default_factory=dict)
    globs: dict[str, list[str]] = field(default_factory=dict)
    # Other paths that matter, such as imported modules. A change there only means that content must tell.
    other_paths: dict[str, Stamp] = field(default_factory=dict)
    # Environment variables and the like. They can change which files are inputs.
    ambient: Facts = field(default_factory=dict)
    # False if an input can't be stamped, so that a snapshot would prove nothing.
    is_complete: bool = True

    @property
    def all_paths(self) -> dict[str, Stamp]:
        """The stamps of the named files and of the other paths together."""
        return self.other_paths | self.files

    def merged(self, later: InputStamps) -> InputStamps:
        """Both sets in one. For a path that is in both, the earlier stamp counts."""
        return InputStamps(
            files=later.files | self.files,
            globs=later.globs | self.globs,
            other_paths=later.other_paths | self.other_paths,
            ambient=later.ambient | self.ambient,
            is_complete=self.is_complete and later.is_complete,
        )

    def changed(self, folders: ProjectFolders) -> list[str]:
        """The named files and globs that have changed since they were stamped."""
        root = folders.root
        files = [path for path, before in self.files.items() if stamp(root / path) != before]
        globs = [glob for glob, before in self.globs.items() if expand(glob, root, folders.outputs) != before]
        return files + globs


class JobInputs:
    """Opens a job's source and its kind's files on first use, and remembers their stamps."""

    def __init__(
        self,
        plan: Plan,
        folders: ProjectFolders,
        sources: Sources,
        needed: NeededArtifacts,
        threads: int,
        activity: Activity,
        device: str = "cpu",
    ) -> None:
        self.plan = plan
        self.device = device if plan.compares else "cpu"
        self.folders = folders
        self.needed = needed
        self.threads = threads
        self._sources = sources
        self._activity = activity
        self._source: OpenSource | None = None
        self._loaded: LoadedSource | None = None
        self._kind_files: KindFiles | None = None
        self._kind: ModelKind[Any] | None = None

    def source(self) -> OpenSource:
        """The recipe's checkpoint. The first call downloads it if necessary."""
        if self._source is None:
            spec = self.plan.job.spec.source
            assert isinstance(spec, Source)
            self._source = self._sources.open(spec, self._activity)
        return self._source

    def loaded(self) -> LoadedSource:
        """The source's weights."""
        if self._loaded is None:
            source, folders = self.source(), self.folders
            spec = self.plan.with_source(source.spec).job.spec
            model = RecipeModel(spec, folders.root, source.locations, self.kind_files, folders.import_roots)
            self._loaded = source.load(model)
        return self._loaded

    def kind_files(self) -> dict[str, Path]:
        """The files that the kind reads, by their names in the model's folder."""
        if self._kind_files is None:
            self._kind_files = find_kind_files(
                self.plan.job.spec, self.source(), self.folders.root, self._sources.downloads, self._activity
            )
        return self._kind_files.files

    def kind(self) -> ModelKind[Any]:
        """The recipe's kind, with its files."""
        if self._kind is None:
            source = KindSource(self.folders.root, self.kind_files(), self.loaded)
            self._kind = kinds.kind_of(self.plan.job.spec, source)
        return self._kind

    @cached_property
    def artifact(self) -> Artifact:
        """The job's format and materials on these inputs, to ask what the job would read."""
        return Artifact(self.plan.job, self.context())

    def open_all(self) -> InputStamps:
        """Open the source and the kind's files, whether or not the job reads them, and return the stamps."""
        spec = self.plan.job.spec
        if spec.source != "model":
            self.source()
        if spec.has_model_files:
            self.kind_files()
        return self.stamps()

    def ask_servers(self) -> None:
        """Download again what has changed on its server."""
        plan = self.plan
        self.source()
        if plan.reads_model_files:
            self.kind_files()

    def stamps(self) -> InputStamps:
        """The stamps of what has been opened so far."""
        stamps = InputStamps(files=dict(self.needed.stamps))
        if self._source:
            stamps.files |= self._source.stamps
            stamps.globs |= self._source.globs
        if self._kind_files:
            stamps.files |= self._kind_files.stamps
            stamps.globs |= self._kind_files.globs
        return stamps

    def source_stamps(self) -> Mapping[str, Stamp]:
        """The stamps of the checkpoint's files, if it has been opened."""
        if self._source is None:
            return {}
        return self._source.stamps

    def is_remote(self) -> bool:
        """Whether something that has been opened could change on a server."""
        return any(map(self._sources.downloads.may_change, self._locations().values()))

    def source_size(self) -> int | None:
        """The checkpoint's size in bytes, if that can be told without opening it."""
        if self._source:
            return self._source.size
        paths = [self.folders.root / part.path for part in parts_of(self.plan.job.spec.source)]
        if paths and paths[0].is_file():
            return paths[0].stat().st_size
        return None

    def show(self, stage: str) -> None:
        """Show a stage of the job in the terminal."""
        self._activity.set(stage)

    def context(self, progress: Callable[[str], None] = lambda stage: None) -> JobContext:
        """Where the job finds its inputs if it runs in this process."""
        return JobContext(
            root=self.folders.root,
            open_source=self.loaded,
            locate_source=lambda: self.source().main,
            open_kind=self.kind,
            parent=self.needed.parent,
            members=self.needed.members,
            threads=self.threads,
            progress=progress,
        )

    def request(
        self,
        stamps: InputStamps,
        staging: Path,
        log: Path,
        details: dict[str, Any] | None = None,
        expected: Iterable[str] = (),
    ) -> JobRequest:
        """The job for a worker, which can read what has been opened here. `JobRequest` explains the fields.

        `stamps` come from collecting the job's facts, or from `open_all`.
        """
        root = self.folders.root
        plan = self.plan
        if self._source:
            plan = plan.with_source(self._source.spec)
        parent = None
        if needed := self.needed.parent:
            parent = ParentFile(
                str(needed.path), needed.details, tuple(needed.warnings), tuple(needed.accepted_failures)
            )
        return JobRequest(
            plan=plan,
            root=str(root),
            import_roots=self.folders.import_roots,
            staging=str(staging),
            log=str(log),
            threads=self.threads,
            locations={name: str(path) for name, path in self._locations().items()},
            reads=[path for path, stamp in stamps.all_paths.items() if stamp and not (root / path).is_dir()],
            parent=parent,
            details=details,
            outputs=self.folders.outputs,
            expected=tuple(expected),
            # Fixed unless it is given, so that model code that loops over a set gives the same bytes.
            hash_seed=os.environ.get("PYTHONHASHSEED") or "0",
            worker_key=self._worker_key(stamps),
            parameters=self._parameters(),
            device=self.device,
        )

    def _locations(self) -> dict[str, Path]:
        """The local file or folder for each path or URL of the source, and for each file of the kind."""
        locations: dict[str, Path] = {}
        if self._source:
            locations |= self._source.locations
        if self._kind_files:
            locations |= {KIND_FILE + name: file for name, file in self._kind_files.files.items()}
        return locations

    def _worker_key(self, stamps: InputStamps) -> str:
        """A digest of all that a worker keeps loaded between jobs."""
        spec = self.plan.job.spec
        loaded = {"model": msgspec.to_builtins([getattr(spec, key) for key in ("source", *MODEL_KEYS)])}
        loaded["deps"] = [
            stamps.files.get(file)
            for pattern in spec.deps or ()
            for file in stamps.globs.get(pattern, [pattern])
        ]
        if self._source:
            loaded["source"] = self._source.stamps
        if spec.has_model_files:
            # A worker's kind remembers one recipe and its files, so a change to either needs a new worker.
            files = self._kind_files.files if self._kind_files else {}
            loaded["kind"] = [msgspec.to_builtins(spec), {name: stamp(file) for name, file in files.items()}]
        return digest_json(loaded)

    def _parameters(self) -> int | None:
        if not (self.plan.uses_model or self.plan.compares):
            return None
        return self.loaded().weights.parameters if self._source else 0

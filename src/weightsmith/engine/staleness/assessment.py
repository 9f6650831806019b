"""Comparing one artifact with what it should be, by content: what must be done, and why."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from weightsmith.checks.warnings import warnings_in
from weightsmith.engine.activity import Activity
from weightsmith.engine.cache.cache import Cache
from weightsmith.engine.entry import Entry, OutputFile
from weightsmith.engine.facts import CONTENT_FACTS
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.publish.folder import ArtifactsFolder
from weightsmith.engine.publish.manifest import manifest_bytes
from weightsmith.engine.records import Record, Records
from weightsmith.engine.sources.downloads import Downloads, Network
from weightsmith.engine.sources.opening import Sources
from weightsmith.engine.staleness.dependencies import Dependencies
from weightsmith.engine.staleness.reasons import differences, tensor_changes
from weightsmith.engine.staleness.renaming import CHECKPOINT_NAME, with_checkpoint_name, with_file_name
from weightsmith.errors import WeightsmithError
from weightsmith.formats.materials import Member, Parent
from weightsmith.schema.job import Job
from weightsmith.storage.paths import portable_path
from weightsmith.storage.stamps import Stamp


class BuildContext:
    """What all the jobs of one command share."""

    def __init__(
        self, project: Project, threads: int, afresh: bool = False, network: Network = "download"
    ) -> None:
        self.project = project
        self.threads = threads
        # Ignore records and caches.
        self.afresh = afresh
        self.records = Records(project)
        self.folder = ArtifactsFolder(project.artifacts_dir)
        self.cache = Cache(project, overwrite=afresh)
        downloads = Downloads(project.root, "refresh" if afresh else network)
        self.sources = Sources(project.root, downloads, project.outputs)
        # Runs the tasks that make the paths which a task reads. Says whether any is new to that task.
        self.make_first: Callable[[str, Iterable[str]], bool] = lambda task, paths: False


class Assessment:
    """It changes nothing, so `weightsmith status` and the build give the same answer."""

    def __init__(self, context: BuildContext, plan: Plan, activity: Activity) -> None:
        self._context, self._plan, self._warn = context, plan, activity.warnings.append
        project, job = context.project, plan.job
        self.folder = project.artifacts_dir / job.recipe
        self.record = context.records.load(job.recipe, job.name)
        self._damage: dict[object, dict[str, str]] = {}
        needed = {other.name: self._record_of(other) for other in job.needs}
        self._parent = needed[job.parent.name] if job.parent else None
        parent = None
        if job.parent and self._parent:
            parent = Parent(self.folder / job.parent.file, self._parent.entry.details), self._parent.entry
        self.dependencies = Dependencies(plan, project, context.sources, parent, context.threads, activity)
        if self.record:
            self.dependencies.expected = tuple(self.record.entry.found)
        for other in job.needs:
            entry = needed[other.name].entry
            for path in context.folder.stamps(other, entry.files):
                self.dependencies.watch(path)
            if damage := context.folder.damage(other, entry.files, self._trusted(other.name)):
                raise WeightsmithError(
                    f"it is made from {other.task}, whose {next(iter(damage))} has changed"
                )
            if other in job.members:
                files = {self.folder / file.path: file.blake3 for file in entry.files}
                member = Member(self.folder / other.file, files, warnings_in(entry.checks))
                self.dependencies.materials.members[other.name] = member

    def reusable(self) -> Iterator[tuple[Entry, bool]]:
        """Earlier results with the right bytes, the best first, each with whether its checks still hold."""
        dependencies, cache = self.dependencies, self._context.cache
        if self._context.records.is_forgotten(self._plan):
            return
        own = [self._under_present_names(self.record.entry)] if self.record else []
        own = [
            e
            for e in own
            if {k: v for k, v in e.build.items() if k not in CONTENT_FACTS} == dependencies.declared
        ]
        if not own and not cache.may_have(dependencies.declared, self._warn):
            return
        unchecked = []
        for entry in itertools.chain(own, cache.entries(dependencies.build, self._warn)):
            if (
                entry.build == dependencies.build
                and dependencies.observe(entry.build_found) == entry.build_found
            ):
                if (
                    entry.check == dependencies.check
                    and dependencies.observe(entry.check_found) == entry.check_found
                ):
                    yield entry, True
                else:
                    unchecked.append(entry)
        yield from ((entry, False) for entry in unchecked)

    def damage(self, entry: Entry) -> dict[str, str]:
        """How the published files differ from the entry's."""
        folder, job = self._context.folder, self._plan.job
        # Files are read again only if they change while the job runs.
        key = (*entry.files, *folder.stamps(job, entry.files).values())
        if key not in self._damage:
            is_recorded = self.record is not None and entry.files == self.record.entry.files
            self._damage[key] = folder.damage(
                job, entry.files, self._trusted(job.name) if is_recorded else {}
            )
        return self._damage[key]

    def published_copy(self, entry: Entry, file: OutputFile) -> Path | None:
        """Where the artifacts folder should hold this content: under its name, or under its last one."""
        if file.path not in self.damage(entry):
            return self.folder / file.path
        if self.record and self.record.entry.files != entry.files:
            for old in self.record.entry.files:
                if old.blake3 == file.blake3 and old.path not in self.damage(self.record.entry):
                    return self.folder / old.path
        return None

    def tensors(self, entry: Entry) -> str | None:
        return entry.tensors or (self._parent.tensors if self._parent else None)

    def manifest(self, entry: Entry) -> bytes:
        return manifest_bytes(self._plan.job, entry, self.tensors(entry), self._context.project.root)

    def reasons(self) -> list[str]:
        """Why the published artifact is not the right one. Ask before publishing."""
        job, dependencies = self._plan.job, self.dependencies
        if self._context.records.is_forgotten(self._plan):
            return ["doit was told to forget it"]
        if self.record is None:
            return ["no record of its last build" if (self.folder / job.file).exists() else "first build"]
        entry = self.record.entry
        found = entry.found
        before, after = (
            entry.build | entry.check | found,
            dependencies.build | dependencies.check | dependencies.observe(found),
        )
        tensors = tensor_changes(self.record.tensor_digests, dependencies.tensor_digests)
        reasons = differences(before, after, job.parent.task if job.parent else "", tensors)
        reasons += [f"{self._shown(name)} {problem}" for name, problem in self.damage(entry).items()]
        if not reasons and not self._context.folder.has_manifest(job, self.manifest(entry)):
            there = (self.folder / self._plan.manifest_file).exists()
            reasons.append(
                f"{self._shown(self._plan.manifest_file)} is {'out of date' if there else 'missing'}"
            )
        return list(dict.fromkeys(reasons))

    def _under_present_names(self, entry: Entry) -> Entry:
        dependencies, job, root = self.dependencies, self._plan.job, self._context.project.root
        if dependencies.format.is_renamable:
            entry = with_file_name(entry, job.file)
        if CHECKPOINT_NAME in dependencies.declared:
            snapshot = self._context.records.snapshot(job.recipe, job.name)
            checkpoint = portable_path(dependencies.source().main, root)
            entry = with_checkpoint_name(entry, checkpoint, snapshot.stamps if snapshot else ())
        return entry

    def _record_of(self, other: Job) -> Record:
        if (record := self._context.records.load(other.recipe, other.name)) is None:
            raise WeightsmithError(f"it is made from {other.task}, which has not been built")
        return record

    def _trusted(self, name: str) -> dict[Path, Stamp]:
        snapshot = self._context.records.snapshot(self._plan.job.recipe, name)
        root = self._context.project.root
        return {root / path: found for path, found in snapshot.stamps.items()} if snapshot else {}

    def _shown(self, name: str) -> str:
        return portable_path(self.folder / name, self._context.project.root)

"""Comparing one artifact with what it should be, by content: what can be reused, and why it is stale."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from weightsmith.engine.activity import Activity
from weightsmith.engine.entry import Entry, OutputFile
from weightsmith.engine.inputs import JobInputs
from weightsmith.engine.publish.folder import EDITED
from weightsmith.engine.publish.manifest import manifest_bytes
from weightsmith.engine.staleness.components import component_keys, digests_of
from weightsmith.engine.staleness.context import BuildContext
from weightsmith.engine.staleness.dependencies import Dependencies
from weightsmith.engine.staleness.reasons import changed_components, differences, tensor_changes
from weightsmith.engine.staleness.renaming import CHECKPOINT_NAME, with_checkpoint_name, with_file_name
from weightsmith.engine.staleness.tracked import TrackedFacts
from weightsmith.formats.parts import Part
from weightsmith.storage.paths import portable_path
from weightsmith.tracking.facts import CONTENT_FACTS


class Reusable(NamedTuple):
    """An earlier result that has the bytes which a build would give."""

    entry: Entry
    # False if something that only its checks use has changed, so that they must run again.
    is_checked: bool


class Assessment:
    """Answers questions about one artifact. It changes nothing, so `status` and the build always agree."""

    def __init__(
        self, context: BuildContext, inputs: JobInputs, activity: Activity, is_just_built: bool = False
    ) -> None:
        """For `is_just_built`, see TrackedFacts."""
        self._context = context
        self._inputs = inputs
        self._plan = inputs.plan
        self._job = inputs.plan.job
        self._folder = context.recipe_folder(self._job)
        self._warn = activity.warn
        self._damage: dict[object, dict[str, str]] = {}
        # What the artifact was last published from.
        self.record = context.records.load(self._job.recipe, self._job.name)
        self.dependencies = Dependencies(inputs)
        self.tracked = TrackedFacts(inputs, is_just_built)

    def reusable(self) -> Iterator[Reusable]:
        """Earlier results from the record and the cache, those whose checks still hold first."""
        if self._context.records.is_forgotten(self._plan):
            return
        cache = self._context.cache
        declared = self.dependencies.build_facts_without_tensors()
        recorded = self._recorded_entries()
        if not recorded and not cache.may_have(declared, self._warn):
            # Nothing can match, so the tensors are not read here. The build hashes them as it writes them.
            return

        build = self.dependencies.build_facts()
        unchecked = []
        for entry in itertools.chain(recorded, cache.entries(build, self._warn)):
            if entry.build != build or not self.tracked.still_hold(entry.build_found):
                continue
            if entry.check == self.dependencies.check_facts() and self.tracked.still_hold(entry.check_found):
                yield Reusable(entry, is_checked=True)
            else:
                unchecked.append(Reusable(entry, is_checked=False))
        yield from unchecked

    def keepable_parts(self) -> dict[str, Part]:
        """The published parts that are intact, and whose component's facts haven't changed."""
        if self.record is None or self._context.records.is_forgotten(self._plan):
            return {}
        entry = self.record.entry
        if not entry.parts or not self.tracked.still_hold(entry.build_found):
            return {}
        keys = self.component_keys()
        keepable = {}
        for name, part in entry.parts.items():
            files = digests_of(entry, self._job.file, {name: part})
            is_intact = all(files.values()) and self.damage(entry).keys().isdisjoint(files)
            if keys.get(part.component) == part.key and is_intact:
                keepable[name] = part
        return keepable

    def component_keys(self) -> dict[str, str]:
        """A digest of each component's own facts. Empty for a model without components."""
        return component_keys(self._inputs, self.dependencies.build_facts_without_tensors())

    def damage(self, entry: Entry) -> dict[str, str]:
        """How each published file differs from the entry's, by name. Empty if they are all in place."""
        folder = self._context.folder
        # Files are read again only if they change while the job runs.
        key = (*entry.files, *folder.stamps(self._job, entry.files).values())
        if key not in self._damage:
            trusted = {}
            if self.record and entry.files == self.record.entry.files:
                trusted = self._context.records.trusted_stamps(self._job)
            self._damage[key] = folder.damage(self._job, entry.files, trusted)
        return self._damage[key]

    def edited(self, entry: Entry) -> list[Path]:
        """The published files that have other content than the entry's."""
        return [self._folder / name for name, problem in self.damage(entry).items() if problem == EDITED]

    def published_copy(self, entry: Entry, file: OutputFile) -> Path | None:
        """Where the artifacts folder holds this file's content: under its name, or under its last one."""
        if file.path not in self.damage(entry):
            return self._folder / file.path
        if self.record and self.record.entry.files != entry.files:
            for old in self.record.entry.files:
                if old.blake3 == file.blake3 and old.path not in self.damage(self.record.entry):
                    return self._folder / old.path
        return None

    def tensors_digest(self, entry: Entry) -> str | None:
        """The digest of the entry's tensors, or else of those of the artifact that it is made from."""
        parent = self._inputs.needed.parent_record
        if entry.tensors or parent is None:
            return entry.tensors
        return parent.tensors

    def manifest(self, entry: Entry) -> bytes:
        """The manifest that belongs beside the entry's files."""
        return manifest_bytes(self._job, entry, self.tensors_digest(entry), self._context.project.root)

    def reasons(self) -> list[str]:
        """Why the published artifact is not the right one. Ask before publishing."""
        job = self._job
        if self._context.records.is_forgotten(self._plan):
            return ["doit was told to forget it"]
        if self.record is None:
            if (self._folder / job.file).exists():
                return ["no record of its last build"]
            return ["first build"]

        entry = self.record.entry
        before = entry.build | entry.check | entry.found
        after = self.dependencies.build_facts() | self.dependencies.check_facts()
        after |= self.tracked.observe(entry.found)
        tensors = tensor_changes(self.record.tensor_digests, self.dependencies.tensor_digests())
        if entry.parts:
            tensors += changed_components(self.record.tensor_digests, self.dependencies.tensor_digests())
        parent = job.parent.task if job.parent else ""
        reasons = differences(before, after, parent, tensors)
        reasons += [f"{self._shown(name)} {problem}" for name, problem in self.damage(entry).items()]
        if reasons:
            return list(dict.fromkeys(reasons))

        if self._context.folder.has_manifest(job, self.manifest(entry)):
            return []
        manifest = self._plan.manifest_file
        problem = "is out of date" if (self._folder / manifest).exists() else "is missing"
        return [f"{self._shown(manifest)} {problem}"]

    def _recorded_entries(self) -> list[Entry]:
        """The record's entry under the present file names, unless its facts rule it out without hashing."""
        if self.record is None:
            return []
        job = self._job
        declared = self.dependencies.build_facts_without_tensors()
        entry = self.record.entry
        if self._inputs.artifact.format.is_renamable:
            entry = with_file_name(entry, job.file)
        if CHECKPOINT_NAME in declared:
            snapshot = self._context.records.snapshot(job.recipe, job.name)
            last_inputs = snapshot.stamps if snapshot else {}
            checkpoint = portable_path(self._inputs.source().main, self._context.project.root)
            entry = with_checkpoint_name(entry, checkpoint, last_inputs)
        if {key: value for key, value in entry.build.items() if key not in CONTENT_FACTS} != declared:
            return []
        return [entry]

    def _shown(self, name: str) -> str:
        return portable_path(self._folder / name, self._context.project.root)

"""What each artifact was built from. Our records decide what is stale; doit's database does not."""

import os
from pathlib import Path

import msgspec

from weightsmith.engine.entry import Entry
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.schema.job import Job
from weightsmith.storage.digests import digest_json
from weightsmith.storage.paths import expand
from weightsmith.storage.stamps import Stamp, stamp
from weightsmith.tracking.facts import Facts, Observer


class Snapshot(msgspec.Struct, frozen=True):
    """Enough to see, without reading any file, that nothing has changed since a build."""

    # `Records.key` of the plan that was built.
    key: str
    # The stamps of the inputs and outputs, by path relative to the project.
    stamps: dict[str, Stamp]
    globs: dict[str, list[str]]
    # Environment variables and libraries that the model's code uses.
    ambient: Facts
    # Where the project was, if an input lies outside it: from another place, `../a` is another file.
    root: str | None
    # The digest of the artifact's files.
    digest: str
    warnings: int = 0
    # The stamp of the record's file. Artifacts that are made from this one need that record intact.
    record: Stamp = None
    # The paths that the job was seen to use. Another task may make them.
    found: list[str] = []
    # Whether an input can change on a server, which no stamp shows.
    is_remote: bool = False


class Record(msgspec.Struct, frozen=True):
    """The result that an artifact was last published from."""

    entry: Entry
    # The entry's digest of tensors, or else that of the artifact it is made from.
    tensors: str | None
    # Each tensor's digest, cut short: only to say how many changed.
    tensor_digests: dict[str, str]


class Failure(msgspec.Struct, frozen=True):
    """An artifact's last failure, and what it came about under. See staleness/failures.py."""

    # Digests of the plan with the settings, and of the facts that the recipe declares.
    key: str
    declared: str
    found: Facts
    # The message, without secrets.
    reason: str
    # The paths that the job was seen to use. Another task may make them.
    paths: list[str]


def files_digest(entry: Entry) -> str:
    """One digest of the names and contents of a result's files."""
    return digest_json([(file.path, file.blake3) for file in entry.files])


class Records:
    """The records and snapshots of a project's artifacts. Each `artifacts_dir` has its own."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._state = project.state
        # How many warnings each artifact has that was found fresh, by task.
        self.warnings: dict[str, int] = {}
        self._observe = Observer(project.root, project.outputs).observe
        self._root = f"{project.root}{os.sep}"
        self._folder = f"records/{digest_json(project.settings.project.artifacts_dir)[:12]}"
        self._import_roots = " ".join(project.settings.project.code)
        self._device = project.settings.project.device

    def key(self, plan: Plan) -> str:
        """Changes with anything that decides the artifact, other than files and the environment."""
        import_roots = self._import_roots if plan.needs_worker else ""
        device = self._device if plan.compares else ""
        return f"{plan.digest} {import_roots} {device}"

    def is_fresh(self, plan: Plan) -> bool:
        """True proves that nothing on this machine has changed. False only means that content must tell."""
        return self.fresh_snapshot(plan) is not None

    def fresh_snapshot(self, plan: Plan) -> Snapshot | None:
        """The artifact's snapshot, if it proves that nothing on this machine has changed."""
        snapshot = self.snapshot(plan.job.recipe, plan.job.name)
        if snapshot is None or not self._applies_to(snapshot, plan) or not self._is_unchanged(snapshot):
            return None
        self.warnings[plan.task] = snapshot.warnings
        return snapshot

    def snapshot(self, recipe: str, name: str) -> Snapshot | None:
        """An artifact's last snapshot, whether or not it still holds."""
        return self._state.load(self._file(recipe, name, "snapshot"), Snapshot)

    def trusted_stamps(self, job: Job) -> dict[Path, Stamp]:
        """The stamps in the job's snapshot, by absolute path. A file that has kept its own is intact."""
        snapshot = self.snapshot(job.recipe, job.name)
        if snapshot is None:
            return {}
        return {self._project.root / path: stamp for path, stamp in snapshot.stamps.items()}

    def load(self, recipe: str, name: str) -> Record | None:
        """An artifact's record, or None if it is missing or damaged."""
        return self._state.load(self._file(recipe, name, "record"), Record)

    def save(self, plan: Plan, record: Record, snapshot: Snapshot) -> None:
        """Store what an artifact has just been published from."""
        recipe, name = plan.job.recipe, plan.job.name
        self.remove(recipe, name)
        self._state.save(self._file(recipe, name, "record"), record)
        snapshot = msgspec.structs.replace(snapshot, record=self._record_stamp(plan))
        self._state.save(self._file(recipe, name, "snapshot"), snapshot)
        self._state.remove(self._file(recipe, name, "forgotten"))

    def remove(self, recipe: str, name: str) -> None:
        """Remove an artifact's snapshot, record and failure."""
        self._state.remove(self._file(recipe, name, "failure"))
        self._state.remove(self._file(recipe, name, "snapshot"))
        self._state.remove(self._file(recipe, name, "record"))

    def failure(self, plan: Plan) -> Failure | None:
        """The artifact's last failure, whether or not it still stands."""
        return self._state.load(self._file(plan.job.recipe, plan.job.name, "failure"), Failure)

    def save_failure(self, plan: Plan, failure: Failure) -> None:
        """Keep a failure, until the artifact is tried again, cleaned or forgotten."""
        self._state.save(self._file(plan.job.recipe, plan.job.name, "failure"), failure)

    def drop_failure(self, plan: Plan) -> None:
        """Make `doit report` try the artifact again."""
        self._state.remove(self._file(plan.job.recipe, plan.job.name, "failure"))

    def drop_snapshot(self, plan: Plan) -> None:
        """Make the next build compare the artifact by content."""
        self._state.remove(self._file(plan.job.recipe, plan.job.name, "snapshot"))

    def mark_forgotten(self, plan: Plan) -> None:
        """Have the artifact built afresh once. The record stays, as it says which files are ours."""
        self._state.save(self._file(plan.job.recipe, plan.job.name, "forgotten"), True)
        self.drop_snapshot(plan)
        self.drop_failure(plan)

    def is_forgotten(self, plan: Plan) -> bool:
        """Whether `doit forget` has named the artifact since its last build."""
        return bool(self._state.load(self._file(plan.job.recipe, plan.job.name, "forgotten"), bool))

    def _applies_to(self, snapshot: Snapshot, plan: Plan) -> bool:
        """Whether the snapshot was taken for this plan, this place of the project and the present record."""
        if snapshot.warnings and self._project.settings.project.strict:
            return False
        return (
            snapshot.key == self.key(plan)
            and snapshot.root in (None, str(self._project.root))
            and snapshot.record == self._record_stamp(plan)
        )

    def _is_unchanged(self, snapshot: Snapshot) -> bool:
        root, outputs = self._project.root, self._project.outputs
        return (
            all(stamp(os.path.join(self._root, path)) == before for path, before in snapshot.stamps.items())
            and all(self._observe(key) == before for key, before in snapshot.ambient.items())
            and all(expand(glob, root, outputs) == before for glob, before in snapshot.globs.items())
        )

    def _record_stamp(self, plan: Plan) -> Stamp:
        return stamp(f"{self._state.folder}/{self._file(plan.job.recipe, plan.job.name, 'record')}")

    def _file(self, recipe: str, name: str, suffix: str) -> str:
        return f"{self._folder}/{recipe}/{name}.{suffix}"

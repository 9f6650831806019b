"""What was built, and from what. Our records decide what is stale; doit's database does not."""

import os

import msgspec

from weightsmith.engine.entry import Entry
from weightsmith.engine.facts import Facts, Observer
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.storage.digests import digest_json
from weightsmith.storage.paths import expand
from weightsmith.storage.stamps import Stamp, stamp


class Snapshot(msgspec.Struct, frozen=True):
    """Enough to see, without reading any file, that nothing has changed since a build."""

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
    entry: Entry
    # The entry's digest of tensors, or else that of the artifact it is made from.
    tensors: str | None
    # Each tensor's digest, cut short: only to say how many changed.
    tensor_digests: dict[str, str]


def files_digest(entry: Entry) -> str:
    return digest_json([(file.path, file.blake3) for file in entry.files])


class Records:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._state = project.state
        # How many warnings each artifact has that was found fresh, by task.
        self.warnings: dict[str, int] = {}
        self._observe = Observer(project.root, project.outputs).observe
        self._root = f"{project.root}{os.sep}"
        self._folder = f"records/{digest_json(project.settings.project.artifacts_dir)[:12]}"
        self._import_roots = " ".join(project.settings.project.code)

    def key(self, plan: Plan) -> str:
        return f"{plan.digest} {self._import_roots if plan.needs_worker else ''}"

    def is_fresh(self, plan: Plan) -> bool:
        """True proves that nothing on this machine has changed. False only means that content must tell."""
        return self.fresh_snapshot(plan) is not None

    def fresh_snapshot(self, plan: Plan) -> Snapshot | None:
        snapshot, project = self.snapshot(plan.job.recipe, plan.job.name), self._project
        if (
            snapshot is not None
            and snapshot.key == self.key(plan)
            and not (snapshot.warnings and project.settings.project.strict)
            and snapshot.root in (None, str(project.root))
            and snapshot.record == self._record_stamp(plan)
            and all(stamp(os.path.join(self._root, path)) == was for path, was in snapshot.stamps.items())
            and all(self._observe(key) == was for key, was in snapshot.ambient.items())
            and all(
                expand(glob, project.root, project.outputs) == was for glob, was in snapshot.globs.items()
            )
        ):
            self.warnings[plan.task] = snapshot.warnings
            return snapshot
        return None

    def snapshot(self, recipe: str, name: str) -> Snapshot | None:
        return self._state.load(f"{self._folder}/{recipe}/{name}.snapshot", Snapshot)

    def load(self, recipe: str, name: str) -> Record | None:
        return self._state.load(f"{self._folder}/{recipe}/{name}.record", Record)

    def distrust(self, plan: Plan) -> None:
        self._state.remove(f"{self._folder}/{plan.job.recipe}/{plan.job.name}.snapshot")

    def mark_forgotten(self, plan: Plan) -> None:
        """Have it built afresh once. The record stays, as it says which files are ours."""
        self._state.save(f"{self._folder}/{plan.job.recipe}/{plan.job.name}.forgotten", True)
        self.distrust(plan)

    def is_forgotten(self, plan: Plan) -> bool:
        return bool(self._state.load(f"{self._folder}/{plan.job.recipe}/{plan.job.name}.forgotten", bool))

    def save(self, plan: Plan, record: Record, snapshot: Snapshot) -> None:
        name = f"{self._folder}/{plan.job.recipe}/{plan.job.name}"
        self.forget(plan.job.recipe, plan.job.name)
        self._state.save(f"{name}.record", record)
        self._state.save(
            f"{name}.snapshot", msgspec.structs.replace(snapshot, record=self._record_stamp(plan))
        )
        self._state.remove(f"{name}.forgotten")

    def forget(self, recipe: str, name: str) -> None:
        for suffix in ("snapshot", "record"):
            self._state.remove(f"{self._folder}/{recipe}/{name}.{suffix}")

    def _record_stamp(self, plan: Plan) -> Stamp:
        return stamp(f"{self._state.folder}/{self._folder}/{plan.job.recipe}/{plan.job.name}.record")

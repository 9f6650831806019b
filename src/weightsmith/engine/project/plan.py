"""A job, with all that the engine must know about it without importing its format."""

import msgspec
from msgspec.structs import replace

from weightsmith.schema.job import MANIFEST_SUFFIX, Job
from weightsmith.schema.source import Source, is_url, parts_of

# What loads and runs the model is always our own, also where a toolchain has its own copy.
MODEL_LIBRARIES = ("python", "numpy", "torch")


class Plan(msgspec.Struct, frozen=True):
    job: Job
    # A digest of the job and every other field. If it is unchanged, only files and the environment can
    # differ.
    digest: str
    # What writing reads: see formats.base.Uses.
    uses_weights: bool
    uses_model: bool
    uses_inputs: bool
    uses_source_file: bool
    # Whether the checks load the source model.
    compares: bool
    # Whether code other than ours runs, which must not happen in doit's own process.
    needs_worker: bool
    # Paths and globs besides the source: those that writing reads, and those that only the checks do.
    build_files: list[str]
    check_files: list[str]
    # Versions of libraries, and digests of Weightsmith's own code, by fact name.
    build_tools: dict[str, str | None]
    check_tools: dict[str, str | None]
    # Whether writing reads the kind's options and files.
    uses_kind: bool = False

    @property
    def task(self) -> str:
        return self.job.task

    @property
    def local_inputs(self) -> list[str]:
        """The paths and globs that the recipe names."""
        parts = parts_of(self.job.spec.source)
        kind = self.job.spec.kind
        folders = [each for each in kind["files"] if each != "."] if isinstance(kind, dict) else []
        paths = (*(part.path for part in parts), *folders, *self.build_files, *self.check_files)
        return [path for path in paths if not is_url(path)]

    @property
    def manifest_file(self) -> str:
        return self.job.name + MANIFEST_SUFFIX

    def with_source(self, source: Source) -> "Plan":
        """For a worker, which gets the files that a glob matched and not the glob."""
        return replace(self, job=replace(self.job, spec=replace(self.job.spec, source=source)))


class RecipePlan(msgspec.Struct, frozen=True):
    name: str
    # The recipe's file name without its suffix: a family's name for its members.
    stem: str
    default: bool
    # Parents come before the artifacts made from them.
    plans: dict[str, Plan]

    def with_parents(self, name: str) -> list[Plan]:
        needed = (plan for other in self.plans[name].job.needs for plan in self.with_parents(other.name))
        return list({plan.task: plan for plan in (*needed, self.plans[name])}.values())

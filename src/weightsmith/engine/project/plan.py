"""Plans: jobs, with all that the engine must know about them without importing their formats."""

import msgspec
from msgspec.structs import replace

from weightsmith.schema.job import MANIFEST_SUFFIX, Job
from weightsmith.schema.source import Source, is_url, parts_of

# These load and run the model. They always come from our own Python, also where a toolchain has copies.
MODEL_LIBRARIES = ("python", "numpy", "torch")


class Plan(msgspec.Struct, frozen=True):
    """One artifact's job, and what its format says that the job reads."""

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
    # Versions of libraries, and digests of Weightsmith's and of plugins' code, by fact name.
    build_tools: dict[str, str | None]
    check_tools: dict[str, str | None]
    # Whether writing reads the kind's options and files.
    uses_kind: bool = False
    # Whether the model is exported, or is compared with an export. It can't be streamed then.
    traces_model: bool = False

    @property
    def task(self) -> str:
        """The name of its doit task: `RECIPE:ARTIFACT`."""
        return self.job.task

    @property
    def streams_source(self) -> bool:
        """Whether writing reads tensors straight from the checkpoint."""
        return self.job.spec.source != "model" and self.uses_weights and self.job.parent is None

    @property
    def loads_source(self) -> bool:
        """Whether writing or checking loads the checkpoint into the model."""
        return self.job.spec.source != "model" and (self.uses_model or self.compares)

    @property
    def can_stream(self) -> bool:
        """Whether the job can do with a model whose weights stay on disk."""
        return self.loads_source and not self.traces_model

    @property
    def reads_model_files(self) -> bool:
        """Whether it reads files beside the checkpoint, such as config.json: for its kind or its weights."""
        spec = self.job.spec
        if spec.kind and (self.uses_kind or self.compares):
            return True
        reads_weights = self.streams_source or self.loads_source
        return reads_weights and spec.source_needs_config

    @property
    def local_inputs(self) -> list[str]:
        """The paths and globs that the recipe names."""
        spec = self.job.spec
        paths = [part.path for part in parts_of(spec.source)]
        if isinstance(spec.kind, dict):
            paths += [folder for folder in spec.kind["files"] if folder != "."]
        paths += self.build_files + self.check_files
        return [path for path in paths if not is_url(path)]

    @property
    def manifest_file(self) -> str:
        """The manifest's name in the recipe's folder."""
        return self.job.name + MANIFEST_SUFFIX

    def with_source(self, source: Source) -> "Plan":
        """The plan with another source. A worker gets the files that a glob matched, and not the glob."""
        return replace(self, job=replace(self.job, spec=replace(self.job.spec, source=source)))


class RecipePlan(msgspec.Struct, frozen=True):
    """The plans of one recipe's artifacts."""

    name: str
    # The recipe's file name without its suffix: a family's name for its members.
    stem: str
    default: bool
    # Parents come before the artifacts made from them.
    plans: dict[str, Plan]

    def with_parents(self, name: str) -> list[Plan]:
        """An artifact's plan, after those of all the artifacts that it is made from."""
        plan = self.plans[name]
        by_task: dict[str, Plan] = {}
        for needed in plan.job.needs:
            by_task |= {earlier.task: earlier for earlier in self.with_parents(needed.name)}
        return [*by_task.values(), plan]

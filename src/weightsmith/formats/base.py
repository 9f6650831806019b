"""The interface of a format, for the built-in ones and for other packages'.

docs/reference/python.md describes it. Planning imports a format's module, so keep NumPy, torch and onnx
inside the methods that do work.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

import msgspec

from weightsmith.checks.plan import CheckPlan
from weightsmith.errors import WeightsmithError
from weightsmith.formats.viewer import Viewer
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.job import Job
from weightsmith.schema.source import Source

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.search_space import SearchSpace
    from weightsmith.models.inputs import Tensors
    from weightsmith.models.kinds.base import ModelKind
    from weightsmith.models.runner import Runner
    from weightsmith.tensors.weights import Weights

OptionsT = TypeVar("OptionsT", bound=ArtifactOptions, covariant=True)

# JSON data that goes into the manifest, so it holds no time, host or absolute path.
Details = dict[str, Any]

_fields = cache(msgspec.structs.fields)


@dataclass(frozen=True)
class Uses:
    """What `write` reads, and so what makes the artifact stale. A parent's files always count."""

    # The tensors: `materials.weights()` or `materials.module()`.
    weights: bool = True
    # The model's code and arguments.
    model: bool = False
    # The recipe's inputs, dims, outputs and call.
    inputs: bool = False
    # The checkpoint as a file, optimizer state and all.
    source_file: bool = False
    # The kind's options and files, through `materials.kind()`. The model and the inputs bring them too.
    kind: bool = False
    # With `model`: only its code and the names of its tensors. It may then be streamed.
    only_structure: bool = False


@dataclass(frozen=True)
class Layout:
    """What an artifact's files are called, and what they stand for. `Format.layout` gives it."""

    # The name of its file or folder, unless the recipe sets `file`.
    default_file: str
    # The file that a consumer opens. That is `job.file`, but for the index of a set of shards.
    main_file: str
    # Whether the file replaces a call of the model. Otherwise it only gives the model its weights.
    is_graph: bool
    # Given the name of the file that it is made from, the part of that name which can change its bytes.
    significant_name: Callable[[str], str]
    # Other artifacts of the recipe whose files it includes. It then runs in doit's own process.
    members: tuple[str, ...] = ()


class TimingProgram(Protocol):
    """A runtime's own benchmark, for a file that doesn't take the model's inputs."""

    # What it runs, in a few words. Artifacts with the same words share the source model's timing.
    workload: str

    def missing(self) -> str | None:
        """The cause and the remedy, if it can't run here."""

    def run_for(self, seconds: float) -> list[float]:
        """Repeat the work for about this long, and return the seconds of each repetition."""

    def same_work(self, module: Any) -> Callable[[], None]:
        """A function that has the source model do that work."""


class Format(ABC, Generic[OptionsT]):
    """How one artifact is written and checked.

    An instance serves one job, which never changes. `write` may keep things on it that save `check` work,
    but `check` also runs alone, on files that an earlier build wrote.
    """

    options_type: ClassVar[type[ArtifactOptions]] = ArtifactOptions
    # Appended to the artifact's name for the default file name; empty for a folder.
    suffix: ClassVar[str] = ""
    # Further endings of a file's name by which `weightsmith convert` chooses this format.
    other_suffixes: ClassVar[tuple[str, ...]] = ()
    # Makes the files known to `inspect`, `diff` and releases: a Viewer class, or its `module:Class`.
    viewer: ClassVar[type[Viewer] | str] = Viewer
    # True if `read` gives the weights back, so that outputs can be compared and `from` can start here.
    holds_weights: ClassVar[bool] = False
    # True if the bytes and details are the same under any `file`, so that a new name needs no build.
    is_renamable: ClassVar[bool] = False
    # Which of dtype, keep_dtype and on_overflow `write` applies. A recipe that sets another is refused.
    honours: ClassVar[frozenset[str]] = frozenset()
    # Its own keys that only the checks read, so that a change to one rebuilds nothing.
    check_keys: ClassVar[tuple[str, ...]] = ()
    # True if an external command writes the artifact. It runs once, even for a model with several graphs.
    runs_a_program: ClassVar[bool] = False
    # True if its runtime doesn't take the model's inputs, so that the format compares the outputs itself.
    # Then `runner` is never called, and `weightsmith bench` times it only by its `timing_program`.
    compares_by_itself: ClassVar[bool] = False
    # The distributions that it needs and Weightsmith doesn't. A built-in format's extra installs them.
    requires: ClassVar[tuple[str, ...]] = ()

    def __init__(self, job: Job, parent: Format[Any] | None) -> None:
        self.job = job
        # The format of the artifact that `from` names.
        self.parent = parent
        self.options: OptionsT = msgspec.convert(job.options, self.options_type)  # type: ignore[assignment]

    # Planning: these run in doit's own process, before any work.

    @classmethod
    def suggested(cls, kind: ModelKind[Any]) -> dict[str, Any] | None:
        """The options with which `weightsmith init` proposes it for a fine-tuned model, if it does."""
        return None

    def validate(self) -> None:
        """Raise WeightsmithError for options that can't be built. The caller adds the file and artifact."""

    def refuse_keys(self, keys: tuple[str, ...], reason: str) -> None:
        """For `validate`: raise WeightsmithError if the recipe sets one of these keys."""
        for field in _fields(self.options_type):
            if field.encode_name not in keys:
                continue
            default = field.default_factory() if callable(field.default_factory) else field.default
            if getattr(self.options, field.name) != default:
                raise WeightsmithError(f"{field.encode_name} can't be used here: {reason}")

    def layout(self) -> Layout:
        """The names of its files, and whether they are graphs. The default follows from the other members."""
        return Layout(
            default_file=self.job.name + self.suffix,
            main_file=self.job.file,
            is_graph=not self.holds_weights and self.uses().inputs,
            significant_name=lambda name: "" if self.is_renamable else name,
        )

    def can_run(self) -> bool:
        """Whether its outputs can be compared with the model's."""
        return self.holds_weights or type(self).runner is not Format.runner

    def is_held_to_model(self) -> bool:
        """Whether its check loads the recipe's model. A graph is read back against that even if not run."""
        is_needed = self.options.check.run or self.layout().is_graph
        return self.job.spec.has_model and self.can_run() and is_needed

    def dynamic_dims(self) -> list[str] | None:
        """The named dimensions that the file takes at any size. None leaves the sizes to the model."""
        return None

    def target_dtype(self) -> str | None:
        """The dtype that floating tensors get. None if they keep the source's."""
        if self.uses().model or self.uses().inputs:
            return self.options.dtype or "float32"
        return self.options.dtype

    def is_lossy(self) -> bool:
        """Whether outputs move by more than rounding, so that no default tolerance is safe."""
        return self.options.prune is not None or (self.parent is not None and self.parent.is_lossy())

    # Staleness: all that decides the bytes, besides the options and Weightsmith's own code.

    def uses(self) -> Uses:
        """Which parts of the recipe `write` reads."""
        return Uses()

    def libraries(self) -> tuple[str, ...]:
        """The distributions, besides torch for a model, whose version can change the files."""
        return ("numpy", *self.requires)

    def check_libraries(self) -> tuple[str, ...]:
        """The distributions, besides the model's, that only a comparison with the model uses."""
        return ()

    def input_files(self) -> list[str]:
        """Paths and globs, relative to the project, of other files that `write` reads."""
        return []

    def implied_files(self, root: Path) -> dict[str, Path]:
        """Files that `write` reads and the recipe doesn't name, such as a program on PATH, by title."""
        return {}

    def implied_check_files(self, root: Path) -> dict[str, Path | None]:
        """As `implied_files`, for the programs that only `check` runs. None stands for one that is absent."""
        return {}

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        """Digests of anything else that decides the bytes, by a name that can be followed by "changed".

        This runs before each build, outside the workers: it must not ask for the model.
        """
        return {}

    # Writing.

    @abstractmethod
    def write(self, materials: Materials, path: Path) -> Details:
        """Write the artifact at `path`, and any further files beside it. The folder is a staging area."""

    def copied_entries(self) -> Collection[str]:
        """The checkpoint's entries, besides the weights, that the artifact keeps."""
        return ()

    def summary(self, details: Details) -> str:
        """A few words for the build's line, such as `90% zeros`."""
        return ""

    def advice(self) -> str:
        """A sentence on what to try if a library crashes on this artifact, if any of its keys could help."""
        return ""

    # Checking.

    @abstractmethod
    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        """Read the files back, and raise CheckError if they are wrong. Returns the results by name."""

    def check_plan(self, materials: Materials, path: Path, details: Details) -> CheckPlan:
        """How the written files are compared with the model. The default follows from the other members."""
        is_graph, precisions = self.layout().is_graph, self.job.precisions | self._merge_precisions(materials)
        if self.job.spec.norm_folds and self.job.spec.has_model:
            precisions |= materials.session().fold_precisions
        dynamic = self.dynamic_dims()
        return CheckPlan(
            check=self.options.check,
            is_graph=is_graph,
            is_lossy=self.is_lossy(),
            precisions=precisions,
            dynamic_dims=None if dynamic is None else tuple(dynamic),
            may_freeze=is_graph,
            half_dtype=self.job.half_dtype if self.holds_weights else None,
            drops_tensors=bool(self.options.keep or self.options.drop),
        )

    def _merge_precisions(self, materials: Materials) -> frozenset[str]:
        """The base's 16-bit type, if what an adapter changes is rounded to it here or in a parent."""
        if self.parent:
            return self.parent._merge_precisions(materials)
        source = self.job.spec.source
        if not (isinstance(source, Source) and source.lora) or self.target_dtype():
            return frozenset()
        merge = materials.source().merge
        return frozenset([merge.rounded_to] if merge and merge.rounded_to else [])

    def read(self, path: Path) -> Weights:
        """The weights in the artifact, under their own names, where `holds_weights` is set."""
        raise WeightsmithError(
            f"{self.job.task} is of format {self.job.format}, which holds no weights to read"
        )

    def runner(self, materials: Materials, path: Path, details: Details) -> AbstractContextManager[Runner]:
        """A function that computes the outputs from the artifact's files, for the length of a block."""
        return materials.model_with(self.read(path))

    # Releases.

    @classmethod
    def snippet(cls, path: str, details: Details) -> str | None:
        """For a plugin's format: Python for the model card that loads the file with its consumer's library.

        `path` is relative to the release, so write it with `!r`. It is called once for each graph.
        """
        return None

    # `weightsmith bench` and `weightsmith tune`.

    def timed(
        self, materials: Materials, path: Path, details: Details
    ) -> AbstractContextManager[Callable[[Tensors], Any]]:
        """What `weightsmith bench` times: `runner`, without any work that only a check needs."""
        return self.runner(materials, path, details)

    def timing_program(self, path: Path) -> TimingProgram | None:
        """What `weightsmith bench` runs in place of `timed`, if the runtime has to time itself."""
        return None

    def timed_on(self, device: str) -> str:
        """Where `timed` runs the file, if project.device is `device`."""
        return device if self.holds_weights else "cpu"

    def search_space(self) -> SearchSpace | None:
        """The options that `weightsmith tune` may try, if there are any."""
        return None

"""The interface of a format, for the built-in ones and for other packages'.

Planning imports a format's module, so keep NumPy, torch and onnx inside the methods that do work.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import msgspec

from weightsmith.checks.warnings import check_codes
from weightsmith.errors import WeightsmithError
from weightsmith.formats.viewer import Viewer
from weightsmith.schema.artifact import CAST_KEYS, ArtifactOptions
from weightsmith.schema.job import Job

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.search_space import SearchSpace
    from weightsmith.models.inputs import Tensors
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


class Format(ABC, Generic[OptionsT]):
    """One artifact of some format. An instance lives for one job: `write` may leave notes for `check`,
    but `check` also runs alone, on files written earlier."""

    options_type: ClassVar[type[ArtifactOptions]] = ArtifactOptions
    # Appended to the artifact's name for the default file name; empty for a folder.
    suffix: ClassVar[str] = ""
    # Further endings of a file's name by which `weightsmith convert` chooses this format.
    other_suffixes: ClassVar[tuple[str, ...]] = ()
    # Makes the files known to `inspect`, `diff` and releases: a Viewer class, or its `module:Class`.
    viewer: ClassVar[type[Viewer] | str] = Viewer
    # Whether `read` gives the weights back, so that outputs can be compared and `from` can start here.
    holds_weights: ClassVar[bool] = False
    # Whether the bytes and details are the same under any `file`, so that a new name needs no build.
    is_renamable: ClassVar[bool] = False
    # Which of dtype, keep_dtype and on_overflow it applies. With None, one that `write` ignores is refused.
    honours: ClassVar[frozenset[str] | None] = None
    # Its own keys that only the checks read, so that a change to one rebuilds nothing.
    check_keys: ClassVar[tuple[str, ...]] = ()
    # Whether the user's program writes it, from files: once for all `graphs`, and without the model.
    runs_a_program: ClassVar[bool] = False
    # Whether `check` compares it with the source model, because its runtime doesn't take the model's inputs.
    # Then `runner` is never asked for, and it isn't timed.
    compares_by_itself: ClassVar[bool] = False
    # The distributions that it needs and Weightsmith doesn't. A built-in format's extra installs them.
    requires: ClassVar[tuple[str, ...]] = ()
    # Where the artifact is a folder of graphs: the one that this instance writes.
    graph = ""

    def __init__(self, job: Job, parent: Format[Any] | None) -> None:
        self.job = job
        self.parent = parent
        self.options: OptionsT = msgspec.convert(job.options, self.options_type)  # type: ignore[assignment]
        # With a kind, `job.spec` has only what the recipe wrote until formats/settling.py has finished it.
        self.is_settled = job.spec.kind is None

    @cached_property
    def by_graph(self) -> dict[str, Format[Any]]:
        """The instances that write its graphs. See formats/graphs.py."""
        return {}

    def make_materials(self, root: Path, **rest: Any) -> Materials:
        from weightsmith.formats.materials import Materials

        return Materials(self.job, self.options, self.parent.read if self.parent else None, root, **rest)

    def validate_artifact(self) -> None:
        """What a base class refuses. It runs before `validate`, which needn't call it."""
        check_codes(self.options.check.accept)
        if self.honours is not None:
            ignored = tuple(key for key in CAST_KEYS if key not in self.honours)
            self.refuse_keys(ignored, f"format {self.job.format} doesn't apply it")

    def validate(self) -> None:
        """Refuse, before any work, options that can't be built. The caller adds the file and artifact."""

    def refuse_keys(self, keys: tuple[str, ...], reason: str) -> None:
        """For `validate`: refuse those of the keys that are set."""
        for field in _fields(self.options_type):
            unset = field.default_factory() if callable(field.default_factory) else field.default
            if field.encode_name in keys and getattr(self.options, field.name) != unset:
                raise WeightsmithError(f"{field.encode_name} can't be used here: {reason}")

    def default_file(self) -> str:
        return self.job.name + self.suffix

    def main_file(self, file: str) -> str:
        """The file that a consumer opens, given the `file` key or its default."""
        return file

    def input_name(self, name: str) -> str:
        """As much of the name of the file that it is made from as can change the bytes."""
        return "" if self.is_renamable else name

    def uses(self) -> Uses:
        return Uses()

    def libraries(self) -> tuple[str, ...]:
        """The distributions, besides torch for a model, whose version can change the files."""
        return ("numpy", *self.requires)

    def member_names(self) -> list[str]:
        """Other artifacts of the recipe whose files it takes. It then runs in doit's own process."""
        return []

    def input_files(self) -> list[str]:
        """Paths and globs, relative to the project, of other files that `write` reads."""
        return []

    def implied_files(self, root: Path) -> dict[str, Path]:
        """Files that `write` reads and that only a look at this machine finds, by a name for messages."""
        return {}

    def implied_check_files(self, root: Path) -> dict[str, Path | None]:
        """As `implied_files`, for the programs that only `check` runs. None stands for one that is absent."""
        return {}

    def copied_entries(self) -> Collection[str]:
        """The checkpoint's entries, besides the weights, that the artifact keeps."""
        return ()

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        """Digests of anything else that decides the bytes, by a name that can be followed by "changed".

        This runs before each build, outside the workers: it must not ask for the model.
        """
        return {}

    @abstractmethod
    def write(self, materials: Materials, path: Path) -> Details:
        """Write the artifact at `path`, and any further files beside it. The folder is a staging area."""

    @abstractmethod
    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        """Read the files back, and raise CheckError if they are wrong. Returns the results by name."""

    def read(self, path: Path) -> Weights:
        """The weights in the artifact, under their own names, where `holds_weights` is set."""
        raise WeightsmithError(
            f"{self.job.task} is of format {self.job.format}, which holds no weights to read"
        )

    def can_run(self) -> bool:
        """Whether `runner` works, given a model and inputs."""
        return self.holds_weights or type(self).runner is not Format.runner

    def is_graph(self) -> bool:
        """Whether the file takes the place of one call of the model, where others only give it weights."""
        return self.uses().inputs and not self.holds_weights

    def copies_the_source(self, materials: Materials) -> bool:
        """Whether `check` has shown it to be the source's weights exactly, so that few cases will do."""
        return False

    @contextmanager
    def runner(self, materials: Materials, path: Path, details: Details) -> Iterator[Runner]:
        """A function that computes the outputs from the artifact's files."""
        model = materials.model()
        with model.holding(self.read(path)):
            yield model.run

    def timed(
        self, materials: Materials, path: Path, details: Details
    ) -> AbstractContextManager[Callable[[Tensors], Any]]:
        """What `weightsmith bench` times: `runner`, without any work that only a check needs."""
        return self.runner(materials, path, details)

    def search_space(self) -> SearchSpace | None:
        """What `weightsmith tune` may try."""
        return None

    def checked_dims(self, details: Details) -> list[str] | None:
        """The named dimensions that the artifact claims to accept at any size.

        None, for formats that leave sizes to the model, checks them all as far as the model allows.
        """
        return None

    def may_freeze(self, details: Details) -> bool:
        """For a graph: False if the export has seen that no tensor or size became a Python value."""
        return True

    def keeps_control_flow(self) -> bool:
        """For a graph: whether it holds the model's branches and loops, which tracing would freeze."""
        return False

    def explain_mismatch(self, materials: Materials, path: Path, details: Details, inputs: Any) -> str:
        """A sentence on where the outputs for `inputs` part from the model's, if that can be found."""
        return ""

    def is_lossy(self) -> bool:
        """Whether outputs move by more than rounding, so that no default tolerance is safe."""
        return self.options.prune is not None or (self.parent is not None and self.parent.is_lossy())

    def precisions(self) -> set[str]:
        """The dtypes that the weights have been cast to on their way here."""
        inherited = self.parent.precisions() if self.parent else set()
        return inherited | ({self.options.dtype} if self.options.dtype else set())

    def summary(self, details: Details) -> str:
        """A few words for the build's line, such as `90% zeros`."""
        return ""

"""What a format works from. Everything is loaded on first use, and shared with the checks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.job import Job
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.select import select
from weightsmith.transforms.source import LoadedSource

if TYPE_CHECKING:
    import torch

    from weightsmith.checks.inputs import Trials
    from weightsmith.checks.measures import Measurements
    from weightsmith.models.kinds.base import ModelKind
    from weightsmith.models.runner import ModelRunner
    from weightsmith.models.session import ModelSession


@dataclass(frozen=True)
class Parent:
    """The published artifact that `from` names."""

    path: Path
    details: dict[str, Any]


def _no_kind() -> ModelKind[Any]:
    raise WeightsmithError("this needs the recipe to have `kind`")


@dataclass(frozen=True)
class Member:
    """A published artifact that `Format.member_names` names."""

    path: Path
    # Each file's BLAKE3 digest.
    files: dict[Path, str]
    warnings: list[dict[str, str]]


@dataclass
class _Loaded:
    """What all the graphs of one artifact share."""

    selected: Weights | None = None
    pruned: Weights | None = None
    models: dict[str, ModelRunner] = field(default_factory=dict)
    trials: dict[tuple[str, frozenset[str] | None], Trials] = field(default_factory=dict)


@dataclass
class Materials:
    """`Format.make_materials` makes them."""

    job: Job
    options: ArtifactOptions
    # The weights in the parent's file.
    read_parent: Callable[[Path], Weights] | None
    # The folder that the recipe's paths are relative to.
    root: Path
    open_source: Callable[[], LoadedSource]
    open_session: Callable[[], ModelSession]
    parent: Parent | None = None
    # Threads to stream tensors with. The bytes never depend on it.
    threads: int | None = None
    # Tells the terminal what is being done: `progress("exporting")`.
    progress: Callable[[str], None] = lambda stage: None
    # The checkpoint's file or folder, unopened, for a format that uses it as a file.
    source_file: Callable[[], Path] = Path
    # The recipe's kind, with its files. Asking for it imports neither torch nor the kind's library.
    kind: Callable[[], ModelKind[Any]] = _no_kind
    # Where other programs' output goes, if not to our own stderr.
    log: Path | None = None
    # Which of the recipe's `graphs` is meant by `model()`.
    graph: str = ""
    members: dict[str, Member] = field(default_factory=dict)
    # Each warning's message, by its code.
    warnings: dict[str, str] = field(default_factory=dict)
    # For `tune`: 0 or 1 to check on that half of the samples, and what was measured, also if that fails.
    half: int | None = None
    measured: list[Measurements] = field(default_factory=list)
    _loaded: _Loaded = field(default_factory=_Loaded)

    def warn(self, code: str, message: str) -> None:
        """Say what can't be vouched for, with the cause and the remedy. A code keeps its first message."""
        self.warnings.setdefault(
            code, f"in graph '{self.graph}', {message}" if self._is_one_of_several else message
        )

    @property
    def _is_one_of_several(self) -> bool:
        return bool(self.graph) and (self.job.spec.kind is None or len(self.job.spec.graphs) > 1)

    def source(self) -> LoadedSource:
        """The recipe's checkpoint, and its weights after renaming and masks."""
        if self.job.spec.source == "model":
            raise WeightsmithError("this needs a checkpoint, and the recipe has `source: model`")
        return self.open_source()

    def origin(self) -> Weights:
        """The weights that this artifact starts from: its parent's, or else the source's."""
        if self.parent and self.read_parent:
            return self.read_parent(self.parent.path)
        if self.job.spec.source == "model":
            return self.open_session().weights()
        return self.source().weights

    def selected(self) -> Weights:
        """The weights after keep and drop."""
        if self._loaded.selected is None:
            self._loaded.selected = select(self.origin(), self.options.keep, self.options.drop)
        return self._loaded.selected

    @property
    def has_selected(self) -> bool:
        return self._loaded.selected is not None

    def weights(self) -> Weights:
        """The weights after keep, drop and prune. Casting is left to the format."""
        if self._loaded.pruned is None:
            self._loaded.pruned = self.selected()
            if self.options.prune:
                from weightsmith.transforms.prune import prune

                self.progress("pruning")
                self._loaded.pruned = prune(self.selected(), self.options.prune, self.threads)
        return self._loaded.pruned

    @property
    def has_source_weights(self) -> bool:
        return not (self.parent or self.options.keep or self.options.drop or self.options.prune)

    def model(self) -> ModelRunner:
        """The source model, in eval mode, with this artifact's inputs and dims."""
        if self.graph not in self._loaded.models:
            from weightsmith.models.runner import ModelRunner

            specs = self.job.spec.by_graph()
            spec = specs.get(self.graph) or next(iter(specs.values()))
            self._loaded.models[self.graph] = ModelRunner(self.open_session(), spec, self.root)
        return self._loaded.models[self.graph]

    @contextmanager
    def module(self) -> Iterator[torch.nn.Module]:
        """A model that holds `weights()`, for the length of the block. What they lack is spoiled."""
        model = self.model()
        with model.session.as_source() if self.has_source_weights else model.holding(self.weights()):
            yield model.module

    def trials(self, dynamic: Collection[str] | None) -> Trials:
        """The cases for a file that takes these dimensions at any size."""
        from weightsmith.checks.inputs import Trials

        key = self.graph, None if dynamic is None else frozenset(dynamic)
        return self._loaded.trials.setdefault(key, Trials(self.model(), key[1]))

    def of_graph(self, name: str, parent: Parent | None = None) -> Materials:
        return dataclasses.replace(self, graph=name, parent=parent or self.parent)

    @contextmanager
    def naming_the_graph(self) -> Iterator[None]:
        """Say in an error which graph it is about."""
        try:
            yield
        except WeightsmithError as error:
            if self._is_one_of_several:
                error.args = (f"graph '{self.graph}': {error}",)
            raise

"""What a format works from: the weights, the model and the parent. Each is loaded on first use."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import replace

from weightsmith.errors import WeightsmithError
from weightsmith.findings import Finding, first_of_each_code
from weightsmith.formats.parts import Parts
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.job import Job
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.select import select
from weightsmith.transforms.source import LoadedSource

if TYPE_CHECKING:
    import torch

    from weightsmith.checks.inputs import TestInputs
    from weightsmith.models.kinds.base import ModelKind
    from weightsmith.models.runner import ModelRunner
    from weightsmith.models.session import ModelSession


@dataclass(frozen=True)
class Parent:
    """The published artifact that `from` names."""

    path: Path
    details: dict[str, Any]
    # Those that it doesn't accept.
    warnings: Sequence[Finding] = ()
    accepted_failures: Sequence[Finding] = ()


@dataclass(frozen=True)
class Member:
    """A published artifact whose files another includes. `Layout.members` names them."""

    path: Path
    # Each file's BLAKE3 digest.
    files: dict[Path, str]
    warnings: list[Finding]
    accepted_failures: Sequence[Finding] = ()


def _no_kind() -> NoReturn:
    raise WeightsmithError("this needs the recipe to have `kind`")


def _no_model() -> NoReturn:
    raise WeightsmithError("this format asked for the model without declaring so in `uses`")


@dataclass(frozen=True)
class JobContext:
    """Where a job finds its inputs, in the process that runs it. The functions open each only once."""

    # The folder that the recipe's paths are relative to.
    root: Path
    open_source: Callable[[], LoadedSource]
    # Gives the checkpoint's file or folder, unopened.
    locate_source: Callable[[], Path]
    open_kind: Callable[[], ModelKind[Any]] = _no_kind
    open_session: Callable[[], ModelSession] = _no_model
    parent: Parent | None = None
    members: Mapping[str, Member] = field(default_factory=dict)
    # Threads to stream tensors with. The bytes never depend on it.
    threads: int | None = None
    progress: Callable[[str], None] = lambda stage: None
    parts: Parts = field(default_factory=Parts)


@dataclass
class _Shared:
    """What all the graphs of one artifact share."""

    selected: Weights | None = None
    pruned: Weights | None = None
    models: dict[str, ModelRunner] = field(default_factory=dict)
    test_inputs: dict[tuple[str, frozenset[str] | None], TestInputs] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Materials:
    """A format's read-only view of its job's inputs. docs/reference/python.md lists the public part."""

    job: Job
    options: ArtifactOptions
    _context: JobContext
    # Reads the weights in the parent's file.
    _read_parent: Callable[[Path], Weights] | None = None
    # Given a graph's name, the dimensions that its file takes at any size.
    _dynamic_dims: Callable[[str], Collection[str] | None] = lambda graph: None
    # The dtype that the format gives floating tensors. None if they keep the source's.
    _dtype: str | None = "float32"
    # Which of the recipe's `graphs` is meant by `model()`.
    graph: str = ""
    _shared: _Shared = field(default_factory=_Shared)

    @property
    def root(self) -> Path:
        """The folder that the recipe's paths are relative to."""
        return self._context.root

    @property
    def parent(self) -> Parent | None:
        return self._context.parent

    @property
    def members(self) -> Mapping[str, Member]:
        return self._context.members

    @property
    def threads(self) -> int | None:
        """How many threads to stream tensors with. The bytes must not depend on it."""
        return self._context.threads

    def progress(self, stage: str) -> None:
        """Tell the terminal what is being done, such as `exporting`."""
        self._context.progress(stage)

    def warn(self, code: str, message: str) -> None:
        """Report a finding, with its cause and its remedy. A code keeps its first message."""
        self.report(Finding(code, message))

    def report(self, finding: Finding) -> None:
        """As `warn`, for a finding that is made already."""
        if self.is_one_of_several:
            finding = replace(finding, message=f"in graph '{self.graph}', {finding.message}")
        self._shared.findings.append(finding)

    def take_findings(self) -> list[Finding]:
        """What `warn` was given since the last call. Each stage ends by taking its own."""
        findings = first_of_each_code(self._shared.findings)
        self._shared.findings.clear()
        return findings

    def write_part(
        self,
        name: str,
        component: str,
        condition: str,
        write: Callable[[], dict[str, Any]],
        folder: Path,
        may_link: bool = False,
    ) -> dict[str, Any]:
        """For a model with components: write one part of the artifact, or keep the published one."""
        return self._context.parts.write(
            name, component, condition, write, folder, self._shared.findings, may_link
        )

    def source(self) -> LoadedSource:
        """The recipe's checkpoint, and its weights after renaming and masks."""
        if self.job.spec.source == "model":
            raise WeightsmithError("this needs a checkpoint, and the recipe has `source: model`")
        return self._context.open_source()

    def source_file(self) -> Path:
        """The checkpoint's file or folder, unopened, for a format that uses it as a file."""
        return self._context.locate_source()

    def kind(self) -> ModelKind[Any]:
        """The recipe's kind, with its files. Asking for it imports neither torch nor the kind's library."""
        return self._context.open_kind()

    def origin(self) -> Weights:
        """The weights that this artifact starts from: its parent's, or else the source's."""
        if self.parent and self._read_parent:
            return self._read_parent(self.parent.path)
        if self.job.spec.source == "model":
            return self.session().weights()
        return self.source().weights_for(self._dtype)

    def selected(self) -> Weights:
        """The weights after keep and drop."""
        if self._shared.selected is None:
            self._shared.selected = select(self.origin(), self.options.keep, self.options.drop)
        return self._shared.selected

    def weights(self) -> Weights:
        """The weights after keep, drop and prune. Casting is left to the format."""
        if not self.options.prune:
            return self.selected()
        if self._shared.pruned is None:
            from weightsmith.transforms.prune import prune

            self.progress("pruning")
            self._shared.pruned = prune(self.selected(), self.options.prune, self.threads)
        return self._shared.pruned

    @property
    def has_selected(self) -> bool:
        """Whether anyone has asked for the weights, also for a part that an earlier build wrote."""
        return self._shared.selected is not None or bool(self._context.parts.kept)

    @property
    def has_source_weights(self) -> bool:
        """Whether `weights()` are those that the source model has, unchanged."""
        if self.parent or self.options.keep or self.options.drop or self.options.prune:
            return False
        if self.job.spec.norm_folds and self.job.spec.has_model and self.session().is_unfolded:
            return False
        return self.job.spec.source == "model" or self.origin() is self.source().weights

    def session(self) -> ModelSession:
        """What makes the recipe's models. The first call loads the source model."""
        return self._context.open_session()

    def model(self) -> ModelRunner:
        """The source model, in eval mode, with this artifact's inputs and dims."""
        if self.graph not in self._shared.models:
            from weightsmith.models.runner import ModelRunner

            specs = self.job.spec.by_graph()
            spec = specs.get(self.graph) or next(iter(specs.values()))
            self._shared.models[self.graph] = ModelRunner(self.session(), spec, self.root)
        return self._shared.models[self.graph]

    @contextmanager
    def model_with(self, weights: Weights) -> Iterator[ModelRunner]:
        """As `model`, but a new one with these weights, which is freed at the end of the block.

        Float tensors that the weights lack are set to NaN, so that using one fails the check.
        """
        with self.session().with_weights(weights) as instance:
            yield self.model().with_instance(instance)

    @contextmanager
    def artifact_model(self) -> Iterator[ModelRunner]:
        """A model that has `weights()`, for the length of the block. That may be the source model itself."""
        if self.has_source_weights:
            yield self.model()
        else:
            with self.model_with(self.weights()) as model:
                yield model

    @contextmanager
    def module(self) -> Iterator[torch.nn.Module]:
        """The torch module of `artifact_model`."""
        with self.artifact_model() as model:
            yield model.module

    def test_inputs(self, dynamic: Collection[str] | None) -> TestInputs:
        """The cases for a file that takes these dimensions at any size. None leaves sizes to the model."""
        from weightsmith.checks.inputs import Feeder, TestInputs

        varied = None if dynamic is None else frozenset(dynamic)
        if (self.graph, varied) not in self._shared.test_inputs:
            feeders = {}
            for link in self.job.spec.links:
                if link.to_graph == self.graph:
                    earlier = self.for_graph(link.graph).test_inputs(self._dynamic_dims(link.graph))
                    key = f"graphs.{link.graph}.outputs.{link.output}.feeds"
                    feeders[link.to_input] = Feeder(earlier, link.output, key)
            self._shared.test_inputs[self.graph, varied] = TestInputs(self.model(), varied, feeders)
        return self._shared.test_inputs[self.graph, varied]

    @property
    def is_one_of_several(self) -> bool:
        """Whether messages must name the graph. A kind's only graph has a name that the user never wrote."""
        return bool(self.graph) and (self.job.spec.kind is None or len(self.job.spec.graphs) > 1)

    def for_graph(self, name: str, parent: Parent | None = None) -> Materials:
        """The same materials, for one of the recipe's graphs. `parent` is the file that it is made from."""
        context = dataclasses.replace(self._context, parent=parent or self.parent)
        return dataclasses.replace(self, _context=context, graph=name)

    def for_ancestor(self, job: Job, options: ArtifactOptions) -> Materials:
        """The materials of an earlier artifact in the chain of `from`, as it is made from the source."""
        return Materials(job, options, dataclasses.replace(self._context, parent=None))

"""`RuntimeFormat`: a format whose file takes the model's place."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details, Format, OptionsT, Uses
from weightsmith.formats.runtime.dynamic import dynamic_dims, refuse_unknown_dims
from weightsmith.formats.runtime.toolchains import require_toolchain, toolchain_of
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import doc
from weightsmith.schema.model import ModelSpec
from weightsmith.toolchains.toolchain import Toolchain

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.models.graph import Graph
    from weightsmith.models.inputs import Tensors
    from weightsmith.models.runner import Runner

# Takes the input tensors by name and in order. It returns the outputs in order, or one of them bare,
# as tensors or arrays.
Loaded = Callable[["Tensors"], Any]


class RuntimeOptions(ArtifactOptions, frozen=True, kw_only=True):
    dynamic: Annotated[
        bool | tuple[str, ...] | None, doc("The named dimensions that take any size. Default: all.")
    ] = None


class RuntimeFormat(Format[OptionsT]):
    """A subclass gives `export` and `load`. Cases, sizes, batching and the comparison come from here."""

    options_type: ClassVar[type[ArtifactOptions]] = RuntimeOptions
    # Which of dynamic, dtype, keep_dtype and on_overflow `export` applies. The others are refused.
    # Without `dynamic`, every axis has the example's size.
    honours: ClassVar[frozenset[str]] = frozenset()
    # The values that `dtype` may have, if not all.
    dtypes: ClassVar[tuple[str, ...]] = ()

    # For `export` and `load`: its `progress`, `warn`, `root` and `parent`.
    materials: Materials
    # For `load`: what `export` returned, with the graph's `inputs` and `outputs`.
    details: Details

    @abstractmethod
    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details | None:
        """Write the graph at `path`. Returns details for the manifest."""

    @abstractmethod
    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        """Open the file with the consumer's own runtime."""

    def keeps_noise(self, operator: str) -> bool:
        """Whether the file draws as torch's `operator` does, and from torch's generator while it is checked.

        A model whose outputs depend on any other random operator is refused before the export.
        """
        return False

    @property
    def tools(self) -> Toolchain:
        return toolchain_of(self.job)

    @property
    def is_half(self) -> bool:
        return self.options.dtype == "float16"

    def cast(self, graph: Graph) -> tuple[Graph, Details]:
        """For a runtime that computes as torch does: the graph under dtype, keep_dtype and on_overflow,
        and details for the manifest. It holds a copy of the model, and its ports keep their types."""
        if self.options.dtype is None:
            return graph, {}
        from weightsmith.formats.runtime.cast import cast_graph

        return cast_graph(graph, self.options, self.materials.threads)

    def dynamic_key(self) -> bool | tuple[str, ...]:
        given: bool | tuple[str, ...] | None = getattr(self.options, "dynamic", None)
        return "dynamic" in self.honours and (given is None or given)

    def dynamic_dims(self, spec: ModelSpec | None = None) -> list[str]:
        return dynamic_dims(self.dynamic_key(), spec or self.job.spec)

    def validate_artifact(self) -> None:
        super().validate_artifact()
        if "dynamic" not in self.honours:
            self.refuse_keys(("dynamic",), f"every size is fixed in a file of format {self.job.format}")
        refuse_unknown_dims(self.dynamic_key(), self.job.spec)
        if self.dtypes and self.options.dtype not in (None, *self.dtypes):
            raise WeightsmithError(f"dtype: format {self.job.format} takes {' or '.join(self.dtypes)}")

    def validate(self) -> None:
        if self.options.dtype is None:
            self.refuse_keys(("keep_dtype", "on_overflow"), "nothing is cast without dtype")

    def uses(self) -> Uses:
        return Uses(model=True, inputs=True)

    def is_graph(self) -> bool:
        return True

    def write(self, materials: Materials, path: Path) -> Details:
        from weightsmith.checks.random_ops import refuse_lost_noise
        from weightsmith.formats.runtime.export import graph_maker

        self.materials = materials
        require_toolchain(self)
        refuse_lost_noise(materials.model(), self.job.format, self.keeps_noise)
        materials.progress("exporting")
        with graph_maker(materials, self.dynamic_dims()) as make_graph:
            return self._write_graph(make_graph, path)

    def _write_graph(self, make_graph: Callable[[], Graph], path: Path) -> Details:
        """A graph holds the model, which can't be freed as long as the graph is in use."""
        from weightsmith.formats.runtime.export import exporting
        from weightsmith.formats.runtime.operators import naming_operators

        graph, model = make_graph(), self.materials.model()
        with model.session.lending(), exporting(model), naming_operators(self.job.format, graph):
            details = self.export(graph, path, self.tools) or {}
        signature = {"inputs": graph.inputs, "outputs": graph.outputs}
        return {side: [port.as_data() for port in ports] for side, ports in signature.items()} | details

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.formats.runtime.export import hold_to_own_weights

        if self.options.prune or (self.parent and self.parent.holds_weights and self.parent.is_lossy()):
            hold_to_own_weights(materials, self.dynamic_dims(), lambda: self.runner(materials, path, details))
        return {}

    @contextmanager
    def runner(self, materials: Materials, path: Path, details: Details) -> Iterator[Runner]:
        from weightsmith.formats.runtime.runner import running

        self.materials, self.details = materials, details
        with running(materials.model(), lambda: self.load(path, self.tools)) as run:
            yield run

    def timed(self, materials: Materials, path: Path, details: Details) -> AbstractContextManager[Loaded]:
        self.materials, self.details = materials, details
        return self.load(path, self.tools)

    def checked_dims(self, details: Details) -> list[str]:
        return self.dynamic_dims()

    def summary(self, details: Details) -> str:
        from weightsmith.transforms.cast import describe_cast

        return describe_cast(details["cast"]) if "cast" in details else ""

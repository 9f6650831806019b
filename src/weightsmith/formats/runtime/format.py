"""`RuntimeFormat`: a format whose file takes the model's place."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.formats.base import Details, Format, OptionsT, Uses
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import doc
from weightsmith.schema.dims import with_operands
from weightsmith.schema.model import ModelSpec
from weightsmith.toolchains.toolchain import ThisPython, Toolchain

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

    # For `export` and `load`: its `progress`, `warn`, `root` and `parent`.
    materials: Materials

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
        return ThisPython()

    def cast(self, graph: Graph) -> tuple[Graph, Details]:
        """For a runtime that computes as torch does: the graph under dtype, keep_dtype and on_overflow,
        and details for the manifest. It holds a copy of the model, and its ports keep their types."""
        if self.options.dtype is None:
            return graph, {}
        from weightsmith.formats.runtime.casting import cast_graph

        return cast_graph(graph, self.options, self.materials.threads)

    def dynamic_key(self) -> bool | tuple[str, ...]:
        given: bool | tuple[str, ...] | None = getattr(self.options, "dynamic", None)
        return "dynamic" in self.honours and (given is None or given)

    def dynamic_dims(self, spec: ModelSpec | None = None) -> list[str]:
        """An expression and the dimensions that it follows are dynamic together."""
        spec, dynamic = spec or self.job.spec, self.dynamic_key()
        if isinstance(dynamic, bool):
            return spec.named_dims if dynamic else []
        free = set(with_operands(dynamic, spec.dims))
        return [dim for dim in spec.named_dims if free.intersection(with_operands([dim], spec.dims))]

    def validate_artifact(self) -> None:
        super().validate_artifact()
        if "dynamic" not in self.honours:
            self.refuse_keys(("dynamic",), f"every size is fixed in a file of format {self.job.format}")
        known = [dim for graph in self.job.spec.by_graph().values() for dim in graph.named_dims]
        dynamic = self.dynamic_key()
        for dim in dynamic if known and isinstance(dynamic, tuple) else ():
            if dim not in known:
                raise WeightsmithError(
                    f"dynamic: no input's shape has the name '{dim}'.{suggestion(dim, known)}"
                )

    def validate(self) -> None:
        if self.options.dtype is None:
            self.refuse_keys(("keep_dtype", "on_overflow"), "nothing is cast without dtype")

    def uses(self) -> Uses:
        return Uses(model=True, inputs=True)

    def is_graph(self) -> bool:
        return True

    def write(self, materials: Materials, path: Path) -> Details:
        from weightsmith.checks.noise import refuse_lost_noise
        from weightsmith.formats.runtime.exporting import exporting, graph_of

        self.materials = materials
        refuse_lost_noise(materials.model(), self.job.format, self.keeps_noise)
        materials.progress("exporting")
        with graph_of(materials, self.dynamic_dims()) as graph, exporting(materials.model()):
            details = self.export(graph, path, self.tools) or {}
        signature = {"inputs": graph.inputs, "outputs": graph.outputs}
        return {side: [port.as_data() for port in ports] for side, ports in signature.items()} | details

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.formats.runtime.exporting import hold_to_own_weights

        if self.options.prune or (self.parent and self.parent.holds_weights and self.parent.is_lossy()):
            hold_to_own_weights(materials, self.dynamic_dims(), lambda: self.runner(materials, path, details))
        return {}

    @contextmanager
    def runner(self, materials: Materials, path: Path, details: Details) -> Iterator[Runner]:
        from weightsmith.formats.runtime.running import running

        self.materials = materials
        with running(materials.model(), lambda: self.load(path, self.tools)) as run:
            yield run

    def checked_dims(self, details: Details) -> list[str]:
        return self.dynamic_dims()

    def summary(self, details: Details) -> str:
        from weightsmith.transforms.cast import describe_cast

        return describe_cast(details["cast"]) if "cast" in details else ""

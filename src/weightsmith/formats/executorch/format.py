"""`format: executorch`: a .pte program, lowered to XNNPACK or left to the portable kernels."""

from __future__ import annotations

import json
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from weightsmith.formats.base import Details
from weightsmith.formats.executorch.tools import convert, load
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions
from weightsmith.schema.artifact import CAST_KEYS
from weightsmith.schema.base import doc

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.models.graph import Graph
    from weightsmith.toolchains.toolchain import Toolchain


class ExecutorchOptions(RuntimeOptions, frozen=True, kw_only=True):
    backend: Annotated[Literal["xnnpack", "portable"], doc("The kernels that run it.")] = "xnnpack"


class ExecutorchFormat(RuntimeFormat[ExecutorchOptions]):
    options_type = ExecutorchOptions
    suffix = ".pte"
    is_renamable = True
    viewer = "weightsmith.formats.executorch.viewer:ExecutorchViewer"
    honours = frozenset({"dynamic", *CAST_KEYS})
    dtypes = ("float32", "float16")
    requires = ("executorch",)

    def libraries(self) -> tuple[str, ...]:
        return ("executorch", "numpy", "torch")

    def write(self, materials: Materials, path: Path) -> Details:
        self._bounds = self._largest_sizes(materials)
        return super().write(materials, path) | {"bounds": self._bounds}

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details:
        from weightsmith.formats.runtime.handing import program_file

        graph, details = self.cast(graph)
        # `forward` takes its inputs by position, so methods of their own give the names.
        names = {
            "input_names": json.dumps([port.name for port in graph.inputs]),
            "output_names": json.dumps([port.name for port in graph.outputs]),
        }
        with program_file(graph, self._bounds) as source:
            tools.call(convert, source=source, path=path, backend=self.options.backend, names=names)
        return details

    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return tools.serve(load, path=path)

    def summary(self, details: Details) -> str:
        bounds = (f"{dim} up to {size}" for dim, size in details["bounds"].items())
        return ", ".join(filter(None, [self.options.backend, super().summary(details), *bounds]))

    def _largest_sizes(self, materials: Materials) -> dict[str, int]:
        """Memory is planned ahead, so a dynamic axis needs a bound: the largest size that is checked."""
        from weightsmith.checks.samples import sample_cases

        if not (dynamic := self.dynamic_dims()):
            return {}
        cases = materials.trials(dynamic).cases(with_probes=True)
        cases.add(islice(sample_cases(materials.model(), 1, dynamic), 1))
        sizes = [case.dims for case, _ in cases]
        # torch.export reckons with sizes of 2 or more.
        return {dim: max(2, *(each[dim] for each in sizes)) for dim in dynamic}

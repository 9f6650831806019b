"""`format: ncnn`: a .param and a .bin, converted by pnnx."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.ncnn.tools import convert, load
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions
from weightsmith.formats.runtime.pairs import graph_file

if TYPE_CHECKING:
    from weightsmith.models.graph import Graph
    from weightsmith.toolchains.toolchain import Toolchain


class NcnnFormat(RuntimeFormat[RuntimeOptions]):
    is_renamable = True
    viewer = "weightsmith.formats.ncnn.viewer:NcnnViewer"
    honours = frozenset({"dtype"})
    dtypes = ("float32", "float16")
    requires = ("ncnn", "pnnx")

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details:
        from weightsmith.formats.runtime.handing import trace_file

        names = [port.name for port in (*graph.inputs, *graph.outputs)]
        for name in names:
            # A name can't hold a space, which separates the fields of a .param, or be a number, which pnnx
            # uses itself.
            if not re.fullmatch(r"(?!\d+$)\S{1,255}", name) or names.count(name) > 1:
                raise WeightsmithError(
                    f"ncnn can't keep the name '{name}'. Each input and output needs a name of its own, "
                    "which has no spaces and is not a number."
                )
        inputs = {port.name: x for port, x in zip(graph.inputs, graph.example, strict=True)}
        results = graph.module.outputs(*(x.clone() for x in graph.example))
        outputs = {port.name: y.detach() for port, y in zip(graph.outputs, results, strict=True)}
        param = self._param(path)
        param.parent.mkdir(exist_ok=True)
        with trace_file(graph) as source:
            axes = tools.call(
                convert, source=source, path=param, half=self.is_half, inputs=inputs, outputs=outputs
            )
        shaped = [port.as_data() | {"shape": list(outputs[port.name].shape)} for port in graph.outputs]
        return {"outputs": shaped, "batch_axes": axes}

    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return tools.serve(
            load,
            path=self._param(path),
            half=self.is_half,
            threads=self.job.spec.threads,
            batch_axes=self.details["batch_axes"],
            outputs=self.details["outputs"],
        )

    def summary(self, details: Details) -> str:
        return "float16 weights" if self.is_half else ""

    def _param(self, path: Path) -> Path:
        return graph_file(path, self.graph, ".param")

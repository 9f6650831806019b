"""`format: litert`: a .tflite file, converted by litert-torch."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from weightsmith.formats.base import Details
from weightsmith.formats.litert.tools import convert, load
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions

if TYPE_CHECKING:
    from weightsmith.models.graph import Graph
    from weightsmith.toolchains.toolchain import Toolchain


class LitertFormat(RuntimeFormat[RuntimeOptions]):
    suffix = ".tflite"
    is_renamable = True
    viewer = "weightsmith.formats.litert.viewer:LitertViewer"
    honours = frozenset({"dtype"})
    dtypes = ("float32", "float16")
    requires = ("litert-torch",)

    def libraries(self) -> tuple[str, ...]:
        libraries = ("ai-edge-litert", "jax", "jaxlib", "litert-converter", "litert-torch", "numpy", "torch")
        return (*libraries, "ai-edge-quantizer") if self.is_half else libraries

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> None:
        from weightsmith.formats.runtime.handing import program_file

        with program_file(graph) as source:
            tools.call(
                convert,
                source=source,
                path=path,
                half=self.is_half,
                example=dict(zip((port.name for port in graph.inputs), graph.example, strict=True)),
                outputs=[port.name for port in graph.outputs],
                # Otherwise the converter narrows every 64-bit type to 32 bits, also in the inputs and
                # outputs.
                x64=any(port.dtype.endswith("64") for port in (*graph.inputs, *graph.outputs)),
            )

    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return tools.serve(load, path=path, threads=self.job.spec.threads)

    def summary(self, details: Details) -> str:
        return "float16 weights" if self.is_half else ""

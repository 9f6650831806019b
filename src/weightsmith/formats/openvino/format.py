"""`format: openvino`: OpenVINO's IR, from the model or from an ONNX artifact."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details, Uses
from weightsmith.formats.openvino.tools import from_onnx, from_torch, load
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions
from weightsmith.formats.runtime.pairs import graph_file
from weightsmith.formats.runtime.toolchains import require_toolchain
from weightsmith.toolchains.toolchain import ToolError

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.models.graph import Graph
    from weightsmith.toolchains.toolchain import Toolchain


class OpenvinoFormat(RuntimeFormat[RuntimeOptions]):
    is_renamable = True
    viewer = "weightsmith.formats.openvino.viewer:OpenvinoViewer"
    honours = frozenset({"dynamic", "dtype"})
    dtypes = ("float32", "float16")
    requires = ("openvino",)

    @property
    def onnx(self) -> RuntimeFormat[Any] | None:
        parent = self.parent
        return parent if isinstance(parent, RuntimeFormat) and parent.job.format == "onnx" else None

    def validate(self) -> None:
        if self.onnx:
            self.refuse_keys(
                ("keep", "drop", "prune", "dynamic", "call", "outputs"),
                f"'{self.onnx.job.name}' is an ONNX graph already. Set it there.",
            )

    def dynamic_key(self) -> bool | tuple[str, ...]:
        return self.onnx.dynamic_key() if self.onnx else super().dynamic_key()

    def uses(self) -> Uses:
        return Uses(weights=False) if self.onnx else super().uses()

    def libraries(self) -> tuple[str, ...]:
        return ("numpy", "openvino") if self.onnx else ("numpy", "openvino", "torch")

    def write(self, materials: Materials, path: Path) -> Details:
        if not (self.onnx and materials.parent):
            return super().write(materials, path)
        require_toolchain(self)
        materials.progress("converting")
        try:
            self.tools.call(from_onnx, source=materials.parent.path, path=self._xml(path), half=self.is_half)
        except ToolError as error:
            raise WeightsmithError(
                f"openvino can't convert {self.onnx.job.task}: {str(error)[:400]}"
            ) from None
        inherited = materials.parent.details
        return {key: inherited[key] for key in ("inputs", "outputs", "may_freeze") if key in inherited}

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> None:
        from weightsmith.formats.runtime.handing import trace_file

        with trace_file(graph) as source:
            tools.call(
                from_torch,
                source=source,
                path=self._xml(path),
                half=self.is_half,
                example=graph.example,
                inputs={port.name: port.shape for port in graph.inputs},
                outputs=[port.name for port in graph.outputs],
            )

    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return tools.serve(load, path=self._xml(path), threads=self.job.spec.threads)

    def may_freeze(self, details: Details) -> bool:
        return bool(details.get("may_freeze", True))

    def summary(self, details: Details) -> str:
        return "float16 weights" if self.is_half else ""

    def _xml(self, path: Path) -> Path:
        return graph_file(path.absolute(), self.graph, ".xml")

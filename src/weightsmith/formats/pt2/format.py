"""`format: pt2`: the archive that `torch.export.load` opens."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from weightsmith.formats.base import Details
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions
from weightsmith.formats.runtime.signature_file import SIGNATURE_FILE, write_signature
from weightsmith.toolchains.toolchain import Toolchain

if TYPE_CHECKING:
    from weightsmith.models.graph import Graph


class Pt2Format(RuntimeFormat[RuntimeOptions]):
    suffix = ".pt2"
    is_renamable = True
    viewer = "weightsmith.formats.pt2.viewer:Pt2Viewer"
    honours = frozenset({"dynamic", "dtype", "keep_dtype", "on_overflow"})

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details:
        import torch

        from weightsmith.formats.runtime.capture import exported

        graph, details = self.cast(graph)
        signature = {SIGNATURE_FILE: write_signature(graph.inputs, graph.outputs)}
        # Given a path, torch would name the folder inside the archive after it.
        with path.open("wb") as file:
            torch.export.save(exported(graph), file, extra_files=signature)
        return details

    @contextmanager
    def load(self, path: Path, tools: Toolchain) -> Iterator[Loaded]:
        import torch

        with path.open("rb") as file:
            module = torch.export.load(file).module()
        yield lambda inputs: module(*inputs.values())

    def keeps_noise(self, operator: str) -> bool:
        return True

    def keeps_control_flow(self) -> bool:
        # The exporter refuses a branch on a value, and the file refuses a size that takes another branch.
        return True

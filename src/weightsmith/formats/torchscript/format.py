"""`format: torchscript`: the archive that `torch.jit.load` and libtorch open."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions
from weightsmith.formats.runtime.signature_file import SIGNATURE_FILE, write_signature
from weightsmith.schema.base import doc
from weightsmith.toolchains.toolchain import Toolchain

if TYPE_CHECKING:
    from weightsmith.models.graph import Graph


class TorchScriptOptions(RuntimeOptions, frozen=True, kw_only=True):
    method: Annotated[
        Literal["trace", "script"], doc("Record one call, or compile the code with its branches and loops.")
    ] = "trace"
    freeze: Annotated[bool, doc("Turn the weights into constants of one inlined graph.")] = False


class TorchScriptFormat(RuntimeFormat[TorchScriptOptions]):
    options_type = TorchScriptOptions
    suffix = ".torchscript"
    is_renamable = True
    viewer = "weightsmith.formats.torchscript.viewer:TorchScriptViewer"
    honours = frozenset({"dynamic", "dtype", "keep_dtype", "on_overflow"})

    def validate(self) -> None:
        super().validate()
        if self.options.method == "script" and (
            self.options.keep_dtype or self.options.on_overflow == "keep"
        ):
            raise WeightsmithError(
                "`method: script` compiles the code as it is, so it can't keep some tensors in another type. "
                "Use `method: trace`, `on_overflow: clamp` or `dtype: bfloat16`."
            )

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details:
        import torch

        from weightsmith.formats.runtime.capture import traced
        from weightsmith.formats.torchscript.archive import save
        from weightsmith.formats.torchscript.scripting import script
        from weightsmith.formats.torchscript.unused import without_unused_weights
        from weightsmith.models.call_source import call_source

        graph, details = self.cast(graph)
        if self.options.method == "script":
            module = script(graph, call_source(self.materials.model()), self.options.dtype)
        else:
            module = traced(graph)
        if self.options.freeze:
            # Folding BatchNorm takes square roots, whose last bit depends on the CPU.
            module = torch.jit.freeze(module, optimize_numerics=False)
        with without_unused_weights(module):
            save(module, path, {SIGNATURE_FILE: write_signature(graph.inputs, graph.outputs)})
        return details

    @contextmanager
    def load(self, path: Path, tools: Toolchain) -> Iterator[Loaded]:
        import torch

        module = torch.jit.load(path)  # type: ignore[no-untyped-call]
        yield lambda inputs: module(*inputs.values())

    def keeps_noise(self, operator: str) -> bool:
        return True

    def keeps_control_flow(self) -> bool:
        return self.options.method == "script"

    def summary(self, details: Details) -> str:
        made = "traced" if self.options.method == "trace" else "scripted"
        return ", ".join(filter(None, [made, "frozen" * self.options.freeze, super().summary(details)]))

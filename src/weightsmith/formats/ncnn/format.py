"""`format: ncnn`: a .param and a .bin, converted by pnnx."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.ncnn.tools import convert, load
from weightsmith.formats.runtime.files import files_beside, find_graph_files, graph_file, graph_prefix
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions
from weightsmith.formats.viewer import Contents, Viewer

if TYPE_CHECKING:
    from weightsmith.models.graph import Graph
    from weightsmith.toolchains.toolchain import Toolchain


# The first line of a .param.
_MAGIC = b"7767517"


class NcnnViewer(Viewer):
    """Reads the inputs, outputs and layers in a .param. The .bin has no index, so no tensors are listed."""

    title = "an ncnn model"

    def recognizes(self, path: Path) -> bool:
        return bool(find_graph_files(path, ".param", _MAGIC))

    def contents(self, path: Path) -> Contents:
        files = find_graph_files(path, ".param", _MAGIC)
        properties = {}
        for file in files:
            for key, value in _describe_graph(file).items():
                properties[graph_prefix(file, files) + key] = value
        return Contents(properties, beside=files_beside(path, files))


class NcnnFormat(RuntimeFormat[RuntimeOptions]):
    """Converts a TorchScript trace. Every size is fixed."""

    is_renamable = True
    viewer = NcnnViewer
    honours = frozenset({"dtype"})
    dtypes = ("float32", "float16")
    requires = ("ncnn", "pnnx")

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details:
        from weightsmith.formats.runtime.capture import trace_file

        _refuse_unusable_names([port.name for port in (*graph.inputs, *graph.outputs)])
        inputs = {port.name: tensor for port, tensor in zip(graph.inputs, graph.example, strict=True)}
        results = graph.module.outputs(*(tensor.clone() for tensor in graph.example))
        outputs = {port.name: result.detach() for port, result in zip(graph.outputs, results, strict=True)}
        param_file = self._param_file(path)
        param_file.parent.mkdir(exist_ok=True)
        with trace_file(graph) as source:
            batch_axes = tools.call(
                convert, source=source, path=param_file, half=self.is_half, inputs=inputs, outputs=outputs
            )
        # `load` needs each output's shape, which ncnn doesn't keep exactly.
        ports = [port.as_data() | {"shape": list(outputs[port.name].shape)} for port in graph.outputs]
        return {"outputs": ports, "batch_axes": batch_axes}

    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return self._serve(path, tools, half=self.is_half, rounded=False)

    def may_run_in_float16(self) -> bool:
        # ncnn does so by default on ARM and on GPUs, and can't on x86.
        return self.is_half

    def load_rounded(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return self._serve(path, tools, half=False, rounded=True)

    def summary(self, details: Details) -> str:
        if self.is_half:
            return "float16 weights"
        return ""

    def _serve(
        self, path: Path, tools: Toolchain, half: bool, rounded: bool
    ) -> AbstractContextManager[Loaded]:
        return tools.serve(
            load,
            path=self._param_file(path),
            half=half,
            rounded=rounded,
            threads=self.materials.session().threads,
            batch_axes=self.details["batch_axes"],
            outputs=self.details["outputs"],
        )

    def _param_file(self, path: Path) -> Path:
        return graph_file(path, self.materials.graph, ".param")


def _refuse_unusable_names(names: list[str]) -> None:
    for name in names:
        # A name can't hold a space, which separates the fields of a .param, or be a number, which pnnx
        # uses itself.
        if not re.fullmatch(r"(?!\d+$)\S{1,255}", name) or names.count(name) > 1:
            raise WeightsmithError(
                f"ncnn can't keep the name '{name}'. Each input and output needs a name of its own, "
                "which has no spaces and is not a number."
            )


def _describe_graph(file: Path) -> dict[str, Any]:
    """A .param's inputs and outputs, and how many layers of each type it has."""
    _, counts, *lines = file.read_text(encoding="utf-8").splitlines()
    layers = [line.split() for line in lines if line.strip()]
    declared = int(counts.split()[0])
    if len(layers) != declared:
        raise ValueError(f"{file.name} has {len(layers)} of its {declared} layers")

    inputs: list[str] = []
    produced: list[str] = []
    consumed: set[str] = set()
    layer_types: Counter[str] = Counter()
    # After its two counts, a line has the blobs that the layer reads, those that it writes, and its settings.
    for layer_type, _name, input_count, output_count, *fields in layers:
        consumed.update(fields[: int(input_count)])
        written = fields[int(input_count) :][: int(output_count)]
        if layer_type == "Input":
            inputs += written
        else:
            produced += written
            layer_types[layer_type] += 1
    outputs = [blob for blob in produced if blob not in consumed]
    return {"inputs": inputs, "outputs": outputs, "layers": dict(layer_types.most_common())}

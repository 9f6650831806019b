"""`format: openvino`: OpenVINO's IR, from the model or from an ONNX artifact."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details, Uses
from weightsmith.formats.openvino.tools import Bounds, from_onnx, from_torch, load
from weightsmith.formats.runtime.files import files_beside, find_graph_files, graph_file, graph_prefix
from weightsmith.formats.runtime.format import (
    GraphFormat,
    Loaded,
    RuntimeFormat,
    RuntimeOptions,
    port_names,
    require_toolchain,
)
from weightsmith.formats.runtime.kind_files import write_in_folder
from weightsmith.formats.viewer import Contents, Viewer
from weightsmith.toolchains.toolchain import ToolCrashError, ToolError
from weightsmith.toolchains.wording import as_sentence

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

    from weightsmith.formats.materials import Materials, Parent
    from weightsmith.models.graph import Graph
    from weightsmith.tensors.tensor import Tensor
    from weightsmith.toolchains.toolchain import Toolchain


_MAGIC = b"<net "
# Our name for the letters that start OpenVINO's name of a dtype.
_DTYPE_KINDS = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint", "boolean": "bool"}


class OpenvinoViewer(Viewer):
    """Reads an IR's signature, operators and constants. The graph is XML, so this needs no OpenVINO."""

    title = "an OpenVINO model"

    def recognizes(self, path: Path) -> bool:
        return bool(find_graph_files(path, ".xml", _MAGIC))

    def contents(self, path: Path) -> Contents:
        from xml.etree import ElementTree

        from weightsmith.storage.digests import digest_file, digest_json
        from weightsmith.tensors.weights import Weights

        files = find_graph_files(path, ".xml", _MAGIC)
        properties: dict[str, Any] = {}
        tensors: dict[str, Tensor] = {}
        for file in files:
            net = ElementTree.parse(file).getroot()
            prefix = graph_prefix(file, files)
            properties |= {prefix + key: value for key, value in _describe_graph(net).items()}
            weights_file = file.with_suffix(".bin")
            if weights_file.is_file():
                tensors |= {prefix + name: tensor for name, tensor in _constants(net, weights_file)}
        # A kind's metadata, such as the classes' names, is a part of the model too.
        metadata = sorted(path.glob("*.yaml")) if path.is_dir() else []
        structure = digest_json([digest_file(file) for file in (*files, *metadata)])
        return Contents(properties, Weights(tensors), structure, files_beside(path, files))


class OpenvinoFormat(RuntimeFormat[RuntimeOptions]):
    """Converts a TorchScript trace, or the ONNX file that `from` names, to an .xml and a .bin."""

    is_renamable = True
    viewer = OpenvinoViewer
    honours = frozenset({"dynamic", "dtype"})
    dtypes = ("float32", "float16")
    requires = ("openvino",)

    @property
    def onnx_parent(self) -> GraphFormat[Any] | None:
        """The ONNX artifact that it is made from, if any."""
        if isinstance(self.parent, GraphFormat) and self.parent.job.format == "onnx":
            return self.parent
        return None

    def validate(self) -> None:
        if self.onnx_parent:
            self.refuse_keys(
                ("keep", "drop", "prune", "dynamic", "call", "outputs"),
                f"'{self.onnx_parent.job.name}' is an ONNX graph already. Set it there.",
            )

    def dynamic_key(self) -> bool | tuple[str, ...]:
        if self.onnx_parent:
            return self.onnx_parent.dynamic_key()
        return super().dynamic_key()

    def uses(self) -> Uses:
        if self.onnx_parent:
            return Uses(weights=False)
        return super().uses()

    def libraries(self) -> tuple[str, ...]:
        if self.onnx_parent:
            return ("numpy", "openvino")
        return ("numpy", "openvino", "torch")

    def write(self, materials: Materials, path: Path) -> Details:
        # An ONNX parent has the same metadata, so its file covers that for staleness.
        files = self.kind_files(materials)
        if self.onnx_parent and materials.parent:
            details = self._convert_onnx(materials, self.onnx_parent, materials.parent, path)
        else:
            details = super().write(materials, path)
        write_in_folder(files, path)
        return details

    def _convert_onnx(
        self, materials: Materials, onnx: GraphFormat[Any], parent: Parent, path: Path
    ) -> Details:
        self.materials = materials
        require_toolchain(self)
        materials.progress("converting")
        inherited = parent.details
        try:
            self.tools.call(
                from_onnx,
                source=parent.path,
                path=self._xml_file(path),
                half=self.is_half,
                inputs=port_names(inherited["inputs"]),
                outputs=port_names(inherited["outputs"]),
                bounds=self._bounds(port_names(inherited["inputs"])),
            )
        except (ToolError, ToolCrashError) as error:
            raise WeightsmithError(
                f"openvino can't convert {onnx.job.task}: {as_sentence(str(error))} "
                "Leave out `from`, so that the model itself is converted, or give that artifact another "
                "`opset`, `exporter` or `quantize`."
            ) from None
        details = {key: inherited[key] for key in ("inputs", "outputs", "may_freeze") if key in inherited}
        return details | self.range_details()

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> None:
        from weightsmith.formats.runtime.capture import trace_file

        with trace_file(graph) as source:
            tools.call(
                from_torch,
                source=source,
                path=self._xml_file(path),
                half=self.is_half,
                example=graph.example,
                inputs={port.name: port.shape for port in graph.inputs},
                outputs=[port.name for port in graph.outputs],
                bounds=self._bounds([port.name for port in graph.inputs]),
            )

    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return tools.serve(
            load,
            path=self._xml_file(path),
            threads=self.materials.session().threads,
            input_names=port_names(self.details["inputs"]),
            output_names=port_names(self.details["outputs"]),
        )

    def workarounds(self) -> dict[str, dict[str, Any]]:
        if self.onnx_parent:
            return {"without `from`": {"from": None}}
        return super().workarounds()

    def last_resort(self, frames: str) -> str:
        if frames:
            return super().last_resort(frames)
        return "Try OpenVINO's other converter: add an artifact of format onnx, and name it under `from`."

    def summary(self, details: Details) -> str:
        if self.is_half:
            return "float16 weights"
        return ""

    def _bounds(self, names: list[str]) -> Bounds:
        """The declared ranges, for inputs that have these names. OpenVINO has no place for `multiple_of`."""
        ranges = self.size_ranges()
        bounds: Bounds = {}
        for name, tensor in zip(names, self.job.spec.tensors.values(), strict=False):
            for index, axis in enumerate(tensor.axes):
                if isinstance(axis, str) and axis in ranges:
                    limits = ranges[axis].limits
                    bounds.setdefault(name, []).append([index, limits.get("min", 0), limits.get("max", -1)])
        return bounds

    def _xml_file(self, path: Path) -> Path:
        return graph_file(path.absolute(), self.materials.graph, ".xml")


def _describe_graph(net: Element) -> dict[str, Any]:
    """The graph's inputs and outputs, and how many operators of each type it has."""
    layers = net.findall("layers/layer")
    # The XPath of the port that feeds each layer.
    sources = {
        edge.get("to-layer"): f"layers/layer[@id='{edge.get('from-layer')}']"
        f"/output/port[@id='{edge.get('from-port')}']"
        for edge in net.iterfind("edges/edge")
    }
    inputs = [
        _describe_port(port, layer.find("data"))
        for layer in layers
        if layer.get("type") == "Parameter" and (port := layer.find("output/port")) is not None
    ]
    outputs = [net.find(sources[layer.get("id")]) for layer in layers if layer.get("type") == "Result"]
    operators = Counter(layer.get("type") for layer in layers)
    for layer_type in ("Parameter", "Result", "Const"):
        del operators[layer_type]
    return {
        "inputs": inputs,
        "outputs": [_describe_port(port) for port in outputs if port is not None],
        "operators": dict(operators.most_common()),
    }


def _describe_port(port: Element, parameter: Element | None = None) -> str:
    # A dynamic axis has the size -1.
    axes = [(dim.text or "").replace("-1", "?") for dim in port.iterfind("dim")]
    if parameter is not None and ".." in parameter.get("shape", ""):
        # Only the parameter's own shape has an axis's bounds, such as 32..1024.
        axes = parameter.get("shape", "").split(",")
    return f"{port.get('names', '')}: {_dtype(port.get('precision', ''))} [{', '.join(axes)}]"


def _dtype(name: str) -> str:
    """Our name for one of OpenVINO's, such as `float32` for `FP32` or `f32`."""
    return re.sub(r"^[a-z]+", lambda kind: _DTYPE_KINDS.get(kind[0], kind[0]), name.lower())


def _constants(net: Element, weights_file: Path) -> Iterator[tuple[str, Tensor]]:
    import numpy as np

    from weightsmith.tensors.tensor import ArrayTensor

    # An empty file can't be mapped.
    content = np.empty(0, "u1")
    if weights_file.stat().st_size:
        content = np.memmap(weights_file, "u1", "r")
    for index, layer in enumerate(net.iter("layer")):
        data = layer.find("data")
        if layer.get("type") != "Const" or data is None:
            continue
        array: Any = np.frombuffer(content, "u1", int(data.attrib["size"]), int(data.attrib["offset"]))
        dtype = _dtype(data.attrib["element_type"])
        # Types of less than a byte are shown as their bytes.
        if re.fullmatch(r"bool|u?int(8|16|32|64)|b?float(16|32|64)", dtype):
            shape = [int(size) for size in re.findall(r"\d+", data.attrib["shape"])]
            array = array.view(dtype).reshape(shape)
        yield f"{index} {layer.get('name')}", ArrayTensor(array)

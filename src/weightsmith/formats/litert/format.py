"""`format: litert`: a .tflite file, converted by litert-torch."""

from __future__ import annotations

from collections import defaultdict
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.formats.base import Details
from weightsmith.formats.litert.tools import convert, load
from weightsmith.formats.runtime.files import FlatTable, has_identifier
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions, port_names
from weightsmith.formats.runtime.kind_files import append_as_archive, output_units
from weightsmith.formats.viewer import Contents, Viewer

if TYPE_CHECKING:
    from weightsmith.models.graph import Graph
    from weightsmith.tensors.weights import Weights
    from weightsmith.toolchains.toolchain import Toolchain


# The numbers of types and fields below are those of LiteRT's schema.fbs.
_DTYPES = {
    0: "float32",
    1: "float16",
    2: "int32",
    3: "uint8",
    4: "int64",
    6: "bool",
    7: "int16",
    9: "int8",
    10: "float64",
}
_MODEL_GRAPHS = 2
_MODEL_BUFFERS = 4
_MODEL_SIGNATURES = 7
_GRAPH_TENSORS = 0
_GRAPH_INPUTS = 1
_GRAPH_OUTPUTS = 2
_GRAPH_OPERATORS = 3
_SIGNATURE_INPUTS = 0
_SIGNATURE_OUTPUTS = 1
_PORT_NAME = 0
_PORT_TENSOR = 1
_TENSOR_SHAPE = 0
_TENSOR_DTYPE = 1
_TENSOR_BUFFER = 2
_TENSOR_NAME = 3
_BUFFER_DATA = 0
_BUFFER_OFFSET = 1
_BUFFER_SIZE = 2


class LitertViewer(Viewer):
    """Reads a .tflite file's signature and weights, without LiteRT."""

    title = "a LiteRT model"

    def recognizes(self, path: Path) -> bool:
        return has_identifier(path, b"TFL3")

    def contents(self, path: Path) -> Contents:
        model = FlatTable.root(path)
        properties = {
            "inputs": _describe_ports(model, _GRAPH_INPUTS, _SIGNATURE_INPUTS),
            "outputs": _describe_ports(model, _GRAPH_OUTPUTS, _SIGNATURE_OUTPUTS),
            "operators": sum(len(graph.tables(_GRAPH_OPERATORS)) for graph in model.tables(_MODEL_GRAPHS)),
        }
        return Contents(properties, _read_weights(model))


class LitertFormat(RuntimeFormat[RuntimeOptions]):
    """Converts a torch.export program. Every size is fixed."""

    suffix = ".tflite"
    is_renamable = True
    viewer = LitertViewer
    honours = frozenset({"dtype"})
    dtypes = ("float32", "float16")
    requires = ("litert-torch",)

    def libraries(self) -> tuple[str, ...]:
        libraries = ("ai-edge-litert", "jax", "jaxlib", "litert-converter", "litert-torch", "numpy", "torch")
        if self.is_half:
            return (*libraries, "ai-edge-quantizer")
        return libraries

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details:
        from weightsmith.formats.runtime.capture import program_file

        files, units = self.kind_files(self.materials), output_units(self, self.materials)
        example = {port.name: tensor for port, tensor in zip(graph.inputs, graph.example, strict=True)}
        # Without x64, the converter narrows every 64-bit type to 32 bits, also in the inputs and outputs.
        has_64_bit_port = any(port.dtype.endswith("64") for port in (*graph.inputs, *graph.outputs))
        with program_file(graph) as source:
            tools.call(
                convert,
                source=source,
                path=path,
                half=self.is_half,
                example=example,
                outputs=[port.name for port in graph.outputs],
                x64=has_64_bit_port,
                units=units,
            )
        append_as_archive(files, path)
        return {"output_units": units} if units else {}

    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return tools.serve(
            load,
            path=path,
            threads=self.materials.session().threads,
            output_names=port_names(self.details["outputs"]),
            units=self.details.get("output_units", {}),
        )

    def summary(self, details: Details) -> str:
        if self.is_half:
            return "float16 weights"
        return ""


def _describe_ports(model: FlatTable, graph_field: int, signature_field: int) -> list[str]:
    """A line for each input or output of the first graph, under its name in the first signature."""
    # A tensor has several names if the model returns it more than once.
    names = defaultdict(list)
    signatures = model.tables(_MODEL_SIGNATURES)
    if signatures:
        for port in signatures[0].tables(signature_field):
            names[port.number(_PORT_TENSOR, size=4)].append(port.text(_PORT_NAME))

    graph = model.tables(_MODEL_GRAPHS)[0]
    tensors = graph.tables(_GRAPH_TENSORS)
    lines = []
    for index in graph.array(graph_field, "<i4").tolist():
        tensor = tensors[index]
        name = names[index].pop(0) if names[index] else tensor.text(_TENSOR_NAME)
        dtype = _DTYPES.get(tensor.number(_TENSOR_DTYPE, size=1), "?")
        lines.append(f"{name}: {dtype} {tensor.array(_TENSOR_SHAPE, '<i4').tolist()}")
    return lines


def _read_weights(model: FlatTable) -> Weights:
    """The tensors that hold data. One of an unknown type is given as its bytes."""
    from weightsmith.tensors.tensor import ArrayTensor
    from weightsmith.tensors.weights import Weights

    buffers = model.tables(_MODEL_BUFFERS)
    tensors = [tensor for graph in model.tables(_MODEL_GRAPHS) for tensor in graph.tables(_GRAPH_TENSORS)]
    weights = {}
    for index, tensor in enumerate(tensors):
        array = _bytes_of(buffers[tensor.number(_TENSOR_BUFFER, size=4)])
        if len(array) == 0:
            continue
        dtype = _DTYPES.get(tensor.number(_TENSOR_DTYPE, size=1))
        if dtype:
            array = array.view(dtype).reshape(tensor.array(_TENSOR_SHAPE, "<i4"))
        weights[f"{index} {tensor.text(_TENSOR_NAME)}"] = ArrayTensor(array)
    return Weights(weights)


def _bytes_of(buffer: FlatTable) -> Any:
    import numpy as np

    # A large model keeps its weights after the tables.
    offset = buffer.number(_BUFFER_OFFSET, size=8)
    if offset > 1:
        return np.frombuffer(buffer.content, "u1", buffer.number(_BUFFER_SIZE, size=8), offset)
    return buffer.array(_BUFFER_DATA, "u1")

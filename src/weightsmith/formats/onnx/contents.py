"""An ONNX file of any origin, as a header, a table of nodes and lazy tensors."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.names import unused_name
from weightsmith.formats.onnx.ports import port_of
from weightsmith.storage.digests import digest_bytes
from weightsmith.tensors.dtypes import DTYPES, FLOAT32, INT64
from weightsmith.tensors.tensor import Array, StreamTensor, Tensor
from weightsmith.tensors.weights import Weights

_SHOWN_CHARACTERS = 60


class OnnxFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.model = files.load(path)
            taken: set[str] = set()
            # Sibling subgraphs may use one name twice.
            self.initializers = {
                unused_name(value.name or "", taken): tensor
                for value, tensor in files.initializers(self.model)
            }
            self.header, self.nodes, self.weights = self._header(), self._nodes(), self._weights()
            # Text that isn't UTF-8 comes back as bytes, and fails here.
            json.dumps([self.header, self.nodes, list(self.initializers), self.data_files()])
        except WeightsmithError:
            raise
        except OSError as error:
            raise WeightsmithError(f"{path} can't be read: {error.strerror}") from error
        except Exception as error:
            raise WeightsmithError(f"{path} is not a whole ONNX model: it is truncated or corrupt") from error
        # The opsets follow the graph, so a file that is cut between the two still parses.
        if not self.model.opset_imports or not self.model.graph.outputs:
            raise WeightsmithError(f"{path} is not a whole ONNX model: it lacks its graph or its opset")

    def data_files(self) -> list[str]:
        tensors = self.initializers.values()
        return sorted(set(filter(None, map(_data_file, tensors))))

    def _header(self) -> dict[str, Any]:
        model, graph = self.model, self.model.graph
        return {
            "ir_version": model.ir_version,
            "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
            "producer": " ".join(filter(None, (model.producer_name, model.producer_version))),
            "metadata": dict(model.metadata_props),
            # Before IR version 4, initializers had to be listed as inputs too.
            "inputs": [port_of(value).as_data() for value in graph.inputs if not value.is_initializer()],
            "outputs": [port_of(value).as_data() for value in graph.outputs],
        }

    def _nodes(self) -> dict[str, dict[str, Any]]:
        """What each node computes, under its name, or else under its first output's."""
        bodies: list[ir.Graph | ir.Function] = [self.model.graph, *self.model.functions.values()]
        taken: set[str] = set()
        return {
            unused_name(node.name or next((value.name or "" for value in node.outputs), ""), taken): {
                "operator": _operator(node),
                "inputs": [value.name if value else "" for value in node.inputs],
                "outputs": [value.name for value in node.outputs],
                **{f"attribute {name}": self._attribute(each) for name, each in node.attributes.items()},
            }
            for body in bodies
            for node in ir.traversal.RecursiveGraphIterator(body)
        }

    def _weights(self) -> Weights:
        """The initializers. A data file is opened only when its tensors are read."""
        return Weights({name: self._lazy(name, tensor) for name, tensor in self.initializers.items()})

    def _lazy(self, name: str, tensor: ir.TensorProtocol) -> Tensor:
        dtype = DTYPES.get(dtype_name(tensor))
        # Types that torch lacks are widened, and strings travel as their digests.
        fallback = FLOAT32 if tensor.dtype.is_floating_point() else INT64

        def pieces() -> Iterator[Array]:
            array = np.ascontiguousarray(self._elements(name, tensor)).reshape(-1)
            if dtype:
                yield array.view(dtype.storage)
            elif tensor.dtype == ir.DataType.STRING:
                yield np.array([int(digest_bytes(bytes(text))[:15], 16) for text in array], np.int64)
            else:
                yield array.astype(fallback.storage)

        return StreamTensor(dtype or fallback, tensor.shape.numpy(), pieces)

    def _elements(self, name: str, tensor: ir.TensorProtocol) -> Array:
        try:
            return tensor.numpy()
        except Exception as error:
            where = f" from the data file {_data_file(tensor)}" if _data_file(tensor) else ""
            raise WeightsmithError(f"{self.path}: '{name}' can't be read{where}: {error}") from error

    def _attribute(self, attribute: ir.Attr) -> str:
        if attribute.is_ref():
            return f"@{attribute.ref_attr_name}"
        if attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            # Their nodes are listed with the others.
            graphs = [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value
            return str([[value.name for value in (*graph.inputs, *graph.outputs)] for graph in graphs])
        if attribute.type == ir.AttributeType.TENSOR:
            tensor = attribute.as_tensor()
            array = self._elements(attribute.name, tensor)
            content = str(array.tolist()) if array.size <= 8 else digest_bytes(array.tobytes())[:16]
            return f"{dtype_name(tensor)} {list(array.shape)} {content}"
        text = str(attribute.value)
        if len(text) <= _SHOWN_CHARACTERS:
            return text
        return f"{text[:_SHOWN_CHARACTERS]}... {digest_bytes(text.encode())[:16]}"


def _data_file(tensor: ir.TensorProtocol) -> str:
    return str(tensor.location) if isinstance(tensor, ir.ExternalTensor) and tensor.base_dir else ""


def dtype_name(tensor: ir.TensorProtocol) -> str:
    return "string" if tensor.dtype == ir.DataType.STRING else tensor.dtype.numpy().name


def _operator(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type

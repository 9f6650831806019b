"""An ONNX model on disk: one file where it fits, else a data file beside it.

Large weights are never in memory together. They stay in their file until each is read or copied.
"""

import copy
import io
import math
import mmap
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from weightsmith.formats.onnx.protobuf_stream import with_weights_replaced

# Protocol buffers can't hold more.
LARGEST_FILE = 2**31 - 1
# Shape inference reads small tensors, and can't follow them into a data file.
SMALLEST_EXTERNAL = 1024
# Smaller weights are read with the graph.
SMALLEST_LEFT = 1 << 16
# More than a node takes with its names, attributes and types.
_BYTES_PER_NODE = 1024


def data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


class _Stored(ir.ExternalTensor):
    """It leaves memory with the last array that was read from it."""

    def numpy(self) -> Any:
        return ir.ExternalTensor.numpy(copy.copy(self))

    def __array__(self, dtype: Any = None) -> Any:
        return self.numpy().__array__(dtype)

    def tobytes(self) -> bytes:
        self.tofile(buffer := io.BytesIO())
        return buffer.getvalue()


@dataclass
class _Piece:
    tensor: ir.TensorProtocol

    def __len__(self) -> int:
        return self.tensor.nbytes


def outline(path: Path, location: str | None = None) -> onnx.ModelProto:
    """The model, whose large weights are external data at their place in the file itself."""
    places: dict[int, slice] = {}
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:

        def leave(index: int, place: slice) -> bytes:
            if place.stop - place.start < SMALLEST_LEFT:
                return mapped[place]
            places[index] = place
            return b""

        with memoryview(mapped) as data:
            model: onnx.ModelProto = onnx.ModelProto.FromString(b"".join(with_weights_replaced(data, leave)))  # type: ignore[arg-type]
    for index, place in places.items():
        tensor, length = model.graph.initializer[index], place.stop - place.start
        if math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize) != length:
            raise DecodeError(f"the bytes of '{tensor.name}' don't fit its shape")
        onnx.external_data_helper.set_external_data(tensor, location or path.name, place.start, length)
        tensor.ClearField("raw_data")
    return model


def load(path: Path) -> ir.Model:
    """The file must stay until its weights have been read."""
    model = ir.serde.deserialize_model(outline(path))
    ir.external_data.set_base_dir(model.graph, path.parent)
    for value, tensor in initializers(model):
        if isinstance(tensor, ir.ExternalTensor):
            # A data file may not be a link, but the model's own file may.
            location, folder = (
                (path.absolute(), "") if tensor.location == path.name else (tensor.location, path.parent)
            )
            value.const_value = _Stored(
                location,
                tensor.offset,
                tensor.length,
                tensor.dtype,
                shape=tensor.shape,
                name=tensor.name,
                doc_string=tensor.doc_string,
                base_dir=folder,
            )
    return model


def save(model: ir.Model, path: Path) -> None:
    """Write the model, which must not have been loaded from `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data_file(path).unlink(missing_ok=True)
    if size_bound(model) > LARGEST_FILE:
        ir.save(model, path, "protobuf", data_file(path).name, size_threshold_bytes=SMALLEST_EXTERNAL)
    else:
        _save_in_one_file(model, path)


def _save_in_one_file(model: ir.Model, path: Path) -> None:
    """The same bytes as protobuf would write."""
    large: dict[ir.Value, _Piece] = {}
    with ExitStack() as undo:
        for value, tensor in initializers(model):
            is_large = tensor.nbytes >= SMALLEST_LEFT and value.graph is model.graph
            if is_large and not isinstance(tensor, ir.serde.TensorProtoTensor | ir.StringTensor):
                large[value] = _Piece(tensor)
            if value in large or isinstance(tensor, ir.ExternalTensor):
                undo.callback(setattr, value, "const_value", tensor)
                value.const_value = _inline(tensor, is_hollow=value in large)
        data = memoryview(ir.to_proto(model).SerializeToString())
    values = [value for value in model.graph.initializers.values() if value.const_value is not None]
    with open(path, "wb") as file:
        for piece in with_weights_replaced(data, lambda n, place: large.get(values[n]) or data[place]):
            if isinstance(piece, _Piece):
                piece.tensor.tofile(file)  # type: ignore[attr-defined]
            else:
                file.write(piece)  # type: ignore[arg-type]


def _inline(tensor: ir.TensorProtocol, is_hollow: bool) -> ir.TensorProtocol:
    content = ir.tensor([], tensor.dtype) if is_hollow else tensor
    return ir.LazyTensor(
        lambda: content,
        tensor.dtype,
        ir.Shape(tensor.shape.numpy()),
        name=tensor.name,
        doc_string=tensor.doc_string,
    )


def move(source: Path, target: Path) -> None:
    """Move a saved model into another folder. The name stays, since the file holds its data file's."""
    source.replace(target)
    if data_file(source).exists():
        data_file(source).replace(data_file(target))


def initializers(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Those of subgraphs too. The caller may change the graphs meanwhile."""
    for value in [value for graph in model.graphs() for value in graph.initializers.values()]:
        if value.const_value is not None:
            yield value, value.const_value


def size_bound(model: ir.Model) -> int:
    """At least what the model takes as one file."""
    size = sum(tensor.nbytes for _, tensor in initializers(model))
    for node in model.graph.all_nodes():
        constants = (each for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR)
        size += _BYTES_PER_NODE + sum(constant.as_tensor().nbytes for constant in constants)
    return size

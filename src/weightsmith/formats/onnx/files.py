"""Loading and saving ONNX models: as one file where that fits, else with a data file beside it.

Large weights are never in memory together. They stay in their file until each is read or copied.
"""

import copy
import io
import math
import mmap
from collections.abc import Iterator, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from weightsmith.formats.onnx.data_names import PLAIN_ENDING, fetched_name, graph_naming
from weightsmith.formats.onnx.protobuf_stream import with_weights_replaced

# Protocol buffers can't hold more.
LARGEST_FILE = 2**31 - 1
# Smaller tensors never go into a data file: shape inference reads them, and can't follow them there.
SMALLEST_EXTERNAL = 1024
# A weight of this many bytes stays on disk. Smaller ones are read with the graph.
LARGE_WEIGHT = 1 << 16
# More than a node takes with its names, attributes and types.
_BYTES_PER_NODE = 1024


class _DiskTensor(ir.ExternalTensor):
    """An external tensor that keeps no mapping of its file, so its memory is freed with its last array."""

    def numpy(self) -> Any:
        return ir.ExternalTensor.numpy(copy.copy(self))

    def __array__(self, dtype: Any = None) -> Any:
        return self.numpy().__array__(dtype)

    def tobytes(self) -> bytes:
        buffer = io.BytesIO()
        self.tofile(buffer)
        return buffer.getvalue()


@dataclass
class _StreamedWeight:
    """Stands for a tensor's bytes among the pieces of a file, until they are written."""

    tensor: ir.TensorProtocol

    def __len__(self) -> int:
        return self.tensor.nbytes


def data_file(path: Path) -> Path:
    """Where the weights of a model at `path` are, if they don't fit in its own file."""
    fetched = path.with_name(fetched_name(path.name))
    if fetched.exists():
        return fetched
    return path.with_name(path.name + PLAIN_ENDING)


def rename_data_for_fetching(path: Path) -> None:
    """Give a saved model's data file, if it has one, the name that Optimum and transformers.js ask for."""
    if data_file(path).exists():
        name = fetched_name(path.name)
        path.write_bytes(graph_naming(path, name))
        data_file(path).replace(path.with_name(name))


def initializers(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Each initializer with its tensor, in subgraphs too. The caller may change the graphs meanwhile."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    for value in values:
        if value.const_value is not None:
            yield value, value.const_value


def load_proto(path: Path, location: str | None = None) -> onnx.ModelProto:
    """The model without its large weights. They become external data, at their place in the file itself.

    `location` is the name by which they refer to that file, if not its own.
    """
    large_weights: dict[int, slice] = {}
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:

        def omit_if_large(index: int, place: slice) -> bytes:
            if place.stop - place.start < LARGE_WEIGHT:
                return mapped[place]
            large_weights[index] = place
            return b""

        with memoryview(mapped) as data:
            pieces = with_weights_replaced(data, omit_if_large)
    model: onnx.ModelProto = onnx.ModelProto.FromString(b"".join(pieces))  # type: ignore[arg-type]

    for index, place in large_weights.items():
        tensor = model.graph.initializer[index]
        length = place.stop - place.start
        if math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize) != length:
            raise DecodeError(f"the bytes of '{tensor.name}' don't fit its shape")
        onnx.external_data_helper.set_external_data(tensor, location or path.name, place.start, length)
        tensor.ClearField("raw_data")
    return model


def load(path: Path) -> ir.Model:
    """The model, with its large weights left on disk. The file must stay until they have been read."""
    model = ir.serde.deserialize_model(load_proto(path))
    ir.external_data.set_base_dir(model.graph, path.parent)
    for value, tensor in initializers(model):
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        if tensor.location == path.name:
            # onnx-ir refuses a link for a data file in a folder, but the model's own file may be a link.
            value.const_value = _disk_tensor(tensor, path.absolute(), base_dir="")
        else:
            value.const_value = _disk_tensor(tensor, tensor.location, base_dir=path.parent)
    return model


def load_copy(path: Path) -> ir.Model:
    """As `load`, for a copy that is edited and given to `runtime.open_edited`, but never saved.

    Its weights refer to their file by its name alone, as onnxruntime requires. The main graph's inner values
    have no types: reading them would take a third of the time, and onnxruntime infers them again.
    """
    proto = load_proto(path)
    del proto.graph.value_info[:]
    model = ir.serde.deserialize_model(proto)
    for value, tensor in initializers(model):
        if isinstance(tensor, ir.ExternalTensor):
            value.const_value = _disk_tensor(tensor, tensor.location, base_dir=path.parent)
    return model


def infer_dtypes(path: Path) -> dict[str, ir.DataType]:
    """The element type of each tensor in the file by its name, as far as it can be inferred."""
    model = load_proto(path)
    # The weights are declared as inputs, since inference would copy them twice.
    for tensor in model.graph.initializer:
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    del model.graph.initializer[:]

    dtypes = {}
    graphs = [onnx.shape_inference.infer_shapes(model).graph]
    while graphs:
        graph = graphs.pop()
        for value in (*graph.input, *graph.value_info, *graph.output):
            if element_type := value.type.tensor_type.elem_type:
                dtypes[value.name] = ir.DataType(element_type)
        for node in graph.node:
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return dtypes


def save(model: ir.Model, path: Path) -> None:
    """Write the model, which must not have been loaded from `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data_file(path).unlink(missing_ok=True)
    if size_bound(model) > LARGEST_FILE:
        ir.save(model, path, "protobuf", data_file(path).name, size_threshold_bytes=SMALLEST_EXTERNAL)
    else:
        _save_in_one_file(model, path)


def move(source: Path, target: Path) -> None:
    """Move a saved model into another folder. Its name must stay, since it names its data file."""
    source.replace(target)
    if data_file(source).exists():
        data_file(source).replace(target.with_name(data_file(source).name))


def size_bound(model: ir.Model) -> int:
    """An upper bound for the bytes that the model takes as one file."""
    size = sum(tensor.nbytes for _, tensor in initializers(model))
    for node in model.graph.all_nodes():
        size += _BYTES_PER_NODE
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.TENSOR:
                size += attribute.as_tensor().nbytes
    return size


def _disk_tensor(tensor: ir.ExternalTensor, location: Any, base_dir: Path | str) -> _DiskTensor:
    return _DiskTensor(
        location,
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name,
        doc_string=tensor.doc_string,
        base_dir=base_dir,
    )


def _save_in_one_file(model: ir.Model, path: Path) -> None:
    """Write the same bytes as protobuf would, but with one large weight in memory at a time."""
    data, streamed = _serialize_without_large_weights(model)
    values = [value for value in model.graph.initializers.values() if value.const_value is not None]

    def weight_bytes(index: int, place: slice) -> Sized:
        if values[index] in streamed:
            return streamed[values[index]]
        return data[place]

    with open(path, "wb") as file:
        for piece in with_weights_replaced(data, weight_bytes):
            if isinstance(piece, _StreamedWeight):
                piece.tensor.tofile(file)  # type: ignore[attr-defined]
            else:
                file.write(piece)  # type: ignore[arg-type]


def _serialize_without_large_weights(model: ir.Model) -> tuple[memoryview, dict[ir.Value, _StreamedWeight]]:
    """The model's bytes, in which the main graph's large weights are empty, and those weights."""
    streamed: dict[ir.Value, _StreamedWeight] = {}
    with ExitStack() as undo:
        for value, tensor in initializers(model):
            is_large = tensor.nbytes >= LARGE_WEIGHT and value.graph is model.graph
            # These two are not always serialized as raw bytes.
            if is_large and not isinstance(tensor, ir.serde.TensorProtoTensor | ir.StringTensor):
                streamed[value] = _StreamedWeight(tensor)
                content = ir.tensor([], tensor.dtype)
            elif isinstance(tensor, ir.ExternalTensor):
                content = tensor
            else:
                continue
            undo.callback(setattr, value, "const_value", tensor)
            value.const_value = _inline_tensor(tensor, content)
        return memoryview(ir.to_proto(model).SerializeToString()), streamed


def _inline_tensor(tensor: ir.TensorProtocol, content: ir.TensorProtocol) -> ir.TensorProtocol:
    """A tensor that is serialized with the name, type and shape of `tensor` and the bytes of `content`."""
    return ir.LazyTensor(
        lambda: content,
        tensor.dtype,
        ir.Shape(tensor.shape.numpy()),
        name=tensor.name,
        doc_string=tensor.doc_string,
    )

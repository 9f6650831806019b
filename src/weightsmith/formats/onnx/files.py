"""An ONNX model on disk: one file where it fits, else a data file beside it."""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

# Protocol buffers can't hold more.
LARGEST_FILE = 2**31 - 1
# Shape inference reads small tensors, and can't follow them into a data file.
SMALLEST_EXTERNAL = 1024
# More than a node takes with its names, attributes and types.
_BYTES_PER_NODE = 1024


def data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def load(path: Path) -> ir.Model:
    """Tensors in a data file stay there until they are read."""
    return ir.load(path, format="protobuf")


def save(model: ir.Model, path: Path) -> None:
    """Write the model, which must not have been loaded from `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data_file(path).unlink(missing_ok=True)
    if size_bound(model) > LARGEST_FILE:
        ir.save(model, path, "protobuf", data_file(path).name, size_threshold_bytes=SMALLEST_EXTERNAL)
    else:
        ir.save(ir.external_data.load_to_model(model), path, "protobuf")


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

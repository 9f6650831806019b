"""The key `initializers`: arrays that no node uses, which consumers find by their position at the end."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.onnx.graph import claim_names, tensor_of
from weightsmith.models.data import load_array
from weightsmith.storage.digests import digest_bytes

# The arrays by their names, in the order in which the graph ends with them.
TrailingArrays = dict[str, ir.TensorProtocol]


def read_trailing(paths: Mapping[str, str], root: Path) -> TrailingArrays:
    """Load the files that the key names."""
    arrays = {}
    for name, path in paths.items():
        array = load_array(path, name, root)
        if array.dtype.kind not in "fiub":
            raise WeightsmithError(f"initializers.{name}: {path} must hold numbers, not {array.dtype}")
        in_native_order = array.astype(array.dtype.newbyteorder("="), order="C")
        arrays[name] = ir.tensor(in_native_order, name=name)
    return arrays


def detach_trailing(graph: ir.Graph, described: Details) -> TrailingArrays:
    """Take the arrays that `describe_trailing` has listed out of a graph. Passes would drop or cast them."""
    return {name: tensor_of(graph.initializers.pop(name)) for name in _names_in_order(described)}


def append_trailing(graph: ir.Graph, arrays: TrailingArrays) -> None:
    """Make the arrays the graph's last initializers."""
    names = {}
    for name, tensor in arrays.items():
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.Value(name=name, const_value=tensor, shape=shape, type=ir.TensorType(tensor.dtype))
        names[value] = name
    # A buffer of the model may have the same name.
    claim_names(graph, names)
    for value in names:
        graph.register_initializer(value)


def describe_trailing(arrays: TrailingArrays) -> Details:
    """The arrays as the manifest lists them. The last has the position -1."""
    return {
        name: {
            "position": position,
            "dtype": tensor.dtype.numpy().name,
            "shape": list(tensor.shape.numpy()),
            "blake3": digest_bytes(tensor.tobytes()),
        }
        for position, (name, tensor) in enumerate(arrays.items(), -len(arrays))
    }


def check_trailing(graph: ir.Graph, described: Details) -> None:
    """Raise CheckError unless the graph ends with the arrays that `describe_trailing` has listed."""
    names = _names_in_order(described)
    if not names:
        return
    last_names = list(graph.initializers)[-len(names) :]
    if last_names != names:
        raise CheckError(f"its last initializers are {last_names}, not {names}")
    actual = describe_trailing({name: tensor_of(graph.initializers[name]) for name in names})
    for name in names:
        if actual[name] != described[name]:
            raise CheckError(f"its initializer '{name}' is not the array that was given")


def _names_in_order(described: Details) -> list[str]:
    return sorted(described, key=lambda name: described[name]["position"])

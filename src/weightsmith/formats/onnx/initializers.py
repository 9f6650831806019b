"""`initializers`: arrays that no node uses, which consumers find by their position at the end."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.onnx.names import claim
from weightsmith.models.data import load_array
from weightsmith.storage.digests import digest_bytes


def read_arrays(paths: Mapping[str, str], root: Path) -> dict[str, ir.TensorProtocol]:
    tensors = {}
    for name, path in paths.items():
        array = load_array(path, name, root)
        if array.dtype.kind not in "fiub":
            raise WeightsmithError(f"initializers.{name}: {path} must hold numbers, not {array.dtype}")
        tensors[name] = ir.tensor(array.astype(array.dtype.newbyteorder("="), order="C"), name=name)
    return tensors


def detach(graph: ir.Graph, names: Sequence[str]) -> dict[str, ir.TensorProtocol]:
    """Take them out, where passes would drop or cast them."""
    return {name: found for name in names if (found := graph.initializers.pop(name).const_value) is not None}


def append(graph: ir.Graph, tensors: Mapping[str, ir.TensorProtocol]) -> None:
    values = {
        ir.Value(
            name=name,
            const_value=tensor,
            shape=ir.Shape(tensor.shape.numpy()),
            type=ir.TensorType(tensor.dtype),
        ): name
        for name, tensor in tensors.items()
    }
    # A buffer of the model may have the same name.
    claim(graph, values)
    for value in values:
        graph.register_initializer(value)


def describe(tensors: Mapping[str, ir.TensorProtocol]) -> Details:
    return {
        name: {
            "position": position,
            "dtype": tensor.dtype.numpy().name,
            "shape": list(tensor.shape.numpy()),
            "blake3": digest_bytes(tensor.tobytes()),
        }
        for position, (name, tensor) in enumerate(tensors.items(), -len(tensors))
    }


def names_in_order(described: Details) -> list[str]:
    return sorted(described, key=lambda name: described[name]["position"])


def check_trailing(graph: ir.Graph, described: Details) -> None:
    names = names_in_order(described)
    last = list(graph.initializers.items())[-len(names) :] if names else []
    found = describe({name: value.const_value for name, value in last if value.const_value is not None})
    if list(found) != names:
        raise CheckError(f"its last initializers are {list(found)}, not {names}")
    for name in names:
        if found[name] != described[name]:
            raise CheckError(f"its initializer '{name}' is not the array that was given")

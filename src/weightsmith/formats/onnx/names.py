"""Names in a graph: free of collisions, and the model's own where an exporter made others up."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import count, zip_longest

import onnx_ir as ir

# The attribute under which the traced wrapper holds the model.
ROOT = "weightsmith_root"
_ROOT_SEGMENT = re.compile(rf"/{ROOT}(?=/)|{ROOT}[._]")


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    for each in (graph, *graph.subgraphs()):
        yield from each.inputs
        yield from list(each.initializers.values())
        for node in each:
            yield from node.outputs


def claim(graph: ir.Graph, names: Mapping[ir.Value, str]) -> None:
    """Give values their names, and move aside any others that have them."""
    values, wanted = list(all_values(graph)), set(names.values())
    taken = {value.name or "" for value in values} | wanted
    for value in values:
        if value.name in wanted and names.get(value) != value.name:
            value.name = unused_name(value.name, taken)
    for value, name in names.items():
        value.name = name


def unused_name(stem: str, taken: set[str]) -> str:
    """`stem`, with a number if it is taken. The result is added to `taken`."""
    name = stem if stem not in taken else next(f"{stem}_{n}" for n in count(1) if f"{stem}_{n}" not in taken)
    taken.add(name)
    return name


def name_nodes(graph: ir.Graph) -> None:
    """onnxruntime wants nodes' names distinct, and its converters select nodes by them."""
    taken: set[str] = set()
    for node in graph.all_nodes():
        node.name = unused_name(node.name or node.op_type, taken)


def restore_names(graph: ir.Graph, tensor_names: Collection[str]) -> None:
    """Remove the wrapper from names, and call folded weights what the state dict calls them."""
    for node in graph.all_nodes():
        node.name = _ROOT_SEGMENT.sub("", node.name or "")
    values = list(all_values(graph))
    taken = {value.name or "" for value in values}
    for value in values:
        if value.name and ROOT in value.name:
            value.name = unused_name(_ROOT_SEGMENT.sub("", value.name), taken)
    for value in list(graph.initializers.values()):
        if value.name in tensor_names:
            continue
        for node, position in value.uses():
            if node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm") and position:
                owner = module_path(node.name or "")
                name = f"{owner}.{'weight' if position == 1 else 'bias'}".lstrip(".")
                if f"{owner}.weight".lstrip(".") in tensor_names and name not in taken:
                    value.name = unused_name(name, taken)
                    break


def module_path(node_name: str) -> str:
    """`layer1.0.conv1` for `/layer1/layer1.0/conv1/Conv`, where a container's children repeat its name."""
    scopes = node_name.split("/")[1:-1]
    pairs = zip_longest(scopes, scopes[1:], fillvalue="")
    return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))

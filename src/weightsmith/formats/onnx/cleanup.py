"""Removing what exporters and passes leave in a model besides the computation.

Made-up names give way to the model's own, and notes go, so that the bytes are the same from any folder.
"""

import re
from collections.abc import Collection, Mapping

import onnx
import onnx_ir as ir

from weightsmith.formats.onnx.graph import (
    all_values,
    module_path,
    name_nodes,
    name_of,
    unused_name,
    value_names,
)

# The exporters see the model as this attribute of a wrapper module.
WRAPPER_ATTRIBUTE = "weightsmith_root"
_WRAPPER_IN_NAME = re.compile(rf"/{WRAPPER_ATTRIBUTE}(?=/)|{WRAPPER_ATTRIBUTE}[._]")
# Their second input is a weight, and their third a bias.
_LAYER_OPERATORS = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def restore_names(graph: ir.Graph, state_names: Collection[str]) -> None:
    """Remove the wrapper from names, and call folded weights what the state dict calls them."""
    for node in graph.all_nodes():
        node.name = _WRAPPER_IN_NAME.sub("", name_of(node))
    taken = value_names(graph)
    for value in list(all_values(graph)):
        if WRAPPER_ATTRIBUTE in name_of(value):
            value.name = unused_name(_WRAPPER_IN_NAME.sub("", name_of(value)), taken)
    for value in list(graph.initializers.values()):
        if value.name not in state_names:
            _name_after_layer(value, state_names, taken)


def scrub(model: ir.Model, metadata: Mapping[str, str]) -> None:
    """Remove stack traces and tools' notes, and write the header. Functions must have been inlined."""
    _remove_notes(model)
    name_nodes(model.graph)
    _remove_unused_opsets(model)
    model.ir_version = oldest_ir_version(model.opset_imports[""])
    model.producer_name = "weightsmith"
    model.producer_version = None
    model.doc_string = None
    model.metadata_props.clear()
    model.metadata_props.update(metadata)


def oldest_ir_version(opset: int) -> int:
    """The IR version that a file of this opset gets: runtimes refuse a version newer than they are."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def _name_after_layer(initializer: ir.Value, state_names: Collection[str], taken: set[str]) -> None:
    """Name it as the weight or bias of the first layer that reads it, if that name is free."""
    for node, position in initializer.uses():
        if node.op_type not in _LAYER_OPERATORS or position == 0:
            continue
        weight_name = f"{module_path(node)}.weight".lstrip(".")
        bias_name = f"{module_path(node)}.bias".lstrip(".")
        name = weight_name if position == 1 else bias_name
        if weight_name in state_names and name not in taken:
            initializer.name = unused_name(name, taken)
            return


def _remove_notes(model: ir.Model) -> None:
    for graph in model.graphs():
        graph.doc_string = None
        graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        node.doc_string = None
        node.metadata_props.clear()
        for attribute in node.attributes.values():
            attribute.doc_string = None
    for value in all_values(model.graph):
        value.doc_string = None
        value.metadata_props.clear()


def _remove_unused_opsets(model: ir.Model) -> None:
    """Keep the default domain and those of the nodes, in sorted order."""
    used = {"", *(node.domain for node in model.graph.all_nodes())}
    imports = sorted((domain, version) for domain, version in model.opset_imports.items() if domain in used)
    model.opset_imports.clear()
    model.opset_imports.update(imports)

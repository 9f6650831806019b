"""Leaves in a model only what it computes, so that its bytes are the same from any folder."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from weightsmith.formats.onnx.names import all_values, name_nodes


def scrub(model: ir.Model, metadata: Mapping[str, str]) -> None:
    """Remove stack traces and tools' notes, and write the header. Functions have been inlined before."""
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
    name_nodes(model.graph)
    domains = {"", *(node.domain for node in model.graph.all_nodes())}
    imports = sorted(
        (domain, version) for domain, version in model.opset_imports.items() if domain in domains
    )
    model.opset_imports.clear()
    model.opset_imports.update(imports)
    # The oldest that has the opset: runtimes refuse a version newer than they are.
    model.ir_version = oldest_ir_version(model.opset_imports[""])
    model.producer_name, model.producer_version, model.doc_string = "weightsmith", None, None
    model.metadata_props.clear()
    model.metadata_props.update(metadata)


def oldest_ir_version(opset: int) -> int:
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])

"""Converting a graph to float16, with onnxruntime's converter. Its inputs and outputs stay float32.

We do two parts ourselves. We cast the weights, which the converter would clamp silently. And we put most of
the nodes that stay in float32 between casts, which the converter can't do in subgraphs.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.float16.keep_float32 import Float32Needs
from weightsmith.formats.onnx.float16.ranges import FLOAT16_MAX, FLOAT16_OVERFLOW
from weightsmith.formats.onnx.float16.underflow import is_tiny
from weightsmith.formats.onnx.graph import (
    graph_of,
    inputs_of,
    name_nodes,
    name_of,
    subgraphs_of,
    tensor_of,
    unused_name,
    value_names,
)
from weightsmith.formats.onnx.options import OnnxOptions
from weightsmith.formats.onnx.random_ops import is_random
from weightsmith.tensors.tensor import Array

_FLOAT16 = ir.DataType.FLOAT16
_FLOAT32 = ir.DataType.FLOAT
# Code writes -1e9 or finfo.min where it means minus infinity, and any huge number serves as well.
_AS_GOOD_AS_INFINITE = 1e9
# A node in float32 reads tensors up to this size unrounded. Larger ones stay in float16, unless tiny.
_LARGEST_UNROUNDED = 4096
# A constant with more elements is not a size or a position.
_LARGEST_SIZE_CONSTANT = 8
_FLOAT32_IN_SUBGRAPHS = {*DEFAULT_OP_BLOCK_LIST, "Resize"} - {"Min", "Max", "TopK"}
# These compute nothing, so the report of what stays in float32 leaves them out.
_UNREPORTED = {"Cast", "Identity", "Shape", "Constant"}


@dataclass(frozen=True)
class _Float32Nodes:
    """The original graph's nodes that stay in float32, by who adds their casts."""

    # The converter does. These are all in the main graph: it misplaces the casts for a subgraph's node.
    blocked: set[ir.Node]
    # `_Upcaster` does. They are by name, which is how they are found in the converted graph.
    upcast: dict[str, ir.Node]


def prepare_for_float16(model: ir.Model) -> None:
    """Make constants into initializers, and give each node and value a name of its own and a type."""
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.NameFixPass()(model)
    name_nodes(model.graph)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def convert_to_float16(
    model: ir.Model, options: OnnxOptions, named: set[ir.Node], needs: Float32Needs
) -> tuple[ir.Model, Details]:
    """A float16 model and its details. The given one must be prepared, and is of no use afterwards.

    The nodes of keep_dtype, which are `named`, stay in float32, and so do those in `needs`.
    """
    weights = {
        name_of(value): value for value, tensor in files.initializers(model) if tensor.dtype == _FLOAT32
    }
    originals = {name: tensor_of(value) for name, value in weights.items()}
    too_large = {name for name, tensor in originals.items() if _overflows(tensor.numpy())}
    kept_weights = {
        name for name, value in weights.items() if value.uses() and named.issuperset(value.consumers())
    }
    if options.on_overflow == "keep":
        kept_weights |= too_large
    requested = {node for node in named if node.op_type != "Constant"}
    for name in kept_weights:
        requested.update(weights[name].consumers())
    float32_nodes = _choose_float32_nodes(model, requested, needs)

    # The converter gets a placeholder for each weight. Only scalars are left to it, since it keeps an epsilon
    # from becoming zero.
    for name, tensor in originals.items():
        if tensor.size > 1:
            weights[name].const_value = ir.tensor(np.zeros(1, np.float32), name=name)
    converted = _run_converter(model, float32_nodes)
    rounded = _restore_weights(converted, originals)

    clamped = sorted(too_large & rounded)
    if clamped and options.on_overflow == "error":
        raise WeightsmithError(
            f"float16 can't hold the values of {listing(clamped)}: its largest is {FLOAT16_MAX:g}. "
            "Set on_overflow to keep (their nodes stay in float32) or to clamp."
        )
    unrounded = kept_weights | {name for name in rounded if _is_read_unrounded(originals[name])}
    _Upcaster(converted.graph, {name: originals[name] for name in unrounded}).apply(float32_nodes.upcast)
    _remove_round_trips(converted, original_nodes={name_of(node) for node in model.graph.all_nodes()})

    in_float32 = {
        name_of(value) for value, tensor in files.initializers(converted) if tensor.dtype == _FLOAT32
    }
    details: Details = {"float32": sorted((originals.keys() - rounded) | in_float32), "clamped": clamped}
    if by_reason := _describe_needs(model.graph, needs, float32_nodes):
        details["float32_nodes"] = by_reason
    return converted, details


def _choose_float32_nodes(model: ir.Model, requested: set[ir.Node], needs: Float32Needs) -> _Float32Nodes:
    graph = model.graph
    kept = requested | _size_arithmetic(graph)
    blocked = {node for node in graph if node in kept or node.op_type in DEFAULT_OP_BLOCK_LIST}
    kept |= {node for node in graph.all_nodes() if _has_no_float16_form(node, model)}
    kept |= needs.overflow | needs.underflow | needs.cast_up
    upcast = {name_of(node): node for node in kept - blocked if not _handles_sequences(node)}
    return _Float32Nodes(blocked, upcast)


def _size_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that compute with sizes and positions alone: float16 can't count past 2048."""
    nodes: set[ir.Node] = set()
    for node in graph.all_nodes():
        inputs = inputs_of(node)
        sizes = [value for value in inputs if value.producer() in nodes]
        constants = [value for value in inputs if _is_small_constant(value)]
        if node.op_type in ("Shape", "Size") or (sizes and len(sizes) + len(constants) == len(inputs)):
            nodes.add(node)
    return {node for node in nodes if node.op_type not in ("Shape", "Size", "If", "Loop", "Scan")}


def _is_small_constant(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size <= _LARGEST_SIZE_CONSTANT


def _has_no_float16_form(node: ir.Node, model: ir.Model) -> bool:
    """Whether the node draws random numbers, or has a float32 operand that can't be float16."""
    if is_random(node):
        return True
    if node.graph is not model.graph and node.op_type in _FLOAT32_IN_SUBGRAPHS:
        return True
    opset = model.opset_imports[""]
    if node.op_type in ("Resize", "Upsample") or not onnx.defs.has(node.op_type, opset, node.domain):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    pairs = [*zip(node.inputs, schema.inputs, strict=False), *zip(node.outputs, schema.outputs, strict=False)]
    for value, parameter in pairs:
        is_float32 = value is not None and value.type == ir.TensorType(_FLOAT32)
        if is_float32 and "tensor(float16)" not in parameter.types:
            return True
    return False


def _handles_sequences(node: ir.Node) -> bool:
    """Whether it takes or gives a sequence of tensors, which can't be cast."""
    return any(isinstance(value.type, ir.SequenceType) for value in (*inputs_of(node), *node.outputs))


def _run_converter(model: ir.Model, float32_nodes: _Float32Nodes) -> ir.Model:
    """Convert all but the blocked nodes. The nodes to upcast get float16 operands, and no casts yet."""
    # The converter adds no casts of its own for an operator that it doesn't know.
    operators = {name: node.op_type for name, node in float32_nodes.upcast.items()}
    for node in float32_nodes.upcast.values():
        node.op_type = "Unknown"
    proto = ir.to_proto(ir.external_data.load_to_model(model))
    for name, node in float32_nodes.upcast.items():
        node.op_type = operators[name]

    proto = convert_float_to_float16(
        proto,
        keep_io_types=True,
        disable_shape_infer=True,
        op_block_list=[],
        node_block_list=sorted(name_of(node) for node in float32_nodes.blocked),
    )
    converted = ir.serde.deserialize_model(proto)
    for node in converted.graph.all_nodes():
        original = float32_nodes.upcast.get(name_of(node))
        if original is None:
            continue
        node.op_type = original.op_type
        for attribute in original.attributes.values():
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[attribute.name] = attribute
    # The converter appends its casts at the end of the graph, out of order.
    converted.graph.sort()
    return converted


def _restore_weights(converted: ir.Model, originals: Mapping[str, ir.TensorProtocol]) -> set[str]:
    """Replace the placeholders, each in the type that it now has. Returns the names of those in float16."""
    rounded = set()
    for value, tensor in files.initializers(converted):
        # The converter declares float16 even for the initializers that it leaves in float32.
        value.dtype = tensor.dtype
        original = originals.get(name_of(value))
        if original is None:
            continue
        if tensor.dtype == _FLOAT16:
            rounded.add(name_of(value))
        if original.size > 1:
            value.const_value = _lazy_float16(original) if tensor.dtype == _FLOAT16 else original
            value.shape = ir.Shape(original.shape.numpy())
    return rounded


def _lazy_float16(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The tensor in float16, computed when it is saved. Finite values that would overflow are clamped."""

    def compute() -> ir.TensorProtocol:
        array = tensor.numpy()
        with np.errstate(over="ignore"):
            half = array.astype(np.float16)
        if not _is_in_range(array):
            overflowed = np.isinf(half) & np.isfinite(array)
            half[overflowed] = np.copysign(FLOAT16_MAX, array[overflowed])
        return ir.tensor(half)

    return ir.LazyTensor(compute, _FLOAT16, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def _is_in_range(array: Array) -> bool:
    """Whether all values are finite in float16. Unlike a comparison of each element, it takes no memory."""
    return array.size == 0 or bool(array.min() > -FLOAT16_OVERFLOW and array.max() < FLOAT16_OVERFLOW)


def _overflows(array: Array) -> bool:
    """Whether a finite value becomes infinite in float16. A mask's huge constant doesn't count."""
    if _is_in_range(array):
        return False
    large = np.unique(np.abs(array[np.isfinite(array) & (np.abs(array) >= FLOAT16_OVERFLOW)]))
    is_mask = len(large) == 1 and large[0] >= _AS_GOOD_AS_INFINITE and len(np.unique(array)) <= 2
    return len(large) > 0 and not is_mask


def _is_read_unrounded(tensor: ir.TensorProtocol) -> bool:
    """Whether nodes in float32 get a float32 copy of it. Not of a mask: it must be finite when cast down."""
    if tensor.size > _LARGEST_UNROUNDED:
        return is_tiny(tensor)
    return not (np.abs(tensor.numpy()) >= FLOAT16_OVERFLOW).any()


class _Upcaster:
    """Puts nodes of a float16 graph back into float32, between casts. It works in subgraphs too."""

    def __init__(self, graph: ir.Graph, unrounded: Mapping[str, ir.TensorProtocol]) -> None:
        """`unrounded` has the float32 tensors to read instead of the float16 initializers of those names."""
        self._graph = graph
        self._unrounded = unrounded
        self._taken = value_names(graph)
        self._float32_copies: dict[ir.Value, ir.Value] = {}

    def apply(self, originals: Mapping[str, ir.Node]) -> None:
        """Upcast the nodes of these names, given each as it was in the float32 graph."""
        for node in list(self._graph.all_nodes()):
            if node.name in originals:
                self._upcast_node(node, originals[name_of(node)])
        self._remove_unused_rounded()

    def _upcast_node(self, node: ir.Node, original: ir.Node) -> None:
        for position, (value, before) in enumerate(zip(node.inputs, original.inputs, strict=False)):
            if value is not None and _was_converted(value, before):
                node.replace_input_with(position, self._in_float32(value, node))
        for value, before in zip(node.outputs, original.outputs, strict=False):
            if _was_converted(value, before):
                graph_of(node).insert_after(node, self._cast_down_for_readers(value))
        for subgraph, original_subgraph in zip(subgraphs_of(node), subgraphs_of(original), strict=True):
            self._upcast_ports(subgraph, original_subgraph)

    def _upcast_ports(self, subgraph: ir.Graph, original: ir.Graph) -> None:
        """Make a subgraph take and give float32, as its node does. It is sorted afterwards."""
        for value, before in zip(subgraph.inputs, original.inputs, strict=True):
            if _was_converted(value, before):
                subgraph.append(self._cast_down_for_readers(value))
        for position, (value, before) in enumerate(
            zip(list(subgraph.outputs), original.outputs, strict=True)
        ):
            if _was_converted(value, before):
                cast = self._new_cast(value, _FLOAT32)
                subgraph.append(cast)
                subgraph.outputs[position] = cast.outputs[0]

    def _in_float32(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """The unrounded copy of a float16 value if there is one, or else a cast before its reader."""
        if not (value.is_initializer() and value.name in self._unrounded):
            cast = self._new_cast(value, _FLOAT32)
            graph_of(reader).insert_before(reader, cast)
            return cast.outputs[0]
        if value not in self._float32_copies:
            name = unused_name(f"{value.name}_float32", self._taken)
            tensor = ir.tensor(self._unrounded[name_of(value)].numpy(), name=name)
            self._float32_copies[value] = ir.val(name, _FLOAT32, value.shape, const_value=tensor)
            graph_of(value).register_initializer(self._float32_copies[value])
        return self._float32_copies[value]

    def _cast_down_for_readers(self, value: ir.Value) -> ir.Node:
        """Declare the value as float32, and return a new cast to float16 that its readers now read."""
        cast = self._new_cast(value, _FLOAT16)
        value.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
        # The cast was one of those readers.
        cast.replace_input_with(0, value)
        value.type = ir.TensorType(_FLOAT32)
        return cast

    def _new_cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Node:
        name = unused_name(f"{value.name}_{dtype.numpy().name}", self._taken)
        output = ir.val(name, dtype, value.shape)
        return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[output], name=name)

    def _remove_unused_rounded(self) -> None:
        """Where nothing reads a float16 initializer any more, its float32 copy takes its name."""
        for rounded, float32_copy in self._float32_copies.items():
            if not rounded.uses() and not rounded.is_graph_output():
                del graph_of(rounded).initializers[name_of(rounded)]
                float32_copy.name = rounded.name


def _was_converted(value: ir.Value, before: ir.Value | None) -> bool:
    """Whether it is a float16 tensor that was float32 in the original graph."""
    is_float16 = isinstance(value.type, ir.TensorType) and value.dtype == _FLOAT16
    return is_float16 and before is not None and before.dtype == _FLOAT32


def _remove_round_trips(converted: ir.Model, original_nodes: set[str]) -> None:
    """Remove the casts down and up again between two nodes in float32. They would round what was kept."""
    converted.graph.sort()
    added = [node for node in converted.graph.all_nodes() if node.name not in original_nodes]
    before_downcast = {node.outputs[0]: node.inputs[0] for node in added if _casts_to(node, _FLOAT16)}
    for node in added:
        if _casts_to(node, _FLOAT32) and node.inputs[0] in before_downcast:
            node.op_type = "Identity"
            node.attributes.clear()
            node.replace_input_with(0, before_downcast[node.inputs[0]])
    passes.RemoveUnusedNodesPass()(converted)
    passes.IdentityEliminationPass()(converted)


def _casts_to(node: ir.Node, dtype: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == dtype


def _describe_needs(
    graph: ir.Graph, needs: Float32Needs, float32_nodes: _Float32Nodes
) -> dict[str, list[str]]:
    """For the manifest: the names of the nodes that stay in float32 because of `needs`, by the reason."""
    reportable = [
        node
        for node in graph.all_nodes()
        if node.name in float32_nodes.upcast and node.op_type not in _UNREPORTED
    ]
    reasons = {
        "overflow": needs.overflow - needs.cast_up,
        "underflow": needs.underflow - needs.overflow - needs.cast_up,
        "cast_up": needs.cast_up,
    }
    by_reason = {}
    for reason, nodes in reasons.items():
        names = [name_of(node) for node in reportable if node in nodes]
        if names:
            by_reason[reason] = names
    return by_reason

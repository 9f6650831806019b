"""`dtype: float16`. onnxruntime's converter rewrites the graph; inputs and outputs stay float32.

It sees stand-ins for the weights, which are cast here: it would clamp them without a word.
"""

from collections.abc import Callable, Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.names import name_nodes
from weightsmith.formats.onnx.options import OnnxOptions
from weightsmith.formats.onnx.random_ops import is_random
from weightsmith.formats.onnx.rewriting import all_nodes
from weightsmith.formats.onnx.widening import Widener
from weightsmith.tensors.tensor import Array

_LARGEST = 65504.0
# The least value that rounds to infinity in float16.
_OVERFLOWS = 65520.0
# Code writes -1e9 or finfo.min where it means minus infinity, and any huge number serves as well.
_AS_GOOD_AS_INFINITE = 1e9
# A node in float32 reads tensors up to this size unrounded. Larger weights are still stored in float16.
_LARGEST_CONSTANT = 4096
_FLOAT32_IN_SUBGRAPHS = {*DEFAULT_OP_BLOCK_LIST, "Resize"} - {"Min", "Max", "TopK"}
# These compute nothing, so a report of what stays in float32 leaves them out.
_SILENT = {"Cast", "Identity", "Shape", "Constant"}


def halve(
    model: ir.Model,
    options: OnnxOptions,
    kept_by_name: Callable[[ir.Model], set[ir.Node]],
    needing_float32: Callable[[ir.Model], dict[str, set[ir.Node]]],
) -> tuple[ir.Model, Details]:
    """`kept_by_name` gives the nodes of keep_dtype, and `needing_float32` further ones, by the reason."""
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.NameFixPass()(model)
    name_nodes(model.graph)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    floats = {
        value.name or "": value for value, t in files.initializers(model) if t.dtype == ir.DataType.FLOAT
    }
    originals = {name: tensor for name, value in floats.items() if (tensor := value.const_value) is not None}
    too_large = {name for name, tensor in originals.items() if _overflows(tensor.numpy())}
    named = kept_by_name(model)
    kept = {name for name, value in floats.items() if value.uses() and named.issuperset(value.consumers())}
    if options.on_overflow == "keep":
        kept |= too_large
    spared = _size_arithmetic(model.graph) | {node for node in named if node.op_type != "Constant"}
    spared |= {node for name in kept for node in floats[name].consumers()}
    # The converter is told only of these: in a subgraph, it puts their casts where they can't be reached.
    blocked = {node for node in spared if node.graph is model.graph}
    blocked |= {node for node in model.graph if node.op_type in DEFAULT_OP_BLOCK_LIST}
    blocked |= {node for node in model.graph if _moves_batch_before_product(node)}
    needed = {reason: nodes - blocked for reason, nodes in needing_float32(model).items()}
    opset = model.opset_imports[""]
    spared |= {node for node in model.graph.all_nodes() if _has_no_half_form(node, opset, model.graph)}
    wide = {node.name: node for node in spared.union(*needed.values()) - blocked if _can_be_widened(node)}
    own = {node.name for node in model.graph.all_nodes()}

    # Scalars are left to the converter, which keeps an epsilon from becoming zero.
    stand_ins = {name for name, tensor in originals.items() if tensor.size > 1}
    for name in stand_ins:
        floats[name].const_value = ir.tensor(np.zeros(1, np.float32), name=name)
    converted = _convert(model, sorted(node.name or "" for node in blocked), wide)

    narrowed = set()
    for value, tensor in files.initializers(converted):
        name = value.name or ""
        if name in originals and tensor.dtype == ir.DataType.FLOAT16:
            narrowed.add(name)
        if name in stand_ins:
            value.const_value = _cast(originals[name]) if name in narrowed else originals[name]
            value.shape = ir.Shape(originals[name].shape.numpy())
        # The converter declares float16 even for the initializers that it leaves in float32.
        value.dtype = tensor.dtype
    clamped = sorted(too_large & narrowed)
    if clamped and options.on_overflow == "error":
        raise WeightsmithError(
            f"float16 can't hold the values of {listing(clamped)}: its largest is {_LARGEST:g}. "
            "Set on_overflow to keep (their nodes stay in float32) or to clamp."
        )
    exact = {name: originals[name] for name in narrowed if originals[name].size <= _LARGEST_CONSTANT}
    # A mask must still be finite when it is cast down.
    exact = {name: each for name, each in exact.items() if not (np.abs(each.numpy()) >= _OVERFLOWS).any()}
    widener = Widener(converted.graph, exact | {name: originals[name] for name in kept})
    for node in [node for node in converted.graph.all_nodes() if node.name in wide]:
        widener.widen(node, wide[node.name])
    widener.drop_unread()
    _remove_round_trips(converted, own)
    left = {v.name or "" for v, tensor in files.initializers(converted) if tensor.dtype == ir.DataType.FLOAT}
    report: Details = {"float32": sorted(originals.keys() - narrowed | left), "clamped": clamped}
    needed["overflow"] -= needed["cast_up"]
    names = {
        reason: [
            n.name
            for n in model.graph.all_nodes()
            if n in nodes and n.name in wide and n.op_type not in _SILENT
        ]
        for reason, nodes in needed.items()
    }
    if any(names.values()):
        report["float32_nodes"] = {reason: each for reason, each in names.items() if each}
    return converted, report


def _convert(model: ir.Model, blocked: list[str], wide: Mapping[str | None, ir.Node]) -> ir.Model:
    proto = ir.to_proto(ir.external_data.load_to_model(model))
    for each in all_nodes(proto.graph):
        # Not knowing the operator, the converter adds no casts of its own for it.
        each.op_type = "Unknown" if each.name in wide else each.op_type
    proto = convert_float_to_float16(
        proto,
        keep_io_types=True,
        disable_shape_infer=True,
        op_block_list=[],
        node_block_list=blocked,
    )
    converted = ir.serde.deserialize_model(proto)
    for node in converted.graph.all_nodes():
        if original := wide.get(node.name):
            node.op_type = original.op_type
            tensors = (each for each in original.attributes.values() if each.type == ir.AttributeType.TENSOR)
            node.attributes.update({each.name: each for each in tensors})
    # The converter appends its casts at the end of the graph, out of order.
    converted.graph.sort()
    return converted


def _remove_round_trips(converted: ir.Model, own: set[str | None]) -> None:
    """Between two nodes in float32, a cast down and up again would lose what they were kept for."""
    converted.graph.sort()
    added = [node for node in converted.graph.all_nodes() if node.name not in own]
    downcasts = {node.outputs[0]: node.inputs[0] for node in added if _casts_to(node, ir.DataType.FLOAT16)}
    for node in added:
        if _casts_to(node, ir.DataType.FLOAT) and node.inputs[0] in downcasts:
            node.op_type = "Identity"
            node.attributes.clear()
            node.replace_input_with(0, downcasts[node.inputs[0]])
    passes.RemoveUnusedNodesPass()(converted)
    passes.IdentityEliminationPass()(converted)


def _has_no_half_form(node: ir.Node, opset: int, main: ir.Graph) -> bool:
    if is_random(node) or (node.graph is not main and node.op_type in _FLOAT32_IN_SUBGRAPHS):
        return True
    if node.op_type in ("Resize", "Upsample") or not onnx.defs.has(node.op_type, opset, node.domain):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    pairs = [*zip(node.inputs, schema.inputs, strict=False), *zip(node.outputs, schema.outputs, strict=False)]
    return any(
        value is not None
        and value.type == ir.TensorType(ir.DataType.FLOAT)
        and "tensor(float16)" not in formal.types
        for value, formal in pairs
    )


def _can_be_widened(node: ir.Node) -> bool:
    """A sequence of tensors can't be cast."""
    return not any(
        value is not None and isinstance(value.type, ir.SequenceType)
        for value in (*node.inputs, *node.outputs)
    )


def _casts_to(node: ir.Node, dtype: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == dtype


def _size_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that compute with sizes and positions alone: float16 can't count past 2048."""
    nodes: set[ir.Node] = set()
    for node in graph.all_nodes():
        given = [value for value in node.inputs if value is not None]
        derived = [value for value in given if value.producer() in nodes]
        constant = [v for v in given if v.const_value is not None and v.const_value.size <= 8]
        if node.op_type in ("Shape", "Size") or (derived and len(derived) + len(constant) == len(given)):
            nodes.add(node)
    return {node for node in nodes if node.op_type not in ("Shape", "Size", "If", "Loop", "Scan")}


def _moves_batch_before_product(node: ir.Node) -> bool:
    """As between a batch-first LSTM and a Linear. In float16, onnxruntime 1.32 crashes on loading that."""
    order = node.attributes.get_ints("perm", ()) if node.op_type == "Transpose" else ()
    if len(order) < 3 or order[0] == 0:
        return False
    products = (each for each in node.outputs[0].consumers() if each.op_type == "MatMul")
    operands = (value for product in products for value in product.inputs if value is not None)
    return any(value.shape is None or len(value.shape) != len(order) for value in operands)


def _is_in_range(array: Array) -> bool:
    """It takes no memory, where a comparison of each element would."""
    return not array.size or bool(array.min() > -_OVERFLOWS and array.max() < _OVERFLOWS)


def _overflows(array: Array) -> bool:
    if _is_in_range(array):
        return False
    large = np.unique(np.abs(array[np.isfinite(array) & (np.abs(array) >= _OVERFLOWS)]))
    is_mask = len(large) == 1 and large[0] >= _AS_GOOD_AS_INFINITE and len(np.unique(array)) <= 2
    return len(large) > 0 and not is_mask


def _cast(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    def compute() -> ir.TensorProtocol:
        array = tensor.numpy()
        with np.errstate(over="ignore"):
            half = array.astype(np.float16)
        if not _is_in_range(array):
            overflowed = np.isinf(half) & np.isfinite(array)
            half[overflowed] = np.copysign(_LARGEST, array[overflowed])
        return ir.tensor(half)

    return ir.LazyTensor(compute, ir.DataType.FLOAT16, ir.Shape(tensor.shape.numpy()), name=tensor.name)

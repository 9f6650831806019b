"""`dtype: float16`. onnxruntime's converter rewrites the graph; inputs and outputs stay float32.

It sees stand-ins for the weights, which are cast here: it would clamp them without a word.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.names import name_nodes
from weightsmith.formats.onnx.options import OnnxOptions
from weightsmith.tensors.tensor import Array
from weightsmith.transforms.select import matching

_LARGEST = 65504.0
# The least that rounds to infinity.
_OVERFLOWS = 65520.0
# Code writes -1e9 or finfo.min where it means minus infinity, and any huge number serves as well.
_AS_GOOD_AS_INFINITE = 1e9


def halve(model: ir.Model, options: OnnxOptions) -> tuple[ir.Model, Details]:
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.NameFixPass()(model)
    name_nodes(model.graph)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    floats = {
        value.name or "": value for value, t in files.initializers(model) if t.dtype == ir.DataType.FLOAT
    }
    originals = {name: tensor for name, value in floats.items() if (tensor := value.const_value) is not None}
    too_large = {name for name, tensor in originals.items() if _overflows(tensor.numpy())}
    kept = matching(floats, options.keep_dtype, "keep_dtype")
    if options.on_overflow == "keep":
        kept |= too_large
    blocked = _size_arithmetic(model.graph) | {node for name in kept for node in floats[name].consumers()}
    # By name, and only here: in a subgraph, the converter puts their casts where they can't be reached.
    blocked |= {node for node in model.graph if node.op_type in DEFAULT_OP_BLOCK_LIST}
    blocked |= {node for node in model.graph if _moves_batch_before_product(node)}

    # Scalars are left to the converter, which keeps an epsilon from becoming zero.
    stand_ins = {name for name, tensor in originals.items() if tensor.size > 1}
    for name in stand_ins:
        floats[name].const_value = ir.tensor(np.zeros(1, np.float32), name=name)
    converted = _convert(model, sorted(node.name or "" for node in blocked))

    narrowed = set()
    for value, tensor in files.initializers(converted):
        name = value.name or ""
        if name in originals and tensor.dtype == ir.DataType.FLOAT16:
            narrowed.add(name)
        if name in stand_ins:
            value.const_value = _cast(originals[name]) if name in narrowed else originals[name]
            value.shape = ir.Shape(originals[name].shape.numpy())
        # It declares float16 also for those that it leaves alone.
        value.dtype = tensor.dtype
    clamped = sorted(too_large & narrowed)
    if clamped and options.on_overflow == "error":
        raise WeightsmithError(
            f"float16 can't hold the values of {listing(clamped)}: its largest is {_LARGEST:g}. "
            "Set on_overflow to keep (their nodes stay in float32) or to clamp."
        )
    return converted, {"float32": sorted(originals.keys() - narrowed), "clamped": clamped}


def _convert(model: ir.Model, blocked: list[str]) -> ir.Model:
    own = {node.name for node in model.graph.all_nodes()}
    proto = convert_float_to_float16(
        ir.to_proto(model),
        keep_io_types=True,
        disable_shape_infer=True,
        op_block_list=[],
        node_block_list=blocked,
    )
    converted = ir.serde.deserialize_model(proto)
    # It leaves its casts at the end of the graph.
    converted.graph.sort()
    # Between two nodes in float32 it casts down and up again, which loses what they were kept for.
    added = [node for node in converted.graph if node.name not in own]
    downcasts = {node.outputs[0]: node.inputs[0] for node in added if _casts_to(node, ir.DataType.FLOAT16)}
    for node in added:
        if _casts_to(node, ir.DataType.FLOAT) and node.inputs[0] in downcasts:
            node.op_type = "Identity"
            node.attributes.clear()
            node.replace_input_with(0, downcasts[node.inputs[0]])
    passes.RemoveUnusedNodesPass()(converted)
    passes.IdentityEliminationPass()(converted)
    return converted


def _casts_to(node: ir.Node, dtype: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == dtype


def _size_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that compute with sizes and positions alone: float16 can't count past 2048."""
    nodes: set[ir.Node] = set()
    for node in graph:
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


def _overflows(array: Array) -> bool:
    if not array.size or (array.min() > -_OVERFLOWS and array.max() < _OVERFLOWS):
        return False
    large = np.unique(np.abs(array[np.isfinite(array) & (np.abs(array) >= _OVERFLOWS)]))
    is_mask = len(large) == 1 and large[0] >= _AS_GOOD_AS_INFINITE and len(np.unique(array)) <= 2
    return len(large) > 0 and not is_mask


def _cast(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    array = tensor.numpy()
    with np.errstate(over="ignore"):
        half = array.astype(np.float16)
    overflowed = np.isinf(half) & np.isfinite(array)
    half[overflowed] = np.copysign(_LARGEST, array[overflowed])
    return ir.tensor(half, name=tensor.name)

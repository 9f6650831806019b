"""How far apart two models are that different CPUs built: what was computed may differ in its last bits."""

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.numpy_helper import to_array

from weightsmith.tensors.differences import relative_distance


def rounding_error(old: Path, new: Path, is_calibrated: bool) -> float:
    """The graph and all other weights must be the same.

    Calibrated scales move, and what is rounded by them. So do convolutions' weights: the exporter folds
    BatchNorm into them with MKL's square root, whose last bit follows the instruction set.
    """
    try:
        first, second = onnx.load(old), onnx.load(new)
    except DecodeError:
        return np.inf
    nodes = [node for node in first.graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    nodes = nodes if is_calibrated else []
    convolutions = [node for node in first.graph.node if node.op_type in ("Conv", "ConvTranspose")]
    parameters = {name for node in (*nodes, *convolutions) for name in node.input[1:]}
    worst = 0.0
    for a, b in zip(first.graph.initializer, second.graph.initializer, strict=False):
        is_bias = a.data_type == onnx.TensorProto.INT32 and any(a.name == node.input[0] for node in nodes)
        if a == b or not (is_bias or a.name in parameters):
            continue
        if (a.name, a.data_type, a.dims) != (b.name, b.data_type, b.dims):
            return np.inf
        before, after = to_array(a), to_array(b)
        if before.dtype.kind in "iu":
            # A value that lay on the edge between two integers may fall on the other side.
            after = np.where(np.abs(after.astype(np.int64) - before) <= 1, before, after)
        worst = max(worst, relative_distance([(before.ravel(), after.ravel())]))
        b.CopyFrom(a)
    return worst if first == second else np.inf

"""Telling another CPU's rounding from a real difference, in the few files that hold computed activations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

# Relative L2. Kernels for different CPUs agree to about 1e-6, and this is also float32's default check.
TOLERANCE = 1e-4
_VALUES_AT_ONCE = 1 << 18


def rounding_only(manifest: Mapping[str, Any], changed: Sequence[str], old: Path, new: Path) -> str | None:
    """Words on how the `changed` files differ, if that is no more than what a CPU's rounding explains.

    `manifest` is the artifact's, and the files are relative to the folders `old` and `new`.
    """
    details, main = manifest["details"], manifest["options"]["file"]
    folder = details.get("activations")
    if isinstance(folder, str) and all(name.startswith(f"{main}/{folder}/") for name in changed):
        error = max(_dump_error(old / name, new / name) for name in changed)
        what = "activations"
    elif manifest["format"] == "onnx" and manifest["options"].get("quantize") == "static":
        error, what = _calibration_error(old / main, new / main), "scales calibrated on activations"
    else:
        return None
    return f"{what} differ in their last bits (relative L2 up to {error:.1g})" if error <= TOLERANCE else None


def _dump_error(old: Path, new: Path) -> float:
    size = old.stat().st_size
    if size != new.stat().st_size or size % 4:
        return np.inf
    squares = np.zeros(2)
    for offset in range(0, size, 4 * _VALUES_AT_ONCE):
        squares += _squares(
            *(np.fromfile(path, "<f4", _VALUES_AT_ONCE, offset=offset) for path in (old, new))
        )
    return _ratio(squares)


def _calibration_error(old: Path, new: Path) -> float:
    """The graph and the quantized weights must be the same. Scales move, and what is rounded by them."""
    import onnx
    from google.protobuf.message import DecodeError
    from onnx.numpy_helper import to_array

    try:
        first, second = onnx.load(old), onnx.load(new)
    except DecodeError:
        return np.inf
    nodes = [node for node in first.graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    parameters = {name for node in nodes for name in node.input[1:]}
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
        worst = max(worst, _ratio(_squares(before, after)))
        b.CopyFrom(a)
    return worst if first == second else np.inf


def _squares(old: Any, new: Any) -> Any:
    """The sums of squares of the difference, and of `old`. Infinities and NaNs must be in the same places."""
    old, new = np.ravel(old).astype(np.float64), np.ravel(new).astype(np.float64)
    finite = np.isfinite(old) & np.isfinite(new)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        return np.array([np.inf, 0.0])
    return np.array([np.square(old[finite] - new[finite]).sum(), np.square(old[finite]).sum()])


def _ratio(squares: Any) -> float:
    difference, whole = map(float, squares)
    return float((difference / whole) ** 0.5) if whole else np.inf if difference else 0.0

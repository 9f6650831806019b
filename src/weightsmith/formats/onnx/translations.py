"""Our own ONNX for the operators that torch's exporters get wrong, or lack, at some sizes.

Both exporters round a negative `//` of sizes toward zero, and neither has adaptive pooling for a dynamic
size. The TorchScript exporter's own translation is kept wherever that is known to be right.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch.onnx import symbolic_helper, symbolic_opset9, utils

from weightsmith.formats.onnx.exporter_internals import torchscript_shift

# The TorchScript exporter's graph under construction, and a value in it. torch has no public types for them.
Builder = Any
Value = Any

_INT64 = int(ir.DataType.INT64)
_FLOAT_TYPES = {"Half", "BFloat16", "Float", "Double"}
# Their result is not negative if no input is.
_SIGN_KEEPING_OPERATORS = {"Add", "Mul", "Div", "Cast", "Concat", "Min", "Max"}
# Their result has only elements of their first input.
_SELECTING_OPERATORS = {"Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity"}
# The opsets from which these take their axes as an input.
_AXES_AS_INPUT = {"ReduceSum": 13, "ReduceMax": 18}


@contextmanager
def torchscript_translations(opset: int) -> Iterator[None]:
    """In the block, the TorchScript exporter uses our translations."""
    translations: dict[str, Callable[..., Any]] = {
        "aten::floor_divide": _floor_divide,
        "aten::floordiv": _floor_divide,
        "aten::__rshift_": _shift_right,
        "aten::bitwise_right_shift": _shift_right,
        # ONNX has no layouts. The exporter's own translation refuses channels_last_3d.
        "aten::contiguous": lambda g, value, memory_format: value,
    }
    for rank in (1, 2, 3):
        for kind in ("avg", "max"):
            translations[f"aten::adaptive_{kind}_pool{rank}d"] = partial(_adaptive_pool, kind, rank)
    with ExitStack() as undo:
        for name, translation in translations.items():
            utils.register_custom_op_symbolic(name, translation, opset)
            undo.callback(utils.unregister_custom_op_symbolic, name, opset)
        yield


def dynamo_translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    """The dynamo exporter's `custom_translation_table`."""
    from onnxscript import INT64, opset18

    def floor_divide_sizes(dividend: INT64, divisor: INT64) -> INT64:
        # ONNX's Mod has the divisor's sign, as Python's has, so this division leaves nothing to round.
        exact: INT64 = opset18.Div(opset18.Sub(dividend, opset18.Mod(dividend, divisor)), divisor)
        return exact

    return {operator.floordiv: floor_divide_sizes}


def pad_dilated_convolutions(graph: ir.Graph) -> None:
    """Spell out `padding="same"` where a convolution is dilated. onnxruntime can't run that with auto_pad."""
    for node in graph.all_nodes():
        attributes = node.attributes
        if node.op_type != "Conv" or attributes.get_string("auto_pad") != "SAME_UPPER":
            continue
        dilations = attributes.get_ints("dilations", ())
        if all(dilation == 1 for dilation in dilations):
            continue
        # torch allows "same" only at a stride of 1, where the padding doesn't depend on the input's size.
        kernel = attributes.get_ints("kernel_shape", ())
        totals = [dilation * (size - 1) for dilation, size in zip(dilations, kernel, strict=True)]
        before = [total // 2 for total in totals]
        after = [total - total // 2 for total in totals]
        del attributes["auto_pad"]
        attributes["pads"] = ir.AttrInt64s("pads", before + after)


def _floor_divide(g: Builder, dividend: Value, divisor: Value) -> Value:
    if _is_never_negative(dividend) and _is_never_negative(divisor):
        return symbolic_opset9.floor_divide(g, dividend, divisor)
    if _FLOAT_TYPES & {_scalar_type(dividend), _scalar_type(divisor)}:
        return g.op("Floor", symbolic_opset9.true_divide(g, dividend, divisor))
    return _rounded_down(g, symbolic_opset9.floor_divide(g, dividend, divisor), dividend, divisor)


def _shift_right(g: Builder, value: Value, bits: Value) -> Value:
    truncated = torchscript_shift(g, value, bits)
    if _is_never_negative(value):
        return truncated
    # The exporter has written a division by a power of two.
    return _rounded_down(g, truncated, value, truncated.node().inputsAt(1))


def _rounded_down(g: Builder, truncated: Value, dividend: Value, divisor: Value) -> Value:
    """The floor of an integer quotient, given that quotient rounded toward zero.

    It avoids Mod, which the exporter can't fold, so that fixed sizes stay known to the nodes after it.
    """
    remainder = g.op("Sub", dividend, g.op("Mul", truncated, divisor))
    if not _is_never_negative(divisor):
        remainder = g.op("Mul", remainder, g.op("Sign", divisor))
    is_too_high = g.op("Less", remainder, _integers(g, 0))
    return g.op("Sub", truncated, _cast_like(g, is_too_high, truncated))


def _is_never_negative(value: Value) -> bool:
    """Whether that follows from how the value is computed, as it does for a sum or product of sizes."""
    pending = [value]
    seen = set()
    while pending:
        current = pending.pop()
        if current.unique() in seen:
            continue
        seen.add(current.unique())
        node = current.node()
        kind = node.kind().removeprefix("onnx::")
        if kind in ("Shape", "Size") or _scalar_type(current) in ("Byte", "Bool"):
            continue
        if kind in _SIGN_KEEPING_OPERATORS:
            pending.extend(node.inputs())
        elif kind in _SELECTING_OPERATORS:
            pending.append(node.inputsAt(0))
        elif kind != "Constant" or (node.t("value") < 0).any():
            return False
    return True


def _adaptive_pool(kind: str, rank: int, g: Builder, source: Value, output_size: Value) -> Any:
    """Adaptive pooling of the last `rank` axes. `kind` is `avg` or `max`."""
    try:
        return getattr(symbolic_opset9, f"adaptive_{kind}_pool{rank}d")(g, source, output_size)
    except torch.onnx.OnnxExporterError:
        # It takes only fixed sizes of which one divides the other. We don't compute a maximum's indices.
        if kind == "max" and g.original_node.outputsAt(1).uses():
            raise

    if output_size.node().kind() == "prim::ListConstruct":
        counts = [g.op("Cast", size, to_i=_INT64) for size in output_size.node().inputs()]
    else:
        counts = [g.op("Gather", output_size, _integers(g, index)) for index in range(rank)]
    result = source
    for axis, count in enumerate(counts, -rank):
        result = _pool_axis(g, kind, result, axis, count)
    if kind == "max":
        return result, None
    return result


def _pool_axis(g: Builder, kind: str, source: Value, axis: int, count: Value) -> Value:
    """Pool one axis, counted from the end, into `count` windows."""
    zero, one = _integers(g, 0), _integers(g, 1)
    size = g.op("Gather", g.op("Shape", source), _integers(g, axis))

    def divide_up(dividend: Value) -> Value:
        return g.op("Div", g.op("Add", dividend, g.op("Sub", count, one)), count)

    # Window i reaches from floor(i * size / count) to ceil((i + 1) * size / count). Each is a row here.
    windows = g.op("Reshape", g.op("Range", zero, count, one), _integers(g, [-1, 1]))
    starts = g.op("Div", g.op("Mul", windows, size), count)
    ends = divide_up(g.op("Mul", g.op("Add", windows, one), size))
    longest = g.op("Add", divide_up(size), one)
    positions = g.op("Add", starts, g.op("Range", zero, longest, one))
    is_inside = g.op("Less", positions, ends)
    # A shorter window repeats its first element, which changes no maximum, and has no weight in a mean.
    elements = g.op("Gather", source, g.op("Where", is_inside, positions, starts), axis_i=axis)
    if kind == "max":
        return _reduce(g, "ReduceMax", elements, axis)

    lengths = g.op("Sub", ends, starts)
    weights = g.op("Div", _cast_like(g, is_inside, source), _cast_like(g, lengths, source))
    later_axes = _integers(g, [1] * (-axis - 1))
    weights = g.op("Reshape", weights, g.op("Concat", g.op("Shape", weights), later_axes, axis_i=0))
    return _reduce(g, "ReduceSum", g.op("Mul", elements, weights), axis)


def _reduce(g: Builder, reduction: str, value: Value, axis: int) -> Value:
    if g.opset >= _AXES_AS_INPUT[reduction]:
        return g.op(reduction, value, _integers(g, [axis]), keepdims_i=0)
    return g.op(reduction, value, axes_i=[axis], keepdims_i=0)


def _integers(g: Builder, numbers: int | list[int]) -> Value:
    return g.op("Constant", value_t=torch.tensor(numbers, dtype=torch.int64))


def _cast_like(g: Builder, value: Value, other: Value) -> Value:
    return g.op("Cast", value, to_i=symbolic_helper.cast_pytorch_to_onnx[_scalar_type(other) or "Float"])


def _scalar_type(value: Value) -> str | None:
    """torch's name for a tensor's dtype, such as `Long`. None if the exporter doesn't know it."""
    if value.type().kind() != "TensorType":
        return None
    name: str | None = value.type().scalarType()
    return name

"""Finds the nodes that the model itself computes in float32 when it is in float16.

An export can't tell: in float32, `x.float()` and `x.to(y.dtype)` both do nothing, and may be gone. So the
model is run as if in float16, and what it computes in float32 is found in the graph by its values.
"""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx.divergence import graph_values
from weightsmith.formats.onnx.ranges import LARGEST
from weightsmith.models.in_half import InHalf, Width
from weightsmith.models.runner import ModelRunner
from weightsmith.tensors.tensor import Array

_TOLERANCE = 2e-4
# The most nodes in a row that one call of torch becomes.
_LONGEST = 8
_CASTS = {"float", "to", "type", "type_as"}


class _Known:
    """Tensors, by their size and some of their magnitudes."""

    def __init__(self) -> None:
        self._marks: dict[int, list[Array]] = defaultdict(list)

    def __bool__(self) -> bool:
        return any(self._marks.values())

    def add(self, array: Array) -> None:
        self._marks[array.size].append(_mark(array))

    def __contains__(self, array: Array) -> bool:
        if not (marks := self._marks[array.size]):
            return False
        mark = _mark(array)
        return bool(
            (np.linalg.norm(np.array(marks) - mark, axis=1) <= _TOLERANCE * np.linalg.norm(mark)).any()
        )


def _mark(array: Array) -> Array:
    picks = np.random.default_rng(0).integers(array.size, size=64)
    values = np.nan_to_num(array.flat[picks].astype(np.float64))
    # A mask is at float16's least number on one side, and at float32's on the other.
    values[values < -0.9 * LARGEST] = 0
    return values


def nodes_cast_up(graph: ir.Graph, path: Path, model: ModelRunner) -> set[ir.Node]:
    """`path` is the file of `graph`, and `model` holds the same weights."""
    inputs = model.example().inputs
    wide, narrow = _Known(), _Known()

    def note(name: str, given: list[Any], result: torch.Tensor, width: Width) -> torch.Tensor:
        if result.numel():
            array = result.detach().numpy()
            if width != Width.CAST_UP:
                narrow.add(array)
            elif name in _CASTS:
                # It may be a weight or an input, which no call has made.
                (narrow if array not in wide else wide).add(array)
            elif array not in narrow:
                wide.add(array)
        return result

    given = [tensor.clone() for tensor in inputs.values()]
    # If the model's code fails in float16, it shows no casts, and no node is kept for that reason.
    with suppress(Exception), model.isolated(), InHalf(note):
        model.call(*given)
    if not wide:
        return set()
    is_wide: dict[str, bool] = {}
    with suppress(WeightsmithError):
        for name, array in graph_values(path, model, inputs).items():
            if array.size and ((found := array in wide) or array in narrow):
                is_wide[name] = found
    nodes = {node for node in graph if any(is_wide.get(value.name or "") for value in node.outputs)}
    last = nodes
    for _ in range(_LONGEST):
        # The steps inside one call of torch, such as the root in `rsqrt`, have values that torch never shows.
        values = (v for node in last for v in node.inputs if v is not None and v.name not in is_wide)
        makers = (value.producer() for value in values if value.dtype == ir.DataType.FLOAT)
        last = {node for node in makers if node is not None} - nodes
        nodes = nodes | last
    return nodes

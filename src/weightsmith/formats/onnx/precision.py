"""Which nodes of a graph must stay in float32, and whether a float16 file overflows."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import onnx
import onnx_ir as ir

from weightsmith.checks.inputs import Trials
from weightsmith.errors import CheckError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.cast_up import nodes_cast_up
from weightsmith.formats.onnx.ranges import LARGEST, Ranges
from weightsmith.formats.onnx.widening import inner_graphs
from weightsmith.models.in_half import OVERFLOWS

# Inputs that were not tried may give larger values than those that were.
_MARGIN = 4
# These square their input, and not every runtime does that in float32.
_SQUARING = {
    "LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization",
    "LpNormalization", "MeanVarianceNormalization", "ReduceL2",
}  # fmt: skip


def needing_float32(
    model: ir.Model,
    trials: Trials,
    with_its_weights: Callable[[], AbstractContextManager[object]],
    path: Path,
) -> dict[str, set[ir.Node]]:
    """The nodes by the reason. The model is saved at `path` to be run."""
    files.save(model, path)
    peaks = Ranges(path, onnx.TensorProto.FLOAT, trials.model.spec.threads).measure(trials)
    with with_its_weights():
        cast_up = nodes_cast_up(model.graph, path, trials.model)
    return {"overflow": _overflowing(model.graph, peaks), "cast_up": cast_up}


def _overflowing(graph: ir.Graph, peaks: Mapping[str, float]) -> set[ir.Node]:
    large = {name for name, peak in peaks.items() if peak * _MARGIN > LARGEST}
    nodes = set()
    for node in graph.all_nodes():
        inner = inner_graphs(node)
        values = [*node.inputs, *node.outputs, *(value for each in inner for value in each.outputs)]
        if any(value is not None and value.name in large for value in values):
            nodes.add(node)
            # A loop's body gets what the loop was given, or what its last round gave.
            large.update(value.name or "" for each in inner for value in each.inputs[2:])
        elif node.op_type in _SQUARING and peaks.get(node.inputs[0].name or "", 0) ** 2 > LARGEST:  # type: ignore[union-attr]
            nodes.add(node)
    return nodes


def check_ranges(path: Path, trials: Trials, samples: int) -> None:
    """onnxruntime on a CPU computes most float16 nodes in float32, so its outputs don't show overflow."""
    peaks = Ranges(path, onnx.TensorProto.FLOAT16, trials.model.spec.threads).measure(trials, samples)
    if beyond := [name for name, peak in peaks.items() if peak >= OVERFLOWS]:
        raise CheckError(
            f"it overflows where it really runs in float16, as on a GPU: '{beyond[0]}' reaches "
            f"{peaks[beyond[0]]:.3g}, and float16's largest is {LARGEST:g}. Keep that layer in "
            "float32 with keep_dtype, or give the recipe data in which such inputs are less rare."
        )

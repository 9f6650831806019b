"""How much of the weights is zero."""

from collections.abc import Mapping
from typing import Any

from weightsmith.tensors.batches import map_tensors
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.tensors.zeros import ZeroCount, count_zeros


def measure_sparsity(weights: Weights, threads: int | None = None) -> dict[str, Any]:
    """Zeros of either sign, in all and by tensor. The totals count a tied tensor once."""
    return sparsity_of(weights, count_all_zeros(weights, threads))


def count_all_zeros(weights: Weights, threads: int | None) -> dict[Tensor, ZeroCount]:
    distinct = list(weights.names_by_tensor())
    return dict(zip(distinct, map_tensors(count_zeros, distinct, threads), strict=True))


def sparsity_of(weights: Weights, counts: Mapping[Tensor, ZeroCount]) -> dict[str, Any]:
    """The same as `measure_sparsity`, for a caller that has counted already."""
    totals = _figures(sum(count.total for count in counts.values()), sum(tensor.size for tensor in counts))
    tensors = {name: _figures(counts[tensor].total, tensor.size) for name, tensor in weights.items()}
    return totals | {"tensors": tensors}


def describe_sparsity(measured: Mapping[str, Any]) -> str:
    """`89.7% zeros`. Only what is all zeros reads 100%."""
    percent = round(100 * measured["sparsity"], 1)
    return f"{min(percent, 99.9) if measured['zeros'] < measured['elements'] else percent:g}% zeros"


def _figures(zeros: int, elements: int) -> dict[str, Any]:
    return {"zeros": zeros, "elements": elements, "sparsity": round(zeros / elements, 6) if elements else 0.0}

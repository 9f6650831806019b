"""Statistics of a tensor's elements, as `inspect --stats` reports them."""

import math
from typing import Any

import numpy as np

from weightsmith.tensors.elements import values
from weightsmith.tensors.tensor import Tensor
from weightsmith.text import format_size


def tensor_statistics(tensor: Tensor) -> dict[str, Any]:
    """Counts of zeros, NaNs and infinities, and the largest finite magnitude."""
    zeros = nans = infinities = 0
    largest = 0.0
    for chunk in tensor.chunks():
        numbers = values(chunk, tensor.dtype)
        if numbers.dtype == np.float16:
            numbers = numbers.astype(np.float32)
        with np.errstate(all="ignore"):
            zeros += int(np.count_nonzero(numbers == 0))
            if tensor.dtype.kind in ("float", "complex"):
                finite = np.isfinite(numbers)
                if not finite.all():
                    chunk_nans = int(np.count_nonzero(np.isnan(numbers)))
                    numbers = numbers[finite]
                    nans += chunk_nans
                    infinities += chunk.size - numbers.size - chunk_nans
            if tensor.dtype.kind == "complex":
                numbers = numbers.view(numbers.real.dtype)
        largest = max(largest, float(numbers.max(initial=0)), -float(numbers.min(initial=0)))
    return {"zeros": zeros, "nan": nans, "inf": infinities, "max_abs": largest}


def tensor_row(tensor: dict[str, Any]) -> list[str]:
    """A tensor of a report as a table's row, with its statistics if it has them."""
    row = [tensor["name"], tensor["dtype"], str(tensor["shape"]), format_size(tensor["bytes"])]
    if "zeros" in tensor:
        row += [
            f"{tensor['zeros'] / max(math.prod(tensor['shape']), 1):.1%} zeros",
            f"max |x| {tensor['max_abs']:.4g}",
            ", ".join(f"{tensor[kind]:,} {kind}" for kind in ("nan", "inf") if tensor[kind]),
        ]
    return row

"""What only a tensor's elements can tell."""

from typing import Any

import numpy as np

from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.values import values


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
            if tensor.dtype.kind in ("float", "complex") and not (finite := np.isfinite(numbers)).all():
                found = int(np.count_nonzero(np.isnan(numbers)))
                nans += found
                numbers = numbers[finite]
                infinities += chunk.size - numbers.size - found
            if tensor.dtype.kind == "complex":
                numbers = numbers.view(numbers.real.dtype)
        largest = max(largest, float(numbers.max(initial=0)), -float(numbers.min(initial=0)))
    return {"zeros": zeros, "nan": nans, "inf": infinities, "max_abs": largest}

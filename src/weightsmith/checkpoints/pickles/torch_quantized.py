"""torch.ao's quantized tensors: integers, with a scale and a zero point for all or for each channel."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightsmith.checkpoints.inert import Quantized
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.tensor import CHUNK, Array, ArrayTensor, StreamTensor, Tensor


def quantized(integers: Tensor, parameters: Any) -> Quantized:
    """Raises what the unpickler takes for a corrupt pickle, if the parameters don't fit."""
    _scheme, scale, zero, *axis = parameters
    scales, zeros = (
        each if isinstance(each, Tensor) else ArrayTensor(np.array(each, np.float64))
        for each in (scale, zero)
    )
    channels = integers.shape[axis[0]] if axis else 1
    run = math.prod(integers.shape[axis[0] % len(integers.shape) + 1 :]) if axis else 1
    if scales.size != channels or zeros.size != channels or not scales.dtype.is_native:
        raise ValueError

    def pieces() -> Iterator[Array]:
        factors, offsets = (each.array().reshape(-1) for each in (scales, zeros))
        # torch multiplies in the precision of the scales where each channel has one.
        work = factors.dtype if axis else np.float32
        factors, offsets = factors.astype(work), offsets.astype(work)
        for number, chunk in enumerate(integers.chunks()):
            channel = (np.arange(chunk.size) + number * CHUNK) // run % channels if axis else 0
            yield ((chunk.astype(work) - offsets[channel]) * factors[channel]).astype(np.float32)

    return Quantized(StreamTensor(FLOAT32, integers.shape, pieces))

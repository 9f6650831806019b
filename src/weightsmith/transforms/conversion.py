"""Weights under the names and shapes that a model's library gives them, where a checkpoint has others.

The library says which views of the stored tensors make up each weight, and the values stream from there.
"""

import math
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from weightsmith.tensors.tensor import Array, ArrayTensor, StreamTensor, Tensor
from weightsmith.tensors.weights import Weights

Shape = tuple[int, ...]


class View(msgspec.Struct, frozen=True):
    """Elements of a stored tensor, counted in its C order."""

    stored: str
    offset: int
    shape: Shape
    strides: Shape
    is_contiguous: bool


class Converted(msgspec.Struct, frozen=True):
    """One weight: the elements of its views, one view after another. Or else values that the library adds."""

    shape: Shape
    views: list[View] = []
    float32s: bytes = b""

    @classmethod
    def whole(cls, stored: str, shape: Shape) -> "Converted":
        """A weight that is only renamed."""
        return cls(shape, [View(stored, 0, shape, (), is_contiguous=True)])


def convert(stored: Weights, conversion: Mapping[str, Converted]) -> Weights:
    """The converted weights. Stored tensors that none of them views are left out."""
    return Weights({name: _converted(stored, weight) for name, weight in conversion.items()})


def unused_names(stored: Weights, conversion: Mapping[str, Converted]) -> list[str]:
    """The stored tensors that no weight is made of."""
    used = {view.stored for weight in conversion.values() for view in weight.views}
    return [name for name in stored if name not in used]


def _converted(stored: Weights, weight: Converted) -> Tensor:
    if not weight.views:
        return ArrayTensor(np.frombuffer(weight.float32s, "<f4").reshape(weight.shape))
    first = stored[weight.views[0].stored]
    if len(weight.views) == 1 and weight.views[0].is_contiguous and weight.shape == first.shape:
        return first

    def pieces() -> Iterator[Array]:
        for view in weight.views:
            yield from _elements(stored[view.stored], view)

    return StreamTensor(first.dtype, weight.shape, pieces)


def _elements(tensor: Tensor, view: View) -> Iterator[Array]:
    if not view.is_contiguous:
        flat = tensor.array().reshape(-1)[view.offset :]
        strides = [stride * flat.itemsize for stride in view.strides]
        yield np.lib.stride_tricks.as_strided(flat, view.shape, strides).flatten()
        return
    start, stop = view.offset, view.offset + math.prod(view.shape)
    for chunk in tensor.chunks():
        yield chunk[max(start, 0) : stop]
        start -= chunk.size
        stop -= chunk.size
        if stop <= 0:
            return

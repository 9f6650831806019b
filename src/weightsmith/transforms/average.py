"""`source.average`: the weighted mean of several checkpoints, as in SWA and model soups."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from weightsmith.errors import WeightsmithError, listing
from weightsmith.tensors.dtypes import FLOAT32, DType
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.cast_kernels import round_to, to_working


class Term(NamedTuple):
    """One checkpoint of an average."""

    # What messages call the checkpoint.
    name: str
    share: float
    weights: Weights


def average(terms: Sequence[Term]) -> Weights:
    """The lazy, weighted mean of the checkpoints' floating tensors.

    Integer and bool tensors, the order of the names and all that isn't a tensor come from the last one.
    """
    last = terms[-1]
    for term in terms[1:]:
        _require_alike(terms[0], term)
    # Equal shares become 1, which saves a multiplication and its rounding.
    largest_share = max(term.share for term in terms)
    shares = [term.share / largest_share for term in terms]
    # Names stay tied where every checkpoint ties them.
    means: dict[tuple[Tensor, ...], Tensor] = {}
    tensors = dict(last.weights)
    for name, tensor in last.weights.items():
        if tensor.dtype.kind in ("float", "complex"):
            addends = tuple(term.weights[name] for term in terms)
            tensors[name] = means.setdefault(addends, _Mean(addends, shares))
    return last.weights.with_tensors(tensors)


class _Mean(Tensor):
    """The weighted mean of tensors. It is summed in float64, in the order given, and then rounded."""

    __slots__ = ("_addends", "_shares")

    def __init__(self, addends: Sequence[Tensor], shares: Sequence[float]) -> None:
        super().__init__(_mean_dtype(addends), addends[0].shape)
        self._addends = addends
        self._shares = shares

    def chunks(self) -> Iterator[Array]:
        wide = np.complex128 if self.dtype.kind == "complex" else np.float64
        streams = [addend.chunks() for addend in self._addends]
        first, *others = zip(streams, self._addends, self._shares, strict=True)
        first_stream, first_addend, first_share = first
        for chunk in first_stream:
            with np.errstate(all="ignore"):
                total = to_working(chunk, first_addend.dtype).astype(wide)
                if first_share != 1:
                    total *= first_share
                for stream, addend, share in others:
                    values = to_working(next(stream), addend.dtype)
                    if share == 1:
                        total += values
                    else:
                        total += np.multiply(values, share, dtype=wide)
                total /= math.fsum(self._shares)
            yield round_to(total, self.dtype)


def _mean_dtype(addends: Sequence[Tensor]) -> DType:
    """The widest of their dtypes. For float8 and for mixed precisions it is at least float32."""
    dtypes = {addend.dtype for addend in addends}
    widest = max(dtypes, key=lambda dtype: dtype.itemsize)
    if widest.itemsize >= 4 or (len(dtypes) == 1 and widest.itemsize > 1):
        return widest
    return FLOAT32


def _require_alike(first: Term, other: Term) -> None:
    """Refuse two checkpoints whose tensors differ in name, shape or kind of dtype."""
    remedy = "Only checkpoints of one model can be averaged."
    for has, lacks in ((first, other), (other, first)):
        if missing := [repr(name) for name in has.weights if name not in lacks.weights]:
            raise WeightsmithError(
                f"source.average: {lacks.name} lacks {listing(missing, 3)}, which {has.name} has. {remedy}"
            )
    for name, tensor in other.weights.items():
        wanted = first.weights[name]
        if (tensor.shape, tensor.dtype.kind) != (wanted.shape, wanted.dtype.kind):
            raise WeightsmithError(
                f"source.average: {name!r} is {tensor!r} in {other.name}, but {wanted!r} in {first.name}. "
                f"{remedy}"
            )

"""`source.average`: the weighted mean of several checkpoints, as in SWA and model soups."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from weightsmith.errors import WeightsmithError, listing
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.cast_kernels import numbers, rounded


class Term(NamedTuple):
    # The checkpoint, as messages call it.
    name: str
    share: float
    weights: Weights


def average(terms: Sequence[Term]) -> Weights:
    """Integers, bools, the order of names and what isn't a tensor are the last checkpoint's."""
    last = terms[-1]
    for term in terms[1:]:
        _require_alike(terms[0], term)
    # Equal shares become 1, which saves a multiplication and its rounding.
    shares = [term.share / max(each.share for each in terms) for term in terms]
    # Names stay tied where every checkpoint ties them.
    means: dict[tuple[Tensor, ...], Tensor] = {}
    tensors = dict(last.weights)
    for name, tensor in last.weights.items():
        if tensor.dtype.kind in ("float", "complex"):
            addends = tuple(term.weights[name] for term in terms)
            tensors[name] = means.setdefault(addends, _Mean(addends, shares))
    return last.weights.with_tensors(tensors)


class _Mean(Tensor):
    """Summed in float64 in the order given, and then rounded. Mixed precisions give at least float32."""

    __slots__ = ("_addends", "_shares")

    def __init__(self, addends: Sequence[Tensor], shares: Sequence[float]) -> None:
        dtypes = {each.dtype for each in addends}
        widest = max(dtypes, key=lambda dtype: dtype.itemsize)
        is_kept = widest.itemsize >= 4 or (len(dtypes) == 1 and widest.itemsize > 1)
        super().__init__(widest if is_kept else FLOAT32, addends[0].shape)
        self._addends, self._shares = addends, shares

    def chunks(self) -> Iterator[Array]:
        wide = np.complex128 if self.dtype.kind == "complex" else np.float64
        first, *others = zip(
            (each.chunks() for each in self._addends), self._addends, self._shares, strict=True
        )
        for chunk in first[0]:
            with np.errstate(all="ignore"):
                total = numbers(chunk, first[1].dtype).astype(wide)
                if first[2] != 1:
                    total *= first[2]
                for stream, addend, share in others:
                    values = numbers(next(stream), addend.dtype)
                    total += values if share == 1 else np.multiply(values, share, dtype=wide)
                total /= math.fsum(self._shares)
            yield rounded(total, self.dtype)


def _require_alike(first: Term, other: Term) -> None:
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

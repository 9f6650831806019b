"""A tensor under a mask, computed as it streams. A masked element is +0, whatever it was."""

from collections.abc import Iterator

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.tensors.bits import has_zero, keep_where
from weightsmith.tensors.dtypes import FLOAT64, DType
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.values import values


class _Masked(Tensor):
    __slots__ = ("_mask", "_name", "_tensor")

    def __init__(self, name: str, tensor: Tensor, mask: Tensor) -> None:
        if not has_zero(tensor.dtype):
            raise WeightsmithError(f"source: '{name}' can't be masked: {tensor.dtype} has no zero")
        super().__init__(tensor.dtype, tensor.shape)
        self._name, self._tensor, self._mask = name, tensor, mask

    def _pairs(self) -> Iterator[tuple[Array, Array]]:
        for chunk, mask in zip(self._tensor.chunks(), self._mask.chunks(), strict=True):
            yield chunk, values(mask, self._mask.dtype)


class HardMasked(_Masked):
    """Under a mask of zeros and ones."""

    __slots__ = ()

    def chunks(self) -> Iterator[Array]:
        for chunk, mask in self._pairs():
            kept = mask != 0
            if not _is_binary(mask, kept):
                raise WeightsmithError(
                    f"source.mask: '{self._name}' holds {mask[kept & (mask != 1)][0]:g}, but a hard mask "
                    "has only 0 and 1. Do mask.path and mask.key name the masks, or weights or scores?"
                )
            yield keep_where(chunk, kept)


class Multiplied(_Masked):
    """Times a mask, as torch's pruning computes it: custom masks may hold any number."""

    __slots__ = ()

    def chunks(self) -> Iterator[Array]:
        for chunk, mask in self._pairs():
            kept = mask != 0
            yield keep_where(chunk if _is_binary(mask, kept) else _scaled(chunk, self.dtype, mask), kept)


class SoftMasked(_Masked):
    """Times a factor where the mask is positive."""

    __slots__ = ("_factor",)

    def __init__(self, name: str, tensor: Tensor, mask: Tensor, factor: float) -> None:
        super().__init__(name, tensor, mask)
        self._factor = factor

    def chunks(self) -> Iterator[Array]:
        for chunk, mask in self._pairs():
            kept = keep_where(chunk, mask > 0)
            ticket = _scaled(kept, self.dtype, self._factor)
            finite = np.isfinite(values(ticket, self.dtype))
            if not finite.all() and (np.isfinite(values(kept, self.dtype)) != finite).any():
                raise WeightsmithError(
                    f"source.mask: '{self._name}' times {self._factor:.6g} overflows {self.dtype}. "
                    "Check mask.initial_value."
                )
            yield ticket


def _is_binary(mask: Array, kept: Array) -> bool:
    return bool(mask.dtype == bool or np.count_nonzero(mask == 1) == np.count_nonzero(kept))


def _scaled(chunk: Array, dtype: DType, factor: Array | float) -> Array:
    """The product, rounded as torch rounds it: narrow floats are multiplied in float32."""
    if not dtype.is_floating:
        return np.asarray(chunk * factor, dtype.storage)
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        wide = np.float64 if dtype is FLOAT64 else np.float32
        product: Array = np.multiply(values(chunk, dtype), factor, dtype=wide)
        if dtype.is_native:
            return product.astype(dtype.storage, copy=False)
        import ml_dtypes

        return product.astype(getattr(ml_dtypes, dtype.name)).view(dtype.storage)

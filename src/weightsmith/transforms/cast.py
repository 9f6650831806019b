"""`dtype`, `keep_dtype` and `on_overflow`: a lazy cast that measures what it loses while it streams."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any, Self

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.tensors.batches import map_tensors, read_small
from weightsmith.tensors.dtypes import DTYPES, FLOAT16, FLOAT64, DType
from weightsmith.tensors.elements import values
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted
from weightsmith.transforms.cast_kernels import (
    LARGEST,
    nan_bits,
    narrow,
    squared_distance,
    sum_of_squares,
    widen,
)
from weightsmith.transforms.select import matching


@dataclass(slots=True)
class _Loss:
    """What a cast did to one tensor. The sums leave out the source's own NaNs and infinities."""

    squared_error: float = 0.0
    squared_norm: float = 0.0
    # Finite values that are too large for the target.
    overflow: int = 0
    # NaNs and infinities that the source had.
    non_finite: int = 0
    flushed_to_zero: int = 0

    def counts(self) -> dict[str, int]:
        return {
            "overflow": self.overflow,
            "non_finite": self.non_finite,
            "flushed_to_zero": self.flushed_to_zero,
        }

    def relative_error(self) -> float:
        """The relative L2 error, to three digits."""
        if not 0 < self.squared_norm < math.inf:
            # Only float64 has squares outside float64's range, and a cast loses such values entirely.
            return float(bool(self.overflow or self.flushed_to_zero))
        # The last digits of the sums depend on the width of the CPU's vectors.
        return float(f"{math.sqrt(self.squared_error / self.squared_norm):.3g}")


class _CastTensor(Tensor):
    """A floating tensor in `dtype`, which may be its own. It has its `loss` once it has been streamed."""

    __slots__ = ("_clamps", "loss", "name", "source")

    def __init__(self, name: str, source: Tensor, dtype: DType, clamps: bool) -> None:
        super().__init__(dtype, source.shape)
        self.name = name
        self.source = source
        self._clamps = clamps
        self.loss: _Loss | None = None
        if 0 in source.shape:
            # An empty tensor has no chunk that would set this.
            self.loss = _Loss()

    def chunks(self) -> Iterator[Array]:
        unchanged = self.dtype is self.source.dtype
        if unchanged and self.loss is not None:
            yield from self.source.chunks()
            return
        loss = _Loss()
        left = self.size
        for chunk in self.source.chunks():
            if unchanged:
                self._count_non_finite(chunk, loss)
                result = chunk
            else:
                result = self._convert(chunk, loss)
            left -= chunk.size
            # Do this before the last chunk is yielded, since the caller may not ask for another.
            if not left:
                self.loss = loss
            yield result

    @classmethod
    def read_batch(cls, tensors: Sequence[Self]) -> list[bytes]:
        batch = []
        for _, run in groupby(tensors, cls._batch_key):
            alike = list(run)
            batch += cls._cast_together(alike) or super().read_batch(alike)
        return batch

    def _batch_key(self) -> tuple[str, str, bool]:
        """Tensors can be cast together if this is equal."""
        return self.source.dtype.name, self.dtype.name, 0 in self.shape

    @classmethod
    def _cast_together(cls, tensors: Sequence[Self]) -> list[bytes] | None:
        """Cast small tensors with one `_batch_key` as a single array, and set the loss of each.

        Returns None if they must be streamed instead: for float64, empty tensors, NaNs and infinities.
        """
        source = tensors[0].source.dtype
        target = tensors[0].dtype
        if source is FLOAT64 or 0 in tensors[0].shape:
            return None
        batch = read_small([tensor.source for tensor in tensors])
        float32s = widen(np.frombuffer(b"".join(batch), source.storage), source)
        if not math.isfinite(sum_of_squares(float32s)):
            return None
        if target is source:
            for tensor in tensors:
                tensor.loss = _Loss()
            return batch
        result = narrow(float32s, target)
        rounded = widen(result, target)
        if not math.isfinite(sum_of_squares(rounded)):
            return None
        bounds = [0, *accumulate(tensor.size for tensor in tensors)]
        starts = bounds[:-1]
        errors = np.add.reduceat(np.square(float32s - rounded, dtype="f8"), starts).tolist()
        norms = np.add.reduceat(np.square(float32s, dtype="f8"), starts).tolist()
        flushed = np.add.reduceat((rounded == 0) & (float32s != 0), starts, dtype="i8").tolist()
        for tensor, error, norm, zeros in zip(tensors, errors, norms, flushed, strict=True):
            tensor.loss = _Loss(error, norm, 0, 0, zeros)
        data = result.tobytes()
        width = target.itemsize
        return [data[start * width : end * width] for start, end in pairwise(bounds)]

    def measure_loss(self) -> _Loss:
        """The tensor's loss. The tensor is streamed for it if nobody has done so."""
        if self.loss is None:
            for _ in self.chunks():
                pass
        assert self.loss is not None
        return self.loss

    def _count_non_finite(self, chunk: Array, loss: _Loss) -> None:
        if not math.isfinite(sum_of_squares(widen(chunk, self.dtype))):
            loss.non_finite += int(np.count_nonzero(~np.isfinite(values(chunk, self.dtype))))

    def _convert(self, chunk: Array, loss: _Loss) -> Array:
        """Cast one chunk, and add what that loses to `loss`."""
        float32s = widen(chunk, self.source.dtype)
        result = narrow(float32s, self.dtype)
        rounded = widen(result, self.dtype)
        error = squared_distance(float32s, rounded)
        # A NaN or an infinity on either side shows in the error, so ordinary chunks need no other pass.
        if self.source.dtype is FLOAT64 or not math.isfinite(error):
            return self._convert_special_values(chunk, result, rounded, loss)
        loss.squared_error += error
        loss.squared_norm += sum_of_squares(float32s)
        if error and (zeros := np.count_nonzero(rounded == 0)):
            loss.flushed_to_zero += int(zeros - np.count_nonzero(float32s == 0))
        return result

    @np.errstate(all="ignore")
    def _convert_special_values(self, chunk: Array, result: Array, rounded: Array, loss: _Loss) -> Array:
        """The slow end of `_convert`, for a chunk with NaNs, infinities or overflow, and for float64.

        `result` is the plain cast of the chunk, and `rounded` the same values as float32.
        """
        exact = values(chunk, self.source.dtype).astype(np.float64, copy=False)
        finite = np.isfinite(exact)
        result = result.copy()
        too_large = finite & np.isinf(rounded)
        if too_large.any():
            if not self._clamps:
                raise WeightsmithError(self._overflow_message(exact[too_large]))
            limits = np.copysign(LARGEST[self.dtype.name], exact[too_large]).astype(np.float32)
            result[too_large] = narrow(limits, self.dtype)
            rounded = widen(result, self.dtype).copy()
            loss.overflow += limits.size
        if not finite.all():
            nans = np.isnan(exact)
            result.view(f"u{result.itemsize}")[nans] = nan_bits(chunk[nans], self.source.dtype, self.dtype)
            exact = exact[finite]
            rounded = rounded[finite]
            loss.non_finite += chunk.size - exact.size
        loss.squared_error += float(np.square(exact - rounded).sum())
        loss.squared_norm += float(np.square(exact).sum())
        loss.flushed_to_zero += int(np.count_nonzero(rounded == 0) - np.count_nonzero(exact == 0))
        return result

    def _overflow_message(self, too_large: Array) -> str:
        worst = too_large[np.abs(too_large).argmax()]
        wider = ""
        if self.dtype is FLOAT16 and abs(worst) < 3e38:
            wider = ", or use dtype: bfloat16"
        return (
            f"'{self.name}' holds {worst:.6g}, which overflows {self.dtype} "
            f"(its largest value is {LARGEST[self.dtype.name]:.6g}). Name the tensor in keep_dtype, "
            f"or set on_overflow to keep (such tensors stay as they are) or clamp{wider}."
        )


class CastReport:
    """What the cast has done. Asked after the tensors have been streamed, it reads nothing again."""

    def __init__(self, dtype: str | None, tensors: list[_CastTensor], spared: dict[Tensor, int]) -> None:
        self._dtype = dtype
        self._tensors = tensors
        # The tensors that `on_overflow: keep` left uncast, with the number of values that would overflow.
        self._spared = spared

    def details(self) -> dict[str, Any]:
        """JSON data: the totals, and a row for each tensor that was cast or holds something to report.

        `error` is the relative L2 error. A tied tensor counts once, under its first name.
        """
        rows: dict[str, dict[str, Any]] = {}
        # Most rows hold only an error of three digits, so 100,000 tensors can share a few hundred.
        shared: dict[float, dict[str, Any]] = {}
        total = _Loss()
        for tensor in self._tensors:
            loss = tensor.measure_loss()
            total.squared_error += loss.squared_error
            total.squared_norm += loss.squared_norm
            row: dict[str, Any] = {"error": loss.relative_error()}
            if loss.overflow or loss.non_finite or loss.flushed_to_zero:
                row |= {key: count for key, count in loss.counts().items() if count}
                total.overflow += loss.overflow
                total.non_finite += loss.non_finite
                total.flushed_to_zero += loss.flushed_to_zero
            if tensor.source in self._spared:
                row |= {"overflow": self._spared[tensor.source], "kept": tensor.dtype.name}
            if len(row) > 1:
                rows[tensor.name] = row
            elif tensor.dtype is not tensor.source.dtype:
                rows[tensor.name] = shared.setdefault(row["error"], row)
        counts = total.counts()
        counts["overflow"] += sum(self._spared.values())
        return {"dtype": self._dtype, "error": total.relative_error(), **counts, "tensors": rows}


def cast(
    weights: Weights, options: ArtifactOptions, threads: int | None = None
) -> tuple[Weights, CastReport]:
    """The weights with their floating tensors in `options.dtype`. Ties stay ties.

    With `on_overflow: error`, streaming a tensor that overflows raises. Only `keep` reads anything now,
    because a writer must know each tensor's dtype before its data.
    """
    target = DTYPES[options.dtype] if options.dtype else None
    kept = {weights[name] for name in matching(weights, options.keep_dtype, "keep_dtype")}
    spared: dict[Tensor, int] = {}
    if target and options.on_overflow == "keep":
        candidates = [
            tensor
            for tensor in weights.names_by_tensor()
            if tensor.dtype.is_floating and tensor.dtype is not target and tensor not in kept
        ]
        counts = map_tensors(lambda tensor: _count_overflow(tensor, target), candidates, threads)
        spared = {tensor: count for tensor, count in zip(candidates, counts, strict=True) if count}
    first_names = {tensor: name for name, tensor in reversed(list(weights.items()))}
    floating: list[_CastTensor] = []

    def change(tensor: Tensor) -> Tensor:
        if not tensor.dtype.is_floating:
            return tensor
        dtype = target
        if dtype is None or tensor in kept or tensor in spared:
            dtype = tensor.dtype
        floating.append(_CastTensor(first_names[tensor], tensor, dtype, options.on_overflow == "clamp"))
        return floating[-1]

    return weights.wrap(change), CastReport(options.dtype, floating, spared)


def describe_cast(details: dict[str, Any]) -> str:
    """A few words on what `CastReport.details` holds that a user should hear about."""
    phrases = []
    if kept := sum("kept" in row for row in details["tensors"].values()):
        phrases.append(f"{counted(kept, 'tensor')} too large for {details['dtype']} kept")
    elif details["overflow"]:
        phrases.append(f"{counted(details['overflow'], 'value')} clamped")
    if details["non_finite"]:
        phrases.append(f"{counted(details['non_finite'], 'non-finite value')} in the source")
    return ", ".join(phrases)


def _count_overflow(tensor: Tensor, target: DType) -> int:
    """How many of the tensor's finite values would be infinite in `target`."""
    count = 0
    for chunk in tensor.chunks():
        rounded = widen(narrow(widen(chunk, tensor.dtype), target), target)
        if not math.isfinite(sum_of_squares(rounded)):
            count += int(np.count_nonzero(np.isinf(rounded) & np.isfinite(values(chunk, tensor.dtype))))
    return count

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
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.values import values
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.cast_kernels import (
    LARGEST,
    nan_bits,
    narrow,
    squared_distance,
    sum_of_squares,
    widen,
)
from weightsmith.transforms.select import matching
from weightsmith.units import counted

_COUNTS = ("overflow", "non_finite", "flushed_to_zero")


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

    def relative_error(self) -> float:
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
        self.name, self.source, self._clamps = name, source, clamps
        self.loss: _Loss | None = _Loss() if 0 in source.shape else None

    def chunks(self) -> Iterator[Array]:
        unchanged = self.dtype is self.source.dtype
        if unchanged and self.loss is not None:
            yield from self.source.chunks()
            return
        loss, left = _Loss(), self.size
        for chunk in self.source.chunks():
            result = self._observe(chunk, loss) if unchanged else self._convert(chunk, loss)
            left -= chunk.size
            # Do this before the last chunk is yielded, since the caller may not ask for another.
            if not left:
                self.loss = loss
            yield result

    @classmethod
    def read_batch(cls, tensors: Sequence[Self]) -> list[bytes]:
        batch = []
        for _, run in groupby(
            tensors, lambda each: (each.source.dtype.name, each.dtype.name, 0 in each.shape)
        ):
            alike = list(run)
            batch += cls._cast_together(alike) or super().read_batch(alike)
        return batch

    @classmethod
    def _cast_together(cls, tensors: Sequence[Self]) -> list[bytes] | None:
        """Tensors with the same two dtypes, cast as one array. Gives None if some value needs care."""
        source, target = tensors[0].source.dtype, tensors[0].dtype
        if source is FLOAT64 or 0 in tensors[0].shape:
            return None
        batch = read_small([tensor.source for tensor in tensors])
        singles = widen(np.frombuffer(b"".join(batch), source.storage), source)
        if not math.isfinite(sum_of_squares(singles)):
            return None
        if target is source:
            for tensor in tensors:
                tensor.loss = _Loss()
            return batch
        result = narrow(singles, target)
        rounded = widen(result, target)
        if not math.isfinite(sum_of_squares(rounded)):
            return None
        width, data = target.itemsize, result.tobytes()
        bounds = [0, *accumulate(tensor.size for tensor in tensors)]
        terms = np.square(singles - rounded, dtype="f8"), np.square(singles, dtype="f8")
        errors, norms = (np.add.reduceat(each, bounds[:-1]).tolist() for each in terms)
        flushed = np.add.reduceat((rounded == 0) & (singles != 0), bounds[:-1], dtype="i8").tolist()
        for tensor, error, norm, zeros in zip(tensors, errors, norms, flushed, strict=True):
            tensor.loss = _Loss(error, norm, 0, 0, zeros)
        return [data[start * width : end * width] for start, end in pairwise(bounds)]

    def measured(self) -> _Loss:
        if self.loss is None:
            for _ in self.chunks():
                pass
        assert self.loss is not None
        return self.loss

    def _observe(self, chunk: Array, loss: _Loss) -> Array:
        if not math.isfinite(sum_of_squares(widen(chunk, self.dtype))):
            loss.non_finite += int(np.count_nonzero(~np.isfinite(values(chunk, self.dtype))))
        return chunk

    def _convert(self, chunk: Array, loss: _Loss) -> Array:
        singles = widen(chunk, self.source.dtype)
        result = narrow(singles, self.dtype)
        rounded = widen(result, self.dtype)
        error = squared_distance(singles, rounded)
        # A NaN or an infinity on either side shows in the error, so ordinary chunks need no other pass.
        if self.source.dtype is FLOAT64 or not math.isfinite(error):
            return self._convert_with_care(chunk, result, rounded, loss)
        loss.squared_error += error
        loss.squared_norm += sum_of_squares(singles)
        if error and (zeros := np.count_nonzero(rounded == 0)):
            loss.flushed_to_zero += int(zeros - np.count_nonzero(singles == 0))
        return result

    @np.errstate(all="ignore")
    def _convert_with_care(self, chunk: Array, result: Array, rounded: Array, loss: _Loss) -> Array:
        exact = values(chunk, self.source.dtype).astype(np.float64, copy=False)
        finite = np.isfinite(exact)
        result = result.copy()
        if (too_large := finite & np.isinf(rounded)).any():
            if not self._clamps:
                raise WeightsmithError(self._overflow_message(exact[too_large]))
            limits = np.copysign(LARGEST[self.dtype.name], exact[too_large]).astype(np.float32)
            result[too_large] = narrow(limits, self.dtype)
            rounded = widen(result, self.dtype).copy()
            loss.overflow += limits.size
        if not finite.all():
            nans = np.isnan(exact)
            result.view(f"u{result.itemsize}")[nans] = nan_bits(chunk[nans], self.source.dtype, self.dtype)
            exact, rounded = exact[finite], rounded[finite]
            loss.non_finite += chunk.size - exact.size
        loss.squared_error += float(np.square(exact - rounded).sum())
        loss.squared_norm += float(np.square(exact).sum())
        loss.flushed_to_zero += int(np.count_nonzero(rounded == 0) - np.count_nonzero(exact == 0))
        return result

    def _overflow_message(self, too_large: Array) -> str:
        worst = too_large[np.abs(too_large).argmax()]
        wider = ", or use dtype: bfloat16" if self.dtype is FLOAT16 and abs(worst) < 3e38 else ""
        return (
            f"'{self.name}' holds {worst:.6g}, which overflows {self.dtype} "
            f"(its largest value is {LARGEST[self.dtype.name]:.6g}). Name the tensor in keep_dtype, "
            f"or set on_overflow to keep (such tensors stay as they are) or clamp{wider}."
        )


class CastReport:
    """What the cast has done. Asked after the tensors have been streamed, it reads nothing again."""

    def __init__(self, dtype: str | None, tensors: list[_CastTensor], spared: dict[Tensor, int]) -> None:
        self._dtype, self._tensors, self._spared = dtype, tensors, spared

    def details(self) -> dict[str, Any]:
        """JSON data: the totals, and a row for each tensor that was cast or holds something to report.

        `error` is the relative L2 error. A tied tensor counts once, under its first name.
        """
        rows: dict[str, dict[str, Any]] = {}
        # Most rows hold only an error of three digits, so 100,000 tensors can share a few hundred.
        shared: dict[float, dict[str, Any]] = {}
        total = _Loss()
        for tensor in self._tensors:
            loss = tensor.measured()
            total.squared_error += loss.squared_error
            total.squared_norm += loss.squared_norm
            row: dict[str, Any] = {"error": loss.relative_error()}
            if loss.overflow or loss.non_finite or loss.flushed_to_zero:
                for key in _COUNTS:
                    row |= {key: count} if (count := getattr(loss, key)) else {}
                    setattr(total, key, getattr(total, key) + count)
            if tensor.source in self._spared:
                row |= {"overflow": self._spared[tensor.source], "kept": tensor.dtype.name}
            if len(row) > 1:
                rows[tensor.name] = row
            elif tensor.dtype is not tensor.source.dtype:
                rows[tensor.name] = shared.setdefault(row["error"], row)
        counts = {key: getattr(total, key) for key in _COUNTS}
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
        dtype = tensor.dtype if target is None or tensor in kept or tensor in spared else target
        floating.append(_CastTensor(first_names[tensor], tensor, dtype, options.on_overflow == "clamp"))
        return floating[-1]

    return weights.wrap(change), CastReport(options.dtype, floating, spared)


def describe_cast(details: dict[str, Any]) -> str:
    """A few words on what `CastReport.details` holds that a user should hear about."""
    notes = []
    if kept := sum("kept" in row for row in details["tensors"].values()):
        notes.append(f"{counted(kept, 'tensor')} too large for {details['dtype']} kept")
    elif details["overflow"]:
        notes.append(f"{counted(details['overflow'], 'value')} clamped")
    if details["non_finite"]:
        notes.append(f"{counted(details['non_finite'], 'non-finite value')} in the source")
    return ", ".join(notes)


def _count_overflow(tensor: Tensor, target: DType) -> int:
    count = 0
    for chunk in tensor.chunks():
        rounded = widen(narrow(widen(chunk, tensor.dtype), target), target)
        if not math.isfinite(sum_of_squares(rounded)):
            count += int(np.count_nonzero(np.isinf(rounded) & np.isfinite(values(chunk, tensor.dtype))))
    return count

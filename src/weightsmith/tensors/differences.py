"""Two sets of weights, tensor by tensor, streamed."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from weightsmith.tensors.digests import data_digest
from weightsmith.tensors.parallel import parallel_map
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.values import values
from weightsmith.tensors.weights import Weights


def compare_weights(a: Weights, b: Weights, tolerance: float | None = None) -> dict[str, Any]:
    """Without a tolerance, equal means the same names, dtypes, shapes and bits; order doesn't count.

    With one, dtypes may differ, and a floating tensor's relative L2 distance from `a` may be that large.
    `changed` has a row for each tensor that is not identical.
    """
    common = [name for name in a if name in b]
    pairs = list(dict.fromkeys((a[name], b[name]) for name in common))
    rows = dict(zip(pairs, parallel_map(lambda pair: _row(*pair, tolerance), pairs), strict=True))
    changed = [{"name": name, **row} for name in common if (row := rows[a[name], b[name]])]
    only_a, only_b = [name for name in a if name not in b], [name for name in b if name not in a]
    extras = [
        name
        for name in {**a.extras, **b.extras}
        if name not in a.extras
        or name not in b.extras
        or data_digest(a.extras[name]) != data_digest(b.extras[name])
    ]
    return {
        "equal": not (only_a or only_b or extras) and all(row["within_tolerance"] for row in changed),
        "tolerance": tolerance,
        "identical": len(common) - len(changed),
        "changed": changed,
        "only_in_a": only_a,
        "only_in_b": only_b,
        "changed_extras": extras,
    }


def relative_distance(pairs: Iterable[tuple[Array, Array]]) -> float:
    """The relative L2 distance over pairs of flat pieces. Infinite if a NaN or an infinity has moved."""
    found = _distance(pairs)
    return math.inf if found["non_finite"] or found["relative_l2"] is None else found["relative_l2"]


def _row(a: Tensor, b: Tensor, tolerance: float | None) -> dict[str, Any] | None:
    row: dict[str, Any] = {"dtypes": [a.dtype.name, b.dtype.name], "shapes": [list(a.shape), list(b.shape)]}
    if a.shape != b.shape:
        return row | {"within_tolerance": False}
    # Most tensors are identical or differ at once, so looking first costs little.
    if a.dtype is b.dtype and all(
        np.array_equal(_words(x), _words(y)) for x, y in zip(a.chunks(), b.chunks(), strict=True)
    ):
        return None
    pairs = zip(a.chunks(), b.chunks(), strict=True)
    row |= _distance((values(x, a.dtype), values(y, b.dtype)) for x, y in pairs)
    inexact = all(tensor.dtype.kind in ("float", "complex") for tensor in (a, b))
    close = inexact and not row["non_finite"] and row["relative_l2"] is not None
    within = tolerance is not None and (not row["differing"] or (close and row["relative_l2"] <= tolerance))
    return row | {"within_tolerance": within}


def _words(chunk: Array) -> Array:
    return chunk.view(f"u{min(chunk.itemsize, 8)}")


def _distance(pairs: Iterable[tuple[Array, Array]]) -> dict[str, Any]:
    """`non_finite` counts where a NaN or an infinity meets another value. The norms leave those out."""
    differing = non_finite = 0
    largest = error = norm = 0.0
    with np.errstate(all="ignore"):
        for left, right in pairs:
            wide = np.complex128 if np.iscomplexobj(left) or np.iscomplexobj(right) else np.float64
            # Before widening, which rounds large integers.
            unequal = left != right
            x, y = left.astype(wide), right.astype(wide)
            if not (finite := np.isfinite(x) & np.isfinite(y)).all():
                unequal &= ~(np.isnan(x) & np.isnan(y))
                non_finite += int(np.count_nonzero(unequal & ~finite))
                x, y = x[finite], y[finite]
            differing += int(np.count_nonzero(unequal))
            gap = np.abs(np.subtract(x, y, out=y))
            largest = max(largest, float(gap.max(initial=0)))
            error, norm = math.hypot(error, _norm(gap)), math.hypot(norm, _norm(np.abs(x)))
    relative = error / norm if norm else math.inf if error else 0.0
    return {
        "differing": differing,
        "non_finite": non_finite,
        # Strict JSON has no infinity.
        "max_abs": largest if math.isfinite(largest) else None,
        "relative_l2": relative if math.isfinite(relative) else None,
    }


def _norm(magnitudes: Array) -> float:
    """Scaled, so that the squares of float64 neither overflow nor vanish. It spoils its argument."""
    scale = float(magnitudes.max(initial=0))
    if not 0 < scale < math.inf:
        return scale
    magnitudes /= scale
    return scale * math.sqrt(np.square(magnitudes, out=magnitudes).sum())

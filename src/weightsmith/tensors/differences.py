"""Compares two sets of weights tensor by tensor, streaming, and words the result for the terminal."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from weightsmith.errors import listing
from weightsmith.progress import counted_map
from weightsmith.tensors.digests import data_digest
from weightsmith.tensors.elements import values
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import escape_controls, left_out, table

_FIRST_ROWS = 20
_FIRST_NAMES = 8
# The keys of a comparison that list names, and their titles.
_NAME_LISTS = {
    "only_in_a": "only in A",
    "only_in_b": "only in B",
    "changed_extras": "entries that aren't tensors, and differ",
}


def compare_weights(a: Weights, b: Weights, tolerance: float | None = None) -> dict[str, Any]:
    """A report on how the weights differ. Its `changed` has a row for each tensor that is not identical.

    Without a tolerance, equal means the same names, dtypes, shapes and bits; order doesn't count.
    With one, dtypes may differ, and a floating tensor's relative L2 distance from `a` may be that large.
    """
    common = [name for name in a if name in b]
    # Tied tensors are compared once.
    pairs = list(dict.fromkeys((a[name], b[name]) for name in common))
    rows = counted_map(
        lambda pair: _compare_tensors(*pair, tolerance), pairs, [one.nbytes for one, _ in pairs]
    )
    row_by_pair = dict(zip(pairs, rows, strict=True))
    changed = []
    for name in common:
        if row := row_by_pair[a[name], b[name]]:
            changed.append({"name": name, **row})
    only_in_a = [name for name in a if name not in b]
    only_in_b = [name for name in b if name not in a]
    extras = _changed_extras(a.extras, b.extras)
    return {
        "equal": not (only_in_a or only_in_b or extras) and all(row["within_tolerance"] for row in changed),
        "tolerance": tolerance,
        "identical": len(common) - len(changed),
        "changed": changed,
        "only_in_a": only_in_a,
        "only_in_b": only_in_b,
        "changed_extras": extras,
    }


def relative_distance(pairs: Iterable[tuple[Array, Array]]) -> float:
    """The relative L2 distance over pairs of flat pieces. Infinite if a NaN or an infinity has moved."""
    distance = _distance(pairs)
    if distance["non_finite"] or distance["relative_l2"] is None:
        return math.inf
    return float(distance["relative_l2"])


def comparison_lines(comparison: dict[str, Any], everything: bool = False) -> list[str]:
    """The lines that show what `compare_weights` found, the largest differences first."""
    rows = sorted(comparison["changed"], key=_severity, reverse=True)
    shown = rows if everything else rows[:_FIRST_ROWS]
    lines = table([(row["name"], *_cells(row)) for row in shown])
    lines += left_out(len(rows), len(shown))
    for key, title in _NAME_LISTS.items():
        if names := comparison[key]:
            most = len(names) if everything else _FIRST_NAMES
            lines.append(escape_controls(f"  {title}: {listing(names, most)}"))
    return lines


def _changed_extras(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    return [
        name
        for name in a | b
        if name not in a or name not in b or data_digest(a[name]) != data_digest(b[name])
    ]


def _compare_tensors(a: Tensor, b: Tensor, tolerance: float | None) -> dict[str, Any] | None:
    """A row for the report's `changed`, or None if the tensors are identical."""
    row: dict[str, Any] = {"dtypes": [a.dtype.name, b.dtype.name], "shapes": [list(a.shape), list(b.shape)]}
    if a.shape != b.shape:
        return row | {"within_tolerance": False}
    # Most tensors are identical or differ in their first chunk, so comparing the bits first costs little.
    if a.dtype is b.dtype and _have_same_bits(a, b):
        return None
    pairs = zip(a.chunks(), b.chunks(), strict=True)
    distance = _distance((values(x, a.dtype), values(y, b.dtype)) for x, y in pairs)
    are_floats = all(tensor.dtype.kind in ("float", "complex") for tensor in (a, b))
    return row | distance | {"within_tolerance": _is_within(tolerance, distance, are_floats)}


def _have_same_bits(a: Tensor, b: Tensor) -> bool:
    unsigned = f"u{min(a.dtype.itemsize, 8)}"
    pairs = zip(a.chunks(), b.chunks(), strict=True)
    return all(np.array_equal(x.view(unsigned), y.view(unsigned)) for x, y in pairs)


def _is_within(tolerance: float | None, distance: dict[str, Any], are_floats: bool) -> bool:
    if tolerance is None:
        return False
    if not distance["differing"]:
        return True
    if not are_floats or distance["non_finite"] or distance["relative_l2"] is None:
        return False
    return bool(distance["relative_l2"] <= tolerance)


def _distance(pairs: Iterable[tuple[Array, Array]]) -> dict[str, Any]:
    """How many elements differ, and by how much.

    `non_finite` counts where a NaN or an infinity meets another value. The norms leave those out.
    """
    differing = non_finite = 0
    largest = error = norm = 0.0
    with np.errstate(all="ignore"):
        for left, right in pairs:
            # Compare before widening, which rounds large integers.
            unequal = left != right
            is_complex = np.iscomplexobj(left) or np.iscomplexobj(right)
            wide = np.complex128 if is_complex else np.float64
            x, y = left.astype(wide), right.astype(wide)
            finite = np.isfinite(x) & np.isfinite(y)
            if not finite.all():
                unequal &= ~(np.isnan(x) & np.isnan(y))
                non_finite += int(np.count_nonzero(unequal & ~finite))
                x, y = x[finite], y[finite]
            differing += int(np.count_nonzero(unequal))
            gap = np.abs(np.subtract(x, y, out=y))
            largest = max(largest, float(gap.max(initial=0)))
            error = math.hypot(error, _l2_norm(gap))
            norm = math.hypot(norm, _l2_norm(np.abs(x)))
    return {
        "differing": differing,
        "non_finite": non_finite,
        "max_abs": _finite_or_none(largest),
        "relative_l2": _finite_or_none(_relative(error, norm)),
    }


def _relative(error: float, norm: float) -> float:
    if norm:
        return error / norm
    return math.inf if error else 0.0


def _finite_or_none(number: float) -> float | None:
    """Strict JSON has no infinity."""
    if math.isfinite(number):
        return number
    return None


def _l2_norm(magnitudes: Array) -> float:
    """Scales first, so that squares of float64 neither overflow nor vanish. It overwrites its argument."""
    scale = float(magnitudes.max(initial=0))
    if not 0 < scale < math.inf:
        return scale
    magnitudes /= scale
    return scale * math.sqrt(np.square(magnitudes, out=magnitudes).sum())


def _severity(row: dict[str, Any]) -> tuple[bool, float]:
    """A sort key. A difference that can't be measured counts as the largest."""
    distance = row.get("relative_l2")
    if distance is None or row["non_finite"]:
        distance = math.inf
    return not row["within_tolerance"], distance


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    """A row's five columns after its name: dtype, what changed, two distances and a remark."""
    dtype = " -> ".join(dict.fromkeys(row["dtypes"]))
    if "differing" not in row:
        return dtype, "shape {} -> {}".format(*row["shapes"]), "", "", ""
    remark = ""
    if not row["differing"]:
        if row["dtypes"][0] == row["dtypes"][1]:
            remark = "signs of zeros or bits of NaNs differ"
        return dtype, "same values", "", "", remark
    if row["non_finite"]:
        remark = f"{row['non_finite']:,} NaN or inf"
    return (
        dtype,
        f"{row['differing']:,} of {math.prod(row['shapes'][0]):,} differ",
        f"max abs {_figure(row['max_abs'])}",
        f"relative L2 {_figure(row['relative_l2'])}",
        remark,
    )


def _figure(number: float | None) -> str:
    if number is None:
        return "inf"
    return f"{number:.3g}"

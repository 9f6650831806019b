"""How two sets of weights differ, for the terminal."""

import math
from typing import Any

from weightsmith.errors import listing
from weightsmith.text import escape_controls, left_out, table

_FIRST_ROWS = 20


def comparison_lines(comparison: dict[str, Any], everything: bool = False) -> list[str]:
    """What `compare_weights` found, the worst first."""
    rows = sorted(comparison["changed"], key=_badness, reverse=True)
    shown = rows if everything else rows[:_FIRST_ROWS]
    lines = table([(row["name"], *_changes(row)) for row in shown])
    lines += left_out(len(rows), len(shown))
    for key, title in (
        ("only_in_a", "only in A"),
        ("only_in_b", "only in B"),
        ("changed_extras", "entries that aren't tensors, and differ"),
    ):
        if names := comparison[key]:
            lines.append(escape_controls(f"  {title}: {listing(names, len(names) if everything else 8)}"))
    return lines


def _badness(row: dict[str, Any]) -> tuple[bool, float]:
    measurable = row.get("relative_l2") is not None and not row["non_finite"]
    return not row["within_tolerance"], row["relative_l2"] if measurable else math.inf


def _changes(row: dict[str, Any]) -> tuple[str, ...]:
    dtype = " -> ".join(dict.fromkeys(row["dtypes"]))
    if "differing" not in row:
        return dtype, "shape {} -> {}".format(*row["shapes"]), "", "", ""
    if not row["differing"]:
        only_bits = row["dtypes"][0] == row["dtypes"][1]
        return dtype, "same values", "", "", "signs of zeros or bits of NaNs differ" if only_bits else ""
    return (
        dtype,
        f"{row['differing']:,} of {math.prod(row['shapes'][0]):,} differ",
        f"max abs {_figure(row['max_abs'])}",
        f"relative L2 {_figure(row['relative_l2'])}",
        f"{row['non_finite']:,} NaN or inf" if row["non_finite"] else "",
    )


def _figure(number: float | None) -> str:
    return "inf" if number is None else f"{number:.3g}"

"""Two folders of activation dumps, ours and an engine's, compared layer by layer in execution order."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from weightsmith.checkpoints.bins import is_bins_folder
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.tkdnn.index import INDEX_FILE, Dump, is_tkdnn_folder, read_index
from weightsmith.tensors.differences import relative_distance
from weightsmith.tensors.tensor import CHUNK
from weightsmith.units import counted

# The largest absolute difference that tkDNN's own tests accept.
DEFAULT_TOLERANCE = 0.02


@dataclass(frozen=True)
class _Side:
    """The folder that holds the dumps, and the tkdnn artifact that it belongs to, if any."""

    folder: Path
    artifact: Path | None

    @classmethod
    def at(cls, path: Path) -> "_Side":
        if is_tkdnn_folder(path):
            return cls(path / "debug", path)
        if path.resolve().name == "debug" and is_tkdnn_folder(path.resolve().parent):
            return cls(path, path.resolve().parent)
        return cls(path / "debug" if (path / "debug").is_dir() else path, None)

    def names(self) -> set[str]:
        return {file.name for file in self.folder.glob("*.bin") if file.is_file()}


def is_dump_pair(a: Path, b: Path) -> bool:
    """Whether `diff_dumps` is the one to compare them, or to say why it can't."""
    if not all(path.is_dir() and not is_bins_folder(path) for path in (a, b)):
        return False
    sides = _Side.at(a), _Side.at(b)
    return any(side.artifact for side in sides) or all("input.bin" in side.names() for side in sides)


def diff_dumps(a: Path, b: Path, tolerance: float | None = None) -> dict[str, Any]:
    """JSON data. Dumps that only one side has are listed, and don't count: an engine fuses layers."""
    tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
    if not 0 <= tolerance < math.inf:
        raise WeightsmithError(f"the tolerance must be a number from 0 up, not {tolerance}")
    first, second = _Side.at(a), _Side.at(b)
    ours, theirs = (first, second) if first.artifact else (second, first)
    if ours.artifact is None:
        raise WeightsmithError(
            f"the order of execution is in a tkdnn artifact's {INDEX_FILE}, and neither {a} nor {b} has one "
            "beside it. Compare with the debug folder where it was built, or copy the whole artifact."
        )
    dumps = _dumps_in_order(ours.artifact)
    if theirs.artifact:
        _dumps_in_order(theirs.artifact)
    in_a, in_b = first.names(), second.names()
    common = [name for name in dumps if name in in_a and name in in_b]
    if all(dumps[name].module is None and name.startswith("input.") for name in common):
        raise WeightsmithError(
            f"{first.folder} and {second.folder} have no layer's dump in common. "
            f"Name the engine's files as in {ours.folder}: {listing(dumps)}."
        )
    rows = [_row(dumps[name], first.folder / name, second.folder / name, tolerance) for name in common]
    differing = next((row for row in rows if not row["equal"]), None)
    if differing and (fused := dumps[differing["file"]].fused_into):
        _note_fusion(differing, ours.folder / Path(fused).name, theirs.folder / differing["file"], tolerance)
    position = {name: number for number, name in enumerate(dumps)}

    def in_order(names: set[str]) -> list[str]:
        return sorted(names, key=lambda name: (position.get(name, len(position)), name))

    return {
        "kind": "dumps",
        "equal": differing is None,
        "tolerance": tolerance,
        "first": differing,
        "layers": rows,
        "only_in_a": in_order(in_a - in_b),
        "only_in_b": in_order(in_b - in_a),
        "not_in_index": in_order((in_a & in_b) - dumps.keys()),
    }


def render_dump_diff(report: dict[str, Any]) -> str:
    rows, first, tolerance = report["layers"], report["first"], report["tolerance"]
    if first is None:
        worst = max(rows, key=lambda row: row["difference"])
        lines = [
            f"{counted(len(rows), 'dump')} compared, all within {tolerance:g}. "
            f"The largest difference is {worst['difference']:.3g}, in {worst['file']}."
        ]
    else:
        module = f" (module {first['module']})" if first["module"] else ""
        lines = [f"first difference over {tolerance:g}: {first['file']}{module}", f"  {first['problem']}"]
        if "matches" in first:
            lines.append(
                f"  It matches {first['matches']}: the engine's layer includes the BatchNorm, "
                "so give its dump that name."
            )
        if position := rows.index(first):
            before = rows[position - 1]
            lines.append(f"  last good: {before['file']}, within {before['difference']:.3g}")
        lines.append(f"{sum(not row['equal'] for row in rows)} of {counted(len(rows), 'dump')} differ")
    for key, label in (
        ("only_in_a", "only in A"),
        ("only_in_b", "only in B"),
        ("not_in_index", "not in the index"),
    ):
        if report[key]:
            lines.append(f"not compared, {label} ({len(report[key])}): {listing(report[key])}")
    return "\n".join(lines)


def _dumps_in_order(artifact: Path) -> dict[str, Dump]:
    dumps = {Path(dump.file).name: dump for dump in read_index(artifact).debug}
    if not dumps:
        raise WeightsmithError(f"{artifact} has no debug folder. Build it with activations: true.")
    return dumps


def _row(dump: Dump, a: Path, b: Path, tolerance: float) -> dict[str, Any]:
    row: dict[str, Any] = {"file": a.name, "module": dump.module, "shape": list(dump.shape)}
    needed = 4 * math.prod(dump.shape)
    for path in (a, b):
        if (size := path.stat().st_size) != needed:
            problem = f"{path} has {size} bytes, and float32 {list(dump.shape)} takes {needed}"
            return row | {"equal": False, "difference": None, "problem": problem}
    worst = _compare(a, b, tolerance)
    row |= {"equal": not worst.over, "difference": worst.difference if worst.difference < math.inf else None}
    if worst.over:
        at = [int(axis) for axis in np.unravel_index(worst.position, dump.shape)]
        problem = (
            f"{worst.over:,} of {counted(needed // 4, 'value')} over the tolerance; "
            f"the worst is at {at}: {worst.in_a:.6g} in A, {worst.in_b:.6g} in B"
        )
        row |= {"over": worst.over, "at": at, "problem": problem}
    return row


def _note_fusion(row: dict[str, Any], fused: Path, theirs: Path, tolerance: float) -> None:
    """tkDNN's Conv2d gives the BatchNorm's output, which is easily dumped under the convolution's name."""
    comparable = fused.is_file() and fused.stat().st_size == theirs.stat().st_size
    if comparable and not _compare(fused, theirs, tolerance).over:
        row["matches"] = fused.name


@dataclass
class _Worst:
    difference: float = 0.0
    position: int = 0
    in_a: float = 0.0
    in_b: float = 0.0
    # How many values are over the tolerance.
    over: int = 0


@np.errstate(invalid="ignore")
def _compare(a: Path, b: Path, tolerance: float) -> _Worst:
    """Files of one size. A NaN or an infinity is infinitely far from anything but its like."""
    worst, start = _Worst(), 0
    with open(a, "rb") as file_a, open(b, "rb") as file_b:
        while data := file_a.read(4 * CHUNK):
            left, right = np.frombuffer(data, "<f4"), np.frombuffer(file_b.read(len(data)), "<f4")
            distance = np.abs(left.astype(np.float64) - right)
            if (unordered := np.isnan(distance)).any():
                alike = (left == right) | (np.isnan(left) & np.isnan(right))
                distance[unordered] = np.where(alike[unordered], 0.0, math.inf)
            worst.over += int(np.count_nonzero(distance > tolerance))
            if distance[at := int(distance.argmax())] > worst.difference:
                worst = _Worst(float(distance[at]), start + at, float(left[at]), float(right[at]), worst.over)
            start += left.size
    return worst


def dump_error(old: Path, new: Path) -> float:
    """The relative L2 distance of two dumps."""
    size = old.stat().st_size
    if size != new.stat().st_size or size % 4:
        return math.inf
    return relative_distance(
        (np.fromfile(old, "<f4", CHUNK, offset=at), np.fromfile(new, "<f4", CHUNK, offset=at))
        for at in range(0, size, 4 * CHUNK)
    )

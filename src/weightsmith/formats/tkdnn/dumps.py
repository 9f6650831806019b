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
from weightsmith.text import counted

# The largest absolute difference that tkDNN's own tests accept.
DEFAULT_TOLERANCE = 0.02


_FLOAT_BYTES = 4
# The report's lists of dumps that were not compared, and the words for each.
_NOT_COMPARED = {"only_in_a": "only in A", "only_in_b": "only in B", "not_in_index": "not in the index"}


@dataclass(frozen=True)
class _DumpFolder:
    """The folder that holds the dumps, and the tkdnn artifact that it belongs to, if any."""

    folder: Path
    artifact: Path | None

    @classmethod
    def at(cls, path: Path) -> "_DumpFolder":
        """`path` is a folder of dumps, or one with such a folder under the name debug."""
        if is_tkdnn_folder(path):
            return cls(path / "debug", path)
        if path.resolve().name == "debug" and is_tkdnn_folder(path.resolve().parent):
            return cls(path, path.resolve().parent)
        if (path / "debug").is_dir():
            return cls(path / "debug", None)
        return cls(path, None)

    def names(self) -> set[str]:
        return {file.name for file in self.folder.glob("*.bin") if file.is_file()}


@dataclass
class _DumpDifference:
    """The largest absolute difference between two dumps, where it is, and both values there."""

    largest: float = 0.0
    position: int = 0
    value_a: float = 0.0
    value_b: float = 0.0
    # How many values are over the tolerance.
    over: int = 0


def is_dump_pair(a: Path, b: Path) -> bool:
    """Whether both paths look like folders of dumps. `diff_dumps` may still refuse them."""
    if not all(path.is_dir() and not is_bins_folder(path) for path in (a, b)):
        return False
    sides = _DumpFolder.at(a), _DumpFolder.at(b)
    return any(side.artifact for side in sides) or all("input.bin" in side.names() for side in sides)


def diff_dumps(a: Path, b: Path, tolerance: float | None = None) -> dict[str, Any]:
    """Compare the dumps that both folders have, and return a report as JSON data.

    Dumps that only one side has are listed, and don't count, because an engine fuses layers.
    """
    if tolerance is None:
        tolerance = DEFAULT_TOLERANCE
    if not 0 <= tolerance < math.inf:
        raise WeightsmithError(f"the tolerance must be a number from 0 up, not {tolerance}")
    side_a = _DumpFolder.at(a)
    side_b = _DumpFolder.at(b)
    ours, theirs = (side_a, side_b) if side_a.artifact else (side_b, side_a)
    if ours.artifact is None:
        raise WeightsmithError(
            f"the order of execution is in a tkdnn artifact's {INDEX_FILE}, and neither {a} nor {b} has one "
            "beside it. Compare with the debug folder where it was built, or copy the whole artifact."
        )
    dumps = _dumps_in_order(ours.artifact)
    if theirs.artifact:
        # This refuses an artifact that was built without dumps.
        _dumps_in_order(theirs.artifact)

    names_a = side_a.names()
    names_b = side_b.names()
    common = [name for name in dumps if name in names_a and name in names_b]
    share_only_inputs = all(dumps[name].module is None and name.startswith("input.") for name in common)
    if share_only_inputs:
        raise WeightsmithError(
            f"{side_a.folder} and {side_b.folder} have no layer's dump in common. "
            f"Name the engine's files as in {ours.folder}: {listing(dumps)}."
        )
    rows = [_row(dumps[name], side_a.folder / name, side_b.folder / name, tolerance) for name in common]

    first = None
    unequal = [row for row in rows if not row["equal"]]
    if unequal:
        first = unequal[0]
        # tkDNN's Conv2d gives the BatchNorm's output, which is easily dumped under the convolution's name.
        fused = dumps[first["file"]].fused_into
        if fused and _match(ours.folder / Path(fused).name, theirs.folder / first["file"], tolerance):
            first["matches"] = Path(fused).name

    position = {name: number for number, name in enumerate(dumps)}

    def in_order(names: set[str]) -> list[str]:
        return sorted(names, key=lambda name: (position.get(name, len(position)), name))

    return {
        "kind": "dumps",
        "equal": first is None,
        "tolerance": tolerance,
        "first": first,
        "layers": rows,
        "only_in_a": in_order(names_a - names_b),
        "only_in_b": in_order(names_b - names_a),
        "not_in_index": in_order((names_a & names_b) - dumps.keys()),
    }


def render_dump_diff(report: dict[str, Any]) -> str:
    """The report of `diff_dumps`, for the terminal."""
    rows = report["layers"]
    if report["first"] is None:
        worst = max(rows, key=lambda row: row["difference"])
        lines = [
            f"{counted(len(rows), 'dump')} compared, all within {report['tolerance']:g}. "
            f"The largest difference is {worst['difference']:.3g}, in {worst['file']}."
        ]
    else:
        lines = _describe_first_difference(report["first"], rows, report["tolerance"])
    for key, label in _NOT_COMPARED.items():
        if report[key]:
            lines.append(f"not compared, {label} ({len(report[key])}): {listing(report[key])}")
    return "\n".join(lines)


def dump_error(old: Path, new: Path) -> float:
    """The relative L2 distance of two dumps."""
    size = old.stat().st_size
    if size != new.stat().st_size or size % _FLOAT_BYTES:
        return math.inf
    return relative_distance(
        (np.fromfile(old, "<f4", CHUNK, offset=offset), np.fromfile(new, "<f4", CHUNK, offset=offset))
        for offset in range(0, size, _FLOAT_BYTES * CHUNK)
    )


def _describe_first_difference(
    first: dict[str, Any], rows: list[dict[str, Any]], tolerance: float
) -> list[str]:
    heading = f"first difference over {tolerance:g}: {first['file']}"
    if first["module"]:
        heading += f" (module {first['module']})"
    lines = [heading, f"  {first['problem']}"]
    if "matches" in first:
        lines.append(
            f"  It matches {first['matches']}: the engine's layer includes the BatchNorm, "
            "so give its dump that name."
        )
    position = rows.index(first)
    if position > 0:
        before = rows[position - 1]
        lines.append(f"  last good: {before['file']}, within {before['difference']:.3g}")
    lines.append(f"{sum(not row['equal'] for row in rows)} of {counted(len(rows), 'dump')} differ")
    return lines


def _dumps_in_order(artifact: Path) -> dict[str, Dump]:
    """The artifact's dumps by file name, in execution order."""
    dumps = {Path(dump.file).name: dump for dump in read_index(artifact).debug}
    if not dumps:
        raise WeightsmithError(f"{artifact} has no debug folder. Build it with activations: true.")
    return dumps


def _row(dump: Dump, a: Path, b: Path, tolerance: float) -> dict[str, Any]:
    """The report's entry for one dump."""
    row: dict[str, Any] = {"file": a.name, "module": dump.module, "shape": list(dump.shape)}
    count = math.prod(dump.shape)
    needed = _FLOAT_BYTES * count
    for path in (a, b):
        size = path.stat().st_size
        if size != needed:
            problem = f"{path} has {size} bytes, and float32 {list(dump.shape)} takes {needed}"
            return row | {"equal": False, "difference": None, "problem": problem}
    difference = _compare(a, b, tolerance)
    row["equal"] = not difference.over
    # JSON has no infinity.
    row["difference"] = difference.largest if difference.largest < math.inf else None
    if difference.over:
        at = [int(axis) for axis in np.unravel_index(difference.position, dump.shape)]
        problem = (
            f"{difference.over:,} of {counted(count, 'value')} over the tolerance; "
            f"the worst is at {at}: {difference.value_a:.6g} in A, {difference.value_b:.6g} in B"
        )
        row |= {"over": difference.over, "at": at, "problem": problem}
    return row


def _match(ours: Path, theirs: Path, tolerance: float) -> bool:
    """Whether our dump exists, and is within the tolerance of theirs."""
    if not ours.is_file() or ours.stat().st_size != theirs.stat().st_size:
        return False
    return not _compare(ours, theirs, tolerance).over


@np.errstate(invalid="ignore")
def _compare(a: Path, b: Path, tolerance: float) -> _DumpDifference:
    """Compare two files of one size. A NaN or an infinity is infinitely far from any other value."""
    difference = _DumpDifference()
    start = 0
    with open(a, "rb") as file_a, open(b, "rb") as file_b:
        while data := file_a.read(_FLOAT_BYTES * CHUNK):
            left = np.frombuffer(data, "<f4")
            right = np.frombuffer(file_b.read(len(data)), "<f4")
            distance = np.abs(left.astype(np.float64) - right)
            undefined = np.isnan(distance)
            if undefined.any():
                alike = (left == right) | (np.isnan(left) & np.isnan(right))
                distance[undefined] = np.where(alike[undefined], 0.0, math.inf)
            difference.over += int(np.count_nonzero(distance > tolerance))
            at = int(distance.argmax())
            if distance[at] > difference.largest:
                difference.largest = float(distance[at])
                difference.position = start + at
                difference.value_a = float(left[at])
                difference.value_b = float(right[at])
            start += left.size
    return difference

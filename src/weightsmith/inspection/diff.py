"""How two checkpoints, artifacts, ONNX files or folders of layer dumps differ."""

import math
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.find import TOP, candidates, find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.sniff import is_onnx
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.differences import compare_weights
from weightsmith.tensors.differences_text import comparison_lines
from weightsmith.tensors.weights import Weights
from weightsmith.text import escape_controls
from weightsmith.transforms.rename import rename, unwrapping_for
from weightsmith.units import counted

SCHEMA_VERSION = 1


def diff(
    a: Path,
    b: Path,
    tolerance: float | None = None,
    places: tuple[str | None, str | None] = (None, None),
    unwrap: bool = True,
) -> dict[str, Any]:
    """A report whose `equal` is the verdict, and whose `kind` is weights, onnx or dumps."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise WeightsmithError(f"--tolerance must be a number that is 0 or more, not {tolerance}")
    kind = _kind(a, b)
    if kind != "weights" and places != (None, None):
        raise WeightsmithError(f"--weights chooses a place in a checkpoint, and {a} is not one")
    if kind == "onnx":
        from weightsmith.formats.onnx.inspection import diff_onnx

        report = diff_onnx(a, b, tolerance)
    elif kind == "dumps":
        from weightsmith.formats.tkdnn.dumps import diff_dumps

        report = diff_dumps(a, b, tolerance)
    else:
        place_a, weights_a = _weights(a, places[0], "--weights-a", unwrap)
        place_b, weights_b = _weights(b, places[1], "--weights-b", unwrap)
        report = {"a": str(a), "b": str(b), "places": [place_a, place_b]}
        report |= compare_weights(weights_a, weights_b, tolerance)
    return {"schema_version": SCHEMA_VERSION, **report, "kind": kind}


def render_diff(report: dict[str, Any], everything: bool = False) -> str:
    """Only the largest differences are listed, unless `everything` is asked for."""
    if report["kind"] == "onnx":
        from weightsmith.formats.onnx.inspection import render_onnx_diff

        return render_onnx_diff(report, everything)
    if report["kind"] == "dumps":
        from weightsmith.formats.tkdnn.dumps import render_dump_diff

        return render_dump_diff(report)
    sides = [
        f"{side.upper()}: {report[side]}" + ("" if place == TOP else f", at '{place}'")
        for side, place in zip("ab", report["places"], strict=True)
    ]
    return "\n".join(map(escape_controls, [*sides, *comparison_lines(report, everything), _verdict(report)]))


def _kind(a: Path, b: Path) -> str:
    if a.is_dir() and b.is_dir():
        from weightsmith.formats.tkdnn.dumps import is_dump_pair

        if is_dump_pair(a, b):
            return "dumps"
    if is_onnx(a) != is_onnx(b):
        model, other = (a, b) if is_onnx(a) else (b, a)
        raise WeightsmithError(f"{model} is an ONNX model and {other} is not, so they can't be compared")
    return "onnx" if is_onnx(a) else "weights"


def _weights(path: Path, place: str | None, option: str, unwrap: bool) -> tuple[str, Weights]:
    checkpoint = open_checkpoint(path)
    if place is None:
        parents = [each.place.rpartition("/") for each in candidates(checkpoint)]
        # A dict with its EMA inside is compared whole.
        if [name for _, _, name in parents] == ["no_ema", "model_ema"]:
            place = parents[0][0]
    place, weights = find_weights(checkpoint, place, option=f"--weights or {option}")
    return place or TOP, rename(weights, unwrapping_for(weights)) if unwrap else weights


def _verdict(report: dict[str, Any]) -> str:
    within = sum(row["within_tolerance"] for row in report["changed"])
    counts = {
        "changed": len(report["changed"]) - within,
        f"within {report['tolerance']}": within,
        "identical": report["identical"],
        "only in A": len(report["only_in_a"]),
        "only in B": len(report["only_in_b"]),
    }
    parts = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    verdict = "Equal" if report["equal"] else "Different"
    return f"{verdict}. Of {counted(sum(counts.values()), 'tensor')}: {parts}."

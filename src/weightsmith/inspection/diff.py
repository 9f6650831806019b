"""How two checkpoints or artifacts differ."""

import math
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import TOP, candidates, find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import BUILT_IN, format_names, viewer_of
from weightsmith.inspection import artifacts as graph_folders
from weightsmith.inspection.recognition import format_among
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
    """A report whose `equal` is the verdict, and whose `kind` says what was compared."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise WeightsmithError(f"--tolerance must be a number that is 0 or more, not {tolerance}")
    if places != (None, None) or not (name := format_among(BUILT_IN, a, b)):
        try:
            first, second = _open(a, b), _open(b, a)
        except WeightsmithError:
            if not (name := format_among(format_names(), a, b)):
                if places == (None, None) and (graphs := graph_folders.diff_graphs(a, b, tolerance)):
                    return {"schema_version": SCHEMA_VERSION, **graphs}
                raise
        else:
            place_a, weights_a = _weights(first, places[0], "--weights-a", unwrap)
            place_b, weights_b = _weights(second, places[1], "--weights-b", unwrap)
            report = {
                "schema_version": SCHEMA_VERSION,
                "a": str(a),
                "b": str(b),
                "places": [place_a, place_b],
            }
            return report | compare_weights(weights_a, weights_b, tolerance) | {"kind": "weights"}
    if places != (None, None):
        raise WeightsmithError(f"--weights chooses a place in a checkpoint, and {a} is not one")
    report = viewer_of(name).diff(a, b, tolerance)
    return {"schema_version": SCHEMA_VERSION, "kind": name, **report, "format": name}


def render_diff(report: dict[str, Any], everything: bool = False) -> str:
    """Only the largest differences are listed, unless `everything` is asked for."""
    if report["kind"] == graph_folders.KIND:
        return graph_folders.render_graphs_diff(report, everything)
    if "format" in report:
        return viewer_of(report["format"]).render_diff(report, everything)
    sides = [
        f"{side.upper()}: {report[side]}" + ("" if place == TOP else f", at '{place}'")
        for side, place in zip("ab", report["places"], strict=True)
    ]
    return "\n".join(map(escape_controls, [*sides, *comparison_lines(report, everything), _verdict(report)]))


def _open(path: Path, other: Path) -> Checkpoint:
    try:
        return open_checkpoint(path)
    except WeightsmithError:
        if not (name := format_among(format_names(), path)):
            raise
    if not other.exists():
        raise WeightsmithError(f"{other} does not exist")
    raise WeightsmithError(f"{path} is {viewer_of(name).title} and {other} is not, so they can't be compared")


def _weights(checkpoint: Checkpoint, place: str | None, option: str, unwrap: bool) -> tuple[str, Weights]:
    if place is None:
        parents = [each.place.rpartition("/") for each in candidates(checkpoint)]
        # A dict that has its EMA weights nested inside is compared as a whole.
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

"""How two checkpoints or artifacts differ."""

import math
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import TOP, candidates, find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import BUILT_IN, format_names, viewer_of
from weightsmith.inspection.artifacts import GRAPHS_KIND, diff_graphs, format_among, render_graphs_diff
from weightsmith.tensors.differences import compare_weights, comparison_lines
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted, escape_controls
from weightsmith.transforms.rename import rename, unwrapping_for

SCHEMA_VERSION = 1


def diff(
    a: Path,
    b: Path,
    tolerance: float | None = None,
    places: tuple[str | None, str | None] = (None, None),
    unwrap: bool = True,
) -> dict[str, Any]:
    """A report whose `equal` is the verdict, and whose `kind` says what was compared.

    `places` choose the weights in each checkpoint. `unwrap` removes wrappers' prefixes, such as `module.`.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise WeightsmithError(f"--tolerance must be a number that is 0 or more, not {tolerance}")
    has_places = places != (None, None)
    if not has_places and (format_name := format_among(BUILT_IN, a, b)):
        return _diff_artifacts(format_name, a, b, tolerance)
    try:
        checkpoint_a = _open(a, other=b)
        checkpoint_b = _open(b, other=a)
    except WeightsmithError:
        if format_name := format_among(format_names(), a, b):
            if has_places:
                raise WeightsmithError(
                    f"--weights chooses a place in a checkpoint, and {a} is not one"
                ) from None
            return _diff_artifacts(format_name, a, b, tolerance)
        if not has_places and (graphs := diff_graphs(a, b, tolerance)):
            return {"schema_version": SCHEMA_VERSION, **graphs}
        raise
    place_a, weights_a = _weights(checkpoint_a, places[0], "--weights-a", unwrap)
    place_b, weights_b = _weights(checkpoint_b, places[1], "--weights-b", unwrap)
    return {
        "schema_version": SCHEMA_VERSION,
        "a": str(a),
        "b": str(b),
        "places": [place_a, place_b],
        **compare_weights(weights_a, weights_b, tolerance),
        "kind": "weights",
    }


def render_diff(report: dict[str, Any], everything: bool = False) -> str:
    """The text for a report of `diff`. It lists only the largest differences, unless `everything` is set."""
    if report["kind"] == GRAPHS_KIND:
        return render_graphs_diff(report, everything)
    if "format" in report:
        return viewer_of(report["format"]).render_diff(report, everything)
    place_a, place_b = report["places"]
    lines = [
        _heading("A", report["a"], place_a),
        _heading("B", report["b"], place_b),
        *comparison_lines(report, everything),
        _verdict(report),
    ]
    return "\n".join(map(escape_controls, lines))


def _diff_artifacts(format_name: str, a: Path, b: Path, tolerance: float | None) -> dict[str, Any]:
    report = viewer_of(format_name).diff(a, b, tolerance)
    return {"schema_version": SCHEMA_VERSION, "kind": format_name, **report, "format": format_name}


def _open(path: Path, other: Path) -> Checkpoint:
    """Open a checkpoint. For an artifact of another kind, the error says that the two can't be compared."""
    try:
        return open_checkpoint(path)
    except WeightsmithError:
        format_name = format_among(format_names(), path)
        if not format_name:
            raise
    if not other.exists():
        raise WeightsmithError(f"{other} does not exist")
    title = viewer_of(format_name).title
    raise WeightsmithError(f"{path} is {title} and {other} is not, so they can't be compared")


def _weights(checkpoint: Checkpoint, place: str | None, option: str, unwrap: bool) -> tuple[str, Weights]:
    """The place to show, and the weights to compare."""
    if place is None:
        place = _place_with_inner_ema(checkpoint)
    place, weights = find_weights(checkpoint, place, option=f"--weights or {option}")
    if unwrap:
        weights = rename(weights, unwrapping_for(weights))
    return place or TOP, weights


def _place_with_inner_ema(checkpoint: Checkpoint) -> str | None:
    """The place of the only state dict, if it has its EMA weights inside. That is compared as a whole."""
    places = [candidate.place.rpartition("/") for candidate in candidates(checkpoint)]
    if [name for _, _, name in places] != ["no_ema", "model_ema"]:
        return None
    parent, _, _ = places[0]
    return parent


def _heading(side: str, path: str, place: str) -> str:
    if place == TOP:
        return f"{side}: {path}"
    return f"{side}: {path}, at '{place}'"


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

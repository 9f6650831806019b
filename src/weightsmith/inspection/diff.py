"""How two checkpoints or artifacts differ."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.components import INDEX
from weightsmith.checkpoints.find import TOP, candidates, find_weights
from weightsmith.checkpoints.open import open_checkpoint, open_file_or_member
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import BUILT_IN, format_names, viewer_of
from weightsmith.inspection.artifacts import GRAPHS_KIND, diff_graphs, files_read, render_graphs_diff
from weightsmith.inspection.files import format_among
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
    members: tuple[str | None, str | None] = (None, None),
    member: str | None = None,
    side_files: tuple[Path, Path] | bool = True,
) -> dict[str, Any]:
    """A report whose `equal` is the verdict, and whose `kind` says what was compared.

    `places` choose the weights in each checkpoint. `unwrap` removes wrappers' prefixes, such as `module.`.
    `members` choose the checkpoint in each archive. Without one, `member` does if that side is an archive.
    Two checkpoints that are folders are also compared in their `side_files`, which may be in other folders.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise WeightsmithError(f"--tolerance must be a number that is 0 or more, not {tolerance}")
    has_places = places != (None, None)
    has_members = member is not None or members != (None, None)
    if not (has_places or has_members) and (format_name := format_among(BUILT_IN, a, b)):
        return _diff_artifacts(format_name, a, b, tolerance)
    try:
        checkpoint_a = _open(a, b, members[0], member)
        checkpoint_b = _open(b, a, members[1], member)
    except WeightsmithError:
        if has_members:
            raise
        if format_name := format_among(format_names(), a, b):
            if has_places:
                raise WeightsmithError(
                    f"--weights chooses a place in a checkpoint, and {a} is not one"
                ) from None
            return _diff_artifacts(format_name, a, b, tolerance)
        if not has_places and (graphs := diff_graphs(a, b, tolerance)):
            return {"schema_version": SCHEMA_VERSION, **graphs}
        raise
    if member is not None and checkpoint_a.member is None and checkpoint_b.member is None:
        raise WeightsmithError(f"--member chooses a checkpoint in an archive, and neither {a} nor {b} is one")
    place_a, weights_a = _weights(checkpoint_a, places[0], "--weights-a", unwrap)
    place_b, weights_b = _weights(checkpoint_b, places[1], "--weights-b", unwrap)
    report = {
        "schema_version": SCHEMA_VERSION,
        "a": str(a),
        "b": str(b),
        "members": [checkpoint_a.member, checkpoint_b.member],
        "places": [place_a, place_b],
        "parts": [checkpoint_a.part, checkpoint_b.part],
        **compare_weights(weights_a, weights_b, tolerance),
        "kind": "weights",
    }
    if not (side_files and a.is_dir() and b.is_dir()):
        return report
    from weightsmith.inspection.folders import ModelFolder, with_side_files

    folder_a, folder_b = (a, b) if side_files is True else side_files
    side_a = ModelFolder(folder_a, set(checkpoint_a.files) - {a / INDEX}, weights_a)
    side_b = ModelFolder(folder_b, set(checkpoint_b.files) - {b / INDEX}, weights_b)
    return with_side_files(report, side_a, side_b, tolerance)


def render_diff(report: dict[str, Any], everything: bool = False) -> str:
    """The text for a report of `diff`. It lists only the largest differences, unless `everything` is set."""
    text = _render_model(report, everything)
    if not (report.get("side_files") or report.get("not_compared")):
        return text
    from weightsmith.inspection.folders import side_file_lines

    *lines, verdict = text.split("\n")
    count = sum(not row["equal"] for row in report["side_files"])
    # The verdict on weights counts tensors, which may all be identical.
    if count and report["kind"] == "weights":
        verdict += f" {counted(count, 'other file')} {'differs' if count == 1 else 'differ'}."
    return "\n".join([*lines, *map(escape_controls, side_file_lines(report, everything)), verdict])


def _render_model(report: dict[str, Any], everything: bool) -> str:
    if report["kind"] == GRAPHS_KIND:
        return render_graphs_diff(report, everything)
    if "format" in report:
        return viewer_of(report["format"]).render_diff(report, everything)
    sides = zip("AB", (report["a"], report["b"]), report["members"], report["places"], strict=True)
    lines = [
        *(_heading(*side) for side in sides),
        *(f"{side} {part}" for side, part in zip("AB", report["parts"], strict=True) if part),
        *comparison_lines(report, everything),
        _verdict(report),
    ]
    return "\n".join(map(escape_controls, lines))


def _diff_artifacts(format_name: str, a: Path, b: Path, tolerance: float | None) -> dict[str, Any]:
    found = viewer_of(format_name).diff(a, b, tolerance)
    report = {"schema_version": SCHEMA_VERSION, "kind": format_name, **found, "format": format_name}
    if not (a.is_dir() and b.is_dir()):
        return report
    from weightsmith.inspection.folders import ModelFolder, with_side_files

    side_a, side_b = (ModelFolder(folder, files_read(folder, report)) for folder in (a, b))
    return with_side_files(report, side_a, side_b, tolerance)


def _open(path: Path, other: Path, own_member: str | None, member: str | None) -> Checkpoint:
    """Open a checkpoint. For an artifact of another kind, the error says that the two can't be compared."""
    try:
        if own_member is None:
            return open_file_or_member(path, member)
        return open_checkpoint(path, own_member)
    except WeightsmithError:
        format_name = format_among(format_names(), path)
        if not format_name:
            raise
    if not other.exists():
        raise WeightsmithError(f"{other} does not exist")
    title = viewer_of(format_name).title
    raise WeightsmithError(f"{path} is {title} and {other} is not, so they can't be compared")


def _weights(checkpoint: Checkpoint, place: str | None, option: str, unwrap: bool) -> tuple[str, Weights]:
    """The place to show, and the weights to compare. A part of a model is compared as it is."""
    checkpoint = dataclasses.replace(checkpoint, part=None)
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


def _heading(side: str, path: str, member: str | None, place: str) -> str:
    heading = f"{side}: {path}"
    if member is not None:
        heading += f", its member {member}"
    if place != TOP:
        heading += f", at '{place}'"
    return heading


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

"""`inspect` and `diff` for a folder with several graphs, whose files are handled one by one."""

import filecmp
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.folders import CHECKPOINT_SUFFIXES
from weightsmith.formats.registry import format_names, viewer_of
from weightsmith.inspection.recognition import format_among
from weightsmith.storage.paths import files_under
from weightsmith.text import escape_controls

KIND = "graphs"


def graphs_in(folder: Path) -> dict[str, str]:
    """Maps each entry that a format recognizes to that format. It is empty for a checkpoint's folder."""
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        return {}
    formats = {entry.name: format_among(format_names(), entry) for entry in entries}
    if any(name.endswith(CHECKPOINT_SUFFIXES) and not found for name, found in formats.items()):
        return {}
    return {name: found for name, found in formats.items() if found}


def inspect_graphs(folder: Path, graphs: dict[str, str], stats: bool) -> dict[str, Any]:
    reports = {
        name: viewer_of(kind).inspect(folder / name, stats) | {"kind": kind} for name, kind in graphs.items()
    }
    return {"kind": KIND, "path": str(folder), "graphs": reports}


def render_graphs(report: dict[str, Any], everything: bool) -> str:
    return "\n\n".join(viewer_of(each["kind"]).render(each, everything) for each in report["graphs"].values())


def diff_graphs(a: Path, b: Path, tolerance: float | None) -> dict[str, Any] | None:
    """None unless both are folders of graphs."""
    first, second = graphs_in(a), graphs_in(b)
    if not (first and second):
        return None
    reports = {
        name: viewer_of(kind).diff(a / name, b / name, tolerance) | {"format": kind}
        for name, kind in first.items()
        if second.get(name) == kind
    }
    # A graph's viewer has compared its own files, such as a data file beside the graph.
    own = tuple(f"{name}{mark}" for name in reports for mark in "./")
    ours, theirs = (
        {name for name in files_under(side) if name not in reports and not name.startswith(own)}
        for side in (a, b)
    )
    changed = sorted(name for name in ours & theirs if not filecmp.cmp(a / name, b / name, shallow=False))
    only_in_a, only_in_b = sorted(ours - theirs), sorted(theirs - ours)
    return {
        "kind": KIND,
        "a": str(a),
        "b": str(b),
        "equal": not (only_in_a or only_in_b or changed)
        and all(report["equal"] for report in reports.values()),
        "only_in_a": only_in_a,
        "only_in_b": only_in_b,
        "changed": changed,
        "graphs": reports,
    }


def render_graphs_diff(report: dict[str, Any], everything: bool) -> str:
    lines = [f"A: {report['a']}", f"B: {report['b']}"]
    lines += [f"{name}: only in {side.upper()}" for side in "ab" for name in report[f"only_in_{side}"]]
    lines += [f"{name}: their bytes differ" for name in report["changed"]]
    for name, each in report["graphs"].items():
        lines.append(f"{name}:")
        text = viewer_of(each["format"]).render_diff(each, everything)
        lines += [f"  {line}" for line in text.splitlines() if not line.startswith(("A: ", "B: "))]
    return "\n".join(map(escape_controls, [*lines, "Equal." if report["equal"] else "Different."]))

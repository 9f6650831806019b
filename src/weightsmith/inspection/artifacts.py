"""`inspect` and `diff` for artifacts: finding a file's format, and handling a folder with several graphs.

Plugins can be slow to import, so callers ask their formats only about files that aren't checkpoints.
"""

import contextlib
import filecmp
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.components import INDEX
from weightsmith.checkpoints.folders import CHECKPOINT_SUFFIXES
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import format_names, viewer_of
from weightsmith.storage.paths import files_under
from weightsmith.text import escape_controls

# The `kind` of a report on a folder with several graphs.
GRAPHS_KIND = "graphs"


def format_among(names: Iterable[str], path: Path, other: Path | None = None) -> str | None:
    """The first of these formats whose viewer recognizes `path`, or can compare it with `other`."""
    # Opening a pipe would wait for ever.
    if not all(file.is_file() or file.is_dir() for file in (path, other or path)):
        return None
    for name in names:
        viewer = viewer_of(name)
        # If no viewer knows the file, the checkpoint reader will say what is wrong with it.
        with contextlib.suppress(WeightsmithError, OSError):
            if other is None and viewer.recognizes(path):
                return name
            if other is not None and viewer.compares(path, other):
                return name
    return None


def graphs_in(folder: Path) -> dict[str, str]:
    """Maps each entry that a format recognizes to that format. It is empty for a checkpoint's folder."""
    try:
        entries = sorted(folder.iterdir())
        if (folder / INDEX).is_file():
            # Each of a pipeline's graphs has a subfolder.
            entries = sorted(folder.glob("*/*"))
    except OSError:
        return {}
    graphs = {}
    for entry in entries:
        if format_name := format_among(format_names(), entry):
            graphs[entry.relative_to(folder).as_posix()] = format_name
        elif entry.name.endswith(CHECKPOINT_SUFFIXES):
            return {}
    return graphs


def inspect_graphs(folder: Path, graphs: dict[str, str], stats: bool) -> dict[str, Any]:
    """One report with each graph's own inside. `graphs` is what `graphs_in` returns."""
    reports = {
        name: viewer_of(kind).inspect(folder / name, stats) | {"kind": kind} for name, kind in graphs.items()
    }
    return {"kind": GRAPHS_KIND, "path": str(folder), "graphs": reports}


def render_graphs(report: dict[str, Any], everything: bool) -> str:
    """The text for a report of `inspect_graphs`."""
    texts = [viewer_of(graph["kind"]).render(graph, everything) for graph in report["graphs"].values()]
    return "\n\n".join(texts)


def diff_graphs(a: Path, b: Path, tolerance: float | None) -> dict[str, Any] | None:
    """Compare two folders graph by graph, and their other files by bytes. None unless both hold graphs."""
    graphs_a, graphs_b = graphs_in(a), graphs_in(b)
    if not (graphs_a and graphs_b):
        return None
    reports = {
        name: viewer_of(kind).diff(a / name, b / name, tolerance) | {"format": kind}
        for name, kind in graphs_a.items()
        if graphs_b.get(name) == kind
    }
    files_a, files_b = _other_files(a, reports), _other_files(b, reports)
    changed = sorted(name for name in files_a & files_b if not filecmp.cmp(a / name, b / name, shallow=False))
    have_same_files = files_a == files_b and not changed
    return {
        "kind": GRAPHS_KIND,
        "a": str(a),
        "b": str(b),
        "equal": have_same_files and all(report["equal"] for report in reports.values()),
        "only_in_a": sorted(files_a - files_b),
        "only_in_b": sorted(files_b - files_a),
        "changed": changed,
        "graphs": reports,
    }


def render_graphs_diff(report: dict[str, Any], everything: bool) -> str:
    """The text for a report of `diff_graphs`."""
    lines = [f"A: {report['a']}", f"B: {report['b']}"]
    lines += [f"{name}: only in A" for name in report["only_in_a"]]
    lines += [f"{name}: only in B" for name in report["only_in_b"]]
    lines += [f"{name}: their bytes differ" for name in report["changed"]]
    for name, graph in report["graphs"].items():
        lines.append(f"{name}:")
        text = viewer_of(graph["format"]).render_diff(graph, everything)
        lines += [f"  {line}" for line in text.splitlines() if not line.startswith(("A: ", "B: "))]
    verdict = "Equal." if report["equal"] else "Different."
    return "\n".join(map(escape_controls, [*lines, verdict]))


def _other_files(folder: Path, graphs: Collection[str]) -> set[str]:
    """The files that belong to none of these graphs.

    A graph's viewer has compared the graph's own files, such as a data file beside it.
    """
    prefixes = tuple(f"{name}{separator}" for name in graphs for separator in "./_")
    return {name for name in files_under(folder) if name not in graphs and not name.startswith(prefixes)}

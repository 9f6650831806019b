"""`inspect` and `diff` for artifacts: handling a folder with several graphs.

Plugins can be slow to import, so callers ask their formats only about files that aren't checkpoints.
"""

from pathlib import Path
from typing import Any

from weightsmith.checkpoints.components import INDEX
from weightsmith.checkpoints.folders import CHECKPOINT_SUFFIXES
from weightsmith.formats.registry import format_names, viewer_of
from weightsmith.inspection.files import format_among
from weightsmith.storage.paths import files_under
from weightsmith.text import escape_controls

# The `kind` of a report on a folder with several graphs.
GRAPHS_KIND = "graphs"


def graphs_in(folder: Path) -> dict[str, str]:
    """Maps each entry that a format recognizes to that format. It is empty for a checkpoint's folder."""
    try:
        entries = sorted(folder.iterdir())
        if (folder / INDEX).is_file():
            # Each of a pipeline's graphs has a subfolder.
            entries = sorted(folder.glob("*/*"))
        elif (folder / "config.json").is_file():
            # transformers.js and sentence-transformers look for them in a subfolder with the format's name.
            for name in format_names():
                entries += [file for file in sorted(folder.glob(f"{name}/*")) if format_among([name], file)]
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
    """Compare two folders graph by graph, and then their other files. None unless both hold graphs."""
    from weightsmith.inspection.folders import ModelFolder, compare_side_files

    graphs_a, graphs_b = graphs_in(a), graphs_in(b)
    if not (graphs_a and graphs_b):
        return None
    reports = {
        name: viewer_of(kind).diff(a / name, b / name, tolerance) | {"format": kind}
        for name, kind in graphs_a.items()
        if graphs_b.get(name) == kind
    }
    side_a, side_b = (
        ModelFolder(
            folder, [file for name, each in reports.items() for file in files_read(folder / name, each)]
        )
        for folder in (a, b)
    )
    others = compare_side_files(side_a, side_b, tolerance)
    unequal = [row for row in others["side_files"] if not row["equal"]]
    return {
        "kind": GRAPHS_KIND,
        "a": str(a),
        "b": str(b),
        "equal": not unequal and all(report["equal"] for report in reports.values()),
        "only_in_a": [row["name"] for row in unequal if row["change"] == "removed"],
        "only_in_b": [row["name"] for row in unequal if row["change"] == "added"],
        "changed": [row["name"] for row in unequal if row["change"] == "changed"],
        "graphs": reports,
        **others,
    }


def render_graphs_diff(report: dict[str, Any], everything: bool) -> str:
    """The text for the graphs in a report of `diff_graphs`, and the verdict."""
    lines = [f"A: {report['a']}", f"B: {report['b']}"]
    for name, graph in report["graphs"].items():
        lines.append(f"{name}:")
        text = viewer_of(graph["format"]).render_diff(graph, everything)
        lines += [f"  {line}" for line in text.splitlines() if not line.startswith(("A: ", "B: "))]
    verdict = "Equal." if report["equal"] else "Different."
    return "\n".join(map(escape_controls, [*lines, verdict]))


def files_read(path: Path, report: dict[str, Any]) -> list[Path]:
    """The files that a viewer's report on this file or folder stands for."""
    format_name = report["format"]
    if path.is_file():
        return [path, *viewer_of(format_name).files_beside(path)]
    graphs = [file for file in sorted(path.iterdir()) if file.is_file() and format_among([format_name], file)]
    if not graphs:
        # It is the folder that the viewer knows, as with layer dumps.
        return [path / name for name in files_under(path)]
    return [file for graph in graphs for file in files_read(graph, report)]

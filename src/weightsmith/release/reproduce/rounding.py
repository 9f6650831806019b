"""Telling another CPU's rounding from a real difference, in the few files that hold computed activations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsmith.formats.registry import format_class, viewer_of
from weightsmith.release.overview import graph_details

# Relative L2. Kernels for different CPUs agree to about 1e-6, and this is also float32's default check.
TOLERANCE = 1e-4


def rounding_only(manifest: Mapping[str, Any], changed: Sequence[str], old: Path, new: Path) -> str | None:
    """Describe how the `changed` files differ, or return None if a CPU's rounding can't explain it.

    `manifest` is the artifact's, and the files are relative to the folders `old` and `new`.
    """
    viewer, explained = viewer_of(manifest["format"]), []
    for part, files in _by_graph(manifest, changed):
        found = viewer.rounding(part, files, old, new)
        if found is None or not found[1] <= TOLERANCE:
            return None
        explained.append(found)
    worst = max(explained, key=lambda found: found[1], default=None)
    return worst and "{} differ in their last bits (relative L2 up to {:.1g})".format(*worst)


def _by_graph(
    manifest: Mapping[str, Any], changed: Sequence[str]
) -> list[tuple[Mapping[str, Any], Sequence[str]]]:
    """Split the manifest and the changed files by graph, because a viewer handles one graph at a time."""
    if not graph_details(manifest):
        return [(manifest, changed)]
    options, parts = manifest["options"], []
    for name, details in graph_details(manifest).items():
        file = f"{options['file']}/{name}{format_class(manifest['format']).suffix}"
        if own := [each for each in changed if each == file or each.startswith((f"{file}/", f"{file}."))]:
            parts.append(({**manifest, "options": {**options, "file": file}, "details": details}, own))
    # Rounding can't explain a change in a file that belongs to no graph.
    return [*parts] if sum(len(own) for _, own in parts) == len(changed) else []

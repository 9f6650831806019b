"""Compares a released artifact with its rebuilt copy, and says where they differ.

A few files hold computed values, which another CPU may round differently. That is told apart from a real
difference.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from weightsmith.engine.project.plan import Plan
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.registry import format_class, format_of, viewer_of
from weightsmith.inspection.diff import diff, render_diff
from weightsmith.pipeline.artifact import graph_file
from weightsmith.release.manifest import File, RecipeInputs
from weightsmith.release.overview import finite, graph_details
from weightsmith.tensors.differences import compare_weights, comparison_lines

# "equivalent" differs only where nothing is promised: see docs/reference/releases.md.
Likeness = Literal["identical", "equivalent", "differs", "failed"]

# Relative L2. Kernels for different CPUs agree to about 1e-6, and this is also float32's default check.
TOLERANCE = 1e-4
# How far another CPU can move a measured figure, as a share of the larger value. An error is itself mostly
# rounding.
_FIGURE_TOLERANCES = {
    "error": 0.75,
    "agreement": 0.05,
    "similarity": 0.01,
    "source": 0.05,
    "artifact": 0.05,
    "kl_divergence": 0.75,
}
# The keys of a manifest that describe the machine and not the artifact.
_MACHINE_KEYS = ("libraries.", "details.computed_with.")
_ONLY_MANIFEST_DIFFERS = "its files are the same, but its manifest is not"
_MAX_KEYS_SHOWN = 6
_BLOCK = 1 << 20


@dataclass(frozen=True)
class RebuiltArtifact:
    """The verdict on one artifact, and the lines that explain it."""

    task: str
    verdict: Likeness
    lines: list[str]


class _ChangedKey(NamedTuple):
    # A manifest's key, with dots.
    key: str
    old: Any
    new: Any


def compare_artifact(plan: Plan, released: Path, rebuilt: Path, same_inputs: bool) -> RebuiltArtifact:
    """Compare the artifact's files and manifest in the recipe's released and rebuilt folders.

    Rounding can explain a difference only if the recipe had the `same_inputs`.
    """
    old_bytes = (released / plan.manifest_file).read_bytes()
    new_bytes = (rebuilt / plan.manifest_file).read_bytes()
    old = json.loads(old_bytes)
    new = json.loads(new_bytes)
    old_files = {file["path"] for file in old["files"]}
    new_files = {file["path"] for file in new["files"]}
    offsets = _first_differences(sorted(old_files & new_files), released, rebuilt)
    rounding = None
    if offsets and same_inputs:
        rounding = rounding_only(old, list(offsets), released, rebuilt)

    if old_files != new_files or (offsets and not rounding):
        lines = []
        if removed := sorted(old_files - new_files):
            lines.append(f"no longer written: {listing(removed)}")
        if added := sorted(new_files - old_files):
            lines.append(f"newly written: {listing(added)}")
        if offsets:
            lines += _describe_differences(plan, released, rebuilt, offsets)
        return RebuiltArtifact(plan.task, "differs", lines)

    verdict, lines = _compare_manifests(old, new, rounding, same_inputs)
    if verdict == "identical" and _is_same_version(old, new) and old_bytes != new_bytes:
        return RebuiltArtifact(plan.task, "differs", [_ONLY_MANIFEST_DIFFERS])
    return RebuiltArtifact(plan.task, verdict, lines)


def rounding_only(manifest: Mapping[str, Any], changed: Sequence[str], old: Path, new: Path) -> str | None:
    """Describe how the `changed` files differ, or return None if a CPU's rounding can't explain it.

    `manifest` is the artifact's, and the files are relative to the folders `old` and `new`.
    """
    viewer = viewer_of(manifest["format"])
    explanations = []
    for graph_manifest, files in _split_by_graph(manifest, changed):
        explanation = viewer.rounding(graph_manifest, files, old, new)
        # Written with `not`, so that a distance of NaN is refused too.
        if explanation is None or not explanation[1] <= TOLERANCE:
            return None
        explanations.append(explanation)
    if not explanations:
        return None
    values, distance = max(explanations, key=lambda explanation: explanation[1])
    return f"{values} differ in their last bits (relative L2 up to {distance:.1g})"


def changed_inputs(old: RecipeInputs, new: RecipeInputs) -> list[str]:
    """A line for each source, code or data file that has changed. A file that has only moved gets none."""
    return [
        *_changed_files("source", old.sources, new.sources),
        *_changed_files("code", old.code, new.code),
        *_changed_files("data", old.data, new.data),
    ]


def changed_libraries(old: Mapping[str, str | None], new: Mapping[str, str | None]) -> list[str]:
    """A line for each library in `old` that has another version in `new`."""
    names = [name for name in old if old[name] != new.get(name)]
    return [f"library {name} {old[name] or 'absent'} → {new.get(name) or 'absent'}" for name in names]


def _changed_files(group: str, old: Sequence[File], new: Sequence[File]) -> Iterator[str]:
    new_paths = {file.path for file in new}
    new_digests = {file.sha256 for file in new}
    for file in sorted(set(old) - set(new)):
        if file.path in new_paths:
            yield f"{group} {file.path} changed"
        elif file.sha256 not in new_digests:
            yield f"{group} {file.path} is missing or unused"
    old_paths = {file.path for file in old}
    old_digests = {file.sha256 for file in old}
    for file in new:
        if file.path not in old_paths and file.sha256 not in old_digests:
            yield f"{group} {file.path} is new"


def _split_by_graph(
    manifest: Mapping[str, Any], changed: Sequence[str]
) -> list[tuple[Mapping[str, Any], Sequence[str]]]:
    """Split the manifest and the changed files by graph, because a viewer handles one graph at a time.

    The list is empty if a changed file belongs to no graph, since rounding can't explain that.
    """
    graphs = graph_details(manifest)
    if not graphs:
        return [(manifest, changed)]
    options = manifest["options"]
    suffix = format_class(manifest["format"]).suffix
    kind = ((manifest.get("model") or {}).get("kind") or {}).get("name", "")
    parts: list[tuple[Mapping[str, Any], Sequence[str]]] = []
    for name, details in graphs.items():
        file = f"{options['file']}/{graph_file(kind, name, suffix)}"
        graph_files = [path for path in changed if path == file or path.startswith((f"{file}/", f"{file}."))]
        if graph_files:
            graph_manifest = {**manifest, "options": {**options, "file": file}, "details": details}
            parts.append((graph_manifest, graph_files))
    if sum(len(files) for _, files in parts) != len(changed):
        return []
    return parts


def _first_differences(names: Sequence[str], released: Path, rebuilt: Path) -> dict[str, int]:
    """The offset of the first differing byte, for each of the files that differs."""
    offsets = {name: _first_difference(released / name, rebuilt / name) for name in names}
    return {name: offset for name, offset in offsets.items() if offset is not None}


def _first_difference(first: Path, second: Path) -> int | None:
    offset = 0
    with open(first, "rb") as first_file, open(second, "rb") as second_file:
        while True:
            first_block = first_file.read(_BLOCK)
            second_block = second_file.read(_BLOCK)
            if first_block != second_block:
                return offset + _common_length(first_block, second_block)
            if not first_block:
                return None
            offset += len(first_block)


def _common_length(first: bytes, second: bytes) -> int:
    for index, (first_byte, second_byte) in enumerate(zip(first, second, strict=False)):
        if first_byte != second_byte:
            return index
    return min(len(first), len(second))


def _describe_differences(plan: Plan, released: Path, rebuilt: Path, offsets: Mapping[str, int]) -> list[str]:
    """Name the files that differ and, if they can be read, the tensors, nodes or layers."""
    names = sorted(offsets, key=viewer_of(plan.job.format).is_derived)
    files_line = listing([f"{name} from byte {offsets[name]:,}" for name in names], 3)
    format_ = format_of(plan.job)
    old = released / plan.job.file
    new = rebuilt / plan.job.file
    try:
        if format_.holds_weights:
            lines = comparison_lines(compare_weights(format_.read(old), format_.read(new), None))
            if not lines:
                lines = ["the tensors are the same: what differs is stored beside them"]
        else:
            # Layer dumps, which are folders, are otherwise compared within a default tolerance.
            tolerance = 0.0 if old.is_dir() else None
            text = render_diff(diff(old, new, tolerance, unwrap=False))
            lines = [line for line in text.splitlines() if not line.startswith(("A: ", "B: "))]
    except WeightsmithError:
        # A command may write what nothing of ours can read.
        return [files_line]
    return [files_line, *lines]


def _compare_manifests(
    old: dict[str, Any], new: dict[str, Any], rounding: str | None, same_inputs: bool
) -> tuple[Likeness, list[str]]:
    """The verdict and its lines, for an artifact whose files are the same or differ only by `rounding`."""
    compared_keys = list(old | new)
    if not _is_same_version(old, new):
        # Another version of Weightsmith writes other keys, and may have other checks.
        compared_keys = ["files", "tensors_digest"]
    if rounding:
        compared_keys.remove("files")
    changes: list[_ChangedKey] = []
    for key in compared_keys:
        changes += _changed_keys(old.get(key), new.get(key), key)
    real_changes = [change for change in changes if not _may_differ(change, same_inputs)]

    lines = []
    if rounding:
        lines.append(rounding)
    elif real_changes:
        lines.append(_ONLY_MANIFEST_DIFFERS)
    for change in (real_changes or changes)[:_MAX_KEYS_SHOWN]:
        lines.append(f"{change.key}: {_shortened(change.old)} → {_shortened(change.new)}")
    if real_changes:
        return "differs", lines
    if lines:
        return "equivalent", lines
    return "identical", lines


def _is_same_version(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether the same version of Weightsmith wrote both manifests, as far as they say."""
    new_version = new["libraries"].get("weightsmith")
    return new_version is None or new_version == old["libraries"].get("weightsmith")


def _changed_keys(old: Any, new: Any, key: str) -> Iterator[_ChangedKey]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changed_keys(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        yield _ChangedKey(key, old, new)


def _may_differ(change: _ChangedKey, same_inputs: bool) -> bool:
    """Whether a release doesn't promise this value: it describes the machine, or was measured on it."""
    if change.key.startswith(_MACHINE_KEYS):
        return True
    tolerance = _FIGURE_TOLERANCES.get(change.key.rpartition(".")[2])
    if not (tolerance and same_inputs and change.key.startswith("checks.")):
        return False
    if finite(change.old) is None or finite(change.new) is None:
        return False
    return math.isclose(change.old, change.new, rel_tol=tolerance, abs_tol=TOLERANCE)


def _shortened(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > 40:
        return f"{text[:39]}…"
    return text

"""Compares two sets of files, each in the way that says most: by tensors, JSON keys, lines or bytes.

Files that belong together are compared as one: shards with their index, and a graph with its data file.
"""

import codecs
import contextlib
import filecmp
import json
import posixpath
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import find_weights, top_level_keys
from weightsmith.checkpoints.folders import is_index, spellings_of
from weightsmith.checkpoints.open import checkpoint_files, indexed_by, open_checkpoint
from weightsmith.checkpoints.sniff import sniff
from weightsmith.checkpoints.tree import children
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.registry import BUILT_IN, format_names, viewer_of
from weightsmith.inspection.values import (
    FIRST_CHANGES,
    change_lines,
    indented,
    line_changes,
    more_lines,
    text_lines,
    value_changes,
)
from weightsmith.tensors.differences import compare_weights
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted, figure, format_size

# A row has the `name` of a file, its `change` (added, removed or changed), its `sizes` in A and in B, and
# whether it is `equal` in what it means. A changed one also says how it was `compared`, and what was found.
Row = dict[str, Any]

# A larger file is compared by its bytes, since parsing takes ten times its size in memory.
_LARGEST_PARSED = 40_000_000
_CHECKPOINT = "checkpoint"
_CHECKPOINT_KINDS = ("zip", "legacy", "pickle", "safetensors", "npy")
# Where viewers' reports have the result of `compare_weights`.
_TENSOR_KEYS = ("tensors", "initializers")
_NO_TENSORS: Row = {"changed": [], "only_in_a": [], "only_in_b": [], "changed_extras": []}


@dataclass(frozen=True)
class FileGroup:
    """One file, or several that are read together."""

    # The file or folder to open.
    path: Path
    files: tuple[Path, ...]
    # The name of a format with a viewer, _CHECKPOINT, or None for any other file.
    reader: str | None = None

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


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


def group_files(folder: Path, names: Collection[str]) -> dict[str, FileGroup]:
    """Group these files of a folder, by name. Shards go under the name that one file would have."""
    paths = {folder / name for name in names}
    groups = {}
    # The files that are read with another. An index comes first, so that its shards are never opened alone.
    members: set[Path] = set()
    for name in sorted(names, key=lambda name: (indexed_by(folder / name) is None, name)):
        path = folder / name
        if path in members:
            continue
        groups[name] = FileGroup(path, (path,))
        # A file that is damaged, or lacks its other files, can still be compared by its bytes.
        with contextlib.suppress(WeightsmithError):
            if (group := _group_of(path)) and paths.issuperset(group.files):
                groups[name] = group
                members.update(set(group.files) - {path})
    named = {}
    for name, group in groups.items():
        if folder / name in members:
            continue
        if group.reader and is_index(name):
            unsharded = posixpath.join(posixpath.dirname(name), spellings_of(group.path)[0].name)
            name = name if unsharded in groups else unsharded
        named[name] = group
    return named


def compare_groups(
    groups_a: dict[str, FileGroup], groups_b: dict[str, FileGroup], tolerance: float | None = None
) -> list[Row]:
    """A row for each name whose files are not the same bytes on both sides."""
    rows = []
    for name in sorted(groups_a | groups_b):
        a, b = groups_a.get(name), groups_b.get(name)
        row: Row = {"name": name, "sizes": [a and a.size, b and b.size], "equal": False}
        if a is None:
            rows.append(row | {"change": "added"})
        elif b is None:
            rows.append(row | {"change": "removed"})
        elif not _have_same_bytes(a, b):
            counts = {"file_counts": [len(a.files), len(b.files)]}
            rows.append(row | {"change": "changed"} | counts | _compare(a, b, tolerance))
    return rows


def adds_weights(group: FileGroup, model: Weights) -> bool:
    """Whether these files are a checkpoint, and not just another copy of the model's tensors."""
    if group.reader != _CHECKPOINT:
        return False
    try:
        return not _weights_of(open_checkpoint(group.path)).keys() >= model.keys()
    except WeightsmithError:
        return True


def read_text(path: Path) -> str | None:
    """A text file's content, without a byte order mark or CRLF. None for a binary or a very large file."""
    if path.stat().st_size > _LARGEST_PARSED:
        return None
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if b"\0" in content:
        return None
    try:
        return content.decode().replace("\r\n", "\n")
    except UnicodeDecodeError:
        return None


def compare_texts(a: str, b: str) -> Row:
    """The keys of a row for two texts."""
    changes = line_changes(a.split("\n"), b.split("\n"))
    return {"compared": "text", "equal": not changes, "lines": changes}


def row_lines(row: Row, everything: bool) -> list[str]:
    """A line for the file, and below it what changed in it."""
    old, new = row["sizes"]
    if row["change"] == "added":
        return [f"{row['name']}: only in B, {format_size(new)}"]
    if row["change"] == "removed":
        return [f"{row['name']}: only in A, {format_size(old)}"]
    details = _detail_lines(row, everything)
    heading = f"{row['name']}: changed"
    if format_size(old) != format_size(new):
        heading += f", {format_size(old)} -> {format_size(new)}"
    return [heading, *indented(details)]


def _group_of(path: Path) -> FileGroup | None:
    """The model or checkpoint that this file is, or is the index of."""
    if checkpoint := indexed_by(path):
        return FileGroup(checkpoint, tuple(checkpoint_files(checkpoint)), _CHECKPOINT)
    if path.suffix == ".json":
        return None
    format_name = format_among(BUILT_IN, path)
    if format_name is None:
        with contextlib.suppress(WeightsmithError):
            if sniff(path) in _CHECKPOINT_KINDS:
                return FileGroup(path, (path,), _CHECKPOINT)
    # Plugins can be slow to import, so they are not asked about text.
    if format_name is None and path.suffix not in (".txt", ".md", ".jinja", ""):
        format_name = format_among([name for name in format_names() if name not in BUILT_IN], path)
    if format_name is None:
        return None
    return FileGroup(path, (path, *viewer_of(format_name).files_beside(path)), format_name)


def _have_same_bytes(a: FileGroup, b: FileGroup) -> bool:
    if [file.name for file in a.files] != [file.name for file in b.files]:
        return False
    return all(filecmp.cmp(*pair, shallow=False) for pair in zip(a.files, b.files, strict=True))


def _compare(a: FileGroup, b: FileGroup, tolerance: float | None) -> Row:
    """How two groups differ whose bytes do. What can't be read is not equal."""
    if a.reader and a.reader == b.reader:
        try:
            if a.reader == _CHECKPOINT:
                return _compare_checkpoints(open_checkpoint(a.path), open_checkpoint(b.path), tolerance)
            report = viewer_of(a.reader).diff(a.path, b.path, tolerance)
            return {"compared": "model", "equal": report["equal"], "model": report | {"format": a.reader}}
        except WeightsmithError as error:
            return {"compared": "bytes", "problem": str(error)}
    if a.reader or b.reader:
        return {"compared": "bytes"}
    text_a, text_b = read_text(a.path), read_text(b.path)
    if text_a is None or text_b is None:
        return {"compared": "bytes"}
    if a.path.suffix == ".json":
        with contextlib.suppress(ValueError, RecursionError):
            changes = value_changes(json.loads(text_a), json.loads(text_b))
            return {"compared": "json", "equal": not changes, "values": changes}
    return compare_texts(text_a, text_b)


def _compare_checkpoints(a: Checkpoint, b: Checkpoint, tolerance: float | None) -> Row:
    tensors = compare_weights(_weights_of(a), _weights_of(b), tolerance)
    changes = value_changes(_plain_entries(a), _plain_entries(b))
    is_equal = tensors["equal"] and not changes and _is_state_dict(a) and _is_state_dict(b)
    return {"compared": "tensors", "equal": is_equal, "tensors": tensors, "values": changes}


def _is_state_dict(checkpoint: Checkpoint) -> bool:
    """Any other file may hold objects that are not compared."""
    return isinstance(checkpoint.tree, dict) and not top_level_keys(checkpoint)


def _weights_of(checkpoint: Checkpoint) -> Weights:
    """The only candidate. Of several, all the file's tensors."""
    try:
        return find_weights(checkpoint, None)[1]
    except WeightsmithError:
        return find_weights(checkpoint, "")[1]


def _plain_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    """The metadata, and the top-level entries that are JSON data."""
    entries: dict[str, Any] = {f"metadata.{key}": text for key, text in checkpoint.metadata.items()}
    top = children(checkpoint.tree)
    for key in top_level_keys(checkpoint):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            entries[key] = json.loads(json.dumps(top[key]))
    return entries


def _detail_lines(row: Row, everything: bool) -> list[str]:
    match row["compared"]:
        case "json":
            return change_lines(row["values"], everything) or ["only its formatting differs"]
        case "text":
            return text_lines(row["lines"], everything) or ["only its line ends or byte order mark differ"]
        case "tensors":
            lines = _tensor_lines(row["tensors"], everything) + change_lines(row["values"], everything)
        case "model":
            lines = _model_lines(row["model"], everything)
        case _:
            return ["their bytes differ", *filter(None, [row.get("problem")])]
    old, new = row["file_counts"]
    if old != new:
        lines.append(f"stored in {counted(old, 'file')} -> {counted(new, 'file')}")
    return lines or ["the tensors are identical, and what is stored beside them differs"]


def _model_lines(report: dict[str, Any], everything: bool) -> list[str]:
    """What the viewer says about all but the tensors, whose table is too wide here, and then those."""
    keys = [key for key in _TENSOR_KEYS if isinstance(report.get(key), dict)]
    rest = report | {key: report[key] | _NO_TENSORS for key in keys}
    text = viewer_of(report["format"]).render_diff(rest, everything)
    lines = [line for line in text.splitlines() if not line.startswith(("A: ", "B: ", "Equal", "Different"))]
    if lines and all(line.startswith("  ") for line in lines):
        lines = [line[2:] for line in lines]
    most = None if everything else 2 * FIRST_CHANGES
    lines = lines[:most] + more_lines(len(lines), most)
    return lines + [line for key in keys for line in _tensor_lines(report[key], everything)]


def _tensor_lines(comparison: dict[str, Any], everything: bool) -> list[str]:
    """A count of the tensors that changed, and the worst of them."""
    lines = []
    most = None if everything else FIRST_CHANGES
    if changed := comparison["changed"]:
        total = len(changed) + comparison["identical"]
        lines.append(f"{len(changed):,} of {counted(total, 'tensor')} changed")
        worst_first = sorted(changed, key=_distance, reverse=True)
        shown = [f"{row['name']}: {', '.join(_tensor_phrases(row))}" for row in worst_first[:most]]
        lines += indented(shown + more_lines(len(changed), most))
    titles = {
        "only_in_a": "tensors only in A",
        "only_in_b": "tensors only in B",
        "changed_extras": "other entries that differ",
    }
    for key, title in titles.items():
        if names := comparison[key]:
            lines.append(f"{title}: {listing(names, most or len(names))}")
    return lines


def _distance(row: dict[str, Any]) -> float:
    if row.get("relative_l2") is None or row["non_finite"]:
        return float("inf")
    return float(row["relative_l2"])


def _tensor_phrases(row: dict[str, Any]) -> Iterator[str]:
    if row["dtypes"][0] != row["dtypes"][1]:
        yield " -> ".join(row["dtypes"])
    if "differing" not in row:
        yield "shape {} -> {}".format(*row["shapes"])
    elif not row["differing"]:
        yield "same values"
    elif row["non_finite"]:
        yield f"{row['non_finite']:,} NaN or inf"
    else:
        yield f"relative L2 {figure(_distance(row), 3)}"

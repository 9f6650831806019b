"""The side files of two model folders: which of them count, and which changes in them don't."""

import contextlib
import os
import posixpath
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.checkpoints.folders import is_training_state
from weightsmith.errors import listing
from weightsmith.inspection.files import (
    FileGroup,
    Row,
    adds_weights,
    compare_groups,
    group_files,
    read_text,
    row_lines,
)
from weightsmith.inspection.values import Change, more_lines
from weightsmith.models.kinds.transformers import files as model_files
from weightsmith.storage.paths import is_loop
from weightsmith.storage.side_files import Entry, side_files
from weightsmith.tensors.weights import Weights

if TYPE_CHECKING:
    from weightsmith.engine.activity import Activity

# Loaders read these, although by their names or sizes alone they would not be side files.
_LOADED_FILES = (
    *model_files.TOKENIZER_FILES,
    *model_files.OTHER_FILES,
    "adapter_config.json",
    "quant*_config.json",
)
_CONFIGURATIONS = ("config.json", "model_index.json", "config_sentence_transformers.json")
# In those, these keys say what saved the file, and from where.
_ORIGIN_KEYS = frozenset(
    {"transformers_version", "_diffusers_version", "peft_version", "__version__", "_name_or_path"}
)
# Before transformers 4.56 the key was torch_dtype.
_DTYPE_KEYS = ("dtype", "torch_dtype")
_FIRST_FILES = 20


@dataclass(frozen=True)
class ModelFolder:
    """One side of a comparison."""

    path: Path
    # The files that were compared already, as the weights or as a graph.
    compared: Collection[Path]
    # None for a folder of graphs.
    weights: Weights | None = None


def compare_side_files(a: ModelFolder, b: ModelFolder, tolerance: float | None) -> dict[str, Any]:
    """The report's `side_files`, with a row for each that differs, and the names of those `not_compared`.

    A file that both folders have is compared. Beside a checkpoint, one that only one has counts if it goes
    with the model or has further weights, and a training run's logs or another export don't.
    Hidden files never count.
    """
    names_a, names_b = _names_in(a), _names_in(b)
    skipped = set(filter(_is_trainers_state, names_a | names_b))
    belonging = _belonging(a.path, names_a) | _belonging(b.path, names_b)
    groups_a, groups_b = group_files(a.path, names_a - skipped), group_files(b.path, names_b - skipped)
    rows = []
    for row in compare_groups(groups_a, groups_b, tolerance):
        if row["name"] not in belonging:
            if row["change"] != "changed" and _is_extra(row["name"], (a, groups_a), (b, groups_b)):
                skipped.add(row["name"])
                continue
            row = _without_content(row)
        if row.get("compared") == "json":
            _mark_ignored(row, a, b, tolerance)
        rows.append(row)
    return {"side_files": rows, "not_compared": sorted(skipped)}


def with_side_files(
    report: dict[str, Any], a: ModelFolder, b: ModelFolder, tolerance: float | None
) -> dict[str, Any]:
    """A report on two folders' models, with their side files in it and in its verdict."""
    found = compare_side_files(a, b, tolerance)
    return report | found | {"equal": report["equal"] and all(row["equal"] for row in found["side_files"])}


def side_file_lines(report: dict[str, Any], everything: bool) -> list[str]:
    """The lines for what `compare_side_files` found. The files that count come first."""
    rows = sorted(report["side_files"], key=lambda row: row["equal"])
    most = None if everything else _FIRST_FILES
    lines = [line for row in rows[:most] for line in row_lines(row, everything)]
    lines += more_lines(len(rows), most)
    if names := report["not_compared"]:
        lines.append(
            f"not compared, as no part of the model: {listing(names, len(names) if everything else 3)}"
        )
    return lines


@contextlib.contextmanager
def side_files_at(location: str, activity: "Activity") -> Iterator[Path]:
    """Yield a model's folder, or for a URL a temporary one with its side files."""
    if "://" not in location:
        yield Path(location)
        return
    from weightsmith.engine.sources.downloads import Downloads
    from weightsmith.engine.sources.kind_files import fetch_matching
    from weightsmith.models.kinds.side_files import SIDE_FILES

    with tempfile.TemporaryDirectory(prefix="weightsmith-") as folder:
        yield fetch_matching(
            location, (*_LOADED_FILES, "*.py", SIDE_FILES), Downloads(Path(folder)), activity
        )


def _names_in(side: ModelFolder) -> set[str]:
    """The files that are still to be compared."""
    compared = set(side.compared)
    names = set()
    for parent, folders, files in os.walk(side.path, followlinks=True):
        folders[:] = [name for name in folders if not (is_hidden(name) or is_loop(Path(parent, name)))]
        for name in files:
            path = Path(parent, name)
            if not is_hidden(name) and path not in compared and path.is_file():
                names.add(path.relative_to(side.path).as_posix())
    return names


def is_hidden(name: str) -> bool:
    """Whether git, the Hub's client, Python or a file manager has left a file or folder of this name."""
    return name.startswith(".") or name == "__pycache__"


def _is_extra(name: str, *sides: tuple[ModelFolder, dict[str, FileGroup]]) -> bool:
    """Whether a file that one folder has, and that is no side file, leaves the model as it is."""
    side, groups = next((side, groups) for side, groups in sides if name in groups)
    if side.weights is None:
        return False
    # A subfolder may hold a run's earlier checkpoints.
    return "/" in name or not adds_weights(groups[name], side.weights)


def _is_trainers_state(name: str) -> bool:
    base = posixpath.basename(name)
    return is_training_state(base) or base == "trainer_state.json"


def _belonging(folder: Path, names: set[str]) -> set[str]:
    """The files that go with the model."""
    patterns = list(_LOADED_FILES)
    configs = (read_text(folder / name) or "" for name in names if fnmatchcase(name, "*config.json"))
    if any('"auto_map"' in text for text in configs):
        patterns.append("*.py")
    loaded = {name for name in names if any(_matches(name, pattern) for pattern in patterns)}
    return loaded | set(side_files(partial(_entries, folder), is_models_own=True))


def _matches(name: str, pattern: str) -> bool:
    """Whether a glob matches the file or a folder above it. A wildcard stops at a slash."""
    parts, globs = name.split("/"), pattern.split("/")
    return len(parts) >= len(globs) and all(map(fnmatchcase, parts, globs))


def _entries(folder: Path, below: str) -> Iterator[Entry]:
    with contextlib.suppress(PermissionError):
        for path in (folder / below).iterdir():
            if path.is_file():
                yield Entry(path.name, path.stat().st_size)
            elif path.is_dir() and not is_loop(path):
                yield Entry(path.name, None)


def _without_content(row: Row) -> Row:
    """A text that doesn't go with the model may hold a secret, so none of it is shown."""
    if row.get("compared") not in ("json", "text") or row["equal"]:
        return row
    return {key: value for key, value in row.items() if key not in ("values", "lines")} | {
        "compared": "bytes"
    }


def _mark_ignored(row: Row, a: ModelFolder, b: ModelFolder, tolerance: float | None) -> None:
    """Mark the changes of a JSON file that don't change the model. They are still shown."""
    dtype_changes: dict[tuple[Any, ...], list[Change]] = {}
    is_config = posixpath.basename(row["name"]) == model_files.CONFIG
    for change in row["values"]:
        key = change["key"]
        if row["name"].endswith(_CONFIGURATIONS) and not _ORIGIN_KEYS.isdisjoint(key):
            change["ignored"] = True
        if is_config and key and key[-1] in _DTYPE_KEYS and "quantization_config" not in key:
            dtype_changes.setdefault(tuple(key[:-1]), []).append(change)
    for changes in dtype_changes.values():
        if _is_same_dtype(changes, row["name"], a, b, tolerance):
            for change in changes:
                change["ignored"] = True
    row["equal"] = all("ignored" in change for change in row["values"])


def _is_same_dtype(
    changes: list[Change], config: str, a: ModelFolder, b: ModelFolder, tolerance: float | None
) -> bool:
    """Whether both models load in one dtype, or B loads in that of its weights and `tolerance` judges those.

    The loader casts the weights to what the configuration says, and otherwise leaves them as they are.
    """
    stored_a, stored_b = (_stored_dtype(side, posixpath.dirname(config)) for side in (a, b))
    loaded_a = next((change["a"] for change in changes if change.get("a")), stored_a)
    loaded_b = next((change["b"] for change in changes if change.get("b")), stored_b)
    if loaded_a == loaded_b:
        return True
    return tolerance is not None and stored_b in (loaded_b, None)


def _stored_dtype(side: ModelFolder, component: str) -> str | None:
    """The dtype of most of the weights, or of most of a pipeline's component's."""
    if side.weights is None:
        return None
    prefix = f"{component}." if component else ""
    tensors = {name: tensor for name, tensor in side.weights.items() if name.startswith(prefix)}
    return model_files.main_dtype(Weights(tensors))

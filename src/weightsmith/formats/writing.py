"""Having a format write its artifact, and seeing that it used the keys that it was given."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details, Format
from weightsmith.formats.graphs import graph_formats, has_side_files, is_folder, parts
from weightsmith.formats.materials import Materials
from weightsmith.formats.settling import settle
from weightsmith.schema.artifact import CAST_KEYS, SELECTION_KEYS
from weightsmith.storage.paths import files_under
from weightsmith.storage.store import copy_file


def write_artifact(format_: Format[Any], materials: Materials, path: Path) -> Details:
    path.parent.mkdir(parents=True, exist_ok=True)
    if format_.is_graph() or format_.uses().inputs:
        settle(format_, materials)
    if is_folder(format_):
        path.mkdir()
        beside = (
            {"side_files": _write_side_files(format_, materials, path)} if has_side_files(format_) else {}
        )
        graphs = {}
        for part in parts(format_, materials, path):
            with part.materials.naming_the_graph():
                graphs[part.materials.graph] = _write(part.format, part.materials, part.path)
        details: Details = {"graphs": graphs} | beside
    else:
        details = _write(format_, materials, path)
    # They stay with the details, since a later build may run only the checks.
    return details | ({"warnings": dict(materials.warnings)} if materials.warnings else {})


def summary_of(format_: Format[Any], details: Details) -> str:
    if not is_folder(format_):
        return format_.summary(details)
    graphs: dict[str, list[str]] = {}
    for name, own in graph_formats(format_).items():
        for words in dict.fromkeys(filter(None, own.summary(details["graphs"][name]).split(", "))):
            graphs.setdefault(words, []).append(name)
    # A note that applies to only some of the graphs names them.
    each = [
        words if len(where) == len(details["graphs"]) else f"{words} in {' + '.join(where)}"
        for words, where in graphs.items()
    ]
    names = " + ".join(details["graphs"]) if len(details["graphs"]) > 1 or "side_files" not in details else ""
    return ", ".join(filter(None, [names, *each]))


def _write_side_files(format_: Format[Any], materials: Materials, folder: Path) -> list[str]:
    if (parent := materials.parent) and format_.parent and is_folder(format_.parent):
        # Not through the kind, whose reads count for every artifact of the model.
        for name in parent.details["side_files"]:
            copy_file(parent.path / name, folder / name)
    else:
        materials.kind().write_side_files(folder)
    return files_under(folder)


def _write(format_: Format[Any], materials: Materials, path: Path) -> Details:
    if format_.honours is not None:
        return format_.write(materials, path) or {}
    with _noting_reads(format_) as read:
        details = format_.write(materials, path) or {}
    read.update(SELECTION_KEYS if materials.has_selected else ())
    try:
        ignored = tuple(key for key in (*CAST_KEYS, *SELECTION_KEYS) if key not in read)
        format_.refuse_keys(ignored, f"format {format_.job.format} wrote its file without looking at it")
    except WeightsmithError as error:
        raise WeightsmithError(f"{error}. Set it on another artifact, and name that in `from`.") from None
    return details


@contextmanager
def _noting_reads(format_: Format[Any]) -> Iterator[set[str]]:
    """A format that doesn't say which keys it honours has to be watched."""
    read: set[str] = set()
    job, options = format_.job, format_.options

    def attribute(self: Any, name: str) -> Any:
        read.add(name)
        return object.__getattribute__(self, name)

    class Noting(dict[str, Any]):
        def __getitem__(self, key: str) -> Any:
            read.add(key)
            return super().__getitem__(key)

        def get(self, key: str, default: Any = None, /) -> Any:
            return self[key] if key in self else default  # noqa: SIM401

    noting_type = type(type(options).__name__, (type(options),), {"__getattribute__": attribute})
    format_.options = noting_type(**msgspec.structs.asdict(options))
    format_.job = msgspec.structs.replace(job, options=Noting(job.options))
    # Options that the format's constructor read count as used too.
    read.update(key for key in CAST_KEYS if any(getattr(options, key) is v for v in vars(format_).values()))
    try:
        yield read
    finally:
        format_.job, format_.options = job, options

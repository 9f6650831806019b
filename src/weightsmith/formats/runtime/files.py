"""Naming and reading runtimes' files. Nothing here needs a toolchain, so viewers can use all of it."""

from __future__ import annotations

import json
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsmith.models.ports import Port
from weightsmith.schema.dims import SizeRange, describe_limits, limits_by_dim

SIGNATURE_FILE = "signature.json"


# The signature, for a runtime whose own file doesn't name the inputs and outputs.


def write_signature(
    inputs: Sequence[Port], outputs: Sequence[Port], size_ranges: Mapping[str, SizeRange] | None = None
) -> str:
    """A graph's inputs, outputs and ranges of sizes as the JSON text of `SIGNATURE_FILE`."""
    signature = {
        "version": 1,
        "inputs": [port.as_data() for port in inputs],
        "outputs": [port.as_data() for port in outputs],
    }
    if size_ranges:
        signature["size_ranges"] = limits_by_dim(size_ranges)
    return json.dumps(signature)


def read_signature(text: bytes) -> dict[str, list[str]]:
    """A line for each input, output and range of sizes, as `inspect` shows them."""
    data = json.loads(text)
    lines = {side: [str(Port(**port)) for port in data[side]] for side in ("inputs", "outputs")}
    if ranges := data.get("size_ranges"):
        lines["sizes"] = [f"{dim} {describe_limits(limits)}" for dim, limits in ranges.items()]
    return lines


# Models that are two files: a graph, and its weights in a .bin of the same name.


def graph_file(path: Path, graph: str, suffix: str) -> Path:
    """Where to write a graph: NAME/model.SUFFIX, or NAME/GRAPH.SUFFIX for one of several."""
    if graph:
        return path.with_name(graph + suffix)
    return path / f"model{suffix}"


def find_graph_files(path: Path, suffix: str, magic: bytes) -> list[Path]:
    """The file itself, or the files in the folder, that have this suffix and `magic` near their start."""
    if path.is_dir():
        candidates = sorted(path.glob(f"*{suffix}"))
    elif path.suffix == suffix:
        candidates = [path]
    else:
        return []
    return [file for file in candidates if magic in _first_bytes(file, 256)]


def files_beside(path: Path, graph_files: list[Path]) -> list[Path]:
    """`Contents.beside`. A folder already counts the .bin files in it, so it lists only the missing ones."""
    weight_files = [file.with_suffix(".bin") for file in graph_files]
    if path.is_file():
        return weight_files
    return [file for file in weight_files if not file.is_file()]


def graph_prefix(file: Path, graph_files: list[Path]) -> str:
    """What comes before the names of one graph's properties and tensors, if there are several graphs."""
    if len(graph_files) == 1:
        return ""
    return f"{file.stem} "


def _first_bytes(path: Path, count: int) -> bytes:
    """Empty for anything but a file."""
    if not path.is_file():
        return b""
    with open(path, "rb") as file:
        return file.read(count)


# FlatBuffers.


def has_identifier(path: Path, identifier: bytes) -> bool:
    """Whether the path is a FlatBuffers file with this four-byte identifier."""
    return _first_bytes(path, 8)[4:] == identifier


class FlatTable:
    """A FlatBuffers table, read without its schema.

    A field's number is its position in the schema, where a union takes two. Absent fields read as empty.
    """

    def __init__(self, content: mmap.mmap, position: int) -> None:
        from flatbuffers import table

        # The whole file.
        self.content = content
        self._table = table.Table(content, position)

    @classmethod
    def root(cls, path: Path) -> FlatTable:
        """The file's top table."""
        with open(path, "rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return cls(content, int.from_bytes(content[:4], "little"))

    def number(self, field: int, size: int) -> int:
        """An unsigned integer of `size` bytes."""
        offset = self._offset(field)
        if not offset:
            return 0
        start = self._table.Pos + offset
        return int.from_bytes(self.content[start : start + size], "little")

    def array(self, field: int, dtype: str) -> Any:
        """A vector of numbers, as a NumPy array over the file."""
        import numpy as np

        offset = self._offset(field)
        if not offset:
            return np.empty(0, dtype)
        return np.frombuffer(self.content, dtype, self._table.VectorLen(offset), self._table.Vector(offset))

    def text(self, field: int) -> str:
        """A string."""
        return bytes(self.array(field, "u1")).decode(errors="replace")

    def table(self, field: int) -> FlatTable:
        """A nested table."""
        return FlatTable(self.content, self._table.Indirect(self._table.Pos + self._offset(field)))

    def tables(self, field: int) -> list[FlatTable]:
        """A vector of tables."""
        # Each item is the distance from itself to its table.
        distances = self.array(field, "<u4").tolist()
        if not distances:
            return []
        start = self._table.Vector(self._offset(field))
        return [
            FlatTable(self.content, start + 4 * index + distance) for index, distance in enumerate(distances)
        ]

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

"""Reading a FlatBuffers file by the numbers of its fields, so that a viewer needs no toolchain."""

from __future__ import annotations

import mmap
from pathlib import Path
from typing import Any


def has_identifier(path: Path, identifier: bytes) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(8)[4:] == identifier


class Table:
    """A field's number is its place in the schema, where a union takes two. Absent fields are empty."""

    def __init__(self, content: mmap.mmap, position: int) -> None:
        from flatbuffers import table

        self.content, self._table = content, table.Table(content, position)

    @classmethod
    def root(cls, path: Path) -> Table:
        with open(path, "rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return cls(content, int.from_bytes(content[:4], "little"))

    def number(self, field: int, size: int) -> int:
        start = self._table.Pos + (offset := self._offset(field))
        return int.from_bytes(self.content[start : start + size], "little") if offset else 0

    def array(self, field: int, dtype: str) -> Any:
        import numpy as np

        offset = self._offset(field)
        start, count = (self._table.Vector(offset), self._table.VectorLen(offset)) if offset else (0, 0)
        return np.frombuffer(self.content, dtype, count, start)

    def text(self, field: int) -> str:
        return bytes(self.array(field, "u1")).decode(errors="replace")

    def table(self, field: int) -> Table:
        return Table(self.content, self._table.Indirect(self._table.Pos + self._offset(field)))

    def tables(self, field: int) -> list[Table]:
        steps = self.array(field, "<u4").tolist()
        start = self._table.Vector(self._offset(field)) if steps else 0
        return [Table(self.content, start + 4 * index + step) for index, step in enumerate(steps)]

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

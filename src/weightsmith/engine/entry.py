"""A checked result, as records and the cache keep it."""

from typing import Any

import msgspec

from weightsmith.engine.facts import Facts


class OutputFile(msgspec.Struct, frozen=True):
    # Relative to artifacts/RECIPE/.
    path: str
    size: int
    blake3: str
    executable: bool = False


class Entry(msgspec.Struct, frozen=True):
    """One result. It names no recipe, artifact or folder, so any project with the same facts can use it."""

    # What decides the bytes: known before the job runs, and found by watching it run.
    build: Facts
    build_found: Facts
    # What only the checks add.
    check: Facts
    check_found: Facts
    files: list[OutputFile]
    details: dict[str, Any]
    checks: dict[str, Any]
    dropped: dict[str, list[str]]
    tensors: str | None
    summary: str

    @property
    def found(self) -> Facts:
        return self.build_found | self.check_found

"""GGUF files in `inspect`, `diff` and releases."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightsmith.formats.viewer import Contents, Viewer
from weightsmith.storage.digests import digest_bytes
from weightsmith.units import counted

_LONGEST_SHOWN = 80


class GgufViewer(Viewer):
    title = "a GGUF file"

    def recognizes(self, path: Path) -> bool:
        from weightsmith.checkpoints.sniff import sniff

        return path.is_file() and sniff(path) == "gguf"

    def contents(self, path: Path) -> Contents:
        from weightsmith.formats.gguf.files import open_gguf, type_counts
        from weightsmith.tensors.weights import Weights

        file = open_gguf(path)
        properties = {key: _brief(value) for key, value in file.metadata.items()}
        # The metadata is all that it has besides the tensors, and `diff` compares that key by key.
        return Contents(properties | {"tensor types": type_counts(file)}, Weights(file.tensors), structure="")

    def inspect(self, path: Path, stats: bool) -> dict[str, Any]:
        from weightsmith.formats.gguf.files import open_gguf

        report, stored = super().inspect(path, stats), open_gguf(path).stored
        for row in report["tensors"]:
            row |= {"dtype": stored[row["name"]].type, "bytes": stored[row["name"]].data.size}
        return report

    def steps(self, options: Mapping[str, Any], details: Mapping[str, Any]) -> list[str]:
        return [options["quantize"]] if options.get("quantize") else []


def _brief(value: Any) -> Any:
    """A vocabulary or a template shows as its length and a digest, so that a change still shows."""
    if isinstance(value, float):
        return float(f"{value:.8g}") if math.isfinite(value) else str(value)
    if not isinstance(value, str | list):
        return value
    if len(text := ascii(value)) <= _LONGEST_SHOWN:
        return value if isinstance(value, str) else list(map(_brief, value))
    unit = "character" if isinstance(value, str) else "item"
    return f"{counted(len(value), unit)}, digest {digest_bytes(text.encode())[:16]}"

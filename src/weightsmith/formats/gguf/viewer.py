"""GGUF files in `inspect`, `diff` and releases."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightsmith.formats.viewer import Contents, Viewer
from weightsmith.storage.digests import digest_bytes
from weightsmith.text import counted

_LONGEST_SHOWN = 80


class GgufViewer(Viewer):
    """Shows a GGUF file's metadata, and each tensor with its stored type."""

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

        report = super().inspect(path, stats)
        # The tensors that `contents` gives are decoded, so their dtypes and sizes are not the file's.
        stored = open_gguf(path).stored
        for row in report["tensors"]:
            row |= {"dtype": stored[row["name"]].type, "bytes": stored[row["name"]].data.size}
        return report

    def steps(self, options: Mapping[str, Any], details: Mapping[str, Any]) -> list[str]:
        if not options.get("quantize"):
            return []
        return [options["quantize"]]


def _brief(value: Any) -> Any:
    """A metadata value as short JSON data.

    A vocabulary or a template shows as its length and a digest, so that a change still shows.
    """
    if isinstance(value, float):
        if not math.isfinite(value):
            return str(value)
        return float(f"{value:.8g}")
    if not isinstance(value, str | list):
        return value
    text = ascii(value)
    if len(text) > _LONGEST_SHOWN:
        unit = "character" if isinstance(value, str) else "item"
        return f"{counted(len(value), unit)}, digest {digest_bytes(text.encode())[:16]}"
    if isinstance(value, list):
        return [_brief(item) for item in value]
    return value

"""Opening a GGUF file with its metadata and stored types, which a checkpoint doesn't show."""

from collections import Counter
from pathlib import Path

from weightsmith.checkpoints.blobs import SourceFile
from weightsmith.checkpoints.limits import Malformed, refusal
from weightsmith.checkpoints.readers.gguf import GgufFile, parse_gguf


def open_gguf(path: Path) -> GgufFile:
    try:
        return parse_gguf(SourceFile(path))
    except Malformed as flaw:
        raise refusal(path, flaw) from None


def type_counts(file: GgufFile) -> dict[str, int]:
    return dict(sorted(Counter(each.type for each in file.stored.values()).items()))

"""Opening a GGUF file with its metadata and stored types, which a checkpoint doesn't show."""

from collections import Counter
from pathlib import Path

from weightsmith.checkpoints.blobs import SourceFile
from weightsmith.checkpoints.limits import Malformed, refusal
from weightsmith.checkpoints.readers.gguf import GgufFile, parse_gguf


def open_gguf(path: Path) -> GgufFile:
    """Parse the file's header. Its tensors are read on use."""
    try:
        return parse_gguf(SourceFile(path))
    except Malformed as error:
        raise refusal(path, error) from None


def type_counts(file: GgufFile) -> dict[str, int]:
    """How many tensors are stored in each type, such as q8_0."""
    counts = Counter(tensor.type for tensor in file.stored.values())
    return dict(sorted(counts.items()))

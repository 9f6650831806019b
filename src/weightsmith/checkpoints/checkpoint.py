"""What every reader returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """An opened checkpoint. It holds no file open, and has read no tensor's elements."""

    path: Path
    # The kind of file, such as "torch", "safetensors" or "shards".
    container: str
    files: tuple[Path, ...]
    # The top level: plain data, lazy tensors and inert objects. It may have cycles.
    tree: Any = field(repr=False)
    # The classes and functions that the file names. None of them was imported.
    classes: tuple[str, ...] = ()
    # safetensors' string metadata.
    metadata: Mapping[str, str] = field(default_factory=dict)
    # The checkpoint's name inside its tar or zip archive.
    member: str | None = None
    # If the file is only a part of a model: of what, and the remedy. It follows the path in a message.
    part: str | None = None
    # For a model of several components: the checkpoint of each that has weights.
    components: "Mapping[str, Checkpoint]" = field(default_factory=dict, repr=False)

"""The inputs and outputs of a graph, as names, dtypes and shapes. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# A name stands for a dynamic axis.
Shape = tuple[int | str, ...]


@dataclass(frozen=True)
class Port:
    """One input or output of a graph."""

    name: str
    dtype: str
    # None where the recipe doesn't say.
    shape: Shape | None

    def as_data(self) -> dict[str, Any]:
        """The port as JSON data."""
        shape = None if self.shape is None else list(self.shape)
        return {"name": self.name, "dtype": self.dtype, "shape": shape}

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.name}: {self.dtype}"
        return f"{self.name}: {self.dtype} [{', '.join(map(str, self.shape))}]"


def fits(declared: Sequence[int | str | None], actual: Sequence[int], dims: Mapping[str, int]) -> bool:
    """Whether a shape is as declared. None, or a name that `dims` lacks, stands for any size."""
    if len(declared) != len(actual):
        return False
    for axis, size in zip(declared, actual, strict=True):
        expected = axis if isinstance(axis, int) else dims.get(axis or "", size)
        if expected != size:
            return False
    return True

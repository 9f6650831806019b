"""One input or output of a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Shape = tuple[int | str, ...]


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    # None where the recipe doesn't say.
    shape: Shape | None

    def as_data(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": self.dtype,
            "shape": None if self.shape is None else list(self.shape),
        }

    def __str__(self) -> str:
        axes = "" if self.shape is None else f" [{', '.join(map(str, self.shape))}]"
        return f"{self.name}: {self.dtype}{axes}"


def fits(declared: Sequence[int | str | None], actual: Sequence[int], dims: Mapping[str, int]) -> bool:
    """Whether a shape is as declared. A name that `dims` lacks stands for any size."""
    return len(declared) == len(actual) and all(
        (axis if isinstance(axis, int) else dims.get(axis or "", size)) == size
        for axis, size in zip(declared, actual, strict=True)
    )

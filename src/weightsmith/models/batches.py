"""Inputs that are made together, such as a batch of tokens and its mask."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weightsmith.models.inputs import Tensors

Shapes = Mapping[str, tuple[int, ...]]


class Batches(ABC):
    """A kind's samples for one graph, after its own preprocessing."""

    # The number of samples.
    count: int
    # False for made-up values, which say little about a lossy artifact.
    is_real = True
    # The most samples to compare unless `check.samples` asks for more, where each one costs much.
    most: int | None = None
    # For images, each one's file, so that `labels: folders` works.
    files: Sequence[str] = ()

    @abstractmethod
    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        """The samples at `rows`, as inputs of these shapes. `shapes` has every input of the graph."""

    def shapes(self, rows: Sequence[int]) -> Shapes:
        """The shapes that these samples have by themselves. Dynamic axes then take those sizes."""
        return {}

    def following(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """For a graph with state: the inputs of the next step that no output feeds, if they follow."""
        return {}

    def compared(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """The outputs without the values that mean nothing, such as those for padding."""
        return outputs

"""What `weightsmith tune` may try for an artifact. Its format gives that with `Format.search_space`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials

# What `tune` makes as small as the check allows.
Goal = Literal["size", "latency"]
# Keys of the artifact, as a recipe writes them. They are set over `SearchSpace.plain`.
Step = dict[str, Any]
# The steps, from the most lossy to the least. The search bisects for the first that passes.
Ladder = Sequence[Step]


@dataclass(frozen=True)
class Trial:
    """The result of building and checking one step."""

    size: int
    median_ms: float
    error: float
    # Whether it meets the check on the samples of the search.
    fits: bool
    # Whether it also meets the check on the samples that are held back.
    passes: bool


@dataclass(frozen=True)
class PlainGraph:
    """One graph of the artifact as `SearchSpace.plain` builds it."""

    materials: Materials
    path: Path
    details: dict[str, Any]
    # The named dimensions that it takes at any size. None leaves the sizes to the model.
    dynamic_dims: tuple[str, ...] | None


class Search(Protocol):
    """The running search, for a space whose next ladder depends on what has been found."""

    goal: Goal
    # The graphs of the plain artifact.
    plain: list[PlainGraph]
    # The best so far that passes.
    best: Trial | None

    def trial(self, step: Step) -> Trial | None:
        """The result of a step that has been tried. None if it couldn't be built."""

    @property
    def seconds_left(self) -> float:
        """The time until the search must stop."""


class SearchSpace:
    """The options that `tune` may try. Override `ladders` if they depend on earlier results.

    For a fixed list: `SearchSpace({"quantize": None}, [{"quantize": "q4"}, {"quantize": "q8"}])`.
    """

    goals: tuple[Goal, ...] = ("size", "latency")

    def __init__(self, plain: Step, ladder: Ladder = ()) -> None:
        # The keys that are searched, each at the value that loses nothing.
        self.plain = plain
        self._ladder = ladder

    def ladders(self, search: Search) -> Iterator[Ladder]:
        """The ladders to search. Each is searched before the next is asked for."""
        if search.goal == "size":
            yield self._ladder
        else:
            # A smaller file needn't be faster, so each is tried.
            for step in self._ladder:
                yield [step]

    def as_variant(self, options: dict[str, Any]) -> dict[str, Any] | None:
        """Options that make the same file `from` the plain artifact, where that saves work."""
        return None

    def label(self, step: Step) -> str:
        """A few words for the table of candidates."""
        return ", ".join(f"{key}: {value}" for key, value in step.items()) or "plain"

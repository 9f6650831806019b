"""What `weightsmith tune` may try for an artifact. Its format gives that with `Format.search_space`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

Goal = Literal["size", "latency"]
# Keys of the artifact, as a recipe writes them. They are set over `SearchSpace.plain`.
Step = dict[str, Any]
# The steps, from the most lossy to the least. The search bisects for the first that passes.
Ladder = Sequence[Step]


@dataclass(frozen=True)
class Trial:
    """What became of a step. Only `passes` tells of the samples that are held back."""

    size: int
    median_ms: float
    error: float
    # Whether it meets the check on the samples of the search.
    fits: bool
    passes: bool


class Search(Protocol):
    """The running search, for a space whose next ladder depends on what has been found."""

    goal: Goal
    # The plain artifact: a graphs.Part for each graph, with its details.
    plain: list[tuple[Any, dict[str, Any]]]
    # The best so far that passes.
    best: Trial | None

    def trial(self, step: Step) -> Trial | None:
        """Of a step that has been tried, unless it couldn't be built."""

    @property
    def seconds_left(self) -> float: ...


class SearchSpace:
    """For a fixed list: `SearchSpace({"quantize": None}, [{"quantize": "q4"}, {"quantize": "q8"}])`."""

    goals: tuple[Goal, ...] = ("size", "latency")

    def __init__(self, plain: Step, ladder: Ladder = ()) -> None:
        # The keys that are searched, each at the value that loses nothing.
        self.plain = plain
        self._ladder = ladder

    def ladders(self, search: Search) -> Iterator[Ladder]:
        """Each is searched before the next is asked for."""
        if search.goal == "size":
            yield self._ladder
        else:
            # A smaller file needn't be faster, so each is tried.
            yield from ([step] for step in self._ladder)

    def as_variant(self, options: dict[str, Any]) -> dict[str, Any] | None:
        """Options that make the same file `from` the plain artifact, where that saves work."""
        return None

    def label(self, step: Step) -> str:
        """A few words for the table of candidates."""
        return ", ".join(f"{key}: {value}" for key, value in step.items()) or "plain"

"""What a comparison with the source model takes and gives. Planning imports this, so it needs no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import msgspec

from weightsmith.schema.artifact import Check

if TYPE_CHECKING:
    from weightsmith.checks.measures import Measurements
    from weightsmith.models.inputs import Tensors

# The tolerance of a lossy artifact's later graphs, if the recipe has only a gate or a score. Those judge the
# first graph alone, and lossy graphs have no safe default, so this fails only an output that is useless.
_AS_LARGE_AS_THE_OUTPUT = 1.0


class Split(IntEnum):
    """One of the two sets into which `weightsmith tune` divides the samples."""

    # These steer the search.
    SEARCH = 0
    # These only confirm what has passed on the others.
    HELD_BACK = 1


@dataclass(frozen=True)
class Comparison:
    """How one graph of an artifact compares with the source model."""

    # The figures of each check, by the check's name. Empty if it fails.
    figures: dict[str, Any]
    # None if the artifact could not be run.
    measurements: Measurements | None = None
    # Why it fails. None if it passes.
    failure: str | None = None


@dataclass(frozen=True)
class CheckPlan:
    """All that the comparison must know about a written artifact. `Format.check_plan` gives it."""

    # The artifact's `check` keys.
    check: Check
    # Whether the file replaces a call of the model. Otherwise it only gives the model its weights.
    is_graph: bool = False
    # Whether it is pruned or quantized, so that no default tolerance is safe.
    is_lossy: bool = False
    # The dtypes that its weights have been cast to, here or in a parent.
    precisions: frozenset[str] = frozenset()
    # The named dimensions that it claims to take at any size. None leaves the sizes to the model.
    dynamic_dims: tuple[str, ...] | None = None
    # Whether the export may have turned a tensor or a size into a constant, so that other branches are tried.
    may_freeze: bool = False
    # Whether it holds the model's branches and loops, which tracing would freeze.
    keeps_control_flow: bool = False
    # Whether reading it back has shown the source's weights exactly, so that few cases will do.
    copies_source: bool = False
    # Whether it is a float16 weights file, which its consumer may run in float16.
    holds_float16: bool = False
    # Whether `keep` or `drop` is set, which may be why its outputs differ.
    drops_tensors: bool = False
    # Given inputs on which it fails, a sentence on where it departs from the model.
    explain_mismatch: Callable[[Tensors], str] | None = None
    # For a runtime that doesn't take the model's inputs: the whole comparison, in place of the usual one.
    compare: Callable[[Split | None], Comparison] | None = None

    def for_later_graph(self) -> CheckPlan:
        """The plan for a graph after the first, which has no classes or scores and so only a tolerance."""
        if not self.check.bounds_outputs:
            return self
        tolerance = self.check.tolerance
        if tolerance is None and self.is_lossy:
            tolerance = _AS_LARGE_AS_THE_OUTPUT
        check = msgspec.structs.replace(
            self.check, tolerance=tolerance, top1=None, metric=None, accuracy_drop=None
        )
        return dataclasses.replace(self, check=check)

"""What a comparison with the source model takes and gives. Planning imports this, so it needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from weightsmith.findings import Finding
from weightsmith.schema.artifact import Check

if TYPE_CHECKING:
    from weightsmith.checks.measures import Measurements
    from weightsmith.models.inputs import Tensors
    from weightsmith.models.runner import ModelRunner, Runner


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
    findings: tuple[Finding, ...] = ()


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
    # For a file that refuses larger sizes and says so: the largest of each dimension.
    largest_sizes: Mapping[str, int] = field(default_factory=dict)
    # Whether the export may have turned a tensor or a size into a constant, so that other branches are tried.
    may_freeze: bool = False
    # Whether it holds an interpolation's scale factor in float32.
    rounds_scale_factors: bool = False
    # Whether it holds the model's branches and loops, which tracing would freeze.
    keeps_control_flow: bool = False
    # Whether reading it back has shown the source's weights exactly, so that few cases will do.
    copies_source: bool = False
    # For a weights file in 16 bits, their dtype. Its consumer may run the model in that type.
    half_dtype: str | None = None
    # Where its loader does so unasked: opens the model as that loader does.
    open_in_half: Callable[[], AbstractContextManager[ModelRunner]] | None = None
    # Whether `keep` or `drop` is set, which may be why its outputs differ.
    drops_tensors: bool = False
    # If the format's runner rounds as a float16 device does: this opens the file as a CPU runs it.
    open_unrounded: Callable[[], AbstractContextManager[Runner]] | None = None
    # Given inputs on which it fails, a sentence on where it departs from the model.
    explain_mismatch: Callable[[Tensors], str] | None = None
    # For a runtime that doesn't take the model's inputs: the whole comparison, in place of the usual one.
    compare: Callable[[Split | None], Comparison] | None = None

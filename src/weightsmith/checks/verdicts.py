"""Holds measurements to an artifact's `check`."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from weightsmith.checks.compare import Difference
from weightsmith.checks.measures import Measurements
from weightsmith.checks.warnings import Warn
from weightsmith.errors import CheckError
from weightsmith.schema.artifact import Check
from weightsmith.units import counted

DEFAULT_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}
# One sample or channel is far beyond the tolerance at this multiple of it.
FAR = 10
# A small channel with an error this large is useless, whatever the tolerance.
_MEANINGLESS = 0.5


@dataclass(frozen=True)
class Standard:
    """What an artifact is held to."""

    check: Check
    # Pruned or quantized.
    is_lossy: bool = False
    # The dtypes that its weights have been cast to.
    precisions: frozenset[str] = frozenset()

    @property
    def rounding(self) -> float:
        return max(DEFAULT_TOLERANCES[dtype] for dtype in {"float32", *self.precisions})

    @property
    def is_exact(self) -> bool:
        return not self.is_lossy and self.precisions <= {"float32"}

    @property
    def tolerance(self) -> float | None:
        """A lossy artifact has only what its recipe gives, and a score takes the default's place."""
        if self.check.tolerance is not None or self.is_lossy or self.check.has_score:
            return self.check.tolerance
        return self.rounding


class BudgetError(CheckError):
    """An artifact runs, but loses more than its `check` allows."""


class OutputsDifferError(BudgetError):
    """The caller may know why."""

    def __init__(self, difference: Difference, message: str) -> None:
        super().__init__(message)
        self.difference = difference


def judge(found: Measurements, standard: Standard, warn: Warn) -> dict[str, Any]:
    """The results by name. Raises CheckError for an artifact that fails."""
    check, tolerance = standard.check, standard.tolerance
    if found.problem:
        raise OutputsDifferError(found.problem, found.problem.describe(None))
    error = max((each.pooled().error for each in found.outputs.values()), default=0.0)
    if standard.is_lossy and not check.bounds_outputs:
        raise CheckError(_ask_for_check(found, error))
    if tolerance is not None:
        _hold_to_tolerance(found, standard, tolerance)
    _look_for_outliers(found, standard, error, warn)
    outputs = {"error": figure(error), "tolerance": tolerance, "samples": found.samples, "real": found.real}
    results: dict[str, Any] = {"outputs": outputs}
    if check.top1 is not None:
        results["top1"] = _judge_top1(found, check.top1)
    if check.accuracy_drop is not None:
        results["accuracy"] = _judge_accuracy(found, check.accuracy_drop)
    return results


def figure(value: float) -> float:
    return float(f"{value:.4g}")


def _hold_to_tolerance(found: Measurements, standard: Standard, tolerance: float) -> None:
    for output in found.outputs.values():
        # Rounding can tip a near tie, and among few labels or rows one is more than the default allows.
        total = sum(piece.total for piece in output.pieces if piece.is_pooled)
        spare = int(standard.check.tolerance is None and total >= (1000 if standard.is_exact else 16))
        if output.pooled(spare).error > tolerance:
            difference = dataclasses.replace(
                output.pooled(), where=f" over {counted(found.samples, 'sample')}"
            )
            # Noise is tried at several sizes, and the size that is worst may be the cause.
            worst = output.worst_piece(is_pooled=True, floored=False)
            if not found.real and worst and worst.error >= difference.error:
                difference = worst
            raise OutputsDifferError(difference, difference.describe(tolerance))


def _look_for_outliers(found: Measurements, standard: Standard, error: float, warn: Warn) -> None:
    tolerance = standard.tolerance
    if tolerance is None and standard.check.has_score and not standard.is_exact:
        return
    usual = tolerance if tolerance is not None else error if standard.is_lossy else standard.rounding
    limit = FAR * max(usual, DEFAULT_TOLERANCES["float32"])
    # Other sizes and branches are tried on made-up inputs, which say nothing about a lossy file's error.
    for output in () if standard.is_lossy else found.outputs.values():
        if (worst := output.worst_piece(is_pooled=False)) and worst.error > min(limit, _MEANINGLESS + usual):
            raise OutputsDifferError(worst, worst.describe(tolerance))
    if standard.is_exact and found.other_shape and found.other_shape.index:
        warn("outlier", f"{found.other_shape.describe(None)} Check that the export holds for every size.")
    for difference in _outliers(found, limit, usual):
        message = f"{difference.describe(None).rstrip('.')}, where the whole has {error:.2g}."
        if standard.is_exact and tolerance is not None:
            raise OutputsDifferError(difference, f"{message} That is far over the tolerance {tolerance:g}.")
        warn(
            "outlier",
            f"{message} Spare the layers behind it (keep_dtype, prune.except), or let check.metric decide.",
        )
        return


def _outliers(found: Measurements, limit: float, usual: float) -> Iterator[Difference]:
    for output in found.outputs.values():
        worst = output.worst_piece(is_pooled=True)
        negligible = max(min(limit, 0.1) * min(output.peak, 1), 1e-5 * output.peak)
        for channels in output.channels.values():
            channel, group = channels.worst(negligible)
            for each, most in ((group, min(limit, max(_MEANINGLESS, 2 * usual))), (channel, limit)):
                if each and each.error > most:
                    yield Difference(output.name, each.error, worst.index if worst else 0, each.where)
        if worst and worst.error > limit:
            yield worst


def _judge_top1(found: Measurements, least: float) -> dict[str, float]:
    agreement = found.predictions.agreement() if found.predictions else None
    if agreement is None:
        raise CheckError(
            "check.top1 needs a first output with two or more classes to take the argmax of. "
            "Name the axis with class_axis, or use check.tolerance or check.metric."
        )
    if agreement < least:
        raise BudgetError(f"top-1 agreement with the source model is {agreement:.4g}, under {least}")
    return {"agreement": figure(agreement), "least": least}


def _judge_accuracy(found: Measurements, most: float) -> dict[str, float]:
    accuracies = found.predictions.accuracies() if found.predictions else None
    if accuracies is None:
        raise CheckError(
            "check.accuracy_drop found no label to compare with: each is outside the output's classes, "
            "or the samples are shorter than the inputs' fixed size."
        )
    source, artifact = accuracies
    # The margin keeps 0.97 - 0.96 within a drop of 0.01.
    if source - artifact > most + 1e-12:
        raise BudgetError(
            f"accuracy falls from {source:.2%} to {artifact:.2%} on {counted(found.samples, 'sample')}, "
            f"by more than check.accuracy_drop ({most})"
        )
    return {"source": figure(source), "artifact": figure(artifact), "max_drop": most}


def _ask_for_check(found: Measurements, error: float) -> str:
    agreement = found.predictions.agreement() if found.predictions else None
    measured = f", and top-1 agreement {agreement:.1%}" if agreement is not None else ""
    # With some room above the measured error, as YAML reads it.
    suggested = f"{float(f'{max(error * 1.25, 1e-4):.2g}'):g}"
    return (
        f"pruning and quantizing have no safe default tolerance. Measured against the source model: "
        f"relative L2 error {error:.3g}{measured}. If that is acceptable, add to the artifact:\n"
        f"  check: {{tolerance: {suggested}}}"
    )

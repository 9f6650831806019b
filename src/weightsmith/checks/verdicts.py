"""Judging measurements: holding them to an artifact's `check`, and to the default tolerances."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from weightsmith.checks.compare import Difference
from weightsmith.checks.measures import Measurements, OutputMeasure
from weightsmith.errors import CheckError
from weightsmith.findings import Warn
from weightsmith.schema.artifact import Check
from weightsmith.text import counted

DEFAULT_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}
# One sample or channel is an outlier at this multiple of the tolerance.
_OUTLIER_FACTOR = 10
# A small channel with an error this large is useless, whatever the tolerance.
_MEANINGLESS = 0.5


@dataclass(frozen=True)
class Thresholds:
    """What an artifact is held to."""

    check: Check
    # Whether it is pruned or quantized.
    is_lossy: bool = False
    # The dtypes that its weights have been cast to.
    precisions: frozenset[str] = frozenset()

    @property
    def rounding(self) -> float:
        """The error that the narrowest of its dtypes explains."""
        return max(DEFAULT_TOLERANCES[dtype] for dtype in {"float32", *self.precisions})

    @property
    def is_exact(self) -> bool:
        """Whether it should compute just what the source model does."""
        return not self.is_lossy and self.precisions <= {"float32"}

    @property
    def tolerance(self) -> float | None:
        """The largest error that passes. There is no default for a lossy artifact, or beside a score."""
        if self.check.tolerance is not None or self.is_lossy or self.check.has_score:
            return self.check.tolerance
        return self.rounding


class BudgetError(CheckError):
    """An artifact runs, but loses more than its `check` allows."""


class Top1Error(BudgetError):
    """An artifact chooses the source model's class too seldom."""


class OutputsDifferError(BudgetError):
    """An output is too far from the source model's. `difference` says where, for a caller to explain."""

    def __init__(self, difference: Difference, message: str) -> None:
        super().__init__(message)
        self.difference = difference


def judge(
    measured: Measurements, thresholds: Thresholds, warn: Warn, find_outliers: bool = True
) -> dict[str, Any]:
    """The figures of each check, by the check's name. Raises CheckError for an artifact that fails.

    Without `find_outliers`, only the figures over all samples together are judged.
    """
    check, tolerance = thresholds.check, thresholds.tolerance
    if measured.problem:
        raise OutputsDifferError(measured.problem, measured.problem.describe(None))
    error = measured.error()
    if thresholds.is_lossy and not check.bounds_outputs:
        raise CheckError(_ask_for_check(measured))
    if tolerance is not None:
        for output in measured.outputs.values():
            _hold_to_tolerance(output, measured, thresholds, tolerance)
    if find_outliers:
        _look_for_outliers(measured, thresholds, warn)

    figures: dict[str, Any] = {
        "outputs": {
            "error": figure(error),
            "tolerance": tolerance,
            "samples": measured.samples,
            "real": measured.real,
        }
    }
    if check.top1 is not None:
        figures["top1"] = _judge_top1(measured, check.top1)
    if check.accuracy_drop is not None:
        figures["accuracy"] = _judge_accuracy(measured, check.accuracy_drop)
    return figures


def figure(value: float) -> float:
    """A value as manifests keep it, to four digits."""
    return float(f"{value:.4g}")


def _hold_to_tolerance(
    output: OutputMeasure, measured: Measurements, thresholds: Thresholds, tolerance: float
) -> None:
    # Rounding can tip a near tie, so under the default tolerance one label or row among many may differ.
    total = sum(piece.total for piece in output.pieces if piece.is_pooled)
    many = 1000 if thresholds.is_exact else 16
    may_differ = int(thresholds.check.tolerance is None and total >= many)
    if output.pooled(may_differ).error <= tolerance:
        return
    difference = dataclasses.replace(output.pooled(), where=f" over {counted(measured.samples, 'sample')}")
    # Noise is tried at several sizes, and the size that is worst may be the cause.
    worst = output.worst_piece(is_pooled=True, floored=False)
    if not measured.real and worst and worst.error >= difference.error:
        difference = worst
    raise OutputsDifferError(difference, difference.describe(tolerance))


def _look_for_outliers(measured: Measurements, thresholds: Thresholds, warn: Warn) -> None:
    """Fail or warn if one size, branch, sample or channel is far worse than the pooled error shows."""
    tolerance, error = thresholds.tolerance, measured.error()
    if tolerance is not None:
        usual = tolerance
    elif thresholds.check.has_score and not thresholds.is_exact:
        return
    elif thresholds.is_lossy:
        usual = error
    else:
        usual = thresholds.rounding
    limit = _OUTLIER_FACTOR * max(usual, DEFAULT_TOLERANCES["float32"])

    # Other sizes and branches are tried on made-up inputs, which say nothing about a lossy file's error.
    if not thresholds.is_lossy:
        for output in measured.outputs.values():
            worst = output.worst_piece(is_pooled=False)
            if worst and worst.error > min(limit, _MEANINGLESS + usual):
                raise OutputsDifferError(worst, worst.describe(tolerance))
    if thresholds.is_exact and measured.other_shape and measured.other_shape.index:
        warn("outlier", f"{measured.other_shape.describe(None)} Check that the export holds for every size.")

    outlier = next(_outliers(measured, limit, usual), None)
    if outlier is None:
        return
    message = f"{outlier.describe(None).rstrip('.')}, where the whole has {error:.2g}."
    if thresholds.is_exact and tolerance is not None:
        raise OutputsDifferError(outlier, f"{message} That is far over the tolerance {tolerance:g}.")
    warn(
        "outlier",
        f"{message} Spare the layers behind it (keep_dtype, prune.except), or let check.metric decide.",
    )


def _outliers(measured: Measurements, limit: float, usual: float) -> Iterator[Difference]:
    """For each output: a group of small channels, a channel and a sample that are over their limits."""
    group_limit = min(limit, max(_MEANINGLESS, 2 * usual))
    for output in measured.outputs.values():
        worst = output.worst_piece(is_pooled=True)
        index = worst.index if worst else 0
        negligible = max(min(limit, 0.1) * min(output.peak, 1), 1e-5 * output.peak)
        for channels in output.channels.values():
            channel, group = channels.worst(negligible)
            if group and group.error > group_limit:
                yield Difference(output.name, group.error, index, group.where)
            if channel and channel.error > limit:
                yield Difference(output.name, channel.error, index, channel.where)
        if worst and worst.error > limit:
            yield worst


def _judge_top1(measured: Measurements, least: float) -> dict[str, float]:
    agreement = measured.agreement()
    if agreement is None:
        raise CheckError(
            "check.top1 needs a first output with two or more classes to take the argmax of. "
            "Name the axis with class_axis, or use check.tolerance or check.metric."
        )
    if agreement < least:
        raise Top1Error(f"top-1 agreement with the source model is {agreement:.4g}, under {least}")
    return {"agreement": figure(agreement), "least": least}


def _judge_accuracy(measured: Measurements, most: float) -> dict[str, float]:
    accuracies = measured.accuracies()
    if accuracies is None:
        raise CheckError(
            "check.accuracy_drop found no label to compare with: each is outside the output's classes, "
            "or the samples are shorter than the inputs' fixed size."
        )
    source, artifact = accuracies
    # The margin keeps 0.97 - 0.96 within a drop of 0.01.
    if source - artifact > most + 1e-12:
        raise BudgetError(
            f"accuracy falls from {source:.2%} to {artifact:.2%} on {counted(measured.samples, 'sample')}, "
            f"by more than check.accuracy_drop ({most})"
        )
    return {"source": figure(source), "artifact": figure(artifact), "max_drop": most}


def _ask_for_check(measured: Measurements) -> str:
    """The message for a lossy artifact without a `check`. It offers one that would pass."""
    heading = f"Measured in {measured.runtime}" if measured.runtime else "Measured"
    # Two digits, with some room above the measured error.
    suggested = float(f"{max(measured.error() * 1.25, 1e-4):.2g}")
    return (
        f"pruning and quantizing have no safe default tolerance. {heading} against the source model: "
        f"{measured.describe()}. If that is acceptable, add to the artifact:\n"
        f"  check: {{tolerance: {suggested:g}}}"
    )

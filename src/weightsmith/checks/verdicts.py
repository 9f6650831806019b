"""Judging measurements: holding them to an artifact's `check`, and to the default tolerances."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from weightsmith.checks.compare import Difference
from weightsmith.checks.measures import Measurements, OutputMeasure
from weightsmith.errors import CheckError, listing
from weightsmith.schema.artifact import Check
from weightsmith.text import counted

DEFAULT_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}
# For a model that its library runs in that type, and so rounds after every operator.
_COMPUTING_TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1}


@dataclass(frozen=True)
class Thresholds:
    """What one graph of an artifact is held to."""

    check: Check
    # Whether it is pruned or quantized.
    is_lossy: bool = False
    # The dtypes that its weights have been cast to.
    precisions: frozenset[str] = frozenset()
    # The tolerance of each output that has its own.
    own: Mapping[str, float] = field(default_factory=dict)
    # For a weights file that is run in 16 bits, that dtype.
    computed_in: str = ""
    # How much more rounding explains in this call than in one pass through a model.
    error_growth: float = 1.0

    @property
    def rounding(self) -> float:
        """The error that the narrowest of its dtypes explains."""
        of_weights = max(DEFAULT_TOLERANCES[dtype] for dtype in {"float32", *self.precisions})
        return figure(self.error_growth * max(of_weights, _COMPUTING_TOLERANCES.get(self.computed_in, 0.0)))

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

    def tolerance_of(self, output: str) -> float | None:
        return self.own.get(output, self.tolerance)

    def held(self, measured: Measurements) -> list[OutputMeasure]:
        """The outputs that it applies to. A lossy artifact's intermediate ones show in the others."""
        if not self.is_lossy:
            return measured.judged
        spared = measured.intermediate - self.own.keys()
        return [output for output in measured.judged if output.name not in spared]


class BudgetError(CheckError):
    """An artifact runs, but loses more than its `check` allows."""


class UnboundedError(CheckError):
    """A lossy graph is held to nothing. The message offers a `check` that would pass."""


class Top1Error(BudgetError):
    """An artifact chooses the source model's class too seldom."""


class OutputsDifferError(BudgetError):
    """An output is too far from the source model's. `difference` says where, for a caller to explain."""

    def __init__(self, difference: Difference, message: str) -> None:
        super().__init__(message)
        self.difference = difference


def judge(measured: Measurements, thresholds: Thresholds) -> dict[str, Any]:
    """The figures of each check, by the check's name. Raises CheckError for an artifact that fails.

    This judges all samples together. outliers.py looks at single ones.
    """
    check, tolerance = thresholds.check, thresholds.tolerance
    if measured.problem:
        raise OutputsDifferError(measured.problem, measured.problem.describe(None))
    error = measured.error()
    unbounded = [each for each in thresholds.held(measured) if thresholds.tolerance_of(each.name) is None]
    if unbounded and not check.bounds_outputs:
        raise UnboundedError(_ask_for_check(measured, unbounded))
    _hold_to_tolerances(measured, thresholds)
    if measured.first_pass:
        judge(measured.first_pass, thresholds)

    figures: dict[str, Any] = {
        "outputs": {
            "error": figure(error),
            "tolerance": tolerance,
            "samples": measured.samples,
            "real": measured.real,
        }
    }
    if thresholds.own:
        own = [output for name, output in measured.outputs.items() if name in thresholds.own]
        figures["outputs"]["by_output"] = {
            output.name: {"error": figure(output.pooled().error), "tolerance": thresholds.own[output.name]}
            for output in own
        }
    if measured.steps > 1:
        figures["outputs"]["steps"] = measured.steps
    if measured.divergence.tokens:
        logits = {"tokens": measured.divergence.tokens, "kl_divergence": figure(measured.divergence.mean())}
        figures["logits"] = ({"runtime": measured.runtime} if measured.runtime else {}) | logits
    if check.cosine is not None:
        figures["cosine"] = _judge_cosine(measured, check.cosine)
    elif thresholds.is_lossy and (similarity := measured.similarity()) is not None:
        figures["outputs"]["cosine"] = _rounded_share(similarity, 6)
    if check.top1 is not None:
        figures["top1"] = _judge_top1(measured, check.top1)
    if check.accuracy_drop is not None:
        figures["accuracy"] = _judge_accuracy(measured, check.accuracy_drop)
    return figures


def figure(value: float) -> float:
    """A value as manifests keep it, to four digits."""
    return float(f"{value:.4g}")


def _rounded_share(share: float, digits: int) -> float:
    """Rounded, but never up to 1, which would say that nothing differs."""
    if share > 1 - 1e-12:
        return 1.0
    return round(min(share, 1 - 10**-digits), digits)


def _hold_to_tolerances(measured: Measurements, thresholds: Thresholds) -> None:
    """Raise for the output that is furthest over its tolerance."""
    over = []
    for output in thresholds.held(measured):
        tolerance = thresholds.tolerance_of(output.name)
        if tolerance is not None and _error_against_tolerance(output, thresholds) > tolerance:
            over.append((output, tolerance))
    if not over:
        return
    over.sort(key=lambda pair: -pair[0].pooled().error / (pair[1] or 1e-30))
    output, tolerance = over[0]
    where = f" over {counted(measured.samples, 'sample')}"
    if measured.steps > 1:
        where += f" and {measured.steps} steps"
    difference = dataclasses.replace(output.pooled(), where=where)
    # Noise is tried at several sizes, and the size that is worst may be the cause.
    worst = output.worst_piece(floored=False)
    if not measured.real and worst and worst.error >= difference.error:
        difference = worst
    message = difference.describe(tolerance)
    if others := [f"'{other.name}' ({other.pooled().error:.2g})" for other, _ in over[1:]]:
        message += f" Also over: {listing(others, 3)}."
    raise OutputsDifferError(difference, message)


def _error_against_tolerance(output: OutputMeasure, thresholds: Thresholds) -> float:
    # Rounding can tip a near tie, so under the default tolerance one label or row among many may differ.
    total = sum(piece.total for piece in output.pieces if piece.is_pooled)
    many = 1000 if thresholds.is_exact else 16
    is_default = thresholds.check.tolerance is None and output.name not in thresholds.own
    return output.pooled(may_differ=int(is_default and total >= many)).error


def _judge_cosine(measured: Measurements, least: float) -> dict[str, float]:
    similarity = measured.similarity()
    if similarity is None:
        raise CheckError("check.cosine found no rows to compare: the output is empty for every sample")
    if similarity < least - 1e-12:
        raise BudgetError(
            f"the mean cosine similarity to the source model is {similarity:.6g}, under {least}"
        )
    # An embedding's similarity is all nines in its first digits.
    return {"similarity": _rounded_share(similarity, 6), "least": least}


def _judge_top1(measured: Measurements, least: float) -> dict[str, float]:
    agreement = measured.agreement()
    if agreement is None:
        raise CheckError(
            "check.top1 needs a first output with two or more classes to take the argmax of. "
            "Name the axis with class_axis, or use check.tolerance or check.metric."
        )
    if agreement < least:
        raise Top1Error(f"top-1 agreement with the source model is {agreement:.4g}, under {least}")
    return {"agreement": _rounded_share(agreement, 4), "least": least}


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


def _ask_for_check(measured: Measurements, outputs: list[OutputMeasure]) -> str:
    """The message for a lossy artifact without a `check`. It offers one that would pass."""
    heading = f"Measured in {measured.runtime}" if measured.runtime else "Measured"
    # Two digits, with some room above the measured error.
    error = max(output.pooled().error for output in outputs)
    suggested = float(f"{max(error * 1.25, 1e-4):.2g}")
    return (
        f"pruning and quantizing have no safe default tolerance. {heading} against the source model: "
        f"{measured.describe()}. If that is acceptable, add to the artifact:\n"
        f"  check: {{tolerance: {suggested:g}}}"
    )

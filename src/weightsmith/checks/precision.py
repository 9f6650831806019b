"""Running an artifact in the precision that its consumer does, and in the others that one may choose."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from weightsmith.checks.cases import Cases
from weightsmith.checks.plan import CheckPlan, Comparison
from weightsmith.findings import Finding, Severity
from weightsmith.models.half import HalfRunner, Loss, to_float16
from weightsmith.models.runner import ModelRunner, Runner

Opener = Callable[[], AbstractContextManager[Runner]]

# Without an overflow, a state dict gets a warning only if computing in float16 gives it this error.
_HARMFUL = 0.05
_CAST_UP = "use `dtype: bfloat16`, or have that code cast up with `.float()`."


class Judge(Protocol):
    """Measures and judges one way of running the artifact."""

    cases: Cases

    def attempt(self, run: Runner, is_final: bool = True, computed_in: str = "") -> Comparison:
        """Only a final run hands its outputs to later graphs, and is scored."""


def compare_in_its_precision(judge: Judge, open_artifact: Opener, plan: CheckPlan) -> Comparison:
    """The comparison whose figures stand for the artifact, with the findings of the other runs."""
    if plan.open_in_half and plan.half_dtype:
        return _as_its_loader_runs_it(judge, plan.open_in_half, plan.half_dtype, open_artifact, plan)
    with open_artifact() as run:
        comparison = judge.attempt(run)
        if comparison.failure is not None:
            return comparison
        if plan.half_dtype == "float16" and isinstance(run, ModelRunner):
            return _with_findings(comparison, _doubts_in_float16(judge, run))
    if plan.open_unrounded:
        with plan.open_unrounded() as run:
            unrounded = judge.attempt(run, is_final=False)
        if unrounded.failure is not None:
            return unrounded
        return _with_findings(comparison, list(unrounded.findings))
    return comparison


def _as_its_loader_runs_it(
    judge: Judge,
    open_in_half: Callable[[], AbstractContextManager[ModelRunner]],
    dtype: str,
    open_in_float32: Opener,
    plan: CheckPlan,
) -> Comparison:
    """If it is wrong in 16 bits, a run in float32 shows whether the weights or the computing are at fault."""
    with open_in_half() as model:
        half = HalfRunner(model, dtype)
        in_half = judge.attempt(half, computed_in=dtype)
        # The `check` that a lossy artifact is asked for has to allow the error in 16 bits.
        if not _is_wrong(in_half) or (plan.is_lossy and not plan.check.bounds_outputs):
            return in_half
        loss = _first_loss(judge, half, in_half)
    with open_in_float32() as run:
        comparison = judge.attempt(run)
    if comparison.failure is not None or (in_half.failure is None and comparison.findings):
        return comparison
    remedy = "use a wider type, or say in `check` that this is enough."
    if loss and dtype == "float16":
        remedy = _CAST_UP
    message = (
        f"its loader runs it in {dtype}, where {_describe(in_half, loss)} In float32 it passes, so {remedy}"
    )
    return _with_findings(comparison, [Finding("half-overflow", message)])


def _doubts_in_float16(judge: Judge, model: ModelRunner) -> list[Finding]:
    """A bare state dict may be meant for a float32 model, so what goes wrong in float16 is a warning."""
    if torch.float32 not in model.parameter_dtypes():
        return []
    to_float16(model.instance)
    half = HalfRunner(model, "float16")
    comparison = judge.attempt(half, is_final=False, computed_in="float16")
    measured = comparison.measurements
    if measured is None or not _is_wrong(comparison):
        return []
    loss = _first_loss(judge, half, comparison)
    if measured.problem and not measured.problem.output:
        # A model that can't be run in float16 at all gives nobody a wrong answer.
        is_harmed = loss is not None and loss.is_refused
    else:
        is_harmed = loss is not None or measured.problem is not None or measured.error() > _HARMFUL
    if not is_harmed:
        return []
    message = (
        f"if the model is run in float16, {_describe(comparison, loss)} "
        f"Load these weights into a float32 model, {_CAST_UP}"
    )
    return [Finding("half-overflow", message, Severity.WARNING)]


def _first_loss(judge: Judge, half: HalfRunner, comparison: Comparison) -> Loss | None:
    """Where the worst case overflows or underflows."""
    measured = comparison.measurements
    if measured is None:
        return None
    worst = max(measured.worst(), measured.worst_probe(), key=lambda difference: difference.error)
    case, _ = judge.cases[worst.index]
    return half.first_loss(case.inputs)


def _is_wrong(comparison: Comparison) -> bool:
    return comparison.failure is not None or bool(comparison.findings)


def _describe(comparison: Comparison, loss: Loss | None) -> str:
    """What went wrong in 16 bits, and where that began."""
    what = comparison.failure or comparison.findings[0].message
    first_sentence = what.partition("\n")[0].partition(". ")[0].rstrip(".")
    if loss is None:
        return f"{first_sentence}."
    return f"{first_sentence}: {loss.description}."


def _with_findings(comparison: Comparison, findings: list[Finding]) -> Comparison:
    return dataclasses.replace(comparison, findings=(*comparison.findings, *findings))

"""Comparing an artifact's outputs with the source model's, as a `CheckPlan` says.

All that needs the source model comes first, and its outputs are kept on disk. So it needn't be in memory
beside the artifact.
"""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import msgspec

from weightsmith.checks.cases import Cases
from weightsmith.checks.classes import open_labels
from weightsmith.checks.compare import DROPPED_HINT
from weightsmith.checks.evidence import (
    carried_state,
    warn_of_fused_attention,
    warn_of_random_inputs,
    warn_of_weak_outputs,
    warn_of_what_a_graph_loses,
)
from weightsmith.checks.inputs import TestInputs
from weightsmith.checks.measures import Measurements, measure
from weightsmith.checks.metric import Metric, in_batches
from weightsmith.checks.overflow import OverflowWatch
from weightsmith.checks.plan import CheckPlan, Comparison, Split
from weightsmith.checks.random_ops import RandomOps, check_random_draws, random_ops_of
from weightsmith.checks.samples import FEW_SAMPLES, MANY_SAMPLES, sample_cases
from weightsmith.checks.verdicts import BudgetError, OutputsDifferError, Thresholds, judge
from weightsmith.errors import CheckError
from weightsmith.findings import Warn
from weightsmith.models.data import Samples
from weightsmith.models.inputs import UNMASKED_VALUES
from weightsmith.models.runner import ModelRunner, Runner


def compare_outputs(
    inputs: TestInputs,
    open_artifact: Callable[[], AbstractContextManager[Runner]],
    plan: CheckPlan,
    warn: Warn,
    split: Split | None = None,
    advice: str = "",
) -> Comparison:
    """Run the artifact and the source model on the same cases, and hold the difference to `plan.check`.

    `advice` is added to the failure of a lossy artifact that loses too much on real data.
    """
    reference = _record_reference(inputs, plan, split)
    _warn_of_weak_evidence(reference, warn)
    if reference.random_ops.problem:
        # Frozen random numbers would pass the comparison, which has the same seed as the export.
        return Comparison({}, failure=reference.random_ops.problem)

    measurements = None
    try:
        with open_artifact() as run:
            # A weights file is run by a torch model, which can be looked into. Else the source stands in.
            torch_model = run if isinstance(run, ModelRunner) else inputs.model
            overflow = OverflowWatch(torch_model, run)
            watched = overflow.run if plan.holds_float16 else run
            measurements = _measure(watched, reference)
            figures = judge(measurements, reference.thresholds, warn)
            overflow.warn(warn)
            figures |= _further_checks(run, reference)
    except BudgetError as error:
        return Comparison({}, measurements, _with_hints(error, reference, advice))
    except CheckError as error:
        return Comparison({}, measurements, str(error))

    outputs = figures["outputs"]
    outputs["dims"] = [case.dims for case in inputs.sizes]
    outputs["real"] |= reference.cases.has_samples or (bool(inputs.model.inputs.data) and not plan.is_lossy)
    return Comparison(figures, measurements)


@dataclasses.dataclass(frozen=True)
class _Reference:
    """What the source model does, recorded before the artifact is loaded."""

    plan: CheckPlan
    inputs: TestInputs
    cases: Cases
    thresholds: Thresholds
    labels: Samples | None
    metric: Metric | None

    @property
    def random_ops(self) -> RandomOps:
        """A weights file leaves random numbers to the model, so only a graph can get them wrong."""
        if not self.plan.is_graph:
            return RandomOps()
        return random_ops_of(self.inputs.model)


def _record_reference(inputs: TestInputs, plan: CheckPlan, split: Split | None) -> _Reference:
    model, check = inputs.model, plan.check
    cases = inputs.cases(with_probes=plan.may_freeze)
    if _counts_classes(plan) or (model.inputs.data and not plan.copies_source):
        # Only real samples judge a lossy graph, so they must show whether it mixes the samples of a batch.
        together = plan.is_lossy and plan.is_graph
        cases.add(sample_cases(model, _most_samples(model, plan), inputs.varied, None, split, together))

    labels = open_labels(model) if check.accuracy_drop is not None else None
    metric = Metric(model, check.metric) if check.metric else None
    if metric and not metric.runs_the_model and not plan.is_lossy:
        # Its score says nothing about the artifact, so the default tolerance stays in force.
        check = msgspec.structs.replace(check, metric=None)
    thresholds = Thresholds(check, plan.is_lossy, plan.precisions)
    return _Reference(plan, inputs, cases, thresholds, labels, metric)


def _counts_classes(plan: CheckPlan) -> bool:
    """Whether top-1 agreement is needed: for a gate, or for the message that asks a lossy file for one."""
    check = plan.check
    if check.top1 is not None or check.accuracy_drop is not None:
        return True
    return plan.is_lossy and not check.bounds_outputs


def _most_samples(model: ModelRunner, plan: CheckPlan) -> int:
    if plan.check.samples:
        return plan.check.samples
    most = MANY_SAMPLES if _counts_classes(plan) or plan.is_lossy else FEW_SAMPLES
    batches = model.inputs.batches
    if batches and batches.most:
        return min(most, batches.most)
    return most


def _warn_of_weak_evidence(reference: _Reference, warn: Warn) -> None:
    plan, inputs = reference.plan, reference.inputs
    if not plan.copies_source:
        warn_of_weak_outputs(reference.cases, reference.metric is not None, warn)
    if plan.is_graph:
        warn_of_what_a_graph_loses(inputs.model, inputs.usual[0], inputs.usual[1], warn)
        warn_of_fused_attention(inputs.model, [*inputs.usual, *inputs.padded], warn)
    if plan.may_freeze and not plan.keeps_control_flow:
        inputs.probes.warn(warn)
    if plan.is_lossy and not reference.metric:
        warn_of_random_inputs(inputs.model, reference.cases.has_samples, warn)


def _measure(run: Runner, reference: _Reference) -> Measurements:
    thresholds = reference.thresholds
    # Where only a score judges the artifact, an output may have another shape, as detections do.
    any_shape = thresholds.tolerance is None and reference.plan.check.has_score
    return measure(run, reference.cases, _counts_classes(reference.plan), reference.labels, any_shape)


def _further_checks(run: Runner, reference: _Reference) -> dict[str, Any]:
    """The checks that run the artifact again: under other seeds, and in the user's metric."""
    plan, inputs, tolerance = reference.plan, reference.inputs, reference.thresholds.tolerance
    figures: dict[str, Any] = {}
    if reference.random_ops.operators:
        exact = None if plan.is_lossy else tolerance
        figures["noise"] = check_random_draws(inputs.model, inputs.usual[0], run, exact)
    if reference.metric:
        batch_sizes = inputs.fixed_batch_sizes() if plan.is_graph else {}
        batched = in_batches(run, inputs.model.run, batch_sizes)
        figures["metric"] = reference.metric.judge(batched, is_needed=tolerance is None)
    return figures


def _with_hints(error: BudgetError, reference: _Reference, advice: str) -> str:
    hints = []
    if isinstance(error, OutputsDifferError):
        hints = _likely_causes(error, reference)
    if reference.plan.is_lossy and (reference.cases.has_samples or reference.metric):
        hints.append(advice)
    if not any(hints):
        return str(error)
    return f"{str(error).rstrip('.')}. {' '.join(filter(None, hints))}"


def _likely_causes(error: OutputsDifferError, reference: _Reference) -> list[str]:
    plan, inputs, difference = reference.plan, reference.inputs, error.difference
    case, _ = reference.cases[difference.index]
    hints = []
    if plan.drops_tensors and (difference.problem or not plan.is_lossy):
        hints.append(DROPPED_HINT)
    if plan.is_graph and (state := carried_state(inputs.model, inputs.usual[0], inputs.usual[1])):
        hints.append(f"Also, {state}")
    if case.step:
        hints.append(
            "Each side goes on from its own state, so the file may ignore the state that it is given."
        )
    if difference.is_other_shape and (plan.is_lossy or plan.precisions):
        hints.append(f"For detections, set `outputs: {{{difference.output}: {{compare: rows}}}}`.")
    if plan.may_freeze and not (plan.is_lossy or plan.keeps_control_flow):
        hints.append(inputs.probes.blame())
    if plan.explain_mismatch:
        hints.append(plan.explain_mismatch(case.inputs))
    if mask := _random_mask(inputs.model):
        hints.append(
            f"'{mask}' holds random zeros and ones, and attention has no agreed result where all is "
            "masked: give it data, or `fill: 1` for all ones."
        )
    return hints


def _random_mask(model: ModelRunner) -> str | None:
    """The name of an input that seems to be a mask, and for which the recipe gives no values."""
    for name, spec in model.tensors.items():
        has_values = spec.range or spec.data or spec.fill is not None
        is_mask = "mask" in name and "float" not in spec.dtype and not name.endswith(tuple(UNMASKED_VALUES))
        if is_mask and not has_values:
            return name
    return None

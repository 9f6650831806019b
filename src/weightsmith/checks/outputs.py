"""Comparing one graph's outputs with the source model's, as a `CheckPlan` says.

All that needs the source model comes first, and its outputs are kept on disk. So it needn't be in memory
beside the artifact.
"""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import msgspec

from weightsmith.checks.cases import Cases
from weightsmith.checks.classes import open_labels
from weightsmith.checks.evidence import (
    noise_finding,
    warn_of_fused_attention,
    warn_of_weak_outputs,
    warn_of_what_a_graph_loses,
    weak_gate_findings,
)
from weightsmith.checks.graphs import GraphRole
from weightsmith.checks.hints import likely_causes, probe_remedy
from weightsmith.checks.inputs import TestInputs
from weightsmith.checks.measures import Measurements, Wanted, measure
from weightsmith.checks.metric import Metric, in_batches
from weightsmith.checks.outliers import find_outlier, find_wrong_listed_size, wrong_probes
from weightsmith.checks.plan import CheckPlan, Comparison
from weightsmith.checks.precision import Opener, compare_in_its_precision
from weightsmith.checks.random_ops import RandomOps, check_random_draws, random_ops_of
from weightsmith.checks.sizes import describe_sizes
from weightsmith.checks.verdicts import BudgetError, OutputsDifferError, Thresholds, UnboundedError, judge
from weightsmith.errors import CheckError
from weightsmith.findings import Finding
from weightsmith.models.runner import Runner


def compare_outputs(
    inputs: TestInputs,
    open_artifact: Opener,
    plan: CheckPlan,
    role: GraphRole,
    advice: str = "",
    progress: Callable[[str], None] = lambda stage: None,
) -> Comparison:
    """Run the artifact and the source model on the same cases, and hold the difference to `plan.check`.

    `advice` is added to the failure of a lossy artifact that loses too much on real data.
    """
    comparer = _Comparer(inputs, plan, role, advice)
    if comparer.random_ops.problem:
        # Frozen random numbers would pass the comparison, which has the same seed as the export.
        return Comparison({}, failure=comparer.random_ops.problem)
    evidence = comparer.evidence()
    progress("comparing outputs")
    try:
        comparison = compare_in_its_precision(comparer, open_artifact, plan)
    except CheckError as error:
        comparison = Comparison({}, failure=str(error))
    if comparison.measurements and comparer.rests_on_accuracy:
        evidence += weak_gate_findings(comparison.measurements, role.check)
    return dataclasses.replace(comparison, findings=(*evidence, *comparison.findings))


class _Comparer:
    """What the source model does, recorded before the artifact is loaded, and the comparison with that."""

    def __init__(self, inputs: TestInputs, plan: CheckPlan, role: GraphRole, advice: str) -> None:
        model, check = inputs.model, role.check
        self._inputs = inputs
        self._plan = plan
        self._role = role
        self._advice = advice
        # A model that is loaded in 16 bits may overflow or lose count at a long size.
        at_other_sizes = plan.is_graph or plan.open_in_half is not None
        self.cases = Cases(model, inputs.varied, inputs.all(at_other_sizes, with_probes=plan.may_freeze))
        # A weights file leaves random numbers to the model, so only a graph can get them wrong.
        self.random_ops = random_ops_of(model) if plan.is_graph else RandomOps()
        if self._needs_samples():
            # A file is given the numbers that the model draws on the CPU.
            with nullcontext() if self.random_ops.operators else model.session.recording_on_device():
                self.cases.extend(inputs.samples(role.sampling))
        self.cases.keep_up_to(plan.largest_sizes)

        labels = open_labels(inputs.origin.model) if check.accuracy_drop is not None else None
        self._metric = Metric(model, check.metric) if check.metric else None
        if self._metric and not self._metric.runs_the_model and not plan.is_lossy:
            # Its score says nothing about the artifact, so the default tolerance stays in force.
            check = msgspec.structs.replace(check, metric=None)
        growth = model.inputs.batches.error_growth if model.inputs.batches else 1.0
        self._thresholds = Thresholds(
            check, plan.is_lossy, plan.precisions, model.spec.tolerances, error_growth=growth
        )
        self._listed = self._add_listed_sizes()
        self._wanted = Wanted(
            classes=self._counts_classes(),
            labels=labels,
            cosine=check.cosine is not None,
            divergence=plan.is_lossy,
            # Where only a score judges the artifact, an output may have another shape, as detections do.
            any_shape=self._thresholds.tolerance is None and check.has_score,
            passed_on=role.passed_on(list(self.cases[0][1])),
        )

    @property
    def rests_on_accuracy(self) -> bool:
        """Whether no other limit than `accuracy_drop` holds an artifact that may differ from the source."""
        others = msgspec.structs.replace(self._role.check, accuracy_drop=None)
        return not (others.bounds_outputs or self._plan.copies_source)

    def evidence(self) -> list[Finding]:
        """What the source model and the cases show, whatever the artifact answers."""
        plan, inputs = self._plan, self._inputs
        findings: list[Finding] = []

        def warn(code: str, message: str) -> None:
            findings.append(Finding(code, message))

        if not plan.copies_source:
            warn_of_weak_outputs(self.cases, self._metric is not None, warn)
        if plan.is_graph:
            warn_of_what_a_graph_loses(inputs.model, inputs.usual[0], inputs.usual[1], warn)
            warn_of_fused_attention(self.cases, warn)
            for dim, size in inputs.other_sizes.short_of_max.items():
                warn(
                    "untried-size",
                    f"'{dim}' was tried up to {size}, since its max would take more memory than a check may. "
                    "Lower the max. Or, if the machine has room for it, list it under `size` too.",
                )
        if plan.rounds_scale_factors:
            for untried in (each for each in inputs.misroundings if each.case is None):
                warn("frozen-size", untried.explain(inputs.model, inputs.misroundings))
        if plan.may_freeze and not plan.keeps_control_flow:
            findings += inputs.probes.findings
        if not self._metric and (noise := noise_finding(inputs, self.cases.has_samples, self._thresholds)):
            findings.append(noise)
        return findings

    def attempt(self, run: Runner, is_final: bool = True, computed_in: str = "") -> Comparison:
        """Measure and judge. Only a final run hands its outputs to later graphs, and is scored."""
        thresholds = dataclasses.replace(self._thresholds, computed_in=computed_in)
        measured = measure(run, self.cases, self._wanted, self._role.chain if is_final else None)
        try:
            figures = judge(measured, thresholds)
            findings = self._findings(measured, thresholds)
            if is_final:
                figures |= self._further_checks(run)
        except UnboundedError as error:
            return Comparison({}, measured, self._role.explain_unbounded(str(error)))
        except BudgetError as error:
            return Comparison({}, measured, self._with_hints(error))
        except CheckError as error:
            return Comparison({}, measured, str(error))
        figures["outputs"] |= self._describe_samples()
        if computed_in:
            figures["outputs"]["computed_in"] = computed_in
        if self._plan.is_graph:
            sizes, notes = describe_sizes(
                self._inputs.model, self._inputs.varied, self.cases.outlines, measured.refused
            )
            figures["outputs"] |= {"sizes": sizes} if sizes else {}
            findings += notes
        return Comparison(figures, measured, None, tuple(findings))

    def _findings(self, measured: Measurements, thresholds: Thresholds) -> list[Finding]:
        """The failures that `check.accept` can let through: the whole passes, and a part doesn't."""
        inputs, plan = self._inputs, self._plan
        findings = []
        for code, difference in wrong_probes(measured, thresholds):
            described = difference.describe(thresholds.tolerance_of(difference.output))
            remedy = probe_remedy(inputs, plan.may_freeze, self.cases[difference.index][0])
            findings.append(Finding(code, f"{described} {remedy}".strip()))
        odd = None
        if plan.is_graph and inputs.model.inputs.data and not inputs.feeders:
            odd_dims = [case.dims for case in inputs.other_sizes.odd]
            odd = {index for index, case in enumerate(self.cases.outlines) if case.dims in odd_dims}
        outlier = find_outlier(measured, thresholds, odd)
        if outlier := outlier or find_wrong_listed_size(measured, thresholds, self._listed):
            findings.append(outlier)
        return findings

    def _add_listed_sizes(self) -> list[range]:
        """Add samples at the listed sizes that none has. Returns the places of each size's cases."""
        inputs, thresholds = self._inputs, self._thresholds
        has_tolerance = thresholds.tolerance is not None or bool(thresholds.own)
        if not (self._plan.is_graph and self._plan.is_lossy and has_tolerance and self.cases.has_samples):
            return []
        places = []
        for group in inputs.at_listed_sizes([case for case in self.cases.outlines if case.rows]):
            start = len(self.cases)
            self.cases.add(group)
            places.append(range(start, len(self.cases)))
        return places

    def _further_checks(self, run: Runner) -> dict[str, Any]:
        """The checks that run the artifact again: under other seeds, and in the user's metric."""
        plan, inputs, tolerance = self._plan, self._inputs, self._thresholds.tolerance
        figures: dict[str, Any] = {}
        if self.random_ops.operators:
            exact = None if plan.is_lossy else tolerance
            figures["noise"] = check_random_draws(inputs.model, inputs.usual[0], run, exact)
        if self._metric:
            batch_sizes = inputs.fixed_batch_sizes() if plan.is_graph else {}
            batched = in_batches(run, inputs.model.run, batch_sizes)
            figures["metric"] = self._metric.judge(batched, is_needed=tolerance is None)
        return figures

    def _describe_samples(self) -> dict[str, Any]:
        """What the manifest says about the inputs that were compared."""
        inputs, origin = self._inputs, self._inputs.origin.model.inputs
        described: dict[str, Any] = {
            "dims": [case.dims for case in inputs.sizes],
            "real": self.cases.has_samples or (bool(origin.data) and not self._plan.is_lossy),
        }
        if origin.batches and origin.batches.is_synthetic:
            described["synthetic"] = True
        return described

    def _with_hints(self, error: BudgetError) -> str:
        hints = []
        if isinstance(error, OutputsDifferError):
            case, _ = self.cases[error.difference.index]
            hints = likely_causes(self._inputs, self._plan, case, error.difference)
        if self._plan.is_lossy and (self.cases.has_samples or self._metric):
            hints.append(self._advice)
        if not any(hints):
            return str(error)
        return f"{str(error).rstrip('.')}. {' '.join(filter(None, hints))}"

    def _needs_samples(self) -> bool:
        """Whether more is run than the sizes. Without data, the samples are noise."""
        model, role = self._inputs.model, self._role
        if role.has_gate or self._counts_classes():
            return True
        is_connected = model.spec.feeds or self._inputs.feeders or role.chain.outputs
        return bool(model.inputs.data or is_connected) and not self._plan.copies_source

    def _counts_classes(self) -> bool:
        """Whether top-1 agreement is needed: for a gate, or to ask a lossy file for one."""
        check = self._role.check
        if check.top1 is not None or check.accuracy_drop is not None:
            return True
        return self._plan.is_lossy and self._role.is_main and not check.bounds_outputs

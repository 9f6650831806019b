"""Sentences on why an artifact's outputs may differ from the source model's, and what to do about it."""

from weightsmith.checks.compare import DROPPED_HINT, Difference
from weightsmith.checks.evidence import carried_state
from weightsmith.checks.inputs import TestInputs
from weightsmith.checks.plan import CheckPlan
from weightsmith.checks.sizes import free_dims
from weightsmith.models.inputs import UNMASKED_VALUES, Case
from weightsmith.models.runner import ModelRunner

# From this step of a stream on, a difference is more likely a drift than a state that is ignored.
_LATE_STEP = 4


def likely_causes(inputs: TestInputs, plan: CheckPlan, case: Case, difference: Difference) -> list[str]:
    """For a comparison that has failed at this case. Some of the sentences may be empty."""
    hints = []
    if plan.drops_tensors and (difference.problem or not plan.is_lossy):
        hints.append(DROPPED_HINT)
    if plan.is_graph and (state := carried_state(inputs.model, inputs.usual[0], inputs.usual[1])):
        hints.append(f"Also, {state}")
    if case.step:
        hints.append(
            "Each side goes on from its own state, so the file may ignore the state that it is given."
        )
    if case.step >= _LATE_STEP:
        hints.append("Or its state drifts. If the consumer's streams are short, say so with check.steps.")
    if case.received:
        hints.append("It gets the outputs of the artifact's earlier graphs, so the fault may lie in those.")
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


def probe_remedy(inputs: TestInputs, may_freeze: bool, case: Case) -> str:
    """For a graph that is right on the usual cases, and wrong on this probe."""
    is_size = case.finding == "frozen-size"
    blame = ""
    if may_freeze:
        blame = inputs.probes.blame("size" if is_size else "value")
    if not is_size:
        return f"{blame} Use tensor operations such as torch.where.".strip()
    example = inputs.sizes[0].dims
    # The batch comes first, and is the least likely cause.
    *_, dim = (dim for dim in free_dims(inputs.model, inputs.varied) if case.dims[dim] != example[dim])
    key = "multiple_of"
    if 2 * case.dims[dim] < example[dim]:
        key = "min"
    elif 2 * case.dims[dim] > 3 * example[dim]:
        key = "max"
    line = f"dims: {{{dim}: {{size: {example[dim]}, {key}: SIZE}}}}"
    return f"{blame} Make the axis static with `dynamic`, or say which sizes the file is for: {line}".strip()


def _random_mask(model: ModelRunner) -> str | None:
    """The name of an input that seems to be a mask, and for which the recipe gives no values."""
    for name, spec in model.tensors.items():
        has_values = spec.range or spec.data or spec.fill is not None
        is_mask = "mask" in name and "float" not in spec.dtype and not name.endswith(tuple(UNMASKED_VALUES))
        if is_mask and not has_values:
            return name
    return None

"""Sentences on why an artifact's outputs may differ from the source model's, and what to do about it."""

import math
from collections.abc import Sequence

from weightsmith.checks.compare import DROPPED_HINT, Difference
from weightsmith.checks.evidence import carried_state
from weightsmith.checks.inputs import TestInputs
from weightsmith.checks.plan import CheckPlan
from weightsmith.checks.size_limits import last_size_before
from weightsmith.checks.sizes import STRIDE, free_dims, is_batch, range_for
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
    if plan.rounds_scale_factors and (hint := misrounding_hint(inputs, case)):
        hints.append(f"{hint}.")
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


def misrounding_hint(inputs: TestInputs, case: Case) -> str:
    """The cause and the remedy, if a scale factor in float32 goes wrong at this case's sizes."""
    for found in inputs.misroundings:
        if found.case and found.case.dims == case.dims:
            return found.explain(inputs.model, inputs.misroundings)
    return ""


def probe_remedy(inputs: TestInputs, may_freeze: bool, case: Case, right: Sequence[Case] = ()) -> str:
    """For a graph that is right on the usual cases and on those in `right`, and wrong on this probe."""
    is_size = case.finding == "frozen-size"
    if is_size and (hint := misrounding_hint(inputs, case)):
        return hint
    blame = ""
    if may_freeze:
        blame = inputs.probes.blame("size" if is_size else "value")
    if not is_size:
        return f"{blame} Use tensor operations such as torch.where.".strip()
    model, example = inputs.model, inputs.sizes[0].dims
    changed = [dim for dim in free_dims(model, inputs.varied) if case.dims[dim] != example[dim]]
    # The batch is the least likely cause.
    changed = [dim for dim in changed if not is_batch(model, dim)] or changed
    ranges = []
    for dim in changed:
        turning_points = inputs.probes.turning_points.get(dim, []) if may_freeze else []
        keys = (
            {"size": example[dim]}
            | range_for(model, dim).limits
            | _narrower(inputs, dim, case, turning_points, right)
        )
        ranges.append(f"{dim}: {{{', '.join(f'{key}: {value}' for key, value in keys.items())}}}")
    return (
        f"{blame} Make the axis static with `dynamic`, or say which sizes the file is for: "
        f"dims: {{{', '.join(ranges)}}}"
    ).strip()


def _narrower(
    inputs: TestInputs, dim: str, case: Case, turning_points: list[float], right: Sequence[Case]
) -> dict[str, int | str]:
    """The key of a range that rules the case out, with its value as far as that is known."""
    example, size = inputs.sizes[0].dims[dim], case.dims[dim]
    between = [point for point in turning_points if min(example, size) <= point <= max(example, size)]
    is_odd = any(case.dims == odd.dims for odd in inputs.other_sizes.odd)
    if is_odd and not between:
        power_of_two = math.gcd(example, STRIDE)
        is_coarser = power_of_two > range_for(inputs.model, dim).multiple_of
        return {"multiple_of": power_of_two if is_coarser else "STEP"}
    # Without a limit in the code, the range ends at the nearest size that is known to be right.
    known = [each.dims[dim] for each in (*inputs.sizes, *right)]
    if size < example:
        least = min(each for each in known if each > size)
        return {"min": min(int(max(between)) + 1, example) if between else least}
    most = max((each for each in known if each < size), default=example)
    return {"max": max(last_size_before(min(between)), example) if between else most}


def _random_mask(model: ModelRunner) -> str | None:
    """The name of an input that seems to be a mask, and for which the recipe gives no values."""
    for name, spec in model.tensors.items():
        has_values = spec.range or spec.data or spec.fill is not None
        is_mask = "mask" in name and "float" not in spec.dtype and not name.endswith(tuple(UNMASKED_VALUES))
        if is_mask and not has_values:
            return name
    return None

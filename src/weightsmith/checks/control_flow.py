"""Finding the branches and loop counts that tracing freezes, and inputs that take them another way.

Such an input is a probe, and an export that has frozen a branch is wrong on it. Where no probe is found, the
code is forced the other way. If it then computes something else, the export has lost that.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence

import torch

from weightsmith.checks.samples import MANY_SAMPLES, Sampling, sample_cases
from weightsmith.checks.sites import Probes, describe_sites, matters, sites_of
from weightsmith.checks.size_limits import probe_size_limits
from weightsmith.checks.sizes import free_dims, has_reference, range_for
from weightsmith.findings import Finding
from weightsmith.models.analysis.control_flow import Force, Observation, Site, observe
from weightsmith.models.inputs import UNMASKED_VALUES, Case
from weightsmith.models.runner import ModelRunner

# How many further cases of noise are tried, once a model is known to branch on values.
_NOISE_CASES = 8
# How the example is changed to reach another branch, the most ordinary first.
_SCALES_AND_SHIFTS = (
    (-1, 0),
    (0.1, 0),
    (10, 0),
    (1, 3),
    (1, -3),
    (0, 0),
    (1e-3, 0),
    (100, 0),
    (0, 1),
    (1e4, 0),
)
# The numbers that are forced on the code. The near ones come first, since a number may be a size to make.
_OTHER_NUMBERS: tuple[Force, ...] = (
    lambda number: number + 1,
    lambda number: number * 0,
    lambda number: -abs(number) * 1000 - 1000,
    lambda number: abs(number) * 1000 + 1000,
)


def find_probes(model: ModelRunner, others: Sequence[Case], varied: Collection[str]) -> Probes:
    """Look for inputs that take the model's code another way. `others` are the cases at other sizes."""
    traced = observe(model, model.example(), traced=True)
    if traced.failure:
        message = (
            f"the model fails with {traced.failure} while its calls are watched, so branches that the "
            "export has frozen could not be looked for. Give the inputs data that takes every branch, "
            "and then accept this warning."
        )
        return Probes(findings=[Finding("not-observed", message)])
    probes = Probes()
    has_no_max = any(range_for(model, dim).max is None for dim in free_dims(model, varied))
    if has_no_max and not traced.is_traced:
        message = (
            "the model can't be traced, so sizes at which its code goes another way could not be looked for. "
            "Give each dynamic dimension a max, which is then tried."
        )
        probes.findings.append(Finding("not-observed", message))
    if by_value := sites_of(traced, "value"):
        _probe_values(model, by_value, others, varied, probes)
    if others:
        limits = probe_size_limits(model, varied)
        probes.cases += limits.cases
        probes.findings += limits.findings
        probes.suspects += limits.suspects
        probes.turning_points = limits.turning_points
    return probes


def _probe_values(
    model: ModelRunner, sites: list[Site], others: Sequence[Case], varied: Collection[str], probes: Probes
) -> None:
    """Add a probe for each site that matters, or else a finding."""
    untried = [site for site in sites if matters(model, model.example(), site, _OTHER_NUMBERS)]
    probes.suspects += untried
    plain = observe(model, model.example(), traced=False)
    # Some sites are seen only in a trace, which takes far longer than a call.
    needs_trace = any(site not in plain.outcomes for site in untried)
    before = observe(model, model.example(), needs_trace)
    candidates = itertools.chain(_other_values(model, varied, is_slow=needs_trace), others)
    while untried and (case := next(candidates, None)):
        now = observe(model, case, needs_trace)
        same_sizes = case.dims == model.example().dims
        tried = [site for site in untried if _goes_another_way(site, before, now, same_sizes)]
        # Only inputs that reach a new branch are compared. Other odd ones could only cause false alarms.
        if tried and has_reference(model, case):
            untried = [site for site in untried if site not in tried]
            if not any(case is other for other in others):
                probes.cases.append(dataclasses.replace(case, finding="frozen-branch"))
    if untried:
        message = (
            f"{describe_sites(untried)} turns a tensor into a Python value, and computes something else for "
            "another value. An export keeps the example's way, and no input was found that tries the other. "
            "Use tensor operations such as torch.where, or add such an input to the data."
        )
        probes.findings.append(Finding("frozen-branch", message))


def _goes_another_way(site: Site, before: Observation, now: Observation, same_sizes: bool) -> bool:
    """Another number at a site may well lead the same way, as it does in `if x.max().item() > 50`."""
    if now.outcomes.get(site, before.outcomes[site]) == before.outcomes[site]:
        return False
    if isinstance(before.outcomes[site][0], bool):
        return set(now.outcomes[site]) != set(before.outcomes[site]) or (
            same_sizes and now.steps != before.steps
        )
    return same_sizes and now.steps != before.steps


def _other_values(model: ModelRunner, varied: Collection[str], is_slow: bool) -> Iterator[Case]:
    """The most ordinary first: real samples, more noise, and then inputs that are scaled or shifted."""
    example = model.example()
    most_samples = 2 * _NOISE_CASES if is_slow else MANY_SAMPLES
    most_cases = most_samples if model.inputs.data else _NOISE_CASES
    for case in itertools.islice(sample_cases(model, varied, Sampling(most_samples)), most_cases):
        if case.rows:
            yield dataclasses.replace(case, probe=f"(on sample {case.rows[0]})")
        else:
            yield dataclasses.replace(case, probe="(on other noise)")
    for scale, shift in _SCALES_AND_SHIFTS:
        inputs = {name: _moved(model, name, tensor, scale, shift) for name, tensor in example.inputs.items()}
        change = f"scaled by {scale:g}"
        if shift:
            change += f" and shifted by {shift:g}"
        yield Case(example.dims, inputs, probe=f"(with its inputs {change})")


def _moved(model: ModelRunner, name: str, tensor: torch.Tensor, scale: float, shift: float) -> torch.Tensor:
    """The input scaled and shifted, but still within the range that the recipe gives it."""
    spec, is_float = model.tensors[name], tensor.is_floating_point()
    if not tensor.numel():
        return tensor
    if spec.fill is not None:
        # A filled input stays as it is, but for lengths, which may be shorter.
        if not is_float and 0 < scale < 1 and int(tensor.min()) > 1:
            return tensor // 2
        return tensor
    moved = tensor.double() * scale + shift
    if spec.range:
        low, high = spec.range
        if not is_float:
            # An integer range leaves out its end.
            high -= 1
        moved = moved.clamp(low, max(low, high))
    elif not is_float:
        moved = moved.clamp(float(tensor.min()), float(tensor.max()))
    if name.endswith(tuple(UNMASKED_VALUES)) and tensor.ndim:
        moved[..., :1] = tensor[..., :1]
    return moved.to(tensor.dtype)

"""Finding the branches, loop counts and sizes that tracing freezes, and inputs that take them another way.

Such an input is a probe. An export that has frozen a branch fails on it. Where no probe is found, the
artifact gets a warning.
"""

import ast
import dataclasses
import itertools
import linecache
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache

import torch

from weightsmith.checks.cases import free_dims, further_cases, has_reference, runnable_case, tracing_case
from weightsmith.checks.samples import MANY_SAMPLES, sample_cases
from weightsmith.errors import listing
from weightsmith.findings import Warn
from weightsmith.models.analysis.control_flow import Observation, Site, observe
from weightsmith.models.inputs import UNMASKED_VALUES, Case
from weightsmith.models.runner import ModelRunner
from weightsmith.tracking.hooks.origins import is_user_code

# These libraries are written for export, and test sizes in many places. We probe them, but don't warn.
_EXPORTABLE = {"transformers", "timm", "torchvision", "torchaudio", "diffusers", "ultralytics", "einops"}
# How many further cases of noise are compared, once a model is known to branch.
_NOISE_CASES = 8
# A much larger input has at most this many times the example's elements, unless it stays small anyway.
_GROWTH = 16
_BATCH_GROWTH = 4
_SMALL_INPUT = 300_000
# Attention's cost grows with the square of a length, and a few rows show what many would.
_MOST_TOKENS = 2048
_MOST_ROWS = 16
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

_Sizes = dict[str, int]


@dataclass
class Probes:
    """The probes of one graph, and what is known about the sites where its code may be frozen."""

    # The cases to compare besides the usual ones.
    cases: list[Case] = field(default_factory=list)
    # The sites that no case takes another way than the example.
    untried: list[Site] = field(default_factory=list)
    # The sites to name if an export answers wrongly.
    suspects: list[Site] = field(default_factory=list)
    # The error, if the model can't be watched, so that none of its sites is known.
    failure: str = ""

    def blame(self) -> str:
        """A sentence for an export that answers wrongly, or nothing if no site is suspect."""
        if not self.suspects:
            return ""
        lines = listing(dict.fromkeys(map(_describe_site, self.suspects)), 3)
        return f"Tracing freezes what {lines} turns into a Python value."

    def warn(self, warn: Warn) -> None:
        """Warn of what an export may have frozen without any probe showing it."""
        if self.failure:
            warn(
                "not-observed",
                f"the model fails with {self.failure} while its calls are watched, so branches that the "
                "export has frozen could not be looked for. Give the inputs data that takes every branch, "
                "and then accept this warning.",
            )
        if lines := [_describe_site(site) for site in self.untried if site.kind == "value"]:
            warn(
                "frozen-branch",
                f"{listing(lines, 3)} turns a tensor into a Python value. An export keeps what the example "
                "gave, and no input was found that gives another. Use tensor operations such as torch.where, "
                "or add such an input to the data.",
            )
        if lines := [_describe_site(site) for site in self.untried if site.kind == "size"]:
            warn(
                "frozen-size",
                f"{listing(lines, 3)} turns a dynamic size into a Python value. An export keeps what the "
                "example gave, and no size was found that gives another. List such a size in dims, or make "
                "the axis static with `dynamic`.",
            )


def find_probes(model: ModelRunner, cases: list[Case], varied: Collection[str]) -> Probes:
    """Look for inputs that take the model's code another way. `cases` are the example and the other sizes."""
    traced = observe(model, cases[0], traced=True)
    sites = _risky_sites(model, traced, cases, varied)
    if not sites:
        return Probes(failure=traced.failure)
    users_sites = [site for site in sites if not _is_exportable(site)]
    probes = Probes(further_cases(model, _NOISE_CASES, cases, varied), users_sites, users_sites or sites)

    other_sizes = []
    if any(site.kind == "size" for site in sites):
        other_sizes = list(_other_sizes(model, cases, varied))
    probes.cases += other_sizes
    for case in (*cases[1:], *other_sizes):
        _mark_tried(model, probes, traced, case)

    if any(site.kind == "value" for site in sites):
        for case in _other_values(model, cases[0], varied):
            if not any(site.kind == "value" for site in probes.untried):
                break
            # Only inputs that reach a new branch are compared. Other odd ones could only cause false alarms.
            if _mark_tried(model, probes, traced, case):
                probes.cases.append(case)
    return probes


def _risky_sites(
    model: ModelRunner, traced: Observation, cases: list[Case], varied: Collection[str]
) -> list[Site]:
    """The sites at which other inputs may get other results: those of values first, then those of sizes."""
    sites = [site for site in traced.outcomes if not _only_guards(site.file, site.line)]
    by_value = [site for site in sites if site.kind == "value"]
    if not free_dims(model, varied):
        return by_value
    by_size = [site for site in sites if site.kind == "size"]
    if all(map(_is_exportable, by_size)):
        return by_value + by_size

    # A test of a size that never changes, such as the number of channels, is no risk.
    others = [*cases[1:], tracing_case(model, cases, varied)]
    observations = [observe(model, case, traced=True) for case in others if case.dims != cases[0].dims]

    def changes(site: Site) -> bool:
        return any(other.sizes.get(site) != traced.sizes[site] for other in observations)

    return by_value + [site for site in by_size if _is_exportable(site) or changes(site)]


def _is_exportable(site: Site) -> bool:
    return site.module.partition(".")[0] in _EXPORTABLE


def _mark_tried(model: ModelRunner, probes: Probes, traced: Observation, case: Case) -> bool:
    """Take from `probes.untried` the sites that the case takes another way. Says whether there were any."""
    if not probes.untried:
        return False
    # Sizes are seen only in a trace, which takes far longer than a call.
    plain = observe(model, model.example(), traced=False)
    needs_trace = any(site not in plain.outcomes for site in probes.untried)
    before = traced.outcomes if needs_trace else plain.outcomes
    now = observe(model, case, needs_trace).outcomes
    tried = [site for site in probes.untried if site in now and now[site] != before[site]]
    if not tried or not has_reference(model, case):
        return False
    probes.untried = [site for site in probes.untried if site not in tried]
    return True


def _other_sizes(model: ModelRunner, cases: list[Case], varied: Collection[str]) -> Iterator[Case]:
    """The smallest, an uneven and a much larger size: from each list of candidates, the first that runs."""
    example = cases[0].dims
    tried = [case.dims for case in cases]
    for candidates in _size_candidates(model, cases[0], varied):
        for sizes in candidates:
            if example | sizes in tried:
                break
            case = runnable_case(model, example | sizes)
            if case and has_reference(model, case):
                tried.append(example | sizes)
                yield dataclasses.replace(case, probe="(a size that the export has not seen)")
                break


def _size_candidates(model: ModelRunner, example: Case, varied: Collection[str]) -> Iterator[list[_Sizes]]:
    # Where the recipe lists sizes, those are all that it wants.
    names = [name for name in free_dims(model, varied) if not isinstance(model.spec.dims[name], tuple)]
    leading = [name for name in names if any(spec.axes[:1] == (name,) for spec in model.tensors.values())]
    inner = [name for name in names if name not in leading]
    yield [{name: max(example.dims[name] // divisor, 1) for name in names} for divisor in (1024, 8, 4, 2)]
    yield [{name: example.dims[name] + step for name in inner or names} for step in (1, 8, 32)]
    if inner:
        yield _much_larger(example, inner, _GROWTH, _MOST_TOKENS)
    if leading:
        yield _much_larger(example, leading, _BATCH_GROWTH, _MOST_ROWS)


def _much_larger(example: Case, names: list[str], growth: int, largest: int) -> list[_Sizes]:
    """Larger sizes for these dimensions, the largest first, within the limits on elements and on one size."""
    elements = sum(tensor.numel() for tensor in example.inputs.values())
    most_growth = max(growth, _SMALL_INPUT / max(elements, 1))
    candidates = []
    for factor in (64, 16, 8, 4):
        sizes = {name: max(example.dims[name], 1) * factor for name in names}
        is_affordable = all(sizes[name] <= max(largest, 4 * example.dims[name]) for name in names)
        if factor ** len(names) <= most_growth and is_affordable:
            candidates.append(sizes)
    return candidates


def _other_values(model: ModelRunner, example: Case, varied: Collection[str]) -> Iterator[Case]:
    """The most ordinary first: real samples, more noise, and then inputs that are scaled or shifted."""
    # Where only a trace shows the sites, each try is slow.
    is_cheap = bool(observe(model, example, traced=False).outcomes)
    most_samples = MANY_SAMPLES if is_cheap else 2 * _NOISE_CASES
    most_cases = most_samples if model.inputs.data else _NOISE_CASES
    for case in itertools.islice(sample_cases(model, most_samples, varied), most_cases):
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


@cache
def _only_guards(file: str, line: int) -> bool:
    """Whether the line asserts, prints, or tests something only to raise or warn."""
    around = [node for node in _statements(file) if node.lineno <= line <= (node.end_lineno or node.lineno)]
    if not around:
        return False
    return _is_guard(max(around, key=lambda node: (node.lineno, -node.col_offset)))


@cache
def _statements(file: str) -> list[ast.stmt]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def _is_guard(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return isinstance(node.body[-1], ast.Raise) or all(map(_is_guard, [*node.body, *node.orelse]))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        called = ast.unparse(node.value.func).lower()
        return any(word in called for word in ("print", "warn", "logg", "log.", "assert", "_check"))
    return isinstance(node, ast.Assert | ast.Raise | ast.Pass)


def _describe_site(site: Site) -> str:
    """The line, by its module's path and not its file's: a manifest holds no path of this machine."""
    depth = site.module.count(".") + 1
    if site.file.endswith("__init__.py"):
        depth += 1
    place = f"{'/'.join(site.file.split(os.sep)[-depth:])}:{site.line}"
    code = linecache.getline(site.file, site.line).strip()[:80]
    if code and is_user_code(site.file):
        return f"{place} (`{code}`)"
    return place

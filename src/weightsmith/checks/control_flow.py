"""Finds the branches, loop counts and sizes that tracing freezes, and inputs that take them the other way."""

import ast
import dataclasses
import itertools
import linecache
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import torch

from weightsmith.checks.samples import MANY_SAMPLES, sample_cases
from weightsmith.checks.sizes import draws, free_dims, runnable_case, tracing_case
from weightsmith.checks.warnings import Warn
from weightsmith.errors import listing
from weightsmith.models.code_watch import is_user_code
from weightsmith.models.inputs import FIRST_TOKEN, Case
from weightsmith.models.observing import Observation, Site, observe
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import UserCodeError

# These libraries are written for export, and test sizes in many places. We probe them, but don't warn.
_EXPORTABLE = {"transformers", "timm", "torchvision", "torchaudio", "diffusers", "ultralytics", "einops"}
_DRAWS = 8
# A much larger input has at most this many times the example's elements, unless it stays small anyway.
_GROWTH = 16
_SMALL_INPUT = 300_000
_MOST_TOKENS = 2048


@dataclass
class Probes:
    """Cases to compare besides the usual ones, and the sites that none of them takes the other way."""

    cases: list[Case] = field(default_factory=list)
    untried: list[Site] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)

    def blame(self) -> str:
        """A sentence for an export that answers wrongly."""
        lines = listing(dict.fromkeys(map(_place, self.sites)), 3)
        return lines and f"Tracing freezes what {lines} turns into a Python value."

    def warn(self, warn: Warn) -> None:
        if lines := [_place(site) for site in self.untried if site.kind == "value"]:
            warn(
                "frozen-branch",
                f"{listing(lines, 3)} turns a tensor into a Python value. An export keeps what the example "
                "gave, and no input was found that gives another. Use tensor operations such as torch.where, "
                "or add such an input to the data.",
            )
        if lines := [_place(site) for site in self.untried if site.kind == "size"]:
            warn(
                "frozen-size",
                f"{listing(lines, 3)} turns a dynamic size into a Python value. An export keeps what the "
                "example gave, and no size was found that gives another. List such a size in dims, or make "
                "the axis static with `dynamic`.",
            )


def find_probes(model: ModelRunner, cases: list[Case], varied: Collection[str]) -> Probes:
    """`cases` are the example and the other sizes."""
    first = observe(model, cases[0], traced=True)
    sites = [site for site in first.outcomes if not _only_guards(site.file, site.line)]
    by_value = [site for site in sites if site.kind == "value"]
    by_size = [site for site in sites if site.kind == "size"] if free_dims(model, varied) else []
    own = [site for site in (*by_value, *by_size) if site.module.partition(".")[0] not in _EXPORTABLE]
    if any(site.kind == "size" for site in own):
        # A test of a size that never changes, such as the number of channels, is no risk.
        others = [*cases[1:], tracing_case(model, cases, varied)]
        seen = [observe(model, case, traced=True) for case in others if case.dims != cases[0].dims]
        still = [s for s in own if s.kind == "size" and all(o.sizes.get(s) == first.sizes[s] for o in seen)]
        by_size, own = [s for s in by_size if s not in still], [s for s in own if s not in still]
    if not (by_value or by_size):
        return Probes()
    probes = Probes(draws(model, _DRAWS, cases, varied), own, own or [*by_value, *by_size])
    sized = list(_other_sizes(model, cases, varied)) if by_size else []
    probes.cases += sized
    for case in (*cases[1:], *sized):
        _tries_any(model, probes, first, case)
    for case in _other_values(model, cases[0], varied) if by_value else ():
        if not any(site.kind == "value" for site in probes.untried):
            break
        # Only inputs that reach a new branch are compared. Any other odd input could only cause a false
        # alarm.
        if _tries_any(model, probes, first, case):
            probes.cases.append(case)
    return probes


def _tries_any(model: ModelRunner, probes: Probes, first: Observation, case: Case) -> bool:
    """Whether the case takes an untried site another way. That site then counts as tried."""
    if not probes.untried:
        return False
    with suppress(UserCodeError):
        # Sizes are seen only in a trace, which takes far longer than a call.
        plain = observe(model, model.example(), traced=False)
        traced = any(site not in plain.outcomes for site in probes.untried)
        before, seen = first if traced else plain, observe(model, case, traced)
        tried = [s for s in probes.untried if seen.outcomes.get(s, before.outcomes[s]) != before.outcomes[s]]
        if tried and not any(output.isnan().any() for output in model.reference(case).values()):
            probes.untried = [site for site in probes.untried if site not in tried]
            return True
    return False


def _other_sizes(model: ModelRunner, cases: list[Case], varied: Collection[str]) -> Iterator[Case]:
    """The smallest, an uneven and a much larger size. Sizes that the recipe lists are all that it wants."""
    example, names = cases[0].dims, free_dims(model, varied)
    names = [name for name in names if not isinstance(model.spec.dims[name], tuple)]
    leading = [name for name in names if any(spec.axes[:1] == (name,) for spec in model.tensors.values())]
    inner = [name for name in names if name not in leading]
    ladders = [[{name: max(example[name] // divisor, 1) for name in names} for divisor in (1024, 8, 4, 2)]]
    ladders.append([{name: example[name] + step for name in inner or names} for step in (1, 8, 32)])
    elements = sum(tensor.numel() for tensor in cases[0].inputs.values())
    for group in filter(None, (inner, leading)):
        most = max(_GROWTH if group is inner else 4, _SMALL_INPUT / max(elements, 1))
        factors = [n for n in (64, 16, 8, 4) if n ** len(group) <= most]
        ladder = [{name: max(example[name], 1) * n for name in group} for n in factors]
        # Attention's cost grows with the square of a length, and a few rows show what many would.
        largest = _MOST_TOKENS if group is inner else 16
        ladders.append(
            [dims for dims in ladder if all(dims[n] <= max(largest, 4 * example[n]) for n in dims)]
        )
    tried = [case.dims for case in cases]
    for ladder in ladders:
        for sizes in ladder:
            if example | sizes in tried:
                break
            case = runnable_case(model, example | sizes)
            if case and not any(output.isnan().any() for output in model.reference(case).values()):
                tried.append(example | sizes)
                yield dataclasses.replace(case, probe="(a size that the export has not seen)")
                break


def _other_values(model: ModelRunner, example: Case, varied: Collection[str]) -> Iterator[Case]:
    """The most ordinary first: real samples, more noise, and then inputs that are scaled or shifted."""
    plain = observe(model, example, traced=False).outcomes
    most = MANY_SAMPLES if plain else 2 * _DRAWS
    for case in itertools.islice(sample_cases(model, most, varied), most if model.data else _DRAWS):
        yield dataclasses.replace(
            case, probe=f"(on sample {case.rows[0]})" if case.rows else "(on other noise)"
        )
    for scale, shift in (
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
    ):
        inputs = {name: _moved(model, name, tensor, scale, shift) for name, tensor in example.inputs.items()}
        words = f"scaled by {scale:g}" + (f" and shifted by {shift:g}" if shift else "")
        yield Case(example.dims, inputs, probe=f"(with its inputs {words})")


def _moved(model: ModelRunner, name: str, tensor: torch.Tensor, scale: float, shift: float) -> torch.Tensor:
    """The input changed, but still within the range that the recipe gives it."""
    spec, is_float = model.tensors[name], tensor.is_floating_point()
    if spec.fill is not None or not tensor.numel():
        is_lengths = not is_float and tensor.numel() and 0 < scale < 1 and int(tensor.min()) > 1
        return tensor // 2 if is_lengths else tensor
    moved = tensor.double() * scale + shift
    if spec.range:
        moved = moved.clamp(spec.range[0], max(spec.range[0], spec.range[1] - (not is_float)))
    elif not is_float:
        moved = moved.clamp(float(tensor.min()), float(tensor.max()))
    if name.endswith(tuple(FIRST_TOKEN)) and tensor.ndim:
        moved[..., :1] = tensor[..., :1]
    return moved.to(tensor.dtype)


@cache
def _only_guards(file: str, line: int) -> bool:
    """Whether the line asserts, prints, or tests something only to raise or warn."""
    found = [node for node in _statements(file) if node.lineno <= line <= (node.end_lineno or node.lineno)]
    return bool(found) and _is_guard(max(found, key=lambda node: (node.lineno, -node.col_offset)))


@cache
def _statements(file: str) -> list[ast.stmt]:
    try:
        return [n for n in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(n, ast.stmt)]
    except (SyntaxError, ValueError):
        return []


def _is_guard(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return isinstance(node.body[-1], ast.Raise) or all(map(_is_guard, [*node.body, *node.orelse]))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        called = ast.unparse(node.value.func).lower()
        return any(word in called for word in ("print", "warn", "logg", "log.", "assert", "_check"))
    return isinstance(node, ast.Assert | ast.Raise | ast.Pass)


def _place(site: Site) -> str:
    """The line by its module's path: a manifest holds no path of this machine."""
    parts = site.file.split(os.sep)[-(site.module.count(".") + 1 + site.file.endswith("__init__.py")) :]
    code = linecache.getline(site.file, site.line).strip()[:80] if is_user_code(site.file) else ""
    return f"{'/'.join(parts)}:{site.line}" + (f" (`{code}`)" if code else "")

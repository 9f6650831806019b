"""The sizes that a graph is tried at: those that `dims` lists, and others that a dynamic axis promises.

A size that the recipe doesn't list is tried only if it fits in the job's memory. Which sizes those are is
worked out from the model alone, because they take part in choosing an export.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.findings import Finding
from weightsmith.models.analysis.cost import cost_of
from weightsmith.models.graph import check_shapes
from weightsmith.models.inputs import Case
from weightsmith.models.ports import fits
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import UserCodeError, user_code
from weightsmith.schema.dims import SizeError, SizeRange, is_expression, range_of, with_expressions

# The dimensions that an artifact claims to take at any size. None leaves sizes to the model.
Varied = Collection[str] | None
Sizes = Mapping[str, int]

# The bytes of the largest tensor, besides a share of the weights. A runtime holds a few such at a time.
_LARGEST_TENSOR = 128_000_000
# In multiply-adds: for a size at which something is known to happen, and for one that is merely long.
_MUCH_WORK = 10**12
_LITTLE_WORK = 10**9
# A merely long size goes past 2,048, where float16 can't count any more. A long batch is far shorter.
_LONG = 8192
_LONG_BATCH = 64
# One more or less than a multiple of this stays odd through five halvings.
STRIDE = 32


class TooLargeError(Exception):
    """A size would take more memory or work than a check may."""


def free_dims(model: ModelRunner, varied: Varied) -> list[str]:
    """The dimensions whose size can be chosen. The others are fixed, or follow by an expression."""
    names = (name for name in model.spec.named_dims if varied is None or name in varied)
    return [name for name in names if not isinstance(model.spec.dims[name], str)]


def range_for(model: ModelRunner, dim: str) -> SizeRange:
    """The sizes that the recipe allows a free dimension."""
    return range_of(model.spec.dims[dim])


def size_cases(model: ModelRunner, varied: Varied = None) -> list[Case]:
    """The example, then the other sizes that `dims` gives or implies.

    Without `varied`, a dimension that the model can't run at another size is left alone.
    """
    sizes = {name: range_for(model, name).size for name in free_dims(model, varied)}
    listed = {name: each for name, each in sizes.items() if isinstance(each, tuple)}
    implied = [name for name in sizes if name not in listed]

    example = model.example()
    model.record(example)
    cases = [example]
    for index in range(1, max(map(len, listed.values()), default=0)):
        # A shorter list stays at its last size.
        dims = {name: each[min(index, len(each) - 1)] for name, each in listed.items()}
        cases.append(model.inputs.case(example.dims | dims, index))
    if implied:
        cases += _implied_cases(model, implied, required=varied is not None)
    # A runtime holds an output to a name in its shape, and knows nothing of arithmetic.
    if any(
        is_expression(axis) for name in model.spec.outputs for axis in model.spec.output(name).shape or ()
    ):
        for case in cases:
            check_shapes(model, case, model.reference(case))
    return cases


def tracing_case(model: ModelRunner, cases: Sequence[Case], varied: Varied) -> Case:
    """The case to export with. Exporters fix a size of 0 or 1, so it has as few of those as can be."""
    names = free_dims(model, varied)
    dynamic = [name for name in model.spec.named_dims if varied is None or name in varied]
    best = min(
        cases, key=lambda case: [sum(case.dims[name] < 2 for name in each) for each in (names, dynamic)]
    )
    enlarged = {name: range_for(model, name).nearest(2) for name in names if best.dims[name] < 2}
    if not enlarged:
        return best
    return runnable_case(model, best.dims | enlarged) or best


def runnable_case(model: ModelRunner, dims: Sizes, draw: int = 1) -> Case | None:
    """A case of these sizes, or None if the source model can't run it."""
    try:
        case = model.inputs.case(dims, draw)
        model.record(case)
    except (UserCodeError, SizeError):
        return None
    return case


def has_reference(model: ModelRunner, case: Case) -> bool:
    """Whether the source model runs the case, and gives no NaN."""
    try:
        outputs = model.reference(case)
    except UserCodeError:
        return False
    return not any(output.isnan().any() for output in outputs.values())


def size_probe(model: ModelRunner, changed: Sizes, most_work: int = _MUCH_WORK) -> Case | None:
    """The example with these sizes, or None if the source model has no answer there. Raises TooLargeError."""
    dims = model.example().dims | dict(changed)
    try:
        _require_room(model, dims, most_work)
        # A kind makes its inputs with its library, which may refuse a size too.
        with user_code("making the inputs"):
            case = model.inputs.case(dims, 1, is_filled=True)
    except WeightsmithError:
        return None
    if not (has_reference(model, case) and _has_declared_shapes(model, case)):
        return None
    return dataclasses.replace(case, probe="(a size that the export has not seen)", finding="frozen-size")


@dataclass
class OtherSizes:
    """The sizes that are tried besides the listed ones."""

    # These are next to the example's.
    odd: list[Case] = field(default_factory=list)
    smallest: list[Case] = field(default_factory=list)
    long: list[Case] = field(default_factory=list)
    # For each dimension whose `max` is too large to try, the largest size that is tried in its place.
    short_of_max: dict[str, int] = field(default_factory=dict)

    @property
    def all(self) -> list[Case]:
        return [*self.odd, *self.smallest, *self.long]


def other_sizes(model: ModelRunner, varied: Varied, only_long: bool = False) -> OtherSizes:
    """Odd, unequal, the smallest and long sizes, and the ends of each range that the recipe gives."""
    names = free_dims(model, varied)
    found = OtherSizes()
    if not only_long:
        found.odd += _odd_cases(model, names)
        found.smallest += (case for name in names for case in _smallest_cases(model, name))
    for name in names:
        case = _longest_case(model, name)
        allowed = range_for(model, name)
        size = max(allowed.sizes)
        if case:
            found.long.append(case)
            size = max(size, case.dims[name])
        if allowed.max is not None and size < allowed.nearest(allowed.max):
            found.short_of_max[name] = size
    ranges = {name: range_for(model, name) for name in names}
    corner = {name: each.nearest(each.max) for name, each in ranges.items() if each.max is not None}
    if len(corner) > 1:
        found.long += filter(None, [_probe_if_small(model, corner)])
    return found


def describe_sizes(
    model: ModelRunner, varied: Varied, cases: Sequence[Case], refused: Collection[int]
) -> tuple[dict[str, Any], list[Finding]]:
    """For each dynamic dimension, its range and the sizes that were tried. Also a note if that is narrowed.

    `refused` are the places of the cases that the file doesn't take.
    """
    taken = [case for index, case in enumerate(cases) if index not in refused]
    described: dict[str, Any] = {}
    for dim in free_dims(model, varied):
        sizes = [case.dims[dim] for case in taken]
        described[dim] = {"tried": [min(sizes), max(sizes)]} | range_for(model, dim).limits
    notes = []
    for case in (cases[index] for index in refused):
        dim = case.tiny_dim
        least = described[dim]["min"] = described[dim]["tried"][0]
        message = (
            f"the file refuses {dim}={case.dims[dim]}, which the model takes. It is right from {least} on."
        )
        notes.append(Finding("narrower-range", message))
    return described, notes


def _has_declared_shapes(model: ModelRunner, case: Case) -> bool:
    """A size at which an output hasn't the shape that the recipe gives it is none that the recipe is for."""
    shapes = {name: model.spec.output(name).shape for name in model.spec.outputs}
    declared = {name: shape for name, shape in shapes.items() if shape is not None}
    outputs = model.reference(case) if declared else {}
    return all(
        fits(shape, outputs[name].shape, with_expressions(shape, case.dims))
        for name, shape in declared.items()
    )


def _implied_cases(model: ModelRunner, names: list[str], required: bool) -> list[Case]:
    """A second size for each dimension: double, or else half, since both keep strides dividing it."""
    example = model.example().dims
    ranges = {name: range_for(model, name) for name in names}
    doubled = {name: ranges[name].nearest(example[name] * 2 or 2) for name in names}
    halved = {name: ranges[name].nearest(example[name] // 2 or 2) for name in names}
    # A size at one end of its range goes the other way.
    larger = {name: halved[name] if doubled[name] == example[name] else doubled[name] for name in names}
    smaller = {name: doubled[name] if halved[name] == example[name] else halved[name] for name in names}
    for sizes in (larger, smaller):
        try:
            if sizes is larger:
                _require_room(model, example | sizes, _MUCH_WORK)
            case = model.inputs.case(example | sizes, 1)
            model.record(case)
        except (UserCodeError, SizeError, TooLargeError) as error:
            failure = error
        else:
            return [case]
    if len(names) > 1:
        return [case for name in names for case in _implied_cases(model, [name], required)]
    if required:
        name = names[0]
        raise WeightsmithError(
            f"the source model can't run{Case(example | smaller, {}).label}, so a dynamic '{name}' "
            f"can't be checked. List sizes that it accepts "
            f"(dims: {{{name}: [{example[name]}, ...]}}), "
            f"or make it static.\n{failure}"
        )
    return []


def _odd_cases(model: ModelRunner, names: list[str]) -> Iterator[Case]:
    """Two cases with odd sizes. Neighbouring axes go opposite ways, so each is once the longer one.

    A model that refuses an odd size gets an odd multiple of the least power of two that it takes.
    """
    for first_sign in (1, -1):
        signs = {name: first_sign * (-1) ** index for index, name in enumerate(names)}
        together = {name: _odd_size(model, name, 1, signs[name]) for name in names}
        if case := _probe_if_small(model, together):
            yield case
            continue
        for name in names:
            candidates = ({name: _odd_size(model, name, 2**power, signs[name])} for power in range(7))
            if case := next(filter(None, (_probe_if_small(model, sizes) for sizes in candidates)), None):
                yield case


def _odd_size(model: ModelRunner, name: str, power_of_two: int, sign: int) -> int:
    """An odd multiple of the dimension's step, just above or below the example's size."""
    allowed, size = range_for(model, name), model.example().dims[name]
    step = allowed.multiple_of * power_of_two
    stride = step * (STRIDE if size >= step * STRIDE else 2)
    return allowed.nearest(max(round(size / stride), 1) * stride + sign * step)


def _probe_if_small(model: ModelRunner, sizes: Sizes) -> Case | None:
    with suppress(TooLargeError):
        return size_probe(model, sizes)
    return None


def _smallest_cases(model: ModelRunner, name: str) -> list[Case]:
    """The example with this dimension at its `min`, or else at the least power of two that runs.

    Exporters assume sizes of 2 or more, also deep in a model. So a file may refuse the very smallest size of
    an axis that is no batch, if it takes four times that.
    """
    allowed, example = range_for(model, name), model.example().dims[name]
    size = allowed.nearest(0)
    if allowed.min is not None:
        return [_required_case(model, name, size, "min")]
    while size < example:
        if case := size_probe(model, {name: size}):
            if is_batch(model, name):
                return [case]
            larger = size_probe(model, {name: 4 * size}) if 4 * size < example else None
            return [dataclasses.replace(case, tiny_dim=name), *filter(None, [larger])]
        size = size * 2 or 1
    return []


def is_batch(model: ModelRunner, name: str) -> bool:
    """Whether the dimension is the first axis of an input."""
    return any(spec.axes[:1] == (name,) for spec in model.tensors.values())


def _longest_case(model: ModelRunner, name: str) -> Case | None:
    """The example with this dimension at its `max`, or else as long as can be afforded."""
    allowed, example = range_for(model, name), max(model.example().dims[name], 1)
    if allowed.max is None:
        limit = _LONG_BATCH if is_batch(model, name) else max(_LONG, 4 * example)
        most_work = _LITTLE_WORK
    else:
        with suppress(TooLargeError):
            return _required_case(model, name, allowed.nearest(allowed.max), "max")
        limit, most_work = allowed.max, _MUCH_WORK
    # Multiples of the example's size keep strides dividing it.
    factor = limit // example
    while factor >= 4:
        with suppress(TooLargeError):
            if case := size_probe(model, {name: allowed.nearest(factor * example)}, most_work):
                return case
        factor //= 2
    return None


def _required_case(model: ModelRunner, name: str, size: int, key: str) -> Case:
    case = size_probe(model, {name: size})
    if case is None:
        raise WeightsmithError(
            f"dims.{name}.{key}: at {name}={size} the source model fails, or gives NaN or other shapes. "
            "Narrow the range to the sizes that it takes."
        )
    return case


def _require_room(model: ModelRunner, dims: Sizes, most_work: int) -> None:
    """Raise TooLargeError unless a call at these sizes is sure to fit.

    A tensor may grow with the square of the inputs, as attention's scores do. Where that would be too much,
    the model is first run at a size in between, which shows how its tensors really grow.
    """
    known = model.example()
    names = free_dims(model, None)
    if all(dims[name] <= known.dims[name] for name in names):
        return
    parameters = model.remembered(
        "size", lambda source: sum(each.numel() for each in source.module.parameters())
    )
    limit = max(_LARGEST_TENSOR + parameters, 2 * cost_of(model, known).largest)
    while True:
        cost = cost_of(model, known)
        ratios = {name: max(dims[name] / max(known.dims[name], 1), 1) for name in names}
        growth = math.prod(ratios.values())
        safe_growth = math.sqrt(limit / cost.largest)
        if cost.work * growth > most_work or cost.largest * growth > limit:
            raise TooLargeError
        if growth <= safe_growth:
            return
        name = max(names, key=ratios.__getitem__)
        factor = 2 ** int(math.log2(min(safe_growth, ratios[name])))
        if factor < 2:
            raise TooLargeError
        with user_code("making the inputs"):
            known = model.inputs.case(known.dims | {name: max(known.dims[name], 1) * factor}, 1)

"""The sizes at which a graph is run."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import UserCodeError
from weightsmith.schema.dims import SizeError

# The dimensions that an artifact claims to take at any size. None leaves sizes to the model.
Varied = Collection[str] | None


def free_dims(model: ModelRunner, varied: Varied) -> list[str]:
    """Those whose size can be chosen: the others are fixed, or follow by an expression."""
    names = (name for name in model.spec.named_dims if varied is None or name in varied)
    return [name for name in names if not isinstance(model.spec.dims[name], str)]


def size_cases(model: ModelRunner, varied: Varied = None) -> list[Case]:
    """The example, then the other sizes that `dims` gives or implies.

    Without `varied`, a dimension that the model can't run at another size is left alone.
    """
    names = free_dims(model, varied)
    listed = {name: sizes for name in names if isinstance(sizes := model.spec.dims[name], tuple)}
    example = model.example()
    model.record(example)
    cases = [example]
    for index in range(1, max(map(len, listed.values()), default=0)):
        sizes_here = {name: sizes[min(index, len(sizes) - 1)] for name, sizes in listed.items()}
        cases.append(model.case(example.dims | sizes_here, index))
    if implied := [name for name in names if name not in listed]:
        cases += _implied_cases(model, example, implied, required=varied is not None)
    return cases


def draws(model: ModelRunner, count: int, cases: Sequence[Case], varied: Varied = None) -> list[Case]:
    """Further inputs. Up to half change one dimension alone, where `cases` change several at once:
    a frozen ratio of height to width survives doubling both. The others have the example size."""
    example, names = cases[0].dims, free_dims(model, varied)
    seen = [case.dims for case in cases]
    drawn: list[Case] = []
    for dims in (example | {name: case.dims[name]} for case in cases for name in names):
        if dims not in seen and len(drawn) < count // 2:
            seen.append(dims)
            drawn += filter(None, [runnable_case(model, dims, len(drawn) + 1)])
    return drawn + [model.case(example, draw) for draw in range(len(drawn) + 1, count + 1)]


def shorter_lengths(model: ModelRunner, example: Case) -> list[Case]:
    """An integer input that a dimension fills holds lengths, and in a real batch most are shorter."""
    shorter = {}
    for name, tensor in example.inputs.items():
        is_lengths = isinstance(model.tensors[name].fill, str) and not tensor.is_floating_point()
        if is_lengths and tensor.numel() and (full := int(tensor.max())) > 1:
            # The longest first, as packed sequences want them.
            lengths = torch.linspace(full - 1, full // 2, tensor.numel())
            shorter[name] = lengths.reshape(tensor.shape).to(tensor.dtype)
    case = Case(example.dims, example.inputs | shorter, probe=f"(with shorter '{listing(shorter)}')")
    with suppress(UserCodeError):
        if shorter and not any(output.isnan().any() for output in model.reference(case).values()):
            return [case]
    return []


def tracing_case(model: ModelRunner, cases: Sequence[Case], varied: Varied) -> Case:
    """Exporters take a size of 0 or 1 for a fixed one, so this has as few of those as the model allows."""
    names = free_dims(model, varied)
    best = min(cases, key=lambda case: sum(case.dims[name] < 2 for name in names))
    small = {name: 2 for name in names if best.dims[name] < 2}
    return (runnable_case(model, best.dims | small) if small else None) or best


def runnable_case(model: ModelRunner, dims: Mapping[str, int], draw: int = 1) -> Case | None:
    """None where the source model can't run at these sizes."""
    try:
        model.record(case := model.case(dims, draw))
    except (UserCodeError, SizeError):
        return None
    return case


def _implied_cases(model: ModelRunner, example: Case, names: list[str], required: bool) -> list[Case]:
    """A second size for each dimension: double, or else half, since both keep strides dividing it."""
    for sizes in (
        {name: example.dims[name] * 2 or 2 for name in names},
        {name: example.dims[name] // 2 or 2 for name in names},
    ):
        try:
            model.record(case := model.case(example.dims | sizes, 1))
        except (UserCodeError, SizeError) as error:
            failure = error
        else:
            return [case]
    if len(names) > 1:
        return [case for name in names for case in _implied_cases(model, example, [name], required)]
    if required:
        name = names[0]
        raise WeightsmithError(
            f"the source model can't run{Case(example.dims | sizes, {}).label}, so a dynamic '{name}' "
            f"can't be checked. List sizes that it accepts "
            f"(dims: {{{name}: [{example.dims[name]}, ...]}}), "
            f"or make it static.\n{failure}"
        )
    return []

"""The cases of a check: inputs at the sizes that a graph must take, and the outputs expected for them."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch

from weightsmith.checks.compare import check_comparable
from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.ports import fits
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import UserCodeError
from weightsmith.models.tensor_store import TensorStore
from weightsmith.schema.dims import SizeError, derive, range_of

# The dimensions that an artifact claims to take at any size. None leaves sizes to the model.
Varied = Collection[str] | None

# A model whose outputs feed its inputs is run for this many steps from a case.
STEPS = 4
# Only this many cases are continued. More would repeat what these show about the state.
_MOST_CONTINUED = 16
# A speech decoder's state takes tens of megabytes. Past this many bytes, no further case is continued.
# Real samples and the other cases each have this much.
_MOST_STATE = 30_000_000


class Cases:
    """Cases with their expected outputs, kept on disk.

    They are recorded before the artifact is loaded, so that one model is in memory at a time.
    """

    def __init__(self, model: ModelRunner, varied: Varied = None, cases: Iterable[Case] = ()) -> None:
        """The expected outputs are those of `model`. The source model's are kept for all artifacts."""
        self.model = model
        # Whether any case holds real samples as they are.
        self.has_samples = False
        self._varied = varied
        self._inputs = TensorStore()
        self._expected = model.session.reference_outputs if model.is_source else TensorStore()
        # Each case without its inputs, and the key of its tensors.
        self._cases: list[tuple[Case, str]] = []
        self._continued = 0
        # By whether the case holds real samples.
        self._state_bytes = {True: 0, False: 0}
        self.add(cases)

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, index: int) -> tuple[Case, Tensors]:
        case, key = self._cases[index]
        return dataclasses.replace(case, inputs=self._inputs[key]), self._expected[key]

    def __iter__(self) -> Iterator[tuple[Case, Tensors]]:
        return (self[index] for index in range(len(self)))

    def add(self, cases: Iterable[Case]) -> None:
        """Run the model on these cases. Where outputs feed inputs, the following steps are added too."""
        feeds = self.model.spec.feeds
        for case in cases:
            outputs = self._record(case)
            if case.probe:
                continue
            is_real = bool(case.rows)
            self.has_samples |= is_real
            if feeds and self._continued < _MOST_CONTINUED and self._state_bytes[is_real] < _MOST_STATE:
                self._continued += 1
                self._state_bytes[is_real] += sum(outputs[name].nbytes for name in feeds)
                self._add_steps(case, outputs)

    def _record(self, case: Case) -> Tensors:
        if self.model.is_source:
            key = self.model.record(case)
        else:
            key = self.model.key(case)
            self._expected[key] = self.model.run(case.inputs)
        outputs = self._expected[key]
        check_comparable(case, outputs, self.model.is_source)
        if key not in self._inputs:
            self._inputs[key] = case.inputs
        self._cases.append((dataclasses.replace(case, inputs={}), key))
        return outputs

    def _add_steps(self, case: Case, outputs: Tensors) -> None:
        for _ in range(1, STEPS):
            following = self._next_step(case, outputs)
            if following is None:
                return
            try:
                outputs = self._record(following)
            except UserCodeError as error:
                raise UserCodeError(
                    f"the source model can't go on from its own state{following.label}. "
                    f"If an input grows with the state, "
                    f"say so in dims, as in `total: past + sequence`.\n{error}"
                ) from error
            case = following

    def _next_step(self, case: Case, outputs: Tensors) -> Case | None:
        """The case that follows, or None if the state has grown past what a file of fixed sizes takes."""
        model = self.model
        state = _fed_state(model, outputs)
        inputs = state | _next_inputs_of_kind(model, case, outputs)
        dims = dict(case.dims)
        for name, tensor in inputs.items():
            axes = zip(model.tensors[name].axes, tensor.shape, strict=True)
            dims |= {axis: size for axis, size in axes if isinstance(axis, str)}
        dims = derive(model.spec.dims, dims)
        if self._varied is not None:
            fixed = [dim for dim in case.dims if dim not in self._varied]
            if any(dims[dim] != case.dims[dim] for dim in fixed):
                return None

        if len(inputs) == len(model.tensors):
            following = dataclasses.replace(case, dims=dims)
        else:
            next_rows = [row + len(case.rows) for row in case.rows]
            following = model.inputs.case(dims, len(self) + 1, next_rows)
        return dataclasses.replace(following, inputs=following.inputs | inputs, step=case.step + 1)


def free_dims(model: ModelRunner, varied: Varied) -> list[str]:
    """The dimensions whose size can be chosen. The others are fixed, or follow by an expression."""
    names = (name for name in model.spec.named_dims if varied is None or name in varied)
    return [name for name in names if not isinstance(model.spec.dims[name], str)]


def size_cases(model: ModelRunner, varied: Varied = None) -> list[Case]:
    """The example, then the other sizes that `dims` gives or implies.

    Without `varied`, a dimension that the model can't run at another size is left alone.
    """
    listed: dict[str, tuple[int, ...]] = {}
    implied = []
    for name in free_dims(model, varied):
        sizes = range_of(model.spec.dims[name]).sizes
        if len(sizes) > 1:
            listed[name] = sizes
        else:
            implied.append(name)

    example = model.example()
    model.record(example)
    cases = [example]
    for index in range(1, max(map(len, listed.values()), default=0)):
        # A shorter list stays at its last size.
        dims = {name: sizes[min(index, len(sizes) - 1)] for name, sizes in listed.items()}
        cases.append(model.inputs.case(example.dims | dims, index))
    if implied:
        cases += _implied_cases(model, example, implied, required=varied is not None)
    return cases


def further_cases(model: ModelRunner, count: int, cases: Sequence[Case], varied: Varied = None) -> list[Case]:
    """`count` more cases. Up to half change one dimension alone, and the others have the example size.

    `cases` change several dimensions at once, and a frozen ratio of height to width survives doubling both.
    """
    example = cases[0].dims
    seen = [case.dims for case in cases]
    further: list[Case] = []
    for case in cases:
        for name in free_dims(model, varied):
            dims = example | {name: case.dims[name]}
            if dims in seen or len(further) >= count // 2:
                continue
            seen.append(dims)
            if runnable := runnable_case(model, dims, len(further) + 1):
                further.append(runnable)
    return further + [model.inputs.case(example, draw) for draw in range(len(further) + 1, count + 1)]


def shorter_lengths(model: ModelRunner, example: Case) -> list[Case]:
    """A case with shorter lengths, as a real batch has them, if the model has an input for lengths.

    That is an integer input that the recipe fills with a dimension's size.
    """
    shorter = {}
    for name, tensor in example.inputs.items():
        is_lengths = isinstance(model.tensors[name].fill, str) and not tensor.is_floating_point()
        if is_lengths and tensor.numel() and tensor.max() > 1:
            full = int(tensor.max())
            # The longest first, as packed sequences want them.
            lengths = torch.linspace(full - 1, full // 2, tensor.numel())
            shorter[name] = lengths.reshape(tensor.shape).to(tensor.dtype)
    if not shorter:
        return []
    case = Case(example.dims, example.inputs | shorter, probe=f"(with shorter '{listing(shorter)}')")
    if not has_reference(model, case):
        return []
    return [case]


def tracing_case(model: ModelRunner, cases: Sequence[Case], varied: Varied) -> Case:
    """The case to export with. Exporters fix a size of 0 or 1, so it has as few of those as can be."""
    names = free_dims(model, varied)
    best = min(cases, key=lambda case: sum(case.dims[name] < 2 for name in names))
    enlarged = {name: 2 for name in names if best.dims[name] < 2}
    if not enlarged:
        return best
    return runnable_case(model, best.dims | enlarged) or best


def runnable_case(model: ModelRunner, dims: Mapping[str, int], draw: int = 1) -> Case | None:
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


def _implied_cases(model: ModelRunner, example: Case, names: list[str], required: bool) -> list[Case]:
    """A second size for each dimension: double, or else half, since both keep strides dividing it."""
    doubled = {name: example.dims[name] * 2 or 2 for name in names}
    halved = {name: example.dims[name] // 2 or 2 for name in names}
    for sizes in (doubled, halved):
        try:
            case = model.inputs.case(example.dims | sizes, 1)
            model.record(case)
        except (UserCodeError, SizeError) as error:
            failure = error
        else:
            return [case]
    if len(names) > 1:
        return [case for name in names for case in _implied_cases(model, example, [name], required)]
    if required:
        name = names[0]
        raise WeightsmithError(
            f"the source model can't run{Case(example.dims | halved, {}).label}, so a dynamic '{name}' "
            f"can't be checked. List sizes that it accepts "
            f"(dims: {{{name}: [{example.dims[name]}, ...]}}), "
            f"or make it static.\n{failure}"
        )
    return []


def _fed_state(model: ModelRunner, outputs: Tensors) -> Tensors:
    """The outputs that feed inputs, by those inputs' names."""
    state = {}
    for name, fed in model.spec.feeds.items():
        spec, output = model.tensors[fed], outputs[name]
        dtype = str(output.dtype).removeprefix("torch.")
        if dtype != spec.dtype or not fits(spec.axes, output.shape, {}):
            raise WeightsmithError(
                f"outputs.{name}.feeds: '{name}' is {dtype} {list(output.shape)}, "
                f"and the input '{fed}' takes {spec.dtype} {list(spec.axes)}"
            )
        state[fed] = output
    return state


def _next_inputs_of_kind(model: ModelRunner, case: Case, outputs: Tensors) -> Tensors:
    """What the recipe's kind gives the next step besides the state, such as the token that was predicted."""
    if model.inputs.batches is None:
        return {}
    following = model.inputs.batches.following(case.inputs, outputs)
    fed = set(model.spec.feeds.values())
    names = [name for name in model.tensors if name in following and name not in fed]
    return {name: following[name].to(case.inputs[name].dtype) for name in names}

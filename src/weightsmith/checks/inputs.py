"""The inputs that one graph is tested on. An export is chosen on the same ones that later check it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch

from weightsmith.checks.cases import Cases
from weightsmith.checks.control_flow import find_probes
from weightsmith.checks.samples import Sampling, sample_cases, spread
from weightsmith.checks.scale_factors import Misrounding, find_misroundings
from weightsmith.checks.sites import Probes
from weightsmith.checks.sizes import (
    OtherSizes,
    Varied,
    free_dims,
    has_reference,
    is_batch,
    other_sizes,
    range_for,
    size_cases,
)
from weightsmith.checks.steps import dims_of, generates, require_fit, takes
from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.input_maker import InputMaker
from weightsmith.models.inputs import Case, batch_size
from weightsmith.models.runner import ModelRunner
from weightsmith.progress import Advance, counting

# The errors of single samples differ too much to judge a size by one.
_SAMPLES_AT_A_LISTED_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Feeder:
    """The output of another graph that becomes an input of this one."""

    inputs: "TestInputs"
    output: str
    # The recipe's key that says so.
    key: str


class TestInputs:
    """The cases for a file that takes the `varied` dimensions at any size. Each is made on first use."""

    def __init__(self, model: ModelRunner, varied: Varied, feeders: Mapping[str, Feeder]) -> None:
        """`feeders` are by the names of the inputs that they become."""
        self.model = model
        self.varied = varied
        self.feeders = feeders
        self._samples: dict[str, Cases] = {}

    @cached_property
    def sizes(self) -> list[Case]:
        """One case for each size that the recipe lists or implies. The example comes first."""
        return size_cases(self.model, self.varied)

    @cached_property
    def usual(self) -> list[Case]:
        """`sizes`, and a second case if there is only one: a file that ignores its inputs must not pass."""
        if len(self.sizes) > 1:
            return self.sizes
        return [*self.sizes, self.model.inputs.case(self.sizes[0].dims, 1)]

    @cached_property
    def padded(self) -> list[Case]:
        """A case whose lengths are shorter than its tensors. A weights file leaves lengths to the model."""
        if self.varied is None:
            return []
        return _shorter_lengths(self.model, self.sizes[0])

    @cached_property
    def other_sizes(self) -> OtherSizes:
        """The further sizes that its dynamic axes promise. For a weights file only the long ones matter."""
        return other_sizes(self.model, self.varied, only_long=self.varied is None)

    @cached_property
    def misroundings(self) -> list[Misrounding]:
        """The sizes at which a scale factor in float32 goes wrong. A weights file holds no such factor."""
        if self.varied is None:
            return []
        return find_misroundings(self.model, self.varied)

    @cached_property
    def probes(self) -> Probes:
        """Cases that take the model's code down other branches than the example does."""
        varied = self.model.spec.named_dims if self.varied is None else self.varied
        others = [*self.sizes[1:], *self.other_sizes.all]
        return find_probes(self.model, others, varied)

    @property
    def origin(self) -> "TestInputs":
        """The graph whose samples this one gets: the start of its chain, or else itself."""
        for feeder in self.feeders.values():
            return feeder.inputs.origin
        return self

    def all(self, at_other_sizes: bool, with_probes: bool) -> list[Case]:
        """Every case but the samples."""
        probes = []
        if at_other_sizes:
            tried = [case.dims for case in self.usual]
            for case in [*self.other_sizes.all, *(each.case for each in self.misroundings if each.case)]:
                if case.dims not in tried:
                    tried.append(case.dims)
                    probes.append(case)
        if with_probes:
            probes += self.probes.cases
        return [*self.usual, *self.padded, *probes]

    def at_listed_sizes(self, samples: Sequence[Case]) -> Iterator[list[Case]]:
        """For each size in `dims` that none of the samples has, a few of them cut or repeated to it."""
        model = self.model
        # A state or another graph's output would be noise beside the samples.
        if self.feeders or model.spec.feeds or not model.inputs.data:
            return
        listed = {dim: range_for(model, dim).sizes for dim in free_dims(model, self.varied)}
        lengths = [dim for dim in listed if not is_batch(model, dim)]
        # A kind chooses the example's size itself.
        for case in self.sizes[1:] if model.inputs.batches else self.sizes:
            is_listed = all(case.dims[dim] in sizes for dim, sizes in listed.items())
            if not is_listed or any(
                all(each.dims[dim] == case.dims[dim] for dim in lengths) for each in samples
            ):
                continue
            name, data = next(iter(model.inputs.data.items()))
            batch = max(batch_size(data, tuple(case.inputs[name].shape)), 1)
            draws = spread(max(data.shape[0] // batch, 1), -(-_SAMPLES_AT_A_LISTED_SIZE // batch))
            made = (model.inputs.case(case.dims, draw) for draw in draws)
            yield [
                dataclasses.replace(each, probe="(with samples cut or repeated to that size)")
                for each in made
                if has_reference(model, each)
            ]

    def samples(self, sampling: Sampling) -> Cases:
        """The samples with the source model's outputs, each with the state and outputs that lead to it."""
        key = repr(sampling)
        if key not in self._samples:
            cases = Cases(self.model, self.varied)
            with counting(self._samples_to_count(sampling)) as advance:
                batches = _counted(self._batches(sampling), advance)
                cases.add_samples(batches, sampling.steps, sampling.until_settled)
            self._samples[key] = cases
        return self._samples[key]

    def sample_inputs(self, sampling: Sampling) -> Iterator[Case]:
        """As `samples`, for a calibration. The source model is run only where its outputs become inputs."""
        fed = {*self.model.spec.feeds.values(), *self.feeders}
        if fed <= sampling.instead.keys():
            return sample_cases(self.model, self.varied, sampling)
        return (case for case, _ in self.samples(sampling))

    def fixed_batch_sizes(self) -> dict[str, int]:
        """The size of the first axis, for each input whose first axis the file takes at one size only."""
        sizes = {}
        for name, spec in self.model.tensors.items():
            if not spec.axes:
                continue
            first = spec.axes[0]
            if isinstance(first, int) or (self.varied is not None and first not in self.varied):
                sizes[name] = len(self.sizes[0].inputs[name])
        return sizes

    def _samples_to_count(self, sampling: Sampling) -> int:
        """About how many samples will be run. A streamed model counts its passes instead."""
        inputs = self.origin.model.inputs
        if self.model.runs_together or not inputs.data:
            return 0
        return min(_limited(sampling, inputs).most, max(samples.shape[0] for samples in inputs.data.values()))

    def _batches(self, sampling: Sampling) -> Iterator[Case]:
        if self.feeders:
            return self._fed_batches(sampling)
        as_stream = bool(self.model.spec.feeds) and not generates(self.model)
        return sample_cases(self.model, self.varied, _limited(sampling, self.model.inputs), as_stream)

    def _fed_batches(self, sampling: Sampling) -> Iterator[Case]:
        """One batch for each of the earlier graphs', with their outputs among its inputs."""
        model = self.model
        earlier = {feeder.inputs: feeder.inputs.samples(sampling) for feeder in self.feeders.values()}
        for index in range(min(map(len, earlier.values()))):
            results = {inputs: cases[index] for inputs, cases in earlier.items()}
            given, received = {}, {}
            for name, feeder in self.feeders.items():
                given[name] = results[feeder.inputs][1][feeder.output]
                received[name] = earlier[feeder.inputs].key(index), feeder.output
                require_fit(model, name, given[name], feeder.key)
            dims = dims_of(model, model.example().dims, given)
            if not takes(model, self.varied, dims):
                raise WeightsmithError(
                    f"{listing(feeder.key for feeder in self.feeders.values())}: this graph is then run"
                    f"{Case(dims, {}).label}, which its file doesn't take. Give both graphs the same dims."
                )
            # The samples are real only if every earlier graph's are.
            rows = min((case.rows for case, _ in results.values()), key=len)
            case = model.inputs.case(dims, index, rows)
            yield dataclasses.replace(case, inputs=case.inputs | given, received=received)


def _limited(sampling: Sampling, inputs: InputMaker) -> Sampling:
    """The default sampling takes no more samples than the kind's batches ask for."""
    if sampling.is_default and inputs.batches and inputs.batches.most:
        return dataclasses.replace(sampling, most=min(sampling.most, inputs.batches.most))
    return sampling


def _counted(cases: Iterator[Case], advance: Advance) -> Iterator[Case]:
    for case in cases:
        yield case
        advance(len(case.rows))


def _shorter_lengths(model: ModelRunner, example: Case) -> list[Case]:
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

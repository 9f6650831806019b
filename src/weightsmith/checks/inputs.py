"""The inputs that one graph is tested on. An export is chosen on the same ones that later check it."""

from functools import cached_property

from weightsmith.checks.cases import Cases, Varied, further_cases, shorter_lengths, size_cases
from weightsmith.checks.control_flow import Probes, find_probes
from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner


class TestInputs:
    """The cases for a file that takes the `varied` dimensions at any size. Each is made on first use."""

    def __init__(self, model: ModelRunner, varied: Varied) -> None:
        self.model = model
        self.varied = varied

    @cached_property
    def sizes(self) -> list[Case]:
        """One case for each size that is checked. The example comes first."""
        return size_cases(self.model, self.varied)

    @cached_property
    def usual(self) -> list[Case]:
        """`sizes`, and a second case if there is only one: a file that ignores its inputs must not pass."""
        if len(self.sizes) > 1:
            return self.sizes
        return self.sizes + further_cases(self.model, 1, self.sizes, self.varied)

    @cached_property
    def padded(self) -> list[Case]:
        """A case whose lengths are shorter than its tensors. A weights file leaves lengths to the model."""
        if self.varied is None:
            return []
        return shorter_lengths(self.model, self.sizes[0])

    @cached_property
    def probes(self) -> Probes:
        """Cases that take the model's code down other branches than the example does."""
        varied = self.model.spec.named_dims if self.varied is None else self.varied
        return find_probes(self.model, self.sizes, varied)

    def all(self, with_probes: bool) -> list[Case]:
        """Every case but the real samples."""
        cases = [*self.usual, *self.padded]
        if with_probes:
            cases += self.probes.cases
        return cases

    def cases(self, with_probes: bool) -> Cases:
        """`all`, with the source model's outputs."""
        return Cases(self.model, self.varied, self.all(with_probes))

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

"""Which cases a graph is tried on. An export is judged on the same ones that later check it."""

from functools import cached_property

from weightsmith.checks.cases import Cases
from weightsmith.checks.control_flow import Probes, find_probes
from weightsmith.checks.sizes import Varied, draws, shorter_lengths, size_cases
from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner


class Trials:
    def __init__(self, model: ModelRunner, varied: Varied) -> None:
        self.model = model
        self.varied = varied

    @cached_property
    def sizes(self) -> list[Case]:
        """The example first."""
        return size_cases(self.model, self.varied)

    @cached_property
    def usual(self) -> list[Case]:
        """At least two: with one, a file that ignores its inputs would pass."""
        return self.sizes + draws(self.model, int(len(self.sizes) == 1), self.sizes, self.varied)

    @cached_property
    def padded(self) -> list[Case]:
        """A weights file leaves lengths to the model."""
        return [] if self.varied is None else shorter_lengths(self.model, self.sizes[0])

    @cached_property
    def probes(self) -> Probes:
        varied = self.model.spec.named_dims if self.varied is None else self.varied
        return find_probes(self.model, self.sizes, varied)

    def cases(self, with_probes: bool, of_source: bool = True) -> Cases:
        cases = Cases(self.model, self.varied, of_source)
        cases.add([*self.usual, *self.padded, *(self.probes.cases if with_probes else ())])
        return cases

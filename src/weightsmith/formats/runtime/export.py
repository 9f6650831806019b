"""The steps around a runtime's `export`: preparing the graph, shortening errors, checking a pruned export."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from weightsmith.checks.cases import Cases
from weightsmith.checks.hints import probe_remedy
from weightsmith.checks.measures import measure
from weightsmith.checks.sizes import tracing_case
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.materials import Materials
from weightsmith.formats.runtime.failures import brief
from weightsmith.models.graph import Graph, flat_module, ports
from weightsmith.models.ports import Port
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.schema.dims import SizeRange

# A lossy artifact's check is too loose to see a wrong export, so its export is held to this.
GOOD_ENOUGH_FOR_LOSSY = 1e-2


@dataclass(frozen=True)
class Exportable:
    """A model with the artifact's weights, and what it takes to make a `Graph` of it."""

    name: str
    model: ModelRunner
    inputs: list[Port]
    outputs: list[Port]
    example: tuple[torch.Tensor, ...]
    size_ranges: Mapping[str, SizeRange]

    def graph(self) -> Graph:
        """A new graph. It holds the torch module, which can't be freed as long as the graph is in use."""
        return Graph(
            self.name, flat_module(self.model), self.inputs, self.outputs, self.example, self.size_ranges
        )


@contextmanager
def exportable(
    materials: Materials, dynamic: Collection[str], size_ranges: Mapping[str, SizeRange]
) -> Iterator[Exportable]:
    """The artifact's model for the length of the block, with ports for these dynamic dimensions."""
    source = materials.model()
    inputs, outputs = ports(source, dynamic)
    case = tracing_case(source, materials.test_inputs(dynamic).sizes, dynamic)
    # Copies, since the model may write to its inputs.
    example = tuple(tensor.clone() for tensor in case.inputs.values())
    with materials.artifact_model() as model:
        yield Exportable(materials.graph, model, inputs, outputs, example, size_ranges)


@contextmanager
def exporting(model: ModelRunner) -> Iterator[None]:
    """Around an exporter's call: undo its changes to the model, and shorten its errors."""
    with failing_briefly(), model.isolated():
        yield


@contextmanager
def failing_briefly() -> Iterator[None]:
    """Turn an exporter's error into a CheckError with a short message."""
    try:
        yield
    except (WeightsmithError, OSError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise CheckError(brief(error)) from error


def export_cases(materials: Materials, dynamic: Collection[str], with_probes: bool) -> Cases:
    """The cases that a file is tried on, with the outputs of the model that has the artifact's weights."""
    inputs = materials.test_inputs(dynamic)
    # Choosing the cases needs the source model, which may be freed for a pruned one.
    chosen = inputs.all(at_other_sizes=True, with_probes=with_probes)
    with materials.artifact_model() as model:
        return Cases(model, inputs.varied, chosen)


def check_pruned_export(
    materials: Materials, dynamic: Collection[str], load: Callable[[], AbstractContextManager[Runner]]
) -> None:
    """Raise CheckError if a pruned model's export differs from that pruned model."""
    cases = export_cases(materials, dynamic, with_probes=True)
    with load() as run:
        measured = measure(run, cases)
    worst, on_probes = measured.worst(), measured.worst_probe()
    if worst.error > GOOD_ENOUGH_FOR_LOSSY:
        raise CheckError(f"against the model with the same weights, {worst.describe(GOOD_ENOUGH_FOR_LOSSY)}")
    if on_probes.error > GOOD_ENOUGH_FOR_LOSSY:
        case, _ = cases[on_probes.index]
        remedy = probe_remedy(materials.test_inputs(dynamic), may_freeze=True, case=case)
        materials.warn(case.finding, f"{on_probes.describe(GOOD_ENOUGH_FOR_LOSSY)} {remedy}")

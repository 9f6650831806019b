"""The steps around a runtime's `export`: preparing the graph, shortening errors, checking a pruned export."""

import re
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
from weightsmith.models.graph import Graph, flat_module, ports
from weightsmith.models.ports import Port
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.models.targets import user_frames
from weightsmith.schema.dims import SizeRange
from weightsmith.toolchains.toolchain import ToolError

# A lossy artifact's check is too loose to see a wrong export, so its export is held to this.
GOOD_ENOUGH_FOR_LOSSY = 1e-2

_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")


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


def brief(error: BaseException) -> str:
    """An error's root cause in a line, and the user's frames. Exporters' own messages run to pages."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = _COLOR_CODE.sub("", str(error)).strip().splitlines() or [""]
    cause = lines[0]
    if "TorchScript interpreter" in cause:
        # The interpreter's own traceback comes first, and the cause last.
        cause = lines[-1]
    # A ToolError's message already starts with the type of the original error.
    prefix = "" if isinstance(error, ToolError) else f"{type(error).__name__}: "
    return f"{prefix}{cause.removeprefix(prefix)[:400]}{user_frames(error)}"


def check_pruned_export(
    materials: Materials, dynamic: Collection[str], load: Callable[[], AbstractContextManager[Runner]]
) -> None:
    """Raise CheckError if a pruned model's export differs from that pruned model."""
    inputs = materials.test_inputs(dynamic)
    # Choosing the cases needs the source model, which may be freed for the pruned one.
    chosen = inputs.all(at_other_sizes=True, with_probes=True)
    with materials.artifact_model() as model:
        cases = Cases(model, inputs.varied, chosen)
    with load() as run:
        measured = measure(run, cases)
    worst, on_probes = measured.worst(), measured.worst_probe()
    if worst.error > GOOD_ENOUGH_FOR_LOSSY:
        raise CheckError(f"against the model with the same weights, {worst.describe(GOOD_ENOUGH_FOR_LOSSY)}")
    if on_probes.error > GOOD_ENOUGH_FOR_LOSSY:
        case, _ = cases[on_probes.index]
        remedy = probe_remedy(inputs, may_freeze=True, case=case)
        materials.warn(case.finding, f"{on_probes.describe(GOOD_ENOUGH_FOR_LOSSY)} {remedy}")

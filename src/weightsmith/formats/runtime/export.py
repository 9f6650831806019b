"""Around a runtime's `export`: the graph that it gets, its errors, and whether the export is faithful."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

from weightsmith.checks.measures import measure
from weightsmith.checks.sizes import tracing_case
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.materials import Materials
from weightsmith.models.graph import Graph, flat_module, ports
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.models.targets import user_frames
from weightsmith.toolchains.toolchain import ToolError

# A lossy artifact's check is too loose to see a wrong export, so its export is held to this.
GOOD_ENOUGH_FOR_LOSSY = 1e-2


@contextmanager
def graph_maker(materials: Materials, dynamic: Collection[str]) -> Iterator[Callable[[], Graph]]:
    """What makes the graph, with the artifact's weights for the length of the block."""
    model = materials.model()
    inputs, outputs = ports(model, dynamic)
    case = tracing_case(model, materials.trials(dynamic).sizes, dynamic)
    # Copies, since the model may write to its inputs.
    example = tuple(tensor.clone() for tensor in case.inputs.values())
    with materials.module():
        yield lambda: Graph(materials.graph, flat_module(model), inputs, outputs, example)


@contextmanager
def exporting(model: ModelRunner) -> Iterator[None]:
    """Around an exporter's call, which then leaves nothing on the model and fails with a short message."""
    with failing_briefly(), model.isolated():
        yield


@contextmanager
def failing_briefly() -> Iterator[None]:
    try:
        yield
    except (WeightsmithError, OSError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise CheckError(brief(error)) from error


def brief(error: BaseException) -> str:
    """The cause in a line, and the user's frames. Exporters' own messages run to pages."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().splitlines() or [""]
    # An interpreter's own traceback comes first, and its cause last.
    line = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    kind = "" if isinstance(error, ToolError) else f"{type(error).__name__}: "
    return f"{kind}{line.removeprefix(kind)[:400]}{user_frames(error)}"


def hold_to_own_weights(
    materials: Materials, dynamic: Collection[str], load: Callable[[], AbstractContextManager[Runner]]
) -> None:
    """Compare a pruned model's export with that pruned model."""
    trials = materials.trials(dynamic)
    trials.probes  # noqa: B018
    with materials.module():
        cases = trials.cases(with_probes=True, of_source=False)
    with load() as run:
        worst = measure(run, cases).worst()
    if worst.error > GOOD_ENOUGH_FOR_LOSSY:
        raise CheckError(f"against the model with the same weights, {worst.describe(GOOD_ENOUGH_FOR_LOSSY)}")

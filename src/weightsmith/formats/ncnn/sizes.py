"""Trying a conversion at other sizes. An ncnn file declares no shapes, so it has to be run."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from weightsmith.checks.cases import Cases
from weightsmith.checks.hints import misrounding_hint, probe_remedy
from weightsmith.checks.measures import Measurements, measure
from weightsmith.checks.sizes import free_dims, runnable_case, tracing_case
from weightsmith.formats.materials import Materials
from weightsmith.formats.runtime.capture import traced
from weightsmith.formats.runtime.export import GOOD_ENOUGH_FOR_LOSSY, export_cases
from weightsmith.formats.runtime.failures import modules_calling, traced_modules
from weightsmith.models.graph import Graph
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.ports import Shape
from weightsmith.models.runner import Runner
from weightsmith.models.value_flow import TorchCall

# In an output's shape, an axis whose size varies.
_ANY_SIZE = "?"


class Fault(NamedTuple):
    """What goes wrong at another size."""

    # The finding's code, if the size is one that the recipe doesn't list.
    code: str
    symptom: str
    remedy: str
    # Whether the remedy begins with the cause.
    is_explained: bool = False


class SizeTrial:
    """The sizes that the checks will try, with the model's outputs for them."""

    def __init__(self, materials: Materials, dynamic: Collection[str]) -> None:
        self._materials = materials
        self._inputs = materials.test_inputs(dynamic)
        self._traced = tracing_case(self._inputs.model, self._inputs.sizes, dynamic)
        self._cases = export_cases(materials, dynamic, with_probes=False)
        # It is to tell a frozen size from rounding. The checks then apply the real tolerance.
        self._limit = max(GOOD_ENOUGH_FOR_LOSSY, materials.options.check.tolerance or 0)
        # Each output's shape, by its name.
        self.shapes = _output_shapes(self._cases)

    def other_inputs(self) -> Tensors:
        """Inputs in which every dynamic axis has another size than in the trace, if the model runs those."""
        model, first = self._inputs.model, self._traced.dims
        names = free_dims(model, self._inputs.varied)
        cases = self._inputs.sizes
        farthest = {
            name: max((case.dims[name] for case in cases), key=lambda size: abs(size - first[name]))
            for name in names
        }
        case = runnable_case(model, first | farthest)
        if case is None:
            case = max(cases, key=lambda case: sum(case.dims[name] != first[name] for name in names))
        return case.inputs

    def fault(self, file: AbstractContextManager[Runner]) -> Fault | None:
        """The worst that the file does at any size, unless it is right at all of them."""
        with file as run:
            measured = measure(run, self._cases)
        worst = measured.worst()
        if worst.error <= self._limit:
            worst = measured.worst_probe()
        if worst.error <= self._limit:
            return None
        case = self._cases.case(worst.index)
        if hint := misrounding_hint(self._inputs, case):
            return Fault(case.finding, worst.describe(None), f"{hint}.", is_explained=True)
        remedy = "Make the axis static with `dynamic`."
        # A file that crashes at one size reads the wrong memory at others, so no range makes it safe.
        if case.finding and worst.output:
            remedy = f"{probe_remedy(self._inputs, False, case, self._right_cases(measured))}."
        return Fault(case.finding, worst.describe(None), remedy)

    def _right_cases(self, measured: Measurements) -> list[Case]:
        def is_right(index: int) -> bool:
            found = [output.worst_piece([index]) for output in measured.judged]
            return all(each is not None and each.error <= self._limit for each in found)

        return [case for index, case in enumerate(self._cases.outlines) if is_right(index)]

    def passes_example(self, file: AbstractContextManager[Runner]) -> bool:
        """Whether the file is right at the sizes that it was traced with."""
        with self._materials.artifact_model() as model:
            cases = Cases(model, self._inputs.varied, [self._traced])
        with file as run:
            return measure(run, cases).worst().error <= self._limit

    def frozen_by(self) -> str:
        """A sentence on the model's code that turns a size into a Python number, if any does."""
        return self._inputs.probes.blame("size")


def modules_computing_with_sizes(graph: Graph) -> list[str]:
    """The modules in which a size meets a tensor's values, as in `x / (h * w)`."""
    # The values that follow from sizes, and from constants alone.
    sizes: set[Any] = set()
    constants: set[Any] = set()
    scopes = []
    for node in traced(graph).inlined_graph.nodes():
        inputs = list(node.inputs())
        if all(value in constants for value in inputs) and node.kind() != "prim::GetAttr":
            constants.update(node.outputs())
        elif node.kind() == "aten::size" or all(value in sizes or value in constants for value in inputs):
            sizes.update(node.outputs())
        elif any(value in sizes and value.type().kind() == "TensorType" for value in inputs):
            scopes.append(node.scopeName().rpartition("/")[2])
    return traced_modules(" ".join(scopes), graph.module.model)


def modules_pooling_with_ceil_mode(graph: Graph) -> list[str]:
    """The modules in which a pooling rounds its output's size up."""

    def has_ceil_mode(call: TorchCall) -> bool:
        if not call.name.startswith(("max_pool", "avg_pool")):
            return False
        place = 5 if call.name.startswith("max_pool") else 4
        return bool(call.kwargs.get("ceil_mode") or any(call.args[place : place + 1]))

    return modules_calling(graph, has_ceil_mode)


def _output_shapes(cases: Cases) -> dict[str, list[int | str]]:
    seen: dict[str, list[Shape]] = {}
    for _, outputs in cases:
        for name, output in outputs.items():
            seen.setdefault(name, []).append(tuple(output.shape))
    shapes: dict[str, list[int | str]] = {}
    for name, all_shapes in seen.items():
        # `squeeze()` gives an output fewer axes at the smallest sizes.
        rank = max(map(len, all_shapes))
        axes = zip(*(shape for shape in all_shapes if len(shape) == rank), strict=True)
        shapes[name] = [sizes[0] if len(set(sizes)) == 1 else _ANY_SIZE for sizes in axes]
    return shapes

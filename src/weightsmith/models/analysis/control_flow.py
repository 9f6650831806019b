"""Finding where a call of the model turns a tensor or a size into a Python value, which tracing freezes."""

import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import torch

from weightsmith.models import value_flow
from weightsmith.models.graph import FlatModule, flat_module
from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner
from weightsmith.models.torch_internals import base_of, trace_without_compiling, unsupported_torch
from weightsmith.models.value_flow import (
    TO_PYTHON,
    CallWatcher,
    Labels,
    TorchCall,
    tensors_in,
    writes_in_place,
)

_TO_PYTHON = TO_PYTHON | {"__index__", "__contains__", "equal", "allclose", "is_nonzero"}
# A trace keeps the number of pieces that these gave.
_TO_PIECES = {"unbind", "split", "chunk", "tensor_split"}
_TO_SIZE = {"size", "shape", "numel", "nelement", "__len__"}
_SIZED_BY_VALUE = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}
# These give a constant, and take a tensor only for its shape, type or device.
_FILLED = {
    "zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_full", "new_empty",
}  # fmt: skip
# The frames between the line that made a call and the code that records it.
_DISPATCHING_MODULES = {__name__, value_flow.__name__, "torch._tensor", "torch.overrides"}


@dataclass(frozen=True)
class Site:
    """A line of code that turns something about the inputs into a Python value."""

    file: str
    line: int
    module: str
    kind: Literal["value", "size"]


@dataclass
class Observation:
    """What one watched call has shown."""

    # The Python values that each site got, in order.
    outcomes: dict[Site, list[object]] = field(default_factory=dict)
    # The sizes that each site's values were computed from.
    sizes: dict[Site, set[int]] = field(default_factory=dict)
    # Whether the outputs, or a Python value, depend on the weights.
    uses_weights: bool = False
    # The error, if the model runs but can't be watched. Nothing is known then.
    failure: str = ""


@dataclass(frozen=True)
class _Origin:
    """What a tensor was computed from."""

    # The inputs' values.
    values: bool = False
    weights: bool = False
    # These sizes of the inputs.
    sizes: frozenset[int] = frozenset()
    # Whether its own shape depends on the inputs' values, as that of `nonzero` does.
    shape_by_value: bool = False

    def __or__(self, other: "_Origin") -> "_Origin":
        return _Origin(
            self.values or other.values,
            self.weights or other.weights,
            self.sizes | other.sizes,
            self.shape_by_value or other.shape_by_value,
        )

    @property
    def follows_inputs(self) -> bool:
        return self.values or bool(self.sizes)

    def of_size(self, size: int) -> "_Origin":
        """The origin of one of the tensor's sizes."""
        if self.shape_by_value:
            return _Origin(values=True)
        return _Origin(sizes=frozenset([size]))


def observe(model: ModelRunner, case: Case, traced: bool) -> Observation:
    """Watch one call of the source model. Only in a traced call are sizes tensors, and so seen."""
    question = ["observation", model.key(case), traced]
    return model.remembered(question, lambda source: _observe(source, case, traced))


def remember_observation(model: ModelRunner, case: Case, observation: Observation) -> None:
    """Keep what another caller saw in a call that was not traced, so that `observe` needs no call."""
    model.remembered(["observation", model.key(case), False], lambda source: observation)


class ControlFlowObserver(CallWatcher):
    """Fills in an `Observation` while it is entered. Mark the inputs before, and the outputs after."""

    def __init__(self) -> None:
        super().__init__()
        self.observation = Observation()
        # A tensor that no watched call has made was there before, or comes from compiled code.
        self._origins = Labels(default=_Origin(weights=True))

    def mark_inputs(self, inputs: Iterable[torch.Tensor]) -> None:
        for tensor in inputs:
            self._origins[tensor] = _Origin(values=True)

    def mark_outputs(self, outputs: Iterable[torch.Tensor]) -> None:
        self.observation.uses_weights |= any(self._origins[output].weights for output in outputs)

    def handle(self, call: TorchCall) -> Any:
        result = call.run()
        operands = call.tensors()
        origin = _Origin()
        for tensor in operands:
            origin |= self._origins[tensor]

        if call.name in _TO_SIZE:
            self._on_size(call, origin, result)
            return result
        if call.name in _TO_PIECES and origin.follows_inputs:
            self._record(origin.of_size(len(result)), len(result))
        if call.name in _TO_PYTHON or (call.name == "tensor" and operands):
            self._on_python_value(origin, result)

        if call.name in _FILLED and len(operands) == 1 and origin.values:
            origin = _Origin(sizes=frozenset(map(int, result.shape)), shape_by_value=origin.shape_by_value)
        elif origin.values and _is_sized_by_value(call, operands):
            origin |= _Origin(shape_by_value=True)
        changed = tensors_in(result)
        if operands and writes_in_place(call.name):
            changed += tensors_in([operands[0], base_of(operands[0])])
        for tensor in changed:
            if tensor in self._origins:
                self._origins[tensor] |= origin
            else:
                self._origins[tensor] = origin
        return result

    def _on_size(self, call: TorchCall, origin: _Origin, result: Any) -> None:
        # In a trace, sizes are tensors. `len` alone must give a Python number.
        for size in tensors_in(result):
            self._origins[size] = origin.of_size(int(size)) if origin.follows_inputs else _Origin()
        if call.name == "__len__" and origin.follows_inputs:
            self._record(origin.of_size(int(result)), int(result))

    def _on_python_value(self, origin: _Origin, result: Any) -> None:
        self.observation.uses_weights |= origin.weights
        if origin.follows_inputs:
            outcome = result if isinstance(result, bool | int | float) else str(result)[:200]
            self._record(origin, outcome)

    def _record(self, origin: _Origin, outcome: object) -> None:
        """Record the outcome for the line that made the call, unless that is in torch or in Weightsmith."""
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__") in _DISPATCHING_MODULES:
            frame = frame.f_back
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] in ("torch", "weightsmith"):
            return
        kind: Literal["value", "size"] = "value" if origin.values else "size"
        site = Site(frame.f_code.co_filename, frame.f_lineno, module, kind)
        self.observation.outcomes.setdefault(site, []).append(outcome)
        self.observation.sizes.setdefault(site, set()).update(origin.sizes)


def _observe(model: ModelRunner, case: Case, traced: bool) -> Observation:
    """Not every model that runs can be traced or watched, and an exporter may still manage."""
    try:
        with model.isolated():
            return _watch(flat_module(model), case.inputs.values(), traced)
    except Exception as error:
        _require_working_torch()
        if traced:
            return _observe(model, case, traced=False)
        return Observation(uses_weights=True, failure=type(error).__name__)


def _watch(graph: FlatModule, inputs: Iterable[torch.Tensor], traced: bool) -> Observation:
    observer = ControlFlowObserver()

    def forward(*given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The tracer passes tensors of its own.
        observer.mark_inputs(given)
        with observer:
            outputs = graph.outputs(*given)
        observer.mark_outputs(outputs)
        return outputs

    graph.forward = forward
    copies = tuple(tensor.clone() for tensor in inputs)
    with warnings.catch_warnings(action="ignore"):
        if traced:
            trace_without_compiling(graph, copies)
        else:
            forward(*copies)
    return observer.observation


@cache
def _require_working_torch() -> None:
    """Tell a model that can't be watched from a torch in which no model can, by watching a trivial one."""
    graph = FlatModule(torch.nn.Linear(1, 1), lambda model, inputs: (model(*inputs),))
    try:
        is_working = _watch(graph, [torch.ones(1, 1)], traced=True).uses_weights
    except Exception as error:
        raise unsupported_torch(f"tracing a model to find its branches fails with {error!r}") from error
    if not is_working:
        raise unsupported_torch("tracing a model shows none of its calls")


def _is_sized_by_value(call: TorchCall, operands: list[torch.Tensor]) -> bool:
    """Whether the result's shape depends on an operand's values."""
    if call.name == "__getitem__":
        return any(index.dtype == torch.bool for index in operands[1:])
    return call.name in _SIZED_BY_VALUE or (call.name == "where" and len(call.args) == 1)

"""Finding where a call of the model turns a tensor or a size into a Python value, which tracing freezes.

A call can also be forced to get another value there, which shows what the code would do on other inputs.
"""

import dis
import io
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cache
from types import FrameType
from typing import Any, Literal

import torch

from weightsmith.models import value_flow
from weightsmith.models.graph import FlatModule, flat_module
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.runner import ModelRunner
from weightsmith.models.source_code import special_numbers
from weightsmith.models.torch_internals import base_of, trace_without_compiling, unsupported_torch
from weightsmith.models.value_flow import (
    TO_PYTHON,
    CallWatcher,
    Labels,
    TorchCall,
    leaves,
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
# These give the values that they get.
_COPIES = {"clone", "contiguous", "detach", "cpu"}
_COMPARISONS = {
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "sub",
    "rsub",
    "min",
    "max",
    "minimum",
    "maximum",
    "clamp",
}
_DIVISIONS = {"div", "truediv", "floordiv", "floor_divide", "mod", "remainder", "fmod", "split"}
_KEPT_VALUES = 256
# The frames between the line that made a call and the code that records it.
_DISPATCHING_MODULES = {__name__, value_flow.__name__, "torch._tensor", "torch.overrides"}


@dataclass(frozen=True)
class Site:
    """A place in the code that turns something about the inputs into a Python value."""

    file: str
    line: int
    # A line may have several.
    instruction: int
    module: str
    kind: Literal["value", "size"]
    # For a test of equality, the number. One instruction tests several in `shape == (256, 192)`.
    equal_to: float | None = None


@dataclass(frozen=True)
class Margin:
    """How far a size is from the one at which something changes, such as a limit that it is compared with."""

    size: float
    limit: float
    # Whether the limit divides the size, so that something changes at each multiple.
    is_divisor: bool


@dataclass
class Observation:
    """What one watched call has shown."""

    # The Python values that each site got, in order.
    outcomes: dict[Site, list[object]] = field(default_factory=dict)
    # The first margin at each place that compares or divides a size.
    margins: dict[Site, Margin] = field(default_factory=dict)
    # For each site, the places among `margins` that its value was computed through.
    computed_through: dict[Site, frozenset[Site]] = field(default_factory=dict)
    # For each site of a value: the numbers that its code may treat apart.
    special_numbers: dict[Site, list[float]] = field(default_factory=dict)
    # The sites whose value is a number of pieces, which no call can be forced to get.
    counts_pieces: set[Site] = field(default_factory=set)
    # False where the model can't be traced, and so no size was seen.
    is_traced: bool = False
    # The same for two calls that compute their outputs by the same steps.
    steps: int = 0
    # Some of each output's values.
    outputs: Tensors = field(default_factory=dict)
    # Whether the outputs, or a Python value, depend on the weights.
    uses_weights: bool = False
    # The error, if the model runs but can't be watched, or if a forced call fails.
    failure: str = ""
    # Whether a forced call has ended at once in a `raise` or an `assert` of the code's own.
    is_refused: bool = False


# Given the number that a site would get, the one that it is forced to get. A bool is always negated.
Force = Callable[[Any], Any]


@dataclass(frozen=True)
class _Origin:
    """What a tensor was computed from."""

    # The inputs' values.
    values: bool = False
    weights: bool = False
    # The inputs' sizes.
    sizes: bool = False
    # Whether its own shape depends on the inputs' values, as that of `nonzero` does.
    shape_by_value: bool = False
    # For a size: where it has been compared or divided.
    margins: frozenset[Site] = frozenset()
    # A hash of the calls that made it.
    steps: int = 0

    def __or__(self, other: "_Origin") -> "_Origin":
        return _Origin(
            self.values or other.values,
            self.weights or other.weights,
            self.sizes or other.sizes,
            self.shape_by_value or other.shape_by_value,
            self.margins | other.margins,
        )

    @property
    def follows_inputs(self) -> bool:
        return self.values or self.sizes

    @property
    def of_size(self) -> "_Origin":
        """The origin of one of the tensor's sizes."""
        return _Origin(values=self.shape_by_value, sizes=self.follows_inputs, steps=self.steps)


def observe(model: ModelRunner, case: Case, traced: bool) -> Observation:
    """Watch one call of the source model. Only in a traced call are sizes tensors, and so seen."""
    question = ["observation", model.key(case), traced]
    return model.remembered(question, lambda source: _observe(source, case, traced))


def observe_forced(model: ModelRunner, case: Case, traced: bool, forced: Mapping[Site, Force]) -> Observation:
    """As `observe`, but each of these sites gets another value than its own, the first time that it asks."""
    observer = ControlFlowObserver(forced)
    stdin = sys.stdin
    with ExitStack() as quiet:
        # What the code reports on a branch that it was forced to take is not true. It may even ask for input.
        quiet.enter_context(redirect_stdout(io.StringIO()))
        quiet.enter_context(redirect_stderr(io.StringIO()))
        quiet.callback(setattr, sys, "stdin", stdin)
        sys.stdin = io.StringIO()
        try:
            with model.source.isolated():
                _watch(flat_module(model.source), case.inputs.values(), traced, observer)
        except (Exception, SystemExit) as error:
            observer.observation.failure = type(error).__name__
            observer.observation.is_refused = _is_deliberate(error) and not observer.went_on
    return observer.observation


def remember_observation(model: ModelRunner, case: Case, observation: Observation) -> None:
    """Keep what another caller saw in a call that was not traced, so that `observe` needs no call."""
    model.remembered(["observation", model.key(case), False], lambda source: observation)


class ControlFlowObserver(CallWatcher):
    """Fills in an `Observation` while it is entered. Mark the inputs before, and the outputs after."""

    def __init__(self, forced: Mapping[Site, Force] | None = None) -> None:
        super().__init__()
        self.observation = Observation()
        # Whether the model has used its weights since the last forced value.
        self.went_on = False
        self._forced = forced or {}
        # A tensor that no watched call has made was there before, or comes from compiled code.
        self._origins = Labels(default=_Origin(weights=True))

    def mark_inputs(self, inputs: Iterable[torch.Tensor]) -> None:
        for index, tensor in enumerate(inputs):
            self._origins[tensor] = _Origin(values=True, steps=index + 1)

    def mark_outputs(self, outputs: Iterable[torch.Tensor]) -> None:
        origins = [self._origins[output] for output in outputs]
        self.observation.uses_weights |= any(origin.weights for origin in origins)
        self.observation.steps = hash(tuple(origin.steps for origin in origins))

    def handle(self, call: TorchCall) -> Any:
        result = call.run()
        operands = call.tensors()
        origin = _Origin()
        for tensor in operands:
            origin |= self._origins[tensor]
            self.went_on |= isinstance(tensor, torch.nn.Parameter) and isinstance(result, torch.Tensor)
        origin = replace(origin, steps=self._steps_of(call, operands, result))

        if call.name in _TO_SIZE:
            return self._on_size(call, origin, result)
        if origin.sizes and not origin.values and not any(tensor.ndim for tensor in operands):
            origin = self._with_margin(origin, call.name, list(leaves([call.args, call.kwargs])))
        if call.name in _TO_PIECES and origin.follows_inputs:
            self._on_pieces(call, origin.of_size, len(result))
        if call.name in _TO_PYTHON or (call.name == "tensor" and operands):
            self.observation.uses_weights |= origin.weights
            result = self._python_value(call, origin, result)

        if call.name in _FILLED and len(operands) == 1 and origin.values:
            origin = _Origin(sizes=True, shape_by_value=origin.shape_by_value, steps=origin.steps)
        elif origin.values and _is_sized_by_value(call, operands):
            origin = replace(origin, shape_by_value=True)
        changed = tensors_in(result)
        if operands and writes_in_place(call.name):
            changed += tensors_in([operands[0], base_of(operands[0])])
        for index, tensor in enumerate(changed):
            known = self._origins[tensor] if tensor in self._origins else _Origin()
            steps = hash((origin.steps, index)) if index else origin.steps
            self._origins[tensor] = replace(known | origin, steps=steps)
        return result

    def _steps_of(self, call: TorchCall, operands: list[torch.Tensor], result: Any) -> int:
        does_nothing = operands and result is operands[0] and not writes_in_place(call.name)
        if does_nothing or (operands and call.name in _COPIES):
            return self._origins[operands[0]].steps
        arguments = [
            self._origins[leaf].steps if isinstance(leaf, torch.Tensor) else _constant(leaf)
            for leaf in leaves([call.args, call.kwargs])
        ]
        return hash((call.name, *arguments))

    def _on_size(self, call: TorchCall, origin: _Origin, result: Any) -> Any:
        # In a trace, sizes are tensors. `len` alone must give a Python number.
        for index, size in enumerate(tensors_in(result)):
            self._origins[size] = replace(origin.of_size, steps=hash((origin.steps, index)))
        if call.name == "__len__":
            return self._python_value(call, origin.of_size, int(result))
        return result

    def _on_pieces(self, call: TorchCall, origin: _Origin, count: int) -> None:
        tensor, *arguments = call.args
        if call.name == "split" and arguments and isinstance(arguments[0], int):
            axis = arguments[1] if len(arguments) > 1 else call.kwargs.get("dim", 0)
            origin = self._with_margin(origin, "split", [tensor.shape[axis], arguments[0]])
        if site := _site_of_call(origin):
            self._record(site, origin, count)
            self.observation.counts_pieces.add(site)

    def _with_margin(self, origin: _Origin, name: str, arguments: list[Any]) -> _Origin:
        """Record it if the call compares or divides two sizes or numbers."""
        name = name.strip("_")
        numbers = [float(each) for each in arguments if isinstance(each, int | float | torch.Tensor)]
        if name not in _COMPARISONS | _DIVISIONS or len(numbers) < 2:
            return origin
        site = _site_of_call(origin)
        if site is None:
            return origin
        if name in ("eq", "ne") and not isinstance(arguments[-1], torch.Tensor):
            site = replace(site, equal_to=numbers[-1])
        self.observation.margins.setdefault(site, Margin(numbers[0], numbers[-1], name in _DIVISIONS))
        return replace(origin, margins=origin.margins | {site})

    def _python_value(self, call: TorchCall, origin: _Origin, result: Any) -> Any:
        """Record the value that the code is about to get, or force another on it."""
        site = _site_of_call(origin)
        if site is None:
            return result
        is_first = site not in self.observation.outcomes
        if is_first and site.kind == "value" and not isinstance(result, bool):
            self.observation.special_numbers[site] = special_numbers(_calling_frame())
        if is_first and site in self._forced:
            result = _forced_value(call, result, self._forced[site])
            self.went_on = False
        self._record(site, origin, result if isinstance(result, bool | int | float) else str(result)[:200])
        return result

    def _record(self, site: Site, origin: _Origin, outcome: object) -> None:
        self.observation.outcomes.setdefault(site, []).append(outcome)
        self.observation.computed_through.setdefault(site, origin.margins)


def _site_of_call(origin: _Origin) -> Site | None:
    """The code that made the call, unless that is in torch or in Weightsmith, or the inputs don't matter."""
    if not origin.follows_inputs:
        return None
    frame = _calling_frame()
    module = frame.f_globals.get("__name__", "")
    if module.partition(".")[0] in ("torch", "weightsmith"):
        return None
    kind: Literal["value", "size"] = "value" if origin.values else "size"
    return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti, module, kind)


def _calling_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in _DISPATCHING_MODULES:
        frame = frame.f_back
    return frame


def _forced_value(call: TorchCall, result: Any, force: Force) -> Any:
    if isinstance(result, bool):
        return not result
    if isinstance(result, int | float):
        return type(result)(force(result))
    # A list or an array, which is made from the tensor.
    tensor, *others = call.args
    if not isinstance(tensor, torch.Tensor):
        return call.function([force(each) for each in tensor], *others, **call.kwargs)
    if not tensor.numel():
        # It has found nothing, as `nonzero` may.
        tensor = tensor.new_zeros([max(size, 1) for size in tensor.shape])
    changed = ~tensor if tensor.dtype == torch.bool else force(tensor).to(tensor.dtype)
    return call.function(changed, *others, **call.kwargs)


def _constant(value: Any) -> str:
    """An argument that is no tensor, as text that is the same in every call."""
    if isinstance(value, int | float | str | torch.dtype | None):
        return repr(value)
    return type(value).__name__


def _is_deliberate(error: BaseException) -> bool:
    """Whether Python code has raised the error with a statement, or has ended the program."""
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    if traceback is None or isinstance(error, SystemExit):
        return True
    return dis.opname[traceback.tb_frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"


def _observe(model: ModelRunner, case: Case, traced: bool) -> Observation:
    """Not every model that runs can be traced or watched, and an exporter may still manage."""
    try:
        with model.isolated():
            return _watch(flat_module(model), case.inputs.values(), traced, ControlFlowObserver())
    except Exception as error:
        _require_working_torch()
        if traced:
            return _observe(model, case, traced=False)
        return Observation(uses_weights=True, failure=type(error).__name__)


def _watch(
    graph: FlatModule, inputs: Iterable[torch.Tensor], traced: bool, observer: ControlFlowObserver
) -> Observation:
    results: list[torch.Tensor] = []

    def forward(*given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The tracer passes tensors of its own.
        observer.mark_inputs(given)
        with observer:
            outputs = graph.outputs(*given)
        observer.mark_outputs(outputs)
        results.extend(outputs)
        return outputs

    graph.forward = forward
    copies = tuple(tensor.clone() for tensor in inputs)
    with warnings.catch_warnings(action="ignore"):
        if traced and any(isinstance(module, torch.jit.ScriptModule) for module in graph.modules()):
            # Only this tracer can call a compiled module.
            torch.jit.trace(graph, copies, check_trace=False)  # type: ignore[no-untyped-call]
        elif traced:
            trace_without_compiling(graph, copies)
        else:
            forward(*copies)
    observer.observation.is_traced = traced
    for index, output in enumerate(results):
        values = output.detach().to_dense().flatten()
        observer.observation.outputs[str(index)] = values[:: len(values) // _KEPT_VALUES + 1].clone()
    return observer.observation


@cache
def _require_working_torch() -> None:
    """Tell a model that can't be watched from a torch in which no model can, by watching a trivial one."""
    graph = FlatModule(torch.nn.Linear(1, 1), lambda model, inputs: (model(*inputs),))
    try:
        is_working = _watch(graph, [torch.ones(1, 1)], True, ControlFlowObserver()).uses_weights
    except Exception as error:
        raise unsupported_torch(f"tracing a model to find its branches fails with {error!r}") from error
    if not is_working:
        raise unsupported_torch("tracing a model shows none of its calls")


def _is_sized_by_value(call: TorchCall, operands: list[torch.Tensor]) -> bool:
    """Whether the result's shape depends on an operand's values."""
    if call.name == "__getitem__":
        return any(index.dtype == torch.bool for index in operands[1:])
    return call.name in _SIZED_BY_VALUE or (call.name == "where" and len(call.args) == 1)

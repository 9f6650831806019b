"""Whether a model would overflow if it ran in float16. The check loads float16 weights into float32."""

import heapq
from dataclasses import dataclass
from typing import Any

import torch

from weightsmith.checks.compare import output_error
from weightsmith.findings import Warn
from weightsmith.models.analysis.float16 import OVERFLOWS, InHalf, Visit, Width
from weightsmith.models.analysis.module_calls import CallStack, following_modules
from weightsmith.models.inputs import Tensors
from weightsmith.models.outputs import name_outputs
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.models.value_flow import CallWatcher, TorchCall, writes_in_place

_MOST_SUSPECTS = 4
# Masks are this low in every case, and must not hide the cases with large activations.
_MASK = -1e8
# An overflow that moves the outputs by no more than this does no harm.
_HARMLESS = 1e-2
# torch raises an error where one of these is asked to write a number that float16 can't hold.
_FILLS = {"masked_fill", "masked_fill_", "fill_", "full", "full_like", "new_full"}
# These attributes give the values of a tensor that was there before.
_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag", "grad"}


class OverflowWatch:
    """Notes the largest values while the check runs the model anyway, and looks closer only at those."""

    def __init__(self, model: ModelRunner, run: Runner) -> None:
        self._model = model
        self._run = run
        # The inputs that gave the largest values beyond float16's range, each with that value.
        self._suspects: list[tuple[float, Tensors]] = []

    def run(self, inputs: Tensors) -> Tensors:
        """Run the artifact, and keep the inputs if they lead to a value that float16 can't hold."""
        peak = _Peak()
        with peak:
            outputs = self._run(inputs)
        if peak.largest >= OVERFLOWS:
            suspects = [*self._suspects, (peak.largest, inputs)]
            self._suspects = heapq.nlargest(_MOST_SUSPECTS, suspects, key=lambda suspect: suspect[0])
        return outputs

    def warn(self, warn: Warn) -> None:
        """Warn if one of the kept inputs gives other outputs in float16."""
        for _, inputs in self._suspects:
            if cause := _harmful_overflow(self._model, inputs):
                warn(
                    "half-overflow",
                    f"run in float16, {cause}, and float16's largest is 65504. Load these weights into a "
                    "float32 model, use `dtype: bfloat16`, or have that code cast up with `.float()`.",
                )
                return


class _Peak(CallWatcher):
    """Finds the largest magnitude among a call's float32 results."""

    largest = 0.0

    def handle(self, call: TorchCall) -> Any:
        result = call.run()
        if "empty" in call.name or call.name in _VIEWS:
            return result
        values = result if type(result) in (tuple, list) else [result]
        for value in values:
            if type(value) is torch.Tensor and value.dtype == torch.float32 and value.layout == torch.strided:
                self._update(value)
        return result

    def _update(self, tensor: torch.Tensor) -> None:
        if tensor.is_nested or not tensor.numel():
            return
        low, high = float(tensor.amin()), float(tensor.amax())
        if low <= _MASK:
            low = -OVERFLOWS
        self.largest = max(self.largest, high, -low)


@dataclass(frozen=True)
class _Overflow:
    value: float
    description: str
    # Whether torch would raise an error here, in place of giving infinity.
    is_refused: bool


class _Saturation:
    """A `Visit` that makes infinite what float16 can't hold, and records where."""

    def __init__(self, calls: CallStack) -> None:
        self.overflows: list[_Overflow] = []
        self._calls = calls

    def __call__(self, name: str, arguments: list[Any], result: torch.Tensor, width: Width) -> torch.Tensor:
        if width != Width.HALF:
            return result
        beyond = (result.abs() >= OVERFLOWS) & result.isfinite()
        if not beyond.any():
            return result
        value = float(result[beyond][result[beyond].abs().argmax()])
        numbers = [argument for argument in arguments if type(argument) in (int, float)]
        is_refused = name in _FILLS and any(OVERFLOWS <= abs(number) < torch.inf for number in numbers)
        description = f"`{name.strip('_')}` in {self._calls.innermost} gives {value:.3g}"
        self.overflows.append(_Overflow(value, description, is_refused))
        saturated = torch.where(beyond, result * torch.inf, result)
        return result.copy_(saturated) if writes_in_place(name) else saturated


def _harmful_overflow(model: ModelRunner, inputs: Tensors) -> str:
    """Where the first overflow is, if overflow changes the outputs: a mask may well become infinite."""
    with following_modules(model.module) as calls:
        saturation = _Saturation(calls)
        actual = _run_in_half(model, inputs, saturation)
    overflows = saturation.overflows
    if not overflows:
        return ""
    if actual is not None:
        # Not the float32 outputs: a mask of float16's size changes the padded positions without any overflow.
        expected = _run_in_half(model, inputs, lambda name, arguments, result, width: result) or {}
        if all(output_error(actual[name], expected[name]) <= _HARMLESS for name in expected):
            refused = [overflow for overflow in overflows if overflow.is_refused]
            return refused[0].description if refused else ""
    # A very low value is more often a mask than the cause.
    return min(overflows, key=lambda overflow: overflow.value < 0).description


def _run_in_half(model: ModelRunner, inputs: Tensors, visit: Visit) -> Tensors | None:
    """The outputs, or None if the model's code fails, as it may well do on infinities."""
    copies = [inputs[name].clone() for name in model.tensors]
    try:
        with model.isolated(), InHalf(visit):
            return name_outputs(model.call(*copies), model.spec.outputs)
    except Exception:
        return None

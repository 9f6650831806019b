"""Whether a model would overflow if it ran in float16. The check loads float16 weights into float32."""

import heapq
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from weightsmith.checks.compare import output_error
from weightsmith.checks.warnings import Warn
from weightsmith.models.in_half import OVERFLOWS, InHalf, Width, writes_in_place
from weightsmith.models.inputs import Tensors
from weightsmith.models.outputs import name_outputs
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.models.running_module import running_module

_MOST_SUSPECTS = 4
# Masks are this low in every case, and must not hide the cases with large activations.
_MASK = -1e8
_HARMLESS = 1e-2
_FILLS = {"masked_fill", "masked_fill_", "fill_", "full", "full_like", "new_full"}


class OverflowWatch:
    """Notes the largest values while the check runs the model anyway, and looks closer only at those."""

    def __init__(self, model: ModelRunner, run: Runner) -> None:
        self._model, self._run = model, run
        self._suspects: list[tuple[float, Tensors]] = []

    def run(self, inputs: Tensors) -> Tensors:
        peaks = _Peaks()
        with peaks:
            outputs = self._run(inputs)
        if peaks.largest >= OVERFLOWS:
            suspects = [*self._suspects, (peaks.largest, inputs)]
            self._suspects = heapq.nlargest(_MOST_SUSPECTS, suspects, key=lambda each: each[0])
        return outputs

    def warn(self, warn: Warn) -> None:
        for _, inputs in self._suspects:
            if cause := self._overflow(inputs):
                warn(
                    "half-overflow",
                    f"run in float16, {cause}, and float16's largest is 65504. Load these weights into a "
                    "float32 model, use `dtype: bfloat16`, or have that code cast up with `.float()`.",
                )
                return

    def _overflow(self, inputs: Tensors) -> str:
        """Where the first overflow is, if overflow changes the outputs: a mask may well become infinite."""
        model = self._model
        found: list[tuple[bool, str]] = []
        refused: list[str] = []

        def saturate(name: str, given: list[Any], result: torch.Tensor, width: Width) -> torch.Tensor:
            if width != Width.HALF or not (beyond := (result.abs() >= OVERFLOWS) & result.isfinite()).any():
                return result
            value = float(result[beyond][result[beyond].abs().argmax()])
            found.append((value < 0, f"`{name.strip('_')}` in {place()} gives {value:.3g}"))
            # torch raises an error where it is asked to write such a number.
            if name in _FILLS and any(
                type(x) in (int, float) and OVERFLOWS <= abs(x) < torch.inf for x in given
            ):
                refused.append(found[-1][1])
            saturated = torch.where(beyond, result * torch.inf, result)
            return result.copy_(saturated) if writes_in_place(name) else saturated

        def outputs(note: Callable[..., torch.Tensor]) -> Tensors:
            given = [inputs[name].clone() for name in model.tensors]
            # Infinities may well make the model's code fail.
            with suppress(Exception), model.isolated(), InHalf(note):
                return name_outputs(model.call(*given), model.spec.outputs)
            return {}

        with running_module(model.module) as place:
            actual = outputs(saturate)
        # Not the float32 outputs: a mask of float16's size changes the padded positions without any overflow.
        expected = outputs(lambda name, given, result, width: result) if actual and found else {}
        is_harmless = actual and all(output_error(actual[n], expected[n]) <= _HARMLESS for n in expected)
        if is_harmless or not found:
            return next(iter(refused), "")
        # A very low value is more often a mask than the cause.
        return min(found, key=lambda each: each[0])[1]


class _Peaks(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.largest = 0.0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if torch.compiler.is_compiling() or "empty" in name or name == "__get__":
            return result
        for each in result if type(result) in (tuple, list) else [result]:
            if type(each) is torch.Tensor and each.dtype == torch.float32 and each.layout == torch.strided:
                self._note(each)
        return result

    def _note(self, tensor: torch.Tensor) -> None:
        if tensor.numel() and not tensor.is_nested:
            low, high = float(tensor.amin()), float(tensor.amax())
            self.largest = max(self.largest, high, -low if low > _MASK else OVERFLOWS)

"""Running a model whose weights are in float16 or bfloat16, on any CPU, with results rounded as on a GPU.

The tensors really have that type, so the model's code and torch do just what they do for its consumer. Only
products, which most CPUs compute very slowly in 16 bits, are computed in float32 and then rounded.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from weightsmith.models.analysis.module_calls import CallStack, following_modules
from weightsmith.models.inputs import Tensors
from weightsmith.models.runner import ModelRunner
from weightsmith.models.saved_state import same_values
from weightsmith.models.session import ModelInstance
from weightsmith.models.targets import UserCodeError
from weightsmith.models.torch_internals import map_leaves
from weightsmith.models.value_flow import CallWatcher, TorchCall, leaves, tensors_in, writes_in_place
from weightsmith.progress import Advance

_PRODUCTS = (
    "linear", "conv", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "lstm", "gru", "rnn",
    "scaled_dot_product_attention",
)  # fmt: skip
# A result that rounding changes by this share of its norm has lost nearly all its digits.
_UNDERFLOWN = 0.05


@dataclass(frozen=True)
class Loss:
    """A result that the 16-bit type can't hold."""

    description: str
    # Whether it is below the type's range. That is more often a mask than the cause of anything.
    is_negative: bool = False
    # Whether torch raises an error there, in place of giving infinity.
    is_refused: bool = False


class HalfRunner:
    """A `Runner` for a model whose module is in `dtype`. It casts the inputs, as its consumer has to."""

    def __init__(self, model: ModelRunner, dtype: str) -> None:
        self._model = model
        self._dtype: torch.dtype = getattr(torch, dtype)

    def __call__(self, inputs: Tensors) -> Tensors:
        return self._run(inputs, _Rounding(self._dtype))

    @property
    def runs_together(self) -> bool:
        return self._model.runs_together

    def together(self, inputs: Sequence[Tensors], advance: Advance) -> Iterator[tuple[int, Tensors]]:
        """As `ModelRunner.together`."""
        return self._model.together(inputs, advance, self)

    def first_loss(self, inputs: Tensors) -> Loss | None:
        """Where a call on these inputs first overflows or underflows, if it does."""
        with following_modules(self._model.module) as calls, suppress(UserCodeError):
            finder = _LossFinder(self._dtype, calls)
            self._run(inputs, finder)
        losses = finder.losses
        return min(losses, key=lambda loss: (not loss.is_refused, loss.is_negative), default=None)

    def _run(self, inputs: Tensors, rounding: "_Rounding") -> Tensors:
        with rounding:
            outputs = self._model.run(_cast(inputs, torch.float32, self._dtype))
        widened: Tensors = _cast(outputs, self._dtype, torch.float32)
        return widened


def to_float16(model: ModelInstance) -> None:
    """Do as `module.half()`, but spare the weights that their file must have kept in float32.

    What `prepare` has computed is in float32 too, but is not spared.
    """
    stored = model.unprepared().state_dict(keep_vars=True).values()
    kept = [tensor for tensor in stored if isinstance(tensor, torch.Tensor) and _needs_float32(tensor)]
    kept_ids = set(map(id, kept))
    own = {id(tensor): tensor for tensor in (*model.module.parameters(), *model.module.buffers())}
    # A prepared model is another copy, perhaps with other names, so its tensors are found by their values.
    of_copy = [tensor for tensor in kept if id(tensor) not in own]
    for tensor in own.values():
        is_kept = id(tensor) in kept_ids or any(same_values(tensor, each) for each in of_copy)
        if tensor.dtype == torch.float32 and not is_kept:
            tensor.data = tensor.data.half()


def _needs_float32(tensor: torch.Tensor) -> bool:
    if tensor.dtype != torch.float32:
        return False
    return not torch.allclose(tensor.data.half().float(), tensor, 0, 0, equal_nan=True)


def rounding_to(dtype: torch.dtype) -> CallWatcher:
    """Around a call of a module that is in this 16-bit type."""
    return _Rounding(dtype)


class _Rounding(CallWatcher):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def handle(self, call: TorchCall) -> Any:
        if not (call.name.startswith(_PRODUCTS) and self._can_widen(call)):
            try:
                return call.run()
            except NotImplementedError:
                # A GPU has more operators for 16 bits than a CPU.
                if not self._can_widen(call):
                    raise
        return _cast(self._widened_result(call), torch.float32, self._dtype)

    def _can_widen(self, call: TorchCall) -> bool:
        writes = writes_in_place(call.name) or "out" in call.kwargs or call.kwargs.get("inplace")
        return not writes and any(tensor.dtype == self._dtype for tensor in call.tensors())

    def _widened_result(self, call: TorchCall) -> Any:
        args, kwargs = _cast((call.args, call.kwargs), self._dtype, torch.float32)
        return call.function(*args, **kwargs)


class _LossFinder(_Rounding):
    """Also computes each call in float32, and records where the two differ by more than rounding."""

    def __init__(self, dtype: torch.dtype, calls: CallStack) -> None:
        super().__init__(dtype)
        self.losses: list[Loss] = []
        self._calls = calls
        self._limits = torch.finfo(dtype)

    def handle(self, call: TorchCall) -> Any:
        place = f"`{call.name.strip('_')}` in {self._calls.innermost}"
        try:
            result = super().handle(call)
        except RuntimeError:
            numbers = [each for each in leaves([call.args, call.kwargs]) if type(each) in (int, float)]
            for number in numbers:
                if self._limits.max < abs(number) < torch.inf:
                    self.losses.append(Loss(self._overflow(place, number), is_refused=True))
            raise
        if self._can_widen(call) and tensors_in(result) and "empty" not in call.name:
            # A random draw must not move on, and a call may take only the 16-bit type.
            with suppress(RuntimeError, TypeError), torch.random.fork_rng([]):
                for pair in zip(tensors_in(result), tensors_in(self._widened_result(call)), strict=False):
                    self._compare(place, *pair)
        return result

    def _compare(self, place: str, rounded: torch.Tensor, exact: torch.Tensor) -> None:
        if rounded.dtype != self._dtype or rounded.shape != exact.shape or not exact.numel():
            return
        beyond = exact[rounded.isinf() & exact.isfinite()]
        peak = float(exact.abs().max())
        if beyond.numel():
            value = float(beyond[beyond.abs().argmax()])
            self.losses.append(Loss(self._overflow(place, value), is_negative=float(beyond.max()) < 0))
        elif peak < self._limits.smallest_normal:
            scaled = exact.double() / (peak or 1)
            if (rounded.double() / (peak or 1) - scaled).norm() > _UNDERFLOWN * scaled.norm():
                self.losses.append(Loss(f"{place} gives at most {peak:.2g}, which is too small for the type"))

    def _overflow(self, place: str, value: float) -> str:
        return f"{place} gives {value:.3g}, and the type's largest is {self._limits.max:g}"


def _cast(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    """`value`, with each tensor of one type in it cast to another."""
    return map_leaves(torch.Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, value)

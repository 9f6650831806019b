"""Watches one call for what a traced graph would lose: where tensors or sizes become Python values."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from weightsmith.models.graph import flat_module
from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner

_TO_PYTHON = {
    "__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__", "item", "tolist", "numpy",
    "equal", "allclose", "is_nonzero",
}  # fmt: skip
# A trace keeps the number of pieces that these gave.
_TO_PIECES = {"unbind", "split", "chunk", "tensor_split"}
_TO_SIZE = {"size", "shape", "numel", "nelement", "__len__"}
_SIZED_BY_VALUE = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}
# These take a tensor only for its shape, type or device.
_LIKE = {
    "zeros_like",
    "ones_like",
    "empty_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_full",
    "new_empty",
}


@dataclass(frozen=True)
class Site:
    """A line of code that turns something about the inputs into a Python value."""

    file: str
    line: int
    module: str
    kind: Literal["value", "size"]


@dataclass
class Observation:
    # What Python got at each site, in order, and the sizes that this was computed from.
    outcomes: dict[Site, list[object]] = field(default_factory=dict)
    sizes: dict[Site, set[int]] = field(default_factory=dict)
    uses_weights: bool = False


@dataclass(frozen=True)
class _Origin:
    """What a tensor's elements, and its shape, were computed from."""

    values: bool = False
    weights: bool = False
    sizes: frozenset[int] = frozenset()
    shape_by_value: bool = False

    def __or__(self, other: "_Origin") -> "_Origin":
        return _Origin(
            self.values or other.values,
            self.weights or other.weights,
            self.sizes | other.sizes,
            self.shape_by_value or other.shape_by_value,
        )


# A tensor that no watched call has made was there before, or comes from compiled code.
_UNSEEN = _Origin(weights=True)


def observe(model: ModelRunner, case: Case, traced: bool) -> Observation:
    """One call of the source model. Only in a traced call are sizes tensors, and so seen."""

    def watched() -> Observation:
        # Not every model that runs can be traced or watched, and an exporter may still manage.
        for is_traced in dict.fromkeys([traced, False]):
            with suppress(Exception):
                return _watch(model, case, is_traced)
        return Observation(uses_weights=True)

    return model.remembered(["observation", model.key(case), traced], watched)


def remember_observation(model: ModelRunner, case: Case, seen: Observation) -> None:
    """Of a call that was not traced, so that `observe` needs none of its own."""
    model.remembered(["observation", model.key(case), False], lambda: seen)


def _watch(model: ModelRunner, case: Case, traced: bool) -> Observation:
    observer, graph = Observer(), flat_module(model)

    def forward(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with observer.of(inputs):
            outputs = graph.outputs(*inputs)
        observer.note_outputs(outputs)
        return outputs

    graph.forward = forward
    inputs = tuple(tensor.clone() for tensor in case.inputs.values())
    with model.isolated(), warnings.catch_warnings(action="ignore"):
        if traced:
            # As the ONNX exporter traces: `torch.jit.trace` would also compile a class for every module.
            torch.jit._get_trace_graph(graph, inputs)  # type: ignore[attr-defined, no-untyped-call]
        else:
            forward(*inputs)
    return observer.seen


class Observer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.origins: Any = WeakIdKeyDictionary()
        self.seen = Observation()

    def of(self, inputs: Iterable[torch.Tensor]) -> "Observer":
        for tensor in inputs:
            self.origins[tensor] = _Origin(values=True)
        return self

    def note_outputs(self, outputs: Iterable[torch.Tensor]) -> None:
        self.seen.uses_weights |= any(self.origin(output).weights for output in outputs)

    def origin(self, tensor: torch.Tensor) -> _Origin:
        found: _Origin = self.origins.get(tensor, _UNSEEN)
        return found

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(getattr(function, "__self__", None), "__name__", "")
        given = list(_tensors([args, kwargs]))
        origin = _Origin()
        for tensor in given:
            origin |= self.origin(tensor)
        follows_inputs = origin.values or bool(origin.sizes)
        if name in _TO_SIZE or name in _TO_PIECES:
            for size in _tensors(result) if name in _TO_SIZE else ():
                self.origins[size] = _size_origin(origin, int(size)) if follows_inputs else _Origin()
            if follows_inputs and (name == "__len__" or name in _TO_PIECES):
                count = int(result) if name == "__len__" else len(result)
                self._note(_size_origin(origin, count), count)
            if name in _TO_SIZE:
                return result
        if name in _TO_PYTHON or (name == "tensor" and given):
            self.seen.uses_weights |= origin.weights
            if follows_inputs:
                self._note(origin, result if isinstance(result, bool | int | float) else str(result)[:200])
        if name in _LIKE and len(given) == 1 and origin.values:
            origin = _Origin(sizes=frozenset(map(int, result.shape)), shape_by_value=origin.shape_by_value)
        elif origin.values and _is_sized_by_value(name, args, given):
            origin |= _Origin(shape_by_value=True)
        written = (
            [given[0], given[0]._base]
            if given and (name == "__setitem__" or name[-1:] == "_" != name[0])
            else []
        )
        for tensor in _tensors([result, written]):
            self.origins[tensor] = origin | self.origins.get(tensor, _Origin())
        return result

    def _note(self, origin: _Origin, outcome: object) -> None:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in ("torch._tensor", "torch.overrides"):
            frame = frame.f_back
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("torch", "weightsmith"):
            site = Site(
                frame.f_code.co_filename, frame.f_lineno, module, "value" if origin.values else "size"
            )
            self.seen.outcomes.setdefault(site, []).append(outcome)
            self.seen.sizes.setdefault(site, set()).update(origin.sizes)


def _size_origin(tensor: _Origin, size: int) -> _Origin:
    return _Origin(values=True) if tensor.shape_by_value else _Origin(sizes=frozenset([size]))


def _is_sized_by_value(name: str, args: Any, given: list[torch.Tensor]) -> bool:
    is_masking = name == "__getitem__" and any(index.dtype == torch.bool for index in given[1:])
    return name in _SIZED_BY_VALUE or is_masking or (name == "where" and len(args) == 1)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, slice):
        yield from _tensors([value.start, value.stop, value.step])
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)

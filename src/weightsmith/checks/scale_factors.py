"""Finding the sizes at which a `scale_factor` in float32 gives another size than torch's in float64.

Runtimes hold the factor in float32, where 90 * 0.7 is 63. For torch it is just under that, and so 62.
Such sizes are too rare for the odd ones to meet, but follow from the factor.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.checks.sizes import STRIDE, TooLargeError, Varied, free_dims, range_for, size_probe
from weightsmith.models.analysis.module_calls import CallStack, following_modules
from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import UserCodeError, user_code
from weightsmith.models.value_flow import CallWatcher, TorchCall

# A dimension without a `max` is searched up to this size, or to four times the example's.
_FURTHEST = 2**16
# The most sizes that are gone through, however large the `max`.
_MOST_SIZES = 2**22
# The most sizes at which the model is run in one search.
_MOST_TRIES = 6


@dataclass(frozen=True)
class _Axis:
    """One axis that a call of `interpolate` scales."""

    module: str
    factor: float
    # Its size before that.
    size: int


@dataclass(frozen=True)
class Misrounding:
    """A size of a dimension at which a factor in float32 gives another size."""

    dim: str
    size: int
    axis: _Axis
    # None if it is too large to try.
    case: Case | None

    def explain(self, model: ModelRunner, every: Sequence["Misrounding"]) -> str:
        """The cause, and the remedy for `every` dimension that has such a size."""
        axis = self.axis
        exact, rounded = _scaled(axis.size, axis.factor)
        text = (
            f"{axis.module[0].upper()}{axis.module[1:]} interpolates with scale_factor={axis.factor:g}, "
            f"which the file holds in float32. At {self.dim}={self.size} that scales {axis.size} to "
            f"{rounded:.0f}, and torch to {exact:.0f}. Give interpolate a `size` that is computed with "
            "integers, or make the axis static with `dynamic`"
        )
        if any(each.size <= max(range_for(model, each.dim).sizes) for each in every):
            return text
        ranges = ", ".join(each._range_before(model) for each in every)
        return f"{text}, or say which sizes the file is for: dims: {{{ranges}}}"

    def _range_before(self, model: ModelRunner) -> str:
        allowed = range_for(model, self.dim)
        size = allowed.size if isinstance(allowed.size, int) else list(allowed.size)
        keys = {"size": size} | allowed.limits | {"max": allowed.nearest(self.size - 1)}
        return f"{self.dim}: {{{', '.join(f'{key}: {value}' for key, value in keys.items())}}}"


def find_misroundings(model: ModelRunner, varied: Varied) -> list[Misrounding]:
    """For each dynamic dimension that has such a size in its range, the smallest that is found."""
    names = free_dims(model, varied)
    if not names or not _inexact_axes(model, model.example()):
        return []
    return [found for name in names if (found := _Search(model, name).smallest())]


class _Search:
    """Estimates the scaled axes' sizes along one dimension, and runs the model to confirm them."""

    def __init__(self, model: ModelRunner, dim: str) -> None:
        self._model = model
        self._dim = dim
        self._allowed = range_for(model, dim)
        self._example = model.example().dims[dim]
        # The scaled axes, by the dimension's size.
        self._known = {self._example: _inexact_axes(model, model.example())}
        self._tried = {self._example}

    def smallest(self) -> Misrounding | None:
        for size in (2 * self._example, self._example // 2, *self._allowed.sizes):
            if len(self._known) < 2:
                self._try(self._allowed.nearest(size))
        if len(self._known) < 2:
            return None
        step = self._allowed.multiple_of
        # A model with strides may take only their multiples, without the recipe saying so.
        for stride in (step, step * 8, step * STRIDE):
            for _ in range(_MOST_TRIES):
                estimate = min(self._estimates(stride), key=lambda each: each.size, default=None)
                if estimate is None:
                    return None
                try:
                    if found := self._confirm(estimate.size):
                        return self._first_of_its_run(found)
                except TooLargeError:
                    return estimate
        return None

    def _estimates(self, stride: int) -> Iterator[Misrounding]:
        """For each axis, the first untried size at which it should be misrounded."""
        most = self._allowed.max or max(_FURTHEST, 4 * self._example)
        sizes = np.arange(stride, min(most, stride * _MOST_SIZES) + 1, stride)
        sizes = sizes[(sizes >= (self._allowed.min or 0)) & ~np.isin(sizes, list(self._tried))]
        known = sorted(self._known)
        for place, axis in enumerate(self._known[self._example]):
            lengths = [self._known[size][place].size for size in known]
            slope = (lengths[-1] - lengths[0]) / (known[-1] - known[0])
            if not slope:
                continue
            beyond = sizes - sizes.clip(known[0], known[-1])
            estimated = np.rint(np.interp(sizes, known, lengths) + slope * beyond)
            exact, rounded = _scaled(estimated, axis.factor)
            for index in np.flatnonzero((exact != rounded) & (exact > 0))[:1]:
                there = dataclasses.replace(axis, size=int(estimated[index]))
                yield Misrounding(self._dim, int(sizes[index]), there, None)

    def _first_of_its_run(self, found: Misrounding) -> Misrounding:
        """Behind a stride, several sizes in a row give the axis the same length."""
        for _ in range(STRIDE):
            size = self._allowed.nearest(found.size - 1)
            earlier = self._confirm(size) if size < found.size else None
            if earlier is None:
                break
            found = earlier
        return found

    def _try(self, size: int) -> None:
        try:
            self._confirm(size)
        except TooLargeError:
            return

    def _confirm(self, size: int) -> Misrounding | None:
        """Run the model at this size. Raises TooLargeError."""
        case = size_probe(self._model, {self._dim: size})
        self._tried.add(size)
        if case is None:
            return None
        axes = _inexact_axes(self._model, case)
        if len(axes) == len(self._known[self._example]):
            self._known[size] = axes
        for axis in axes:
            exact, rounded = _scaled(axis.size, axis.factor)
            if exact != rounded:
                return Misrounding(self._dim, size, axis, case)
        return None


def _scaled(size: Any, factor: float) -> tuple[Any, Any]:
    """What a size, or an array of them, is scaled to by torch and in float32."""
    return np.floor(size * factor), np.floor(np.asarray(size, np.float32) * np.float32(factor))


def _inexact_axes(model: ModelRunner, case: Case) -> list[_Axis]:
    """The axes that the source model scales by a factor which float32 can't hold, in order."""

    def watch(source: ModelRunner) -> list[_Axis]:
        inputs = [tensor.clone() for tensor in case.inputs.values()]
        source.bind()
        try:
            with (
                source.isolated(),
                following_modules(source.module) as stack,
                user_code("running the model"),
                _Watcher(stack) as watcher,
            ):
                source.call(*inputs)
        except UserCodeError:
            # control_flow.py reports a model that can't be watched.
            return []
        axes: list[_Axis] = watcher.axes
        return axes

    return model.remembered(["scale factors", model.key(case)], watch)


class _Watcher(CallWatcher):
    def __init__(self, stack: CallStack) -> None:
        super().__init__()
        self._stack = stack
        self.axes: list[_Axis] = []

    def handle(self, call: TorchCall) -> Any:
        result = call.run()
        factors = call.kwargs.get("scale_factor")
        if call.name == "interpolate" and factors is not None:
            sizes = call.tensors()[0].shape[2:]
            if not isinstance(factors, list | tuple):
                factors = [factors] * len(sizes)
            for size, factor in zip(sizes, map(float, factors), strict=True):
                if float(np.float32(factor)) != factor:
                    self.axes.append(_Axis(str(self._stack.innermost), factor, size))
        return result

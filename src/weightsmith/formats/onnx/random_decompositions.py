"""While a model is exported, its random operators are decomposed into `randn_like` and `rand_like`.

The exporters lack some of the others and get some wrong: TorchScript computes `normal` in float64 and
rounds `randint` towards zero. Each function here has the signature of the one that it stands for.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from weightsmith.formats.onnx.exporter_internals import unvalidated_distributions


@contextmanager
def decomposing_random_ops() -> Iterator[None]:
    """In the block, torch's random functions are computed from standard normal and uniform numbers."""
    # A distribution tests its arguments with Python's `if`, at which dynamo stops.
    with unvalidated_distributions(), _DecomposeRandomOps():
        yield


class _DecomposeRandomOps(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _DECOMPOSITIONS and kwargs.get("generator") is None and kwargs.get("out") is None:
            options = {name: value for name, value in kwargs.items() if name not in ("generator", "out")}
            result = _DECOMPOSITIONS[function](*args, **options)
            if result is not None:
                return result
        return function(*args, **kwargs)


def _standard_uniform(like: Tensor) -> Tensor:
    return torch.rand_like(like, dtype=torch.float32)


def _uniform(like: Tensor, low: Any = 0.0, high: Any = 1.0, **bounds: float) -> Tensor:
    # torch calls the first bound `from`, which Python doesn't allow for a parameter.
    low = bounds.get("from", low)
    high = bounds.get("to", high)
    numbers: Tensor = _standard_uniform(like) * (high - low) + low
    return numbers


def _exponential(like: Tensor, lambd: float = 1.0) -> Tensor:
    # A uniform number can be 0, and a Gumbel number is the logarithm of this result.
    return (-torch.log(1 - _standard_uniform(like))).clamp(min=1e-7) / lambd


def _normal_like(like: Tensor, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    numbers: Tensor = torch.randn_like(like) * std + mean
    return numbers


def _normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    if size is None:
        # The sum has the shape to which both are broadcast.
        return _normal_like(mean + std, mean, std)
    return _normal_like(torch.zeros(size, **options), mean, std)


def _bernoulli(input: Tensor, p: Any = None) -> Tensor:
    probability = input if p is None else p
    return (_standard_uniform(input) < probability).to(input.dtype)


def _randint_like(input: Tensor, *bounds: int, dtype: Any = None, **options: Any) -> Tensor:
    named_bounds = [options[name] for name in ("low", "high") if name in options]
    # A single bound is `high`, and then `low` is 0.
    low, high = [0, *bounds, *named_bounds][-2:]
    numbers: Tensor = (_standard_uniform(input) * (high - low)).floor() + low
    return numbers.to(dtype or input.dtype)


def _randint(*arguments: Any, size: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    bounds = list(arguments)
    if size is None:
        size = bounds.pop()
    return _randint_like(torch.zeros(size), *bounds, dtype=dtype or torch.int64, **options)


def _dropout(
    spatial_axes: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    """Along the last `spatial_axes`, all is kept or dropped together. None if nothing would be drawn."""
    if not (training and 0 < p < 1):
        return None
    if spatial_axes == 2:
        # Without a batch, dropout2d still takes the first two axes for samples and channels.
        spatial_axes = min(spatial_axes, input.ndim - 2)
    like = input
    for axis in range(spatial_axes):
        like = like.narrow(-1 - axis, 0, 1)
    factor = _bernoulli(like, 1 - p) / (1 - p)
    if inplace:
        return input.mul_(factor)
    return input * factor


def _gumbel_softmax(
    logits: Tensor, tau: Any = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    soft: Tensor = ((logits - _exponential(logits).log()) / tau).softmax(dim)
    if hard:
        return torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0)
    return soft


def _in_place(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of `draw` that writes its result into its first argument."""
    return lambda tensor, *args, **kwargs: tensor.copy_(draw(tensor, *args, **kwargs))


# One that returns None leaves the call to torch.
_DECOMPOSITIONS: dict[Any, Callable[..., Tensor | None]] = {
    torch.normal: _normal,
    torch.bernoulli: _bernoulli,
    torch.randint: _randint,
    torch.randint_like: _randint_like,
    Tensor.bernoulli: _bernoulli,
    Tensor.bernoulli_: _in_place(lambda like, p=0.5: _bernoulli(like, p)),
    Tensor.exponential_: _in_place(_exponential),
    Tensor.normal_: _in_place(_normal_like),
    Tensor.uniform_: _in_place(_uniform),
    functional.dropout: partial(_dropout, 0),
    functional.dropout1d: partial(_dropout, 1),
    functional.dropout2d: partial(_dropout, 2),
    functional.dropout3d: partial(_dropout, 3),
    functional.gumbel_softmax: _gumbel_softmax,
}

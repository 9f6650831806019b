"""While a model is exported, its draws are spelled with `randn_like` and `rand_like`.

The exporters lack some of the others and get some wrong: TorchScript computes `normal` in float64 and
rounds `randint` towards zero.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


@contextmanager
def plain_draws() -> Iterator[None]:
    # A distribution tests its arguments with Python's `if`, at which dynamo stops.
    with mock.patch.object(torch.distributions.Distribution, "_validate_args", False), _Spelling():
        yield


class _Spelling(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _SPELLINGS and kwargs.get("generator") is None and kwargs.get("out") is None:
            given = {name: value for name, value in kwargs.items() if name not in ("generator", "out")}
            if (result := _SPELLINGS[function](*args, **given)) is not None:
                return result
        return function(*args, **kwargs)


def _uniform(like: Tensor) -> Tensor:
    return torch.rand_like(like, dtype=torch.float32)


def _exponential(like: Tensor, lambd: float = 1.0) -> Tensor:
    # A uniform number can be 0, and Gumbel noise takes the logarithm of this.
    return (-torch.log(1 - _uniform(like))).clamp(min=1e-7) / lambd


def _normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    like = mean + std if size is None else torch.zeros(size, **options)
    noise: Tensor = torch.randn_like(like) * std + mean
    return noise


def _bernoulli(input: Tensor, p: Any = None) -> Tensor:
    return (_uniform(input) < (input if p is None else p)).to(input.dtype)


def _randint_like(input: Tensor, *bounds: int, dtype: Any = None, **options: Any) -> Tensor:
    given = [0, *bounds, *(options[name] for name in ("low", "high") if name in options)]
    low, high = given[-2:]
    noise: Tensor = (_uniform(input) * (high - low)).floor() + low
    return noise.to(dtype or input.dtype)


def _randint(*given: Any, size: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    bounds, size = (given[:-1], given[-1]) if size is None else (given, size)
    return _randint_like(torch.zeros(size), *bounds, dtype=dtype or torch.int64, **options)


def _dropout(
    axes: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    """Along the last `axes`, all is kept or dropped together."""
    if not (training and 0 < p < 1):
        return None
    like = input
    # Without a batch, dropout2d still takes the first two axes for samples and channels.
    for axis in range(min(axes, input.ndim - 2) if axes == 2 else axes):
        like = like.narrow(-1 - axis, 0, 1)
    factor = _bernoulli(like, 1 - p) / (1 - p)
    return input.mul_(factor) if inplace else input * factor


def _gumbel_softmax(
    logits: Tensor, tau: Any = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    soft: Tensor = ((logits - _exponential(logits).log()) / tau).softmax(dim)
    return torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) if hard else soft


def _uniform_between(like: Tensor, *bounds: float, **named: float) -> Tensor:
    given = {"from": 0.0, "to": 1.0} | dict(zip(("from", "to"), bounds, strict=False)) | named
    return _uniform(like) * (given["to"] - given["from"]) + given["from"]


def _in_place(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda tensor, *args, **kwargs: tensor.copy_(draw(tensor, *args, **kwargs))


_SPELLINGS: dict[Any, Callable[..., Tensor | None]] = {
    torch.normal: _normal,
    torch.bernoulli: _bernoulli,
    torch.randint: _randint,
    torch.randint_like: _randint_like,
    Tensor.bernoulli: _bernoulli,
    Tensor.bernoulli_: _in_place(lambda like, p=0.5: _bernoulli(like, p)),
    Tensor.exponential_: _in_place(_exponential),
    Tensor.normal_: _in_place(lambda like, mean=0.0, std=1.0: torch.randn_like(like) * std + mean),
    Tensor.uniform_: _in_place(_uniform_between),
    functional.dropout: partial(_dropout, 0),
    functional.dropout1d: partial(_dropout, 1),
    functional.dropout2d: partial(_dropout, 2),
    functional.dropout3d: partial(_dropout, 3),
    functional.gumbel_softmax: _gumbel_softmax,
}

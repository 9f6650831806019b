"""Runs a float32 model while keeping track of the types that it would have after `model.half()`.

The values stay exact, so this is quick on any CPU. A tensor that would be in float16 says so when asked for
its dtype, which tells `x.to(torch.float32)` from `x.to(y.dtype)`.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

# The least value that rounds to infinity in float16.
OVERFLOWS = 65520.0
# These refuse mixed types. A model that passes them such inputs runs only under autocast, which gives
# float16.
_PRODUCTS = (
    "linear",
    "conv",
    "matmul",
    "__matmul__",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "einsum",
    "lstm",
    "gru",
)
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


class Width(IntEnum):
    HALF = 0
    # Made in float32, as a table of positions is.
    FLOAT = 1
    # Cast up from float16 by the model, or computed from such a tensor.
    CAST_UP = 2


# Is given the function's name, its arguments, a result and that result's width.
Visit = Callable[[str, list[Any], torch.Tensor, Width], torch.Tensor]


def writes_in_place(name: str) -> bool:
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


class InHalf(TorchFunctionMode):
    def __init__(self, visit: Visit) -> None:
        """`visit` sees each float32 result, and returns it or another to take its place."""
        super().__init__()
        self._visit = visit
        self._widths: Any = WeakIdKeyDictionary()

    def _width(self, tensor: torch.Tensor) -> Width:
        # A tensor that no call has made is a weight or an input.
        found: Width = self._widths.get(tensor, Width.HALF)
        return found

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if name == "__get__" and getattr(getattr(function, "__self__", None), "__name__", "") == "dtype":
            return (
                torch.float16 if _is_float(args[0]) and self._width(args[0]) == Width.HALF else args[0].dtype
            )
        given = tree_leaves([args, kwargs])
        width = self._result_width(name, given)
        function = torch.Tensor.float if name == "half" else function
        result = function(*map(_widened, args), **{key: _widened(each) for key, each in kwargs.items()})

        def noted(each: Any) -> Any:
            if not _is_float(each):
                return each
            if any(each is other for other in given) and self._width(each) != width:
                # A cast that does nothing here returns its argument, which must keep its own width.
                each = each.clone()
            each = self._visit(name, given, each, width)
            self._widths[each] = width
            return each

        if name == "__setitem__":
            noted(args[0])
        return type(result)(map(noted, result)) if type(result) in (tuple, list) else noted(result)

    def _result_width(self, name: str, given: list[Any]) -> Width:
        floats = [each for each in given if _is_float(each)]
        dtypes = [each for each in given if isinstance(each, torch.dtype)]
        if name == "half" or torch.float16 in dtypes:
            return Width.HALF
        if not floats:
            return Width.FLOAT
        first, is_new = self._width(floats[0]), name.startswith("new_") or name.endswith("_like")
        if name == "float" or torch.float32 in dtypes:
            return Width.FLOAT if is_new or first == Width.FLOAT else Width.CAST_UP
        if name in ("to", "type_as"):
            return self._width(floats[-1])
        if is_new or writes_in_place(name) or name.endswith("_as"):
            return first
        # As in torch's promotion, a tensor without axes yields to one that has some.
        widths = [self._width(each) for each in floats if each.ndim] or list(map(self._width, floats))
        return Width.HALF if name.startswith(_PRODUCTS) and Width.HALF in widths else max(widths)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.layout == torch.strided


def _widened(value: Any) -> Any:
    return torch.float32 if value is torch.float16 else value

"""Running a float32 model while keeping track of the types that it would have after `model.half()`.

The values stay exact, so this is quick on any CPU. A tensor that would be in float16 says so when asked for
its dtype, which tells `x.to(torch.float32)` from `x.to(y.dtype)`.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch

from weightsmith.models.value_flow import (
    CallWatcher,
    Labels,
    TorchCall,
    leaves,
    takes_only_the_shape,
    writes_in_place,
)

# These refuse mixed types. A model that passes them such inputs runs only under autocast, which gives
# float16.
_PRODUCTS = (
    "linear", "conv", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "lstm", "gru",
)  # fmt: skip


class Width(IntEnum):
    """The type that a float32 tensor would have in the float16 model, and why."""

    HALF = 0
    # Made in float32, as a table of positions is.
    FLOAT = 1
    # Cast up from float16 by the model, or computed from such a tensor.
    CAST_UP = 2


# Takes the function's name, its arguments, a result and that result's width.
Visit = Callable[[str, list[Any], torch.Tensor, Width], torch.Tensor]


class InHalf(CallWatcher):
    """While it is entered, each float32 result gets a `Width`."""

    def __init__(self, visit: Visit) -> None:
        """`visit` sees each float32 result, and returns it or another to take its place."""
        super().__init__()
        self._visit = visit
        # A tensor that no call has made is a weight or an input.
        self._widths = Labels(default=Width.HALF)

    def handle(self, call: TorchCall) -> Any:
        if call.name == "dtype":
            return self._pretended_dtype(call.args[0])
        arguments = list(leaves([call.args, call.kwargs]))
        width = self._result_width(call.name, arguments)
        result = _run_in_float32(call)

        def label(value: Any) -> Any:
            if not _is_float32(value):
                return value
            if any(value is argument for argument in arguments) and self._widths[value] != width:
                # A cast that does nothing here returns its argument, which must keep its own width.
                value = value.clone()
            value = self._visit(call.name, arguments, value, width)
            self._widths[value] = width
            return value

        if call.name == "__setitem__":
            label(call.args[0])
        if type(result) in (tuple, list):
            return type(result)(map(label, result))
        return label(result)

    def _pretended_dtype(self, tensor: torch.Tensor) -> torch.dtype:
        if _is_float32(tensor) and self._widths[tensor] == Width.HALF:
            return torch.float16
        return tensor.dtype

    def _result_width(self, name: str, arguments: list[Any]) -> Width:
        floats = [argument for argument in arguments if _is_float32(argument)]
        dtypes = [argument for argument in arguments if isinstance(argument, torch.dtype)]
        if name == "half" or torch.float16 in dtypes:
            return Width.HALF
        if not floats:
            return Width.FLOAT
        first = self._widths[floats[0]]
        if name == "float" or torch.float32 in dtypes:
            if takes_only_the_shape(name) or first == Width.FLOAT:
                return Width.FLOAT
            return Width.CAST_UP
        if name in ("to", "type_as"):
            return self._widths[floats[-1]]
        if takes_only_the_shape(name) or writes_in_place(name) or name.endswith("_as"):
            return first
        # As in torch's promotion, a tensor without axes yields to one that has some.
        deciding = [tensor for tensor in floats if tensor.ndim] or floats
        widths = [self._widths[tensor] for tensor in deciding]
        if name.startswith(_PRODUCTS) and Width.HALF in widths:
            return Width.HALF
        return max(widths)


def _run_in_float32(call: TorchCall) -> Any:
    """Run the call with float32 wherever it asks for float16."""
    function = torch.Tensor.float if call.name == "half" else call.function
    keywords = {name: _widened(value) for name, value in call.kwargs.items()}
    return function(*map(_widened, call.args), **keywords)


def _is_float32(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.layout == torch.strided


def _widened(value: Any) -> Any:
    return torch.float32 if value is torch.float16 else value

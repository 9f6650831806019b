"""Computing with complex tensors as pairs of real ones, while a model is exported.

The TorchScript exporter has no complex numbers, and dynamo has only some of their operators. The model's code
still gets complex tensors, made by `torch.complex`, but the functions here compute from their parts. An
exporter drops what nothing reads, so it meets a complex tensor only if another function has taken one.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from weightsmith.models.torch_internals import change_count, map_leaves
from weightsmith.models.value_flow import function_name

# It gets a Pair for each complex tensor, and returns one for each. None leaves the call to torch.
Rule = Callable[..., Any]

_REAL_DTYPES = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


@dataclass(frozen=True, eq=False)
class Pair:
    """The parts of a complex operand. Those of a result are tensors; an operand's may be numbers."""

    real: Any
    imag: Any

    def map(self, function: Callable[[Tensor], Tensor]) -> "Pair":
        return Pair(function(self.real), function(self.imag))

    def stacked(self) -> Tensor:
        """As `torch.view_as_real` lays it out."""
        return torch.stack([self.real, self.imag], self.real.ndim)


class RealArithmetic(TorchFunctionMode):
    """In the block, functions of complex tensors are computed from real ones."""

    def __init__(self, rules: Mapping[Any, Rule]) -> None:
        """`rules` has further functions to replace, whatever their arguments are."""
        super().__init__()
        self._rules = {**_RULES_FOR_REAL_ARGUMENTS, **rules}
        # By a tensor's id. The entry holds the tensor, so no other gets that id.
        self._known: dict[int, _Known] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function_name(function)
        rule = self._rules.get(function)
        if rule is None and not _has_complex([*args, *kwargs.values()]):
            return function(*args, **kwargs)
        if rule is None and name in _RULES:
            rule = partial(_RULES[name], function)

        result = None
        if rule is not None and kwargs.get("out") is None:
            operands = [self._split(value) for value in args]
            options = {key: self._split(value) for key, value in kwargs.items() if key != "out"}
            if "input" in options:
                operands.insert(0, options.pop("input"))
            result = rule(*operands, **options)
        if result is None:
            args, kwargs = map_leaves(Tensor, self._current, (args, kwargs))
            return function(*args, **kwargs)
        if name in _IN_PLACE:
            self._known[id(args[0])] = _Known(args[0], self._join(result))
            return args[0]
        return map_leaves(Pair, self._join, result)

    def _current(self, tensor: Tensor) -> Tensor:
        """The tensor that has this one's values, after the changes that were made to it in place."""
        known = self._known.get(id(tensor))
        if known is not None and isinstance(known.value, Tensor):
            return known.value
        return tensor

    def _split(self, value: Any) -> Any:
        """The argument with a Pair for each complex tensor and number."""
        if not _has_complex([value]) or isinstance(value, torch.dtype):
            return value
        if isinstance(value, list | tuple):
            return [self._split(item) for item in value]
        if isinstance(value, complex):
            return Pair(value.real, value.imag)
        tensor = self._current(value)
        known = self._known.get(id(tensor))
        # A function without a rule may have written into it.
        if known is not None and isinstance(known.value, Pair) and known.changes == change_count(tensor):
            return known.value
        return _view_as_complex(torch.view_as_real(tensor.resolve_conj()))

    def _join(self, parts: Pair) -> Tensor:
        # Copies, since the model may go on to write into the tensors that the parts came from.
        parts = parts.map(Tensor.clone)
        tensor = torch.complex(parts.real, parts.imag)
        self._known[id(tensor)] = _Known(tensor, parts, change_count(tensor))
        return tensor


@dataclass(frozen=True, eq=False)
class _Known:
    """What a complex tensor stands for: its parts, or another tensor if it was to be changed in place."""

    tensor: Tensor
    value: Pair | Tensor
    changes: int = 0


def _has_complex(values: Sequence[Any]) -> bool:
    for value in values:
        if isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex()):
            return True
        if isinstance(value, torch.dtype) and value.is_complex:
            return True
        if isinstance(value, list | tuple) and _has_complex(value):
            return True
    return False


# Making complex tensors.


def _complex(real: Tensor, imag: Tensor) -> Pair:
    # The sums broadcast each part to the shape of both.
    return Pair(real + torch.zeros_like(imag), imag + torch.zeros_like(real))


def _polar(abs: Tensor, angle: Tensor) -> Pair:
    return Pair(abs * angle.cos(), abs * angle.sin())


def _view_as_complex(input: Tensor) -> Pair:
    return Pair(input.select(-1, 0), input.select(-1, 1))


def _atan2(y: Tensor, other: Tensor) -> Tensor:
    """The exporters' own gives NaN at the origin, or -pi on the negative axis."""
    x = other
    is_steep = y.abs() > x.abs()
    divisor = torch.where(is_steep, y, x)
    # The quotient stays within 1, so it can't overflow float16.
    angle = torch.atan(torch.where(is_steep, x, y) / (divisor + (divisor == 0).to(divisor.dtype)))
    half_turn = math.pi - 2 * math.pi * (y < 0).to(angle.dtype)
    return torch.where(is_steep, half_turn / 2 - angle, angle + half_turn * (x < 0).to(angle.dtype))


# Arithmetic.


def _as_pair(value: Any) -> Pair:
    if isinstance(value, Pair):
        return value
    return Pair(value, torch.zeros_like(value) if isinstance(value, Tensor) else 0.0)


def _add(input: Any, other: Any, alpha: Any = 1) -> Pair:
    first = _as_pair(input)
    second = _as_pair(other if alpha == 1 else _multiply(other, alpha))
    return Pair(first.real + second.real, first.imag + second.imag)


def _subtract(input: Any, other: Any, alpha: Any = 1) -> Pair:
    return _add(input, other, _multiply(alpha, -1))


def _multiply(input: Any, other: Any, times: Callable[[Any, Any], Any] = operator.mul) -> Any:
    if isinstance(input, Pair) and isinstance(other, Pair):
        return Pair(
            times(input.real, other.real) - times(input.imag, other.imag),
            times(input.real, other.imag) + times(input.imag, other.real),
        )
    if isinstance(input, Pair):
        return input.map(lambda part: times(part, other))
    if isinstance(other, Pair):
        return other.map(lambda part: times(input, part))
    return times(input, other)


def _divide(input: Any, other: Any, rounding_mode: None = None) -> Pair:
    if not isinstance(other, Pair):
        return _as_pair(input).map(lambda part: part / other)
    return _divide(_multiply(input, _conjugate(other)), _squared_magnitude(other))


def _power(input: Any, exponent: Any) -> Pair | None:
    if not isinstance(input, Pair) or isinstance(exponent, Pair):
        return None
    return _polar(_magnitude(input) ** exponent, _angle(input) * exponent)


def _conjugate(z: Pair) -> Pair:
    return Pair(z.real, -z.imag)


def _squared_magnitude(z: Pair) -> Any:
    return z.real * z.real + z.imag * z.imag


def _magnitude(z: Pair) -> Tensor:
    return torch.sqrt(_squared_magnitude(z))


def _angle(z: Pair) -> Tensor:
    return _atan2(z.imag, z.real)


def _sign(z: Pair) -> Pair:
    magnitude = _magnitude(z)
    return _divide(z, magnitude + (magnitude == 0).to(magnitude.dtype))


def _where(condition: Tensor, input: Any, other: Any) -> Pair:
    first, second = _as_pair(input), _as_pair(other)
    return Pair(
        torch.where(condition, first.real, second.real), torch.where(condition, first.imag, second.imag)
    )


def _einsum(equation: str, *operands: Any) -> Pair | None:
    if len(operands) != 2:
        return None
    product: Pair = _multiply(*operands, times=partial(torch.einsum, equation))
    return product


def _assign(z: Pair, index: Any, value: Any) -> Pair:
    result, parts = z.map(Tensor.clone), _as_pair(value)
    result.real[index] = parts.real
    result.imag[index] = parts.imag
    return result


# Functions that are applied to the parts as they are.


def _on_each_part(function: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
    """For a function that is linear in its first argument, which is a tensor or a list of them."""
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return None

    def apply(part: Callable[[Pair], Any]) -> Any:
        # Other complex arguments lend only their shape, as in `view_as`.
        others, options = map_leaves(Pair, part, (args, kwargs))
        if isinstance(first, list):
            return function([part(_as_pair(item)) for item in first], *others, **options)
        return function(part(first), *others, **options)

    if not isinstance(first, Pair | list):
        return None
    real, imag = apply(lambda z: z.real), apply(lambda z: z.imag)
    if isinstance(real, Tensor):
        return Pair(real, imag)
    return tuple(Pair(*parts) for parts in zip(real, imag, strict=True))


def _pad(function: Any, z: Pair, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Pair:
    fill = _as_pair(value or 0.0)
    return Pair(function(z.real, pad, mode, fill.real), function(z.imag, pad, mode, fill.imag))


def _of_real_part(function: Any, z: Pair, *args: Any, **kwargs: Any) -> Any:
    return function(z.real, *args, **kwargs)


def _convert(function: Any, source: Any, *args: Any, **kwargs: Any) -> Pair | None:
    """For `to`, `type` and `type_as`. Devices and layouts don't matter in a graph."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Pair):
            return _as_pair(source).map(partial(Tensor.to, dtype=value.real.dtype))
        if isinstance(value, torch.dtype) and value.is_complex:
            return _as_pair(source).map(partial(Tensor.to, dtype=_REAL_DTYPES[value]))
        if isinstance(value, torch.dtype | Tensor):
            return None
    return _as_pair(source) if function is Tensor.to else None


def _zeros(function: Any, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    if dtype is None:
        return _on_each_part(function, *args, **kwargs)
    args = map_leaves(Pair, lambda z: z.real, args)
    if not dtype.is_complex:
        return function(*args, dtype=dtype, **kwargs)
    return _as_pair(function(*args, dtype=_REAL_DTYPES[dtype], **kwargs))


def _swapped(rule: Rule) -> Rule:
    return lambda first, second: rule(second, first)


def _by_name(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in rules.items() for name in names.split()}


def _replacing(rule: Rule) -> Rule:
    """The rule, as one that is also given the function that it stands for."""
    return lambda function, *args, **kwargs: rule(*args, **kwargs)


_RULES_FOR_REAL_ARGUMENTS: dict[Any, Rule] = {
    torch.complex: _complex,
    torch.polar: _polar,
    torch.view_as_complex: _view_as_complex,
    torch.atan2: _atan2,
    Tensor.atan2: _atan2,
}
_ARITHMETIC = _by_name(
    {
        "add __add__ __radd__ add_ __iadd__": _add,
        "sub __sub__ sub_ __isub__": _subtract,
        "__rsub__": _swapped(_subtract),
        "mul multiply __mul__ __rmul__ mul_ __imul__": _multiply,
        "div divide true_divide __truediv__ __div__ div_ __itruediv__ __idiv__": _divide,
        "__rtruediv__ __rdiv__": _swapped(_divide),
        "matmul bmm __matmul__": partial(_multiply, times=torch.matmul),
        "einsum": _einsum,
        "pow __pow__": _power,
        "square": lambda z: _multiply(z, z),
        "exp": lambda z: _polar(z.real.exp(), z.imag),
        "conj conj_physical": _conjugate,
        "abs absolute __abs__": _magnitude,
        "angle": _angle,
        "sgn": _sign,
        "real": lambda z: z.real,
        "imag": lambda z: z.imag,
        "view_as_real": Pair.stacked,
        "where": lambda *args, **kwargs: None if isinstance(args[0], Pair) else _where(*args, **kwargs),
        "ones_like": lambda z, **options: None if options else _as_pair(torch.ones_like(z.real)),
        "__setitem__": _assign,
    }
)
_IN_PLACE = {
    "add_", "__iadd__", "sub_", "__isub__", "mul_", "__imul__", "div_", "__itruediv__", "__idiv__",
    "__setitem__",
}  # fmt: skip
_LINEAR = (
    "__getitem__ select narrow index_select gather split chunk unbind cat concat concatenate stack "
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as repeat tile "
    "repeat_interleave permute transpose swapaxes movedim moveaxis t T mT flip roll unfold "
    "contiguous clone detach cpu resolve_conj neg __neg__ sum mean cumsum"
)
# For calls with a complex argument, by the function's name. Each is first given that function.
_RULES: dict[str, Rule] = {name: _replacing(rule) for name, rule in _ARITHMETIC.items()} | _by_name(
    {
        _LINEAR: _on_each_part,
        "shape size numel __len__": _of_real_part,
        "to type type_as": _convert,
        "zeros zeros_like new_zeros": _zeros,
        "pad": _pad,
    }
)

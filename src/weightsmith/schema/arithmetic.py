"""The arithmetic that recipes may hold, in sizes and in `${calc:...}`. It is parsed, and never run."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

_LONGEST = 200
_LARGEST_EXPONENT = 64
_LARGEST_NUMBER = 1 << 128


def _floor_divide(left: float, right: float) -> int:
    return int(left // right)


def _power(base: float, exponent: float) -> Any:
    if abs(exponent) > _LARGEST_EXPONENT:
        raise OverflowError
    return base**exponent


_ON_SIZES: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: _floor_divide,
}
_ON_NUMBERS: dict[type, Callable[..., Any]] = _ON_SIZES | {
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
}


def is_size_expression(text: str) -> bool:
    """Whether the text is made of names and whole numbers with + - * //."""
    return _parse(text, of_sizes=True) is not None


def names_in(expression: str) -> list[str]:
    """The names in an expression over sizes. Raises ValueError if it is none."""
    nodes = ast.walk(_size_expression(expression))
    return list(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name)))


def size_of(expression: str, sizes: Mapping[str, int]) -> int:
    """The value of an expression over these sizes. Raises ValueError if it has none, or is negative."""
    size = int(_value(expression, _size_expression(expression), sizes))
    if size < 0:
        raise ValueError(f"'{expression}' comes to {size}, and a size can't be negative")
    return size


def calculate(expression: str) -> float:
    """The value of an expression over numbers, which may be fractions. Raises ValueError."""
    tree = _parse(expression, of_sizes=False)
    if tree is None:
        raise ValueError(
            f"expected numbers with + - * // / % ** and brackets, not '{expression[:_LONGEST]}'. "
            "Write a key's value as ${a.b}, and a negative number before ** in brackets."
        )
    return _value(expression, tree, {})


def _size_expression(expression: str) -> ast.expr:
    tree = _parse(expression, of_sizes=True)
    if tree is None:
        raise ValueError(
            "expected a size, or an expression over dimensions and whole numbers with + - * //, "
            f"not '{expression[:_LONGEST]}'"
        )
    return tree


@cache
def _parse(expression: str, of_sizes: bool) -> ast.expr | None:
    is_allowed = _is_part_of_size if of_sizes else _is_part_of_number
    if len(expression) <= _LONGEST and "#" not in expression:
        with suppress(SyntaxError, ValueError):
            tree = ast.parse(expression.strip(), mode="eval").body
            if all(map(is_allowed, ast.walk(tree))):
                return tree
    return None


def _is_part_of_size(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) is int
    return isinstance(node, (ast.BinOp, ast.Name, ast.Load, *_ON_SIZES))


def _is_part_of_number(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value):
            return type(value) in (int, float)
        case ast.UnaryOp(operand=ast.BinOp(op=ast.Pow())):
            # Values are pasted in as text, so `${x} ** 2` would be -9 for x = -3.
            return False
    return isinstance(node, (ast.BinOp, ast.UnaryOp, *_ON_NUMBERS))


def _value(expression: str, tree: ast.expr, sizes: Mapping[str, int]) -> float:
    try:
        return _evaluate(tree, sizes)
    except ZeroDivisionError:
        raise ValueError(f"'{expression}' divides by zero") from None
    except OverflowError:
        raise ValueError(f"'{expression}' comes to a number that is too large, or not a real one") from None


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> float:
    match node:
        case ast.BinOp(left, operation, right):
            value = _ON_NUMBERS[type(operation)](_evaluate(left, sizes), _evaluate(right, sizes))
        case ast.UnaryOp(operation, operand):
            value = _ON_NUMBERS[type(operation)](_evaluate(operand, sizes))
        case ast.Name(name):
            value = sizes[name]
        case _:
            value = ast.literal_eval(node)
    if isinstance(value, complex) or abs(value) > _LARGEST_NUMBER or not math.isfinite(value):
        raise OverflowError
    number: float = value
    return number

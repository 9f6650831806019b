"""Sizes of dimensions, some of which follow from others, as in `total: past + sequence`."""

import ast
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache

from weightsmith.errors import WeightsmithError

# A size, sizes to check, or an expression.
DimSpec = int | tuple[int, ...] | str

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_LONGEST_EXPRESSION = 200


class SizeError(WeightsmithError):
    """A dimension's expression has no valid result for these sizes."""

    def __init__(self, dim: str, problem: str) -> None:
        # Both go to the base class, so that the error can be pickled.
        super().__init__(dim, problem)
        self.key = f"dims.{dim}"
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


def operands(size: DimSpec | None) -> list[str]:
    """The dimensions that an expression names. Raises ValueError if the expression is not valid."""
    if not isinstance(size, str):
        return []
    return list(dict.fromkeys(node.id for node in ast.walk(_parse(size)) if isinstance(node, ast.Name)))


def with_operands(names: Iterable[str], dims: Mapping[str, DimSpec]) -> list[str]:
    """The names, followed by all the dimensions that their expressions depend on."""
    needed = list(dict.fromkeys(names))
    # The loop also visits the names that it appends.
    for name in needed:
        needed += [operand for operand in operands(dims.get(name)) if operand not in needed]
    return needed


def example_sizes(dims: Mapping[str, DimSpec]) -> dict[str, int]:
    """One size for each dimension: the first of those that it lists, or the result of its expression."""
    sizes = {}
    for name, size in dims.items():
        if isinstance(size, int):
            sizes[name] = size
        elif not isinstance(size, str):
            sizes[name] = size[0]
    return derive(dims, sizes)


def derive(dims: Mapping[str, DimSpec], sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, with each dimension that is an expression computed from the others. Raises SizeError."""

    def size_of(name: str) -> int:
        expression = dims.get(name)
        if not isinstance(expression, str):
            return sizes[name]
        try:
            size = _evaluate(_parse(expression), size_of)
        except ZeroDivisionError:
            raise SizeError(name, f"'{expression}' divides by zero") from None
        if size < 0:
            raise SizeError(name, f"'{expression}' comes to {size}, and a size can't be negative")
        return size

    return {name: size_of(name) for name in dict.fromkeys([*sizes, *dims])}


@cache
def _parse(expression: str) -> ast.expr:
    """Parse an expression without running it. `_evaluate` does the arithmetic."""
    if len(expression) <= _LONGEST_EXPRESSION:
        with suppress(SyntaxError, ValueError):
            tree = ast.parse(expression.strip(), mode="eval").body
            if all(map(_is_allowed, ast.walk(tree))):
                return tree
    raise ValueError(
        f"expected a size, or an expression over dimensions and whole numbers with + - * //, "
        f"not '{expression[:_LONGEST_EXPRESSION]}'"
    )


def _is_allowed(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) is int
    return isinstance(node, (ast.BinOp, ast.Name, ast.Load, *_OPERATORS))


def _evaluate(node: ast.expr, size_of: Callable[[str], int]) -> int:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left, size_of), _evaluate(node.right, size_of))
    if isinstance(node, ast.Name):
        return size_of(node.id)
    return int(ast.literal_eval(node))

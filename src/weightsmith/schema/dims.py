"""Sizes of dimensions, some of which follow from others, as in `total: past + sequence`."""

import ast
import operator
from collections.abc import Callable, Iterable, Mapping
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
_LONGEST = 200


class SizeError(WeightsmithError):
    """An expression has no valid result for these sizes."""


@cache
def _parse(expression: str) -> ast.expr:
    """Parse an expression without running it. `_evaluate` does the arithmetic."""
    try:
        tree = ast.parse(expression.strip() if len(expression) <= _LONGEST else "", mode="eval").body
    except (SyntaxError, ValueError):
        tree = None
    if tree is None or not all(
        isinstance(node, (ast.BinOp, ast.Name, ast.Load, *_OPERATORS))
        or (isinstance(node, ast.Constant) and type(node.value) is int)
        for node in ast.walk(tree)
    ):
        raise ValueError(
            f"expected a size, or an expression over dimensions and whole numbers with + - * //, "
            f"not '{expression[:_LONGEST]}'"
        )
    return tree


def operands(size: DimSpec | None) -> list[str]:
    """The dimensions that an expression names. Raises ValueError if the expression is not valid."""
    if not isinstance(size, str):
        return []
    return list(dict.fromkeys(node.id for node in ast.walk(_parse(size)) if isinstance(node, ast.Name)))


def with_operands(names: Iterable[str], dims: Mapping[str, DimSpec]) -> list[str]:
    """The names, followed by all the dimensions that their expressions depend on."""
    found = list(dict.fromkeys(names))
    for name in found:
        found += [other for other in operands(dims.get(name)) if other not in found]
    return found


def example_sizes(dims: Mapping[str, DimSpec]) -> dict[str, int]:
    given = {name: size for name, size in dims.items() if not isinstance(size, str)}
    return derive(dims, {name: size if isinstance(size, int) else size[0] for name, size in given.items()})


def derive(dims: Mapping[str, DimSpec], sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, with each expression worked out anew."""

    def size_of(name: str) -> int:
        if not isinstance(expression := dims.get(name), str):
            return sizes[name]
        try:
            size = _evaluate(_parse(expression), size_of)
        except ZeroDivisionError:
            raise SizeError(f"dims.{name}: '{expression}' divides by zero") from None
        if size < 0:
            raise SizeError(f"dims.{name}: '{expression}' comes to {size}, and a size can't be negative")
        return size

    return {name: size_of(name) for name in dict.fromkeys([*sizes, *dims])}


def _evaluate(node: ast.expr, size_of: Callable[[str], int]) -> int:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left, size_of), _evaluate(node.right, size_of))
    return size_of(node.id) if isinstance(node, ast.Name) else int(ast.literal_eval(node))

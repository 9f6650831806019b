"""Reading a model's source code around a line that is running."""

import ast
import inspect
import linecache
from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import Any

_MOST_NUMBERS = 8


def only_guards(file: str, line: int) -> bool:
    """Whether the line asserts something, or tests it only to raise."""
    statement = _statement_at(file, line)
    if isinstance(statement, ast.If):
        leaves_early = any(isinstance(node, ast.Return) for each in statement.body for node in ast.walk(each))
        return isinstance(statement.body[-1], ast.Raise) and not leaves_early
    return isinstance(statement, ast.Assert | ast.Raise)


def insists_on(function: str, file: str, line: int) -> bool:
    """Whether the line is `assert function()`, or an `if not function():` that ends in a raise or an exit."""
    match _statement_at(file, line):
        case ast.Assert(test):
            return any(_is_call_of(function, part) for part in _joined_parts(test))
        case ast.If(test, [*_, last]):
            ends = isinstance(last, ast.Raise) or (
                isinstance(last, ast.Expr) and _is_call_of("exit", last.value)
            )
            negations = [part for part in _joined_parts(test) if isinstance(part, ast.UnaryOp)]
            return ends and any(_is_call_of(function, part.operand) for part in negations)
    return False


def computes_device(file: str, line: int) -> bool:
    """Whether the line is known to make calls, none of which has a plain "cpu" for its device type."""
    calls = _calls_at(file, line)
    for call in calls:
        named = [keyword.value for keyword in call.keywords if keyword.arg == "device_type"]
        if any(isinstance(each, ast.Constant) and each.value == "cpu" for each in [*call.args[:1], *named]):
            return False
    return bool(calls)


def special_numbers(frame: FrameType) -> list[float]:
    """The numbers that the running function goes on to test for equality, as in `token == self.end_id`."""
    operands = _compared_from(frame.f_code.co_filename, frame.f_lineno)
    if not operands:
        return []
    names = frame.f_globals | dict(frame.f_locals)
    numbers = (number for operand in operands for number in _numbers_of(_value_of(operand, names)))
    return list(dict.fromkeys(numbers))[:_MOST_NUMBERS]


@cache
def _nodes(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError):
        return []


@cache
def _statement_at(file: str, line: int) -> ast.stmt | None:
    """The statement that starts last among those around the line."""
    around = [node for node in _nodes(file) if isinstance(node, ast.stmt) and _holds(node, line)]
    return max(around, key=lambda node: (node.lineno, -node.col_offset), default=None)


@cache
def _calls_at(file: str, line: int) -> list[ast.Call]:
    return [node for node in _nodes(file) if isinstance(node, ast.Call) and _holds(node, line)]


def _joined_parts(test: ast.expr) -> list[ast.expr]:
    """The conditions that `and` and `or` join."""
    if isinstance(test, ast.BoolOp):
        return [part for value in test.values for part in _joined_parts(value)]
    return [test]


def _is_call_of(function: str, node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == function


def _holds(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


@cache
def _compared_from(file: str, line: int) -> list[ast.expr]:
    """The operands of `==`, `!=`, `in` and `case`, from this line to the end of its function."""
    functions = [node for node in _nodes(file) if isinstance(node, ast.FunctionDef) and _holds(node, line)]
    operands: list[ast.expr] = []
    for node in ast.walk(functions[-1]) if functions else ():
        if isinstance(node, ast.MatchValue) and node.lineno >= line:
            operands.append(node.value)
        elif isinstance(node, ast.Compare) and (node.end_lineno or line) >= line:
            is_equality = isinstance(node.ops[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn)
            operands += [node.left, *node.comparators] if is_equality else []
    return operands


def _value_of(node: ast.expr, names: dict[str, Any]) -> Any:
    """What a literal, a name or an attribute stands for, or else None. No code is run to find out."""
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            return [_value_of(item, names) for item in items]
        case ast.Name(name):
            return names.get(name)
        case ast.Attribute(owner, name):
            return inspect.getattr_static(_value_of(owner, names), name, None)
    return None


def _numbers_of(value: Any) -> Iterator[float]:
    for item in value if isinstance(value, list | tuple | set | frozenset | dict) else [value]:
        if type(item) in (int, float):
            yield item

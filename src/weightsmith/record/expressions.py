"""Reading the user's source around a call, with the values that its variables had then. Nothing is called."""

import ast
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch

from weightsmith.record.events import Site, parameter_names, syntax_tree

# How many assignments a value is followed through.
MOST_STEPS = 12
UNKNOWN = object()


@dataclass(frozen=True)
class Expression:
    """A piece of the user's source, at a moment when it was evaluated."""

    node: ast.expr
    site: Site

    def at(self, node: ast.expr) -> "Expression":
        return Expression(node, self.site)

    @cached_property
    def value(self) -> Any:
        """Its value, if that takes no call to find."""
        node = self.node
        with contextlib.suppress(Exception):
            if isinstance(node, ast.Name):
                return (self.site.module_variables | self.site.variables)[node.id]
            if isinstance(node, ast.Attribute | ast.Subscript):
                owner = self.at(node.value).value
                if owner is UNKNOWN:
                    return UNKNOWN
                if isinstance(node, ast.Attribute):
                    return getattr(owner, node.attr)
                return owner[self.at(node.slice).value]
            return ast.literal_eval(node)
        return UNKNOWN

    @property
    def is_literal(self) -> bool:
        return isinstance(self.node, ast.Constant)

    def definitions(self) -> Iterator["Expression"]:
        """For a variable: what was assigned or passed to it, the latest first."""
        if not isinstance(self.node, ast.Name):
            return
        name, site = self.node.id, self.site
        is_local = name in site.variables and site.code.co_name != "<module>"
        scope = _function_node(site.code) if is_local else syntax_tree(site.code.co_filename)
        assignments = [node for node in _statements(scope) if _assigns(node, name)]
        for node in sorted(assignments, key=lambda node: -node.lineno):
            is_earlier = (node.end_lineno, node.end_col_offset) <= (self.node.lineno, self.node.col_offset)
            is_outer = not is_local and site.code.co_name != "<module>"
            if node.value and (is_earlier or is_outer):
                yield self.at(node.value)
        if is_local and site.caller and (passed := passed_arguments(site.code, site.caller).get(name)):
            yield passed

    def item(self, key: Any) -> "Expression":
        """The source of one of a mapping's values."""
        lookup = ast.Subscript(self.node, ast.Constant(key), ast.Load())
        return self.written_item(key) or self.at(lookup)

    def written_item(self, key: Any, steps: int = MOST_STEPS) -> "Expression | None":
        """As `item`, if the code puts the mapping together: as a literal, in a call, or by merging."""
        node = self.node
        # Each entry's key, or None for a mapping that is spread. A later one wins.
        entries: list[tuple[Any, ast.expr]] = []
        if isinstance(node, ast.Dict):
            entries = [
                (name and self.at(name).value, value)
                for name, value in zip(node.keys, node.values, strict=True)
            ]
        elif isinstance(node, ast.Call) and not is_lookup(node):
            entries = [
                *((None, each) for each in node.args),
                *((each.arg, each.value) for each in node.keywords),
            ]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
            entries = [(None, node.left), (None, node.right)]
        elif steps and (definition := next(self.definitions(), None)):
            return definition.written_item(key, steps - 1)
        for name, value in reversed(entries):
            if name is None and key in (fields_of(self.at(value).value) or ()):
                return self.at(value).item(key)
            if name is not None and name is not UNKNOWN and name == key:
                return self.at(value)
        return None

    def operands(self) -> list["Expression"]:
        """What it is computed from. A lookup such as `config.width` has nothing."""
        node = self.node
        if isinstance(node, ast.Attribute | ast.Subscript) or is_lookup(node):
            return []
        inner = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        if isinstance(node, ast.Call):
            inner = [*node.args, *(each.value for each in node.keywords)]
            if isinstance(node.func, ast.Attribute):
                inner.append(node.func.value)
        return [self.at(each) for each in inner]

    def keys_used(self, steps: int = 4) -> set[str]:
        """The texts with which it, or what it is made of, looks something up."""
        keys = set()
        for node in ast.walk(self.node):
            if isinstance(node, ast.Subscript) and isinstance(key := self.at(node.slice).value, str):
                keys.add(key)
            elif isinstance(node, ast.Name) and steps:
                keys.update(*(each.keys_used(steps - 1) for each in self.at(node).definitions()))
        return keys


class Assignment(NamedTuple):
    """A statement such as `config.width = …`, `config["width"] = …` or `config.update(…)`."""

    owner: Any
    # None for `update`, whose expression is the mapping.
    key: Any
    expression: Expression
    # Whether it is not under an `if`, and so has run unless the function has left early.
    is_certain: bool


def assignments_around(sites: Iterable[Site]) -> list[Assignment]:
    """Those in the functions that were running at these sites, the last first."""
    latest: dict[CodeType, Site] = {}
    for innermost in sites:
        site: Site | None = innermost
        while site:
            if site.code not in latest or latest[site.code].line <= site.line:
                latest[site.code] = site
            site = site.caller
    found = [each for site in latest.values() for each in _assignments_before(site)]
    return [each for each in reversed(found) if each.owner is not UNKNOWN]


def passed_arguments(code: CodeType, site: Site | None) -> dict[str, Expression]:
    """The source of each argument of the call at `site`, by the parameter of `code` that it goes to."""
    if site is None or site.node is None:
        return {}
    names = list(parameter_names(code)[0][: code.co_argcount])
    if is_method(code):
        names = names[1:]
    passed = {}
    for name, node in zip(names, site.node.args, strict=False):
        if isinstance(node, ast.Starred):
            break
        passed[name] = Expression(node, site)
    return passed | {each.arg: Expression(each.value, site) for each in site.node.keywords if each.arg}


def spread_arguments(site: Site | None, with_positional: bool) -> list[Expression]:
    """What the call at `site` passes with `**`, and if asked for also by position."""
    if site is None or site.node is None:
        return []
    nodes = [each.value for each in site.node.keywords if each.arg is None]
    if with_positional:
        nodes += site.node.args
    return [Expression(node, site) for node in nodes]


def is_method(code: CodeType) -> bool:
    """Whether a call of this function passes it an object or a class before its own arguments."""
    owner = code.co_qualname.rpartition(".")[0]
    decorators = getattr(_function_node(code), "decorator_list", [])
    is_static = any(ast.unparse(each) == "staticmethod" for each in decorators)
    return bool(owner) and not owner.endswith("<locals>") and not is_static


def is_lookup(node: ast.expr) -> bool:
    """Whether it is a call such as `config.get("width")`."""
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("get", "pop") and bool(node.args)


def is_main_guard(node: ast.AST) -> bool:
    guards = ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(node, ast.If) and ast.unparse(node.test) in guards


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The named values of a mapping, a dataclass or an object such as a Namespace."""
    if isinstance(value, Mapping):
        with contextlib.suppress(Exception):
            return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    if value is UNKNOWN or callable(value) or isinstance(value, torch.Tensor | ModuleType):
        return None
    attributes: dict[Any, Any] | None = getattr(value, "__dict__", None)
    return attributes


def _assignments_before(site: Site) -> Iterator[Assignment]:
    scope = (
        syntax_tree(site.code.co_filename) if site.code.co_name == "<module>" else _function_node(site.code)
    )
    branches = [node for node in _statements(scope) if isinstance(node, ast.If) and not is_main_guard(node)]
    for node in _statements(scope):
        if node.lineno > site.line:
            continue
        is_certain = not any(branch.lineno <= node.lineno <= (branch.end_lineno or 0) for branch in branches)
        match node:
            case ast.Assign([ast.Attribute(owner, key)], value):
                yield Assignment(Expression(owner, site).value, key, Expression(value, site), is_certain)
            case ast.Assign([ast.Subscript(owner, index)], value):
                name = Expression(index, site).value
                yield Assignment(Expression(owner, site).value, name, Expression(value, site), is_certain)
            case ast.Expr(ast.Call(ast.Attribute(owner, "update")) as call):
                yield Assignment(Expression(owner, site).value, None, Expression(call, site), is_certain)


def _function_node(code: CodeType) -> ast.AST:
    for node in ast.walk(syntax_tree(code.co_filename)):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if code.co_firstlineno == first:
                return node
    return ast.Module([], [])


def _statements(scope: ast.AST) -> Iterator[Any]:
    """The statements of a function or a module, without those of the functions and classes in it."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.stmt | ast.ExceptHandler):
            yield node
            if not isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield from _statements(node)


def _assigns(node: ast.AST, name: str) -> bool:
    targets = []
    if isinstance(node, ast.Assign):
        targets = node.targets
    elif isinstance(node, ast.AnnAssign):
        targets = [node.target]
    return any(isinstance(target, ast.Name) and target.id == name for target in targets)

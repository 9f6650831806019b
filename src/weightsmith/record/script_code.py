"""How a recipe reaches the classes and functions that the script itself defines.

It imports the script if that only defines things. Otherwise the definitions are copied to a new module.
"""

import argparse
import ast
import builtins
import linecache
import symtable
import textwrap
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from weightsmith.record.draft import InexpressibleError
from weightsmith.record.events import Site, syntax_tree
from weightsmith.record.expressions import is_main_guard
from weightsmith.record.review import holds_secret

_Definition = ast.ClassDef | ast.FunctionDef


class ScriptCode:
    def __init__(self, variables: dict[str, Any], sites: Iterable[Site], new_module: str) -> None:
        """`variables` are the script's globals, and `sites` the places where it did its work."""
        self.new_module = new_module
        self._variables = variables
        self._filename = variables["__file__"]
        self._tree = syntax_tree(self._filename)
        spec = variables.get("__spec__")
        self.module = spec.name if spec else Path(self._filename).stem
        # The folder that this name is imported from.
        self.folder = Path(self._filename).resolve().parents[self.module.count(".") if spec else 0]
        self._unguarded = [node for node in self._tree.body if not is_main_guard(node)]
        self._can_be_imported = all(
            map(str.isidentifier, self.module.split("."))
        ) and not self._works_on_import(sites)

    def name_of(self, qualified_name: str) -> str:
        """The dotted name for a recipe of one of the script's classes, functions or class methods."""
        outer, _, inner = qualified_name.rpartition("<locals>.")
        name = inner.partition(".")[0]
        if self._can_be_imported and not outer and self._is_defined_on_import(name):
            return f"{self.module}.{inner}"
        self.source([name])
        return f"{self.new_module}.{inner}"

    def source(self, names: Collection[str]) -> str:
        """A module with these definitions, and all that they need."""
        imports: dict[str, None] = {}
        constants: dict[str, str] = {}
        definitions: dict[str, _Definition] = {}
        for name in self._needed(names):
            if definition := self._definition(name):
                definitions[name] = definition
            elif statement := self._import_of(name):
                imports[statement] = None
            elif name in self._variables:
                constants[name] = _literal(self._variables[name], name, imports)
            elif not hasattr(builtins, name):
                raise InexpressibleError(f"the script's code uses the local variable '{name}'")
        future = [
            ast.unparse(node) for node in self._tree.body if getattr(node, "module", "") == "__future__"
        ]
        parts = [
            f'"""The definitions that a recipe needs from {Path(self._filename).name}."""',
            "\n".join([*future, *sorted(imports)]),
            "\n".join(f"{name} = {text}" for name, text in constants.items()),
            *(f"\n{self._text(node)}" for node in sorted(definitions.values(), key=lambda node: node.lineno)),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _works_on_import(self, sites: Iterable[Site]) -> bool:
        lines = set()
        for outermost in sites:
            site: Site | None = outermost
            while site:
                if site.code.co_name == "<module>" and site.code.co_filename == self._filename:
                    lines.add(site.line)
                site = site.caller
        for node in self._unguarded:
            if isinstance(node, _Definition):
                continue
            names = {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
            if names & {"argv", "parse_args", "parse_known_args"}:
                return True
            if any(node.lineno <= line <= (node.end_lineno or 0) for line in lines):
                return True
        return False

    def _is_defined_on_import(self, name: str) -> bool:
        """Whether importing the script gives the definition, and every global that it uses."""
        source = "\n".join(map(ast.unparse, self._unguarded))
        bound = {
            each.get_name() for each in symtable.symtable(source, "", "exec").get_symbols() if each.is_local()
        }
        starred = any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(self._tree))
        guarded = {
            node.id
            for guard in self._tree.body
            if is_main_guard(guard)
            for node in ast.walk(guard)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        needed = [each for each in self._needed([name]) if each in self._variables]
        return all((each in bound or starred) and each not in guarded for each in needed) and name in bound

    def _needed(self, names: Iterable[str]) -> list[str]:
        needed = list(dict.fromkeys(names))
        for name in needed:
            if definition := self._definition(name):
                table = symtable.symtable(ast.unparse(definition), "", "exec")
                needed += sorted(set(_globals_in(table)) - set(needed))
        return needed

    def _definition(self, name: str) -> _Definition | None:
        methods = {
            id(node)
            for owner in ast.walk(self._tree)
            if isinstance(owner, ast.ClassDef)
            for node in owner.body
        }
        found = [
            node
            for node in ast.walk(self._tree)
            if isinstance(node, _Definition) and node.name == name and id(node) not in methods
        ]
        if len(found) > 1:
            raise InexpressibleError(f"the script defines '{name}' more than once")
        return next(iter(found), None)

    def _import_of(self, name: str) -> str | None:
        for node in ast.walk(self._tree):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            for alias in node.names:
                is_starred = alias.name == "*" and callable(self._variables.get(name))
                if not (is_starred or name == (alias.asname or alias.name.partition(".")[0])):
                    continue
                if isinstance(node, ast.Import):
                    return ast.unparse(ast.Import([alias]))
                package = self.module.split(".")[: -node.level] if node.level else []
                return ast.unparse(
                    ast.ImportFrom(".".join(filter(None, [*package, node.module])), [alias], 0)
                )
        return None

    def _text(self, node: _Definition) -> str:
        first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        lines = linecache.getlines(self._filename)[first - 1 : node.end_lineno]
        text = textwrap.dedent("".join(lines)).rstrip()
        # A text of several lines can keep the rest from being dedented.
        if text[0].isspace():
            return ast.unparse(node)
        return text


def _globals_in(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_global() and symbol.is_referenced() and not symbol.get_name().startswith("__"):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals_in(child)


def _literal(value: Any, name: str, imports: dict[str, None]) -> str:
    """Source for the value that a global had when the script ended."""
    if isinstance(value, torch.device | torch.dtype):
        imports["import torch"] = None
        return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else str(value)
    if isinstance(value, torch.Tensor) and value.numel() <= 64:
        imports["import torch"] = None
        return f"torch.tensor({_literal(value.tolist(), name, imports)}, dtype={value.dtype})"
    if isinstance(value, argparse.Namespace):
        imports["import argparse"] = None
        fields = {key: str(item) if isinstance(item, Path) else item for key, item in vars(value).items()}
        return f"argparse.Namespace(**{_literal(fields, name, imports)})"
    if holds_secret(value, name):
        raise InexpressibleError(f"the script's code uses its global '{name}', which holds a credential")
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        raise InexpressibleError(
            f"the script's code uses its global '{name}', a {type(value).__name__}"
        ) from None
    return repr(value)

"""Where an argument came from: a config file, the checkpoint, or arithmetic on a config's values.

The call's source is read, and each variable is followed to its assignment. What that leads to counts only if
it has the very value that the call got.
"""

import ast
import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.entries import inside, plain_entry, top_entries, with_references
from weightsmith.checkpoints.tree import holds_tensors, is_module
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.recipes.data_files import file_value
from weightsmith.recipes.reads import ConfigEnvironment, Reads
from weightsmith.record.draft import Interpolation
from weightsmith.record.events import Site, parameter_names, syntax_tree
from weightsmith.schema.scalars import infer_types
from weightsmith.storage.paths import portable_path
from weightsmith.tracking.hooks.origins import is_user_code

_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
_MOST_CONFIGS = 50
_MOST_STEPS = 12
_CONVERSIONS = {"int", "float", "str", "tuple", "list", "dict", "vars"}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}
_PLAIN_KEY = re.compile(r"[\w-]+")
_PLAIN_PATH = re.compile(r"[\w./@+-]+")
_UNKNOWN = object()


@dataclass(frozen=True)
class Place:
    """A value in a config file or in a checkpoint."""

    file: str
    is_checkpoint: bool
    keys: tuple[str, ...]
    value: Any = dataclasses.field(compare=False)

    def child(self, key: Any) -> "Place | None":
        if (
            isinstance(self.value, list | tuple)
            and type(key) is int
            and -len(self.value) <= key < len(self.value)
        ):
            return dataclasses.replace(
                self, keys=(*self.keys, str(key % len(self.value))), value=self.value[key]
            )
        is_key = isinstance(self.value, dict) and isinstance(key, str) and key in self.value
        if is_key and _PLAIN_KEY.fullmatch(key):
            return dataclasses.replace(self, keys=(*self.keys, key), value=self.value[key])
        return None

    def mappings(self) -> Iterator["Place"]:
        """This place and all below it that hold named values."""
        if isinstance(self.value, dict) and self.value:
            yield self
            for child in filter(None, map(self.child, self.value)):
                yield from child.mappings()

    @property
    def written(self) -> Any:
        """How a recipe names it."""
        if self.is_checkpoint:
            return {"_checkpoint_": "/".join(self.keys)}
        if not self.keys:
            return Interpolation(f"${{file:{self.file}}}")
        return Interpolation(f"${{file:{self.file},{'.'.join(self.keys)}}}")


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
                if owner is _UNKNOWN:
                    return _UNKNOWN
                if isinstance(node, ast.Attribute):
                    return getattr(owner, node.attr)
                return owner[self.at(node.slice).value]
            return ast.literal_eval(node)
        return _UNKNOWN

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

    def item(self, key: str, steps: int = _MOST_STEPS) -> "Expression | None":
        """For a dict or a `dict(…)` that is written out: the source of one of its values."""
        node = self.node
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return next(
                (self.at(value) for name, value in pairs if name and self.at(name).value == key), None
            )
        if isinstance(node, ast.Call):
            return next((self.at(each.value) for each in node.keywords if each.arg == key), None)
        items = (each.item(key, steps - 1) for each in self.definitions() if steps)
        return next(filter(None, items), None)

    def keys_used(self, steps: int = 4) -> set[str]:
        """The texts with which it, or what it is made of, looks something up."""
        keys = set()
        for node in ast.walk(self.node):
            if isinstance(node, ast.Subscript) and isinstance(key := self.at(node.slice).value, str):
                keys.add(key)
            elif isinstance(node, ast.Name) and steps:
                keys.update(*(each.keys_used(steps - 1) for each in self.at(node).definitions()))
        return keys


def passed_arguments(code: CodeType, site: Site | None) -> dict[str, Expression]:
    """The source of each argument of the call at `site`, by the parameter of `code` that it goes to."""
    if site is None or site.node is None:
        return {}
    names = list(parameter_names(code)[0][: code.co_argcount])
    if names and names[0] in ("self", "cls"):
        del names[0]
    passed = {}
    for name, node in zip(names, site.node.args, strict=False):
        if isinstance(node, ast.Starred):
            break
        passed[name] = Expression(node, site)
    return passed | {each.arg: Expression(each.value, site) for each in site.node.keywords if each.arg}


def spread_arguments(site: Site | None) -> list[Expression]:
    """What the call at `site` passes with `**`."""
    if site is None or site.node is None:
        return []
    return [Expression(each.value, site) for each in site.node.keywords if each.arg is None]


class Origins:
    """The config files that a script read, and the data in one checkpoint."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._roots = list(places)

    def with_checkpoint(self, checkpoint: Checkpoint) -> "Origins":
        data = _plain_part({key: with_references(value) for key, value in top_entries(checkpoint).items()})
        return Origins([*self._roots, Place(str(checkpoint.path), True, (), data)])

    def written(self, value: Any, expression: Expression | None) -> Any:
        """How a recipe takes this plain value from its origin, or None if it has none."""
        places = [place for place in self._places(expression, value) if agrees(place.value, value)]
        if len(places) == 1 and _can_be_named(places[0]):
            return places[0].written
        if expression and type(value) is int:
            for text, result in self._arithmetic(expression, _MOST_STEPS):
                if result == value and "${" in text:
                    return Interpolation(f"${{calc:'{text}'}}")
        return None

    def mapping_behind(self, value: Any, expression: Expression | None) -> Place | None:
        """The place that an object's settings were read from. It may have changed some, and added others."""
        fields = fields_of(value) or {}
        places = self._places(expression, value)
        places = [
            place for place in places if isinstance(place.value, dict) and place.value.keys() <= fields.keys()
        ]
        if len(places) == 1 and _can_be_named(places[0]) and _likeness(places[0], fields):
            return places[0]
        return None

    def _places(
        self, expression: Expression | None, value: Any = _UNKNOWN, steps: int = _MOST_STEPS
    ) -> list[Place]:
        """The places that the expression may stand for."""
        followed: list[Place] = []
        if expression and steps:
            followed = self._follow(expression, steps - 1)
            if value is _UNKNOWN:
                value = expression.value
        fields = fields_of(value)
        if not fields or (expression and _is_written_out(expression)):
            return followed
        scores = {place: _likeness(place, fields) for root in self._roots for place in root.mappings()}
        alike = [place for place in followed if scores.get(place)] or [
            place for place in scores if scores[place]
        ]
        best = max((scores[place] for place in alike), default=0)
        return [place for place in alike if scores[place] == best] or followed

    def _follow(self, expression: Expression, steps: int) -> list[Place]:
        node = expression.node

        def below(owner: ast.expr, key: Any) -> list[Place]:
            children = (place.child(key) for place in self._places(expression.at(owner), steps=steps))
            return [child for child in children if child]

        if isinstance(node, ast.Attribute):
            return below(node.value, node.attr)
        if isinstance(node, ast.Subscript):
            return below(node.value, expression.at(node.slice).value)
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            if isinstance(node.func, ast.Attribute) and name in ("get", "pop") and node.args:
                return below(node.func.value, expression.at(node.args[0]).value)
            if name in _CONVERSIONS and len(node.args) == 1:
                return self._places(expression.at(node.args[0]), steps=steps)
            if name in ("load", "loads", "safe_load", "full_load"):
                is_checkpoint = getattr(expression.at(node.func).value, "__module__", "").startswith("torch")
                return [root for root in self._roots if root.is_checkpoint == is_checkpoint]
        return next(filter(None, (self._places(each, steps=steps) for each in expression.definitions())), [])

    def _arithmetic(self, expression: Expression, steps: int) -> Iterator[tuple[str, int]]:
        """The expression as `calc` takes it, with its value."""
        node, value = expression.node, expression.value
        places = [
            place for place in self._places(expression) if value is _UNKNOWN or agrees(place.value, value)
        ]
        if len(places) == 1 and type(places[0].value) is int and not places[0].is_checkpoint:
            if _can_be_named(places[0]):
                yield places[0].written.text, places[0].value
        elif isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS and steps:
            left = next(self._arithmetic(expression.at(node.left), steps - 1), None)
            right = next(self._arithmetic(expression.at(node.right), steps - 1), None)
            if left and right and (right[1] or not isinstance(node.op, ast.FloorDiv)):
                sign = _OPERATORS[type(node.op)]
                a, b = left[1], right[1]
                result = {"+": a + b, "-": a - b, "*": a * b, "//": a // (b or 1)}[sign]
                texts = [f"({text})" if " " in text else text for text in (left[0], right[0])]
                if sign in "+-":
                    texts[0] = left[0]
                yield f"{texts[0]} {sign} {texts[1]}", result
        elif type(value) is int and steps:
            for definition in expression.definitions():
                yield from (each for each in self._arithmetic(definition, steps - 1) if each[1] == value)
            yield str(value), value


def config_origins(files: Sequence[Path], root: Path) -> Origins:
    """Those of the files that `${file:…}` can read."""
    configs = [file for file in files if file.suffix.lower() in _CONFIG_SUFFIXES and is_user_code(str(file))]
    reader = ConfigFiles(ConfigEnvironment(root), Reads(), ())
    places = []
    for file in configs[:_MOST_CONFIGS]:
        path = portable_path(file, root)
        with contextlib.suppress(WeightsmithError):
            places.append(Place(path, False, (), infer_types(file_value(reader, path))))
    return Origins(places)


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The named values of a mapping, a dataclass or an object such as a Namespace."""
    if isinstance(value, Mapping):
        with contextlib.suppress(Exception):
            return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    if value is _UNKNOWN or callable(value) or isinstance(value, torch.Tensor | ModuleType):
        return None
    attributes: dict[Any, Any] | None = getattr(value, "__dict__", None)
    return attributes


def agrees(stored: Any, value: Any) -> bool:
    """Whether plain data is what `value` holds, in whatever containers."""
    if isinstance(stored, dict):
        fields = fields_of(value)
        return (
            fields is not None
            and fields.keys() == stored.keys()
            and all(agrees(stored[key], fields[key]) for key in stored)
        )
    if isinstance(stored, list | tuple):
        is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
        return is_sequence and len(stored) == len(value) and all(map(agrees, stored, value))
    return type(stored) is type(value) and bool(stored == value)


def _likeness(place: Place, fields: Mapping[Any, Any]) -> int:
    """How many of the place's values are among the fields, or 0 unless most of them are."""
    count = sum(key in fields and agrees(stored, fields[key]) for key, stored in place.value.items())
    if count * 2 <= len(place.value):
        return 0
    return count


def _is_written_out(expression: Expression) -> bool:
    """Whether the source has this mapping as a literal, so that a config with the same values is chance."""
    definition = next(expression.definitions(), expression)
    return isinstance(definition.node, ast.Dict) and all(definition.node.keys) and bool(definition.node.keys)


def _can_be_named(place: Place) -> bool:
    if place.is_checkpoint:
        return bool(place.keys)
    return bool(_PLAIN_PATH.fullmatch(place.file))


def _plain_part(entries: Mapping[str, Any], depth: int = 3) -> dict[str, Any]:
    """A checkpoint's entries without its tensors."""
    data = {}
    for key, node in entries.items():
        if not holds_tensors(node):
            with contextlib.suppress(WeightsmithError):
                data[key] = plain_entry(node)
        elif depth and not is_module(node) and (inner := _plain_part(inside(node), depth - 1)):
            data[key] = inner
    return data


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

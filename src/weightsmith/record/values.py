"""A script's calls and their arguments, as a recipe writes them."""

import contextlib
import enum
import functools
import inspect
import operator
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from weightsmith.record.draft import Either, Frozen, InexpressibleError
from weightsmith.record.events import Call, parameter_names
from weightsmith.record.expressions import (
    UNKNOWN,
    Expression,
    fields_of,
    is_method,
    passed_arguments,
    spread_arguments,
)
from weightsmith.record.origins import Origins
from weightsmith.record.script_code import ScriptCode
from weightsmith.record.snapshots import is_module
from weightsmith.schema.base import RESERVED_ARGUMENTS
from weightsmith.storage.paths import portable_path
from weightsmith.tracking.hooks.origins import is_user_code

# A recipe that spelled out more would not be one that a person reads.
_MOST_ITEMS = 200
_MOST_LEVELS = 8
_SCALARS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Values:
    root: Path
    script: ScriptCode
    origins: Origins
    # Gives the target that makes a module which is an argument.
    construction: Callable[[torch.nn.Module, "Values"], Any]

    def target(self, call: Call, without: Collection[str] = ()) -> dict[str, Any]:
        """The call, leaving out the parameters in `without`."""
        name, arguments = self._function_name(call)
        return {"_target_": name} | self.arguments(call, [*without, *(call.arguments.keys() - arguments)])

    def arguments(self, call: Call, without: Collection[str] = ()) -> dict[str, Any]:
        """Those that differ from their defaults or come from a config, by name where they can be."""
        names, star, double_star = parameter_names(call.code)
        expressions = passed_arguments(call.code, call.site) if call.is_from_user else {}
        given = {
            name: call.arguments[name] for name in names if name in call.arguments and name not in without
        }
        count = call.code.co_argcount if call.arguments.get(star or "") else call.code.co_posonlyargcount
        positional = [given.pop(name) for name in names[:count] if name in given]
        positional += call.arguments.get(star or "", ())
        given |= call.arguments.get(double_star or "", {})

        keys: dict[str, Any] = {}
        if positional:
            keys["_args_"] = [self.of(value) for value in positional]
        # A library such as Hydra spreads a config that it is given over the constructor's arguments.
        for spread in spread_arguments(call.site, with_positional=not call.is_from_user):
            place = self.origins.mapping_behind(given, spread)
            if place and "_kwargs_" not in keys:
                keys["_kwargs_"] = place.written
                given = {
                    name: value
                    for name, value in given.items()
                    if not self.origins.supplies(place, name, value, spread)
                }
                without = [*without, *place.value]
            spread_keys = given.keys() if spread.value is UNKNOWN else fields_of(spread.value) or ()
            expressions = {name: spread.item(name) for name in spread_keys} | expressions
        defaults = _defaults(call)
        for name, value in given.items():
            expression = expressions.get(name)
            is_default = name in defaults and name not in without and _is_same(defaults[name], value)
            if is_default and not self.is_from_a_file(value, expression):
                continue
            try:
                keys[name] = self.of(value, expression)
            except InexpressibleError as error:
                raise InexpressibleError(f"the argument '{name}' of {call} holds {error}") from None
        return keys

    def of(self, value: Any, expression: Expression | None = None, depth: int = 0) -> Any:
        """Any value. Raises InexpressibleError, whose message names what it is."""
        if depth > _MOST_LEVELS:
            raise InexpressibleError("data that is nested too deeply")
        if origin := self._origin(value, expression):
            return origin
        if isinstance(value, enum.Enum):
            return _object(f"{self.name_of(type(value))}.{value.name}")
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str | PurePath | torch.device):
            return self.origins.literal(self._text(value), expression)
        if isinstance(value, _SCALARS):
            return self.origins.literal(value, expression)
        if isinstance(value, torch.dtype):
            return _object(str(value))
        if is_module(value):
            return self.construction(value, self)
        if isinstance(value, functools.partial):
            keys = {"_target_": self.name_of(value.func), "_partial_": True}
            if value.args:
                keys["_args_"] = self.of(list(value.args), depth=depth + 1)
            return keys | self._items(value.keywords, None, depth)
        if isinstance(value, type) or inspect.isroutine(value):
            return _object(self.name_of(value))
        if isinstance(value, torch.Tensor | np.ndarray):
            return self._array(value)
        if (fields := fields_of(value)) is not None:
            return self._settings(value, fields, expression, depth)
        if isinstance(value, Sequence) and not isinstance(value, bytes):
            _refuse_many(value)
            elements = getattr(expression and expression.node, "elts", [])
            if expression and len(elements) == len(value):
                items = [
                    self.of(item, expression.at(node), depth + 1)
                    for item, node in zip(value, elements, strict=True)
                ]
            else:
                items = self.origins.literal([self.of(item, depth=depth + 1) for item in value], expression)
            if isinstance(value, tuple):
                return Either(items, {"_target_": "builtins.tuple", "_args_": [items]})
            return items
        if isinstance(value, set | frozenset):
            return {"_target_": "builtins.set", "_args_": [self.of(sorted(value, key=repr), depth=depth + 1)]}
        raise InexpressibleError(f"a {type(value).__name__}")

    def data(self, value: Any, expression: Expression | None) -> Any:
        """A plain value, for a key that makes no objects."""
        if origin := self.origins.written(value, expression):
            return origin
        if type(value) is dict and expression:
            # Only `${file:…}` can stand inside other data.
            inner = replace(self, origins=self.origins.with_source(None))
            return {key: inner.data(item, expression.item(key)) for key, item in value.items()}
        return self.origins.literal(plain(value), expression)

    def is_from_a_file(self, value: Any, expression: Expression | None) -> bool:
        return _is_plain(value) and isinstance(self.origins.literal(value, expression), Frozen)

    def name_of(self, thing: Any) -> str:
        """The dotted name that imports a class or a function. For a library's, the shortest."""
        module, name = getattr(thing, "__module__", None) or "", getattr(thing, "__qualname__", "<")
        if module == "__main__" and "<lambda>" not in name:
            return self.script.name_of(name)
        if inspect.isbuiltin(thing):
            name = thing.__name__
        parts = module.split(".")
        candidates = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        if is_user_code(getattr(sys.modules.get(module), "__file__", None) or "<"):
            candidates = [module]
        elif parts[0] == "torch":
            candidates.insert(1, "torch.nn.functional")
        for candidate in candidates:
            # A library may import its members on demand, which can fail in any way.
            with contextlib.suppress(Exception):
                if operator.attrgetter(name)(sys.modules[candidate]) is thing:
                    return f"{candidate}.{name}"
        raise InexpressibleError(f"{name}, which can't be imported by name")

    def _function_name(self, call: Call) -> tuple[str, set[str]]:
        """The name of what was called, and the parameters that a caller of that name has to give."""
        parameters = set(call.arguments)
        if call.is_constructor:
            return self.name_of(type(call.result)), parameters
        first, owner = next(iter(call.arguments.items()), ("", None))
        if isinstance(owner, type) and inspect.ismethod(getattr(owner, call.name, None)):
            return f"{self.name_of(owner)}.{call.name}", parameters - {first}
        if is_method(call.code):
            raise InexpressibleError(f"{call} is a method of an object that the script made")
        if call.namespace.get("__name__") == "__main__":
            return self.script.name_of(call.code.co_qualname), parameters
        function = _function_of(call)
        if function is None:
            raise InexpressibleError(f"{call} can't be imported by name")
        return self.name_of(function), parameters

    def _origin(self, value: Any, expression: Expression | None) -> Any:
        if not _is_plain(value):
            return None
        origin = self.origins.written(value, expression)
        if origin and type(value) is tuple:
            return Either(origin, {"_target_": "builtins.tuple", "_args_": [origin]})
        return origin

    def _text(self, value: str | PurePath | torch.device) -> Any:
        text = str(value)
        if os.path.isabs(text):
            text = portable_path(Path(text), self.root)
        if isinstance(value, PurePath):
            return Either(text, {"_target_": "pathlib.Path", "_args_": [text]})
        return text

    def _array(self, value: torch.Tensor | np.ndarray[Any, Any]) -> dict[str, Any]:
        _refuse_many(value.reshape(-1))
        if isinstance(value, np.ndarray):
            return {"_target_": "numpy.array", "_args_": [self.of(value.tolist()), value.dtype.name]}
        keys = {"_target_": "torch.tensor", "data": self.of(value.tolist())}
        if value.dtype not in (torch.float32, torch.int64, torch.bool):
            keys["dtype"] = self.of(value.dtype)
        return keys

    def _settings(self, value: Any, fields: dict[Any, Any], expression: Expression | None, depth: int) -> Any:
        """A dict, or an object that is made from its fields."""
        if fields.keys() & {*RESERVED_ARGUMENTS, "_kwargs_", "_checkpoint_"}:
            raise InexpressibleError("a config with a `_target_` of its own")
        if type(value) is dict:
            return self._items(fields, expression, depth)
        name = self.name_of(type(value))
        place = self.origins.mapping_behind(value, expression)
        takes_keywords = _takes_as_keywords(type(value), fields)
        own = {}
        for key, item in fields.items():
            # An object of another class in it would arrive as a dict.
            arrives = _is_plain(item) or type(item) is type(value) or not takes_keywords
            if not (place and arrives and self.origins.supplies(place, key, item, expression)):
                own[key] = item
        if isinstance(value, Mapping) and place and not own:
            return {"_target_": name, "_args_": [place.written]}
        if isinstance(value, Mapping) and not takes_keywords:
            return {"_target_": name, "_args_": [self._items(fields, expression, depth)]}
        if not takes_keywords:
            raise InexpressibleError(
                f"a {type(value).__name__}, whose constructor doesn't take its attributes"
            )
        if place is None:
            return {"_target_": name} | self._items(fields, expression, depth)
        return {"_target_": name, "_kwargs_": place.written} | self._items(own, expression, depth)

    def _items(self, fields: Mapping[Any, Any], expression: Expression | None, depth: int) -> dict[Any, Any]:
        _refuse_many(fields)
        if not all(type(key) in (str, int) for key in fields):
            raise InexpressibleError("a dict whose keys are neither texts nor whole numbers")
        return {
            key: self.of(item, expression and expression.item(key), depth + 1) for key, item in fields.items()
        }


def plain(value: Any) -> Any:
    """A constant as plain data, for a key that makes no objects."""
    if isinstance(value, np.generic):
        value = value.item()
    if not _is_plain(value):
        raise InexpressibleError(f"a {type(value).__name__}")
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        _refuse_many(value)
        return [plain(item) for item in value]
    return value


def _is_plain(value: Any, depth: int = _MOST_LEVELS) -> bool:
    if type(value) is dict and depth:
        return all(type(key) in (str, int) and _is_plain(item, depth - 1) for key, item in value.items())
    if type(value) in (list, tuple, torch.Size) and depth:
        return all(_is_plain(item, depth - 1) for item in value)
    return type(value) in _SCALARS


def _is_same(default: Any, value: Any) -> bool:
    return default is value or (_is_plain(default) and _is_plain(value) and repr(default) == repr(value))


def _refuse_many(items: Any) -> None:
    if len(items) > _MOST_ITEMS:
        raise InexpressibleError(f"{len(items):,} values, which are too many to write out")


def _object(name: str) -> dict[str, Any]:
    return {"_target_": "hydra.utils.get_object", "path": name}


def _function_of(call: Call) -> Any:
    first, *rest = call.code.co_qualname.split(".")
    function = call.namespace.get(first)
    for name in rest:
        function = getattr(function, name, None)
    if callable(function) and getattr(inspect.unwrap(function), "__code__", None) is call.code:
        return function
    return None


def _defaults(call: Call) -> dict[str, Any]:
    function = _function_of(call)
    if call.is_constructor:
        function = type(call.result).__init__
    if function is None:
        return {}
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _takes_as_keywords(kind: type, fields: Mapping[Any, Any]) -> bool:
    if not all(isinstance(key, str) for key in fields):
        return False
    try:
        signature = inspect.signature(kind)
    except ValueError:
        # One of Python's own, such as SimpleNamespace, or a subclass of dict.
        return True
    try:
        signature.bind(**fields)
    except TypeError:
        return False
    return True

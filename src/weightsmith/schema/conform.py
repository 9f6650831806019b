"""Converts composed YAML to the schema's types. It accepts the usual spellings, and names a wrong key.

msgspec's own conversion would be enough for clean input, but it can't suggest a key or read `fp16` and
`50MB`.
"""

import math
import operator
import os
import re
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
from msgspec import inspect as types

from weightsmith.errors import WeightsmithError, nearest, suggestion
from weightsmith.schema.model import Images
from weightsmith.schema.scalars import as_boolean, as_number, as_text, settle
from weightsmith.schema.source import is_url
from weightsmith.units import parse_size

T = TypeVar("T")

DTYPE_ALIASES = {
    "fp32": "float32", "f32": "float32", "float": "float32", "single": "float32",
    "fp16": "float16", "f16": "float16", "half": "float16",
    "bf16": "bfloat16", "fp64": "float64", "double": "float64", "long": "int64",
}  # fmt: skip
_LIMITS = (
    ("ge", operator.ge, "at least"),
    ("gt", operator.gt, "above"),
    ("le", operator.le, "at most"),
    ("lt", operator.lt, "below"),
)


class SchemaError(WeightsmithError):
    """A key with a wrong name or value. The caller adds the file or override that it came from."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key = key


def conform(value: Any, kind: type[T], root: Path, key: str = "") -> T:
    """`value` as the struct `kind`. Paths inside `root` become relative to it."""
    conformed: T = _Conformer(root).any(value, describe(cast(type, kind)), key)
    return conformed


@cache
def describe(kind: type) -> types.Type:
    return types.type_info(kind)


def _child(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _shown(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "nothing" if value is None else f"'{as_text(str(value))}'"


def _bare(node: types.Type) -> types.Type:
    return _bare(node.type) if isinstance(node, types.Metadata) else node


def _is_mapping(node: types.Type) -> bool:
    return isinstance(_bare(node), types.StructType | types.DictType)


def _is_list(node: types.Type) -> bool:
    return isinstance(_bare(node), types.VarTupleType | types.ListType)


def _is_optional(node: types.Type) -> bool:
    return isinstance(node, types.UnionType) and node.includes_none


def _takes_null(field: types.Field) -> bool:
    """Whether null is a value for this field. Such a field defaults to UNSET, to tell null from missing."""
    return not field.required and field.default is field.default_factory is msgspec.NODEFAULT


class _Conformer:
    def __init__(self, root: Path) -> None:
        self._root = root

    def any(self, value: Any, node: types.Type, key: str) -> Any:
        match node:
            case types.Metadata():
                return self._kind(value, node, key)
            case types.AnyType():
                return settle(value)
            case types.UnionType():
                return self._union(value, node, key)
            case types.StructType():
                return self._struct(value, node, key)
            case types.DictType():
                return self._mapping(value, node, key)
            case types.VarTupleType() | types.ListType():
                return self._list(value, node, key)
            case types.IntType() | types.FloatType():
                return _number(value, node, key)
            case types.BoolType():
                if (found := as_boolean(as_text(str(value)))) is None:
                    raise SchemaError(key, f"expected true or false, not {_shown(value)}")
                return found
            case types.StrType():
                text = _text(value, key)
                if node.min_length and not text:
                    raise SchemaError(key, "it can't be empty")
                return text
            case types.LiteralType():
                choices = {str(choice).lower(): choice for choice in node.values}
                if (text := _text(value, key).lower()) not in choices:
                    raise SchemaError(key, f"{_shown(value)} is not allowed.{suggestion(text, choices)}")
                return choices[text]
        try:
            return msgspec.to_builtins(settle(value))
        except TypeError as error:
            raise SchemaError(key, str(error)) from None

    def _kind(self, value: Any, node: types.Metadata, key: str) -> Any:
        kind = None if value is None else (node.extra or {}).get("kind")
        if kind == "size":
            try:
                return parse_size(_text(value, key))
            except ValueError as error:
                raise SchemaError(key, str(error)) from None
        if kind == "dtype":
            name = _text(value, key).lower().removeprefix("torch.")
            value = DTYPE_ALIASES.get(name, name)
        if kind == "path" or (kind == "data" and not isinstance(value, dict)):
            return self._path(self.any(value, node.type, key))
        if kind == "data" and "_target_" not in value:
            return msgspec.to_builtins(self.any(value, describe(Images), key))
        if kind in ("target", "data"):
            return _target(value, key)
        result = self.any(value, node.type, key)
        return dict(sorted(result.items())) if kind == "unordered" else result

    def _path(self, text: str) -> str:
        if is_url(text):
            return text
        # A recipe written on Windows builds the same elsewhere.
        if "\\" in text and (os.sep == "\\" or not (self._root / text).exists()):
            text = text.replace("\\", "/")
        path = Path(os.path.expanduser(text))
        return (path.relative_to(self._root) if path.is_relative_to(self._root) else path).as_posix()

    def _union(self, value: Any, node: types.UnionType, key: str) -> Any:
        members = [member for member in node.types if not isinstance(member, types.NoneType)]
        if value is None and len(members) < len(node.types):
            return None
        if isinstance(value, dict):
            fitting = [member for member in members if _is_mapping(member)]
        elif isinstance(value, list | tuple):
            fitting = [member for member in members if _is_list(member)]
        else:
            # A single item may stand for a list of one, but the other types are tried first.
            fitting = sorted((member for member in members if not _is_mapping(member)), key=_is_list)
        errors = []
        for member in fitting or members:
            try:
                return self.any(value, member, key)
            except SchemaError as error:
                errors.append(error)
                if isinstance(value, int | float) and isinstance(_bare(member), types.IntType):
                    break
        raise errors[0]

    def _struct(self, value: Any, node: types.StructType, key: str) -> Any:
        given = _keys(value, key)
        fields = {field.encode_name: field for field in node.fields}
        arguments = {}
        for name, item in given.items():
            if name not in fields:
                raise SchemaError(_child(key, name), f"unknown key.{suggestion(name, fields)}")
            # An empty or null key gets its default, unless null is a value for that key.
            if item is not None or _takes_null(fields[name]):
                arguments[fields[name].name] = self.any(item, fields[name].type, _child(key, name))
        for name, field in fields.items():
            if field.required and field.name not in arguments:
                raise SchemaError(_child(key, name), "this key is required")
        try:
            return node.cls(**arguments)
        except ValueError as error:
            raise SchemaError(key, str(error)) from None

    def _mapping(self, value: Any, node: types.DictType, key: str) -> dict[str, Any]:
        inner = _bare(node.value_type)
        result: dict[str, Any] = {}
        for name, item in _keys(value, key).items():
            if isinstance(item, dict) and isinstance(inner, types.StrType):
                # An override splits a key with a dot in it into two levels, so join them again.
                result |= self._mapping({f"{name}.{sub}": part for sub, part in item.items()}, node, key)
            elif (
                item is not None or isinstance(inner, types.AnyType | types.StructType) or _is_optional(inner)
            ):
                result[name] = self.any(item, node.value_type, _child(key, name))
        return result

    def _list(self, value: Any, node: types.VarTupleType | types.ListType, key: str) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        if node.min_length and len(items) < node.min_length:
            raise SchemaError(key, "it can't be empty")
        result = [self.any(item, node.item_type, f"{key}[{index}]") for index, item in enumerate(items)]
        return tuple(result) if isinstance(node, types.VarTupleType) else result


def _keys(value: Any, key: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise SchemaError(key, f"expected a mapping, not {_shown(value)}")
    return {_text(name, key): item for name, item in value.items()}


def _text(value: Any, key: str) -> str:
    if value is None or isinstance(value, dict | list | tuple):
        raise SchemaError(key, f"expected text, not {_shown(value)}")
    return str(value).lower() if isinstance(value, bool) else as_text(str(value))


def _number(value: Any, node: types.IntType | types.FloatType, key: str) -> int | float:
    number: Any = as_number(as_text(value).strip()) if isinstance(value, str) else value
    whole = isinstance(node, types.IntType)
    if type(number) not in (int, float) or not math.isfinite(number) or (whole and number != int(number)):
        raise SchemaError(key, f"expected a {'whole ' if whole else ''}number, not {_shown(value)}")
    for name, holds, words in _LIMITS:
        if (limit := getattr(node, name)) is not None and not holds(number, limit):
            raise SchemaError(key, f"it must be {words} {limit}, not {number}")
    return int(number) if whole else float(number)


def _target(value: Any, key: str) -> dict[str, Any]:
    spec: dict[str, Any] = _arguments(settle(_keys(value, key)), key)
    target = spec.get("_target_")
    if target is None:
        typo = nearest("_target_", spec)
        hint = f" Is '{typo}' meant to be that?" if typo else ""
        raise SchemaError(key, f"it needs _target_, the dotted name of a class or function.{hint}")
    if not isinstance(target, str) or not re.fullmatch(r"\w+([.:]\w+)+", target):
        raise SchemaError(f"{key}._target_", f"expected a dotted name like models.Net, not {_shown(target)}")
    return {"_target_": target} | spec


def _arguments(value: Any, key: str) -> Any:
    """Merge each `_kwargs_` into its arguments now, so that a shadowed value can't cause a rebuild."""
    if isinstance(value, list):
        return [_arguments(item, f"{key}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_checkpoint_" in value:
        return _checkpoint_reference(value, key)
    if not isinstance(value.get("_target_", ""), str):
        raise SchemaError(
            f"{key}._target_", f"expected a dotted name like models.Net, not {_shown(value['_target_'])}"
        )
    written = {name: item for name, item in value.items() if name != "_kwargs_"}
    spread = value.get("_kwargs_")
    if not isinstance(spread, dict | None):
        raise SchemaError(f"{key}._kwargs_", f"expected a mapping of arguments, not {_shown(spread)}")
    if spread and "_checkpoint_" not in spread:
        return _arguments(written | {name: item for name, item in spread.items() if name not in written}, key)
    return {
        name: _arguments(item, _child(key, name)) for name, item in (value if spread else written).items()
    }


def _checkpoint_reference(value: dict[str, Any], key: str) -> dict[str, str]:
    if not key.startswith("model."):
        raise SchemaError(key, "_checkpoint_ can stand only among the arguments of `model`")
    if len(value) > 1:
        raise SchemaError(
            key, "_checkpoint_ stands alone. To add keys, write them beside `_kwargs_: {_checkpoint_: ...}`."
        )
    return {"_checkpoint_": _text(value["_checkpoint_"], f"{key}._checkpoint_").strip("/") or "."}

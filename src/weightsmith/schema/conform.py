"""Converts composed YAML to the schema's types. It accepts the usual spellings, and names a wrong key.

msgspec's own conversion would be enough for clean input, but it can't suggest a key or read `fp16` and
`50MB`.
"""

import math
import operator
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
from msgspec import inspect as types

from weightsmith.errors import WeightsmithError, nearest, suggestion
from weightsmith.schema.arithmetic import is_size_expression, names_in, size_of
from weightsmith.schema.base import METHOD, child_key
from weightsmith.schema.key_paths import completions, key_paths
from weightsmith.schema.model import Audio, Images
from weightsmith.schema.scalars import as_boolean, as_number, as_text, infer_types
from weightsmith.schema.source import is_url
from weightsmith.text import parse_size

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

    def __init__(self, key: str, problem: str | WeightsmithError) -> None:
        """`problem` is a message, or the error that checking the key's value has raised."""
        message = f"{key}: {problem}" if key else str(problem)
        super().__init__(message)
        self.key = key
        self.problem = problem


def conform(value: Any, kind: type[T], root: Path, key: str = "") -> T:
    """`value` as the struct `kind`. Paths inside `root` become relative to it."""
    conformed: T = _SchemaConverter(root).convert(value, describe(cast(type, kind)), key)
    return conformed


def dtype_name(text: str) -> str:
    """The name that recipes use for a dtype in any of its usual spellings, such as `fp16`."""
    name = text.lower().removeprefix("torch.")
    return DTYPE_ALIASES.get(name, name)


@cache
def describe(kind: type) -> types.Type:
    """msgspec's description of a type: a tree with a node for each field, item and member of a union."""
    return types.type_info(kind)


class _SchemaConverter:
    """Walks a value beside the description of its type. Each method takes the value's key, for errors."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def convert(self, value: Any, node: types.Type, key: str) -> Any:
        match node:
            case types.Metadata():
                return self._annotated(value, node, key)
            case types.AnyType():
                return infer_types(value)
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
                return _boolean(value, key)
            case types.StrType():
                text = _text(value, key)
                if node.min_length and not text:
                    raise SchemaError(key, "it can't be empty")
                return text
            case types.LiteralType():
                return _choice(value, node, key)
        try:
            return msgspec.to_builtins(infer_types(value))
        except TypeError as error:
            raise SchemaError(key, str(error)) from None

    def _annotated(self, value: Any, node: types.Metadata, key: str) -> Any:
        """Convert to an `Annotated` type, which may be one of the special kinds in base.py."""
        if value is None:
            return self.convert(value, node.type, key)
        match (node.extra or {}).get("kind"):
            case "size":
                return _size(value, key)
            case "dtype":
                return self.convert(dtype_name(_text(value, key)), node.type, key)
            case "path":
                return self._path(self.convert(value, node.type, key))
            case "target":
                return _target(value, key)
            case "axis":
                return _axis(_text(value, key))
            case "step":
                return _step(value, key)
            case "data":
                return self._data(value, node.type, key)
            case "unordered":
                return dict(sorted(self.convert(value, node.type, key).items()))
        return self.convert(value, node.type, key)

    def _data(self, value: Any, node: types.Type, key: str) -> Any:
        """An input's `data`: a path, a target, or the keys of `Images` or `Audio`."""
        if not isinstance(value, dict):
            return self._path(self.convert(value, node, key))
        if "_target_" in value:
            return _target(value, key)
        is_audio = "images" not in value and ("rate" in value or nearest("audio", map(str, value)))
        keys = Audio if is_audio or "audio" in value else Images
        return msgspec.to_builtins(self.convert(value, describe(keys), key))

    def _path(self, text: str) -> str:
        if is_url(text):
            return text
        # A recipe written on Windows builds the same elsewhere.
        if "\\" in text and (os.sep == "\\" or not (self._root / text).exists()):
            text = text.replace("\\", "/")
        path = Path(os.path.expanduser(text))
        if path.is_relative_to(self._root):
            path = path.relative_to(self._root)
        return path.as_posix()

    def _union(self, value: Any, node: types.UnionType, key: str) -> Any:
        """Convert to the first member that takes the value. If none does, raise the first one's error."""
        members = [member for member in node.types if not isinstance(member, types.NoneType)]
        if value is None and len(members) < len(node.types):
            return None
        errors = []
        for member in _members_shaped_like(value, members) or members:
            try:
                return self.convert(value, member, key)
            except SchemaError as error:
                errors.append(error)
                # A number that is refused as an integer, such as a size of -1, must not pass as text.
                if isinstance(value, int | float) and isinstance(_without_metadata(member), types.IntType):
                    break
        raise errors[0]

    def _struct(self, value: Any, node: types.StructType, key: str) -> Any:
        fields = {field.encode_name: field for field in node.fields}
        arguments = {}
        for name, item in _with_text_keys(value, key).items():
            if name not in fields:
                raise SchemaError(child_key(key, name), f"unknown key.{_key_hint(name, node)}")
            field = fields[name]
            # An empty or null key gets its default, unless null is a value for that key.
            if item is not None or _takes_null(field):
                arguments[field.name] = self.convert(item, field.type, child_key(key, name))
        for name, field in fields.items():
            if field.required and field.name not in arguments:
                raise SchemaError(child_key(key, name), "this key is required")
        try:
            return node.cls(**arguments)
        except ValueError as error:
            raise SchemaError(key, str(error)) from None

    def _mapping(self, value: Any, node: types.DictType, key: str) -> dict[str, Any]:
        item_type = _without_metadata(node.value_type)
        keeps_null = isinstance(item_type, types.AnyType | types.StructType) or _is_optional(item_type)
        result: dict[str, Any] = {}
        for name, item in _with_text_keys(value, key).items():
            if isinstance(item, dict) and isinstance(item_type, types.StrType):
                # An override splits a key with a dot in it into two levels, so join them again.
                result |= self._mapping({f"{name}.{sub}": part for sub, part in item.items()}, node, key)
            elif item is not None or keeps_null:
                result[name] = self.convert(item, node.value_type, child_key(key, name))
        return result

    def _list(self, value: Any, node: types.VarTupleType | types.ListType, key: str) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        if node.min_length and len(items) < node.min_length:
            raise SchemaError(key, "it can't be empty")
        result = [self.convert(item, node.item_type, f"{key}[{index}]") for index, item in enumerate(items)]
        if isinstance(node, types.VarTupleType):
            return tuple(result)
        return result


def _key_hint(name: str, node: types.StructType) -> str:
    """A sentence on an unknown key: where it belongs, if that is further down, or else the nearest key."""
    fields = [field.encode_name for field in node.fields]
    places = completions([name], key_paths(node.cls))
    if places and not nearest(name, fields, cutoff=0.85):
        return f" Did you mean '{'.'.join(places[0])}'?"
    return suggestion(name, fields)


def _members_shaped_like(value: Any, members: list[types.Type]) -> list[types.Type]:
    """The members of a union that could take a mapping, a list or a scalar such as `value`, best first."""
    if isinstance(value, dict):
        return [member for member in members if _is_mapping(member)]
    if isinstance(value, list | tuple):
        return [member for member in members if _is_list(member)]
    # A single item may stand for a list of one, but the other types are tried first.
    return sorted((member for member in members if not _is_mapping(member)), key=_is_list)


def _without_metadata(node: types.Type) -> types.Type:
    while isinstance(node, types.Metadata):
        node = node.type
    return node


def _is_mapping(node: types.Type) -> bool:
    return isinstance(_without_metadata(node), types.StructType | types.DictType)


def _is_list(node: types.Type) -> bool:
    return isinstance(_without_metadata(node), types.VarTupleType | types.ListType)


def _is_optional(node: types.Type) -> bool:
    return isinstance(node, types.UnionType) and node.includes_none


def _takes_null(field: types.Field) -> bool:
    """Whether null is a value for this field. Such a field defaults to UNSET, to tell null from missing."""
    return not field.required and field.default is field.default_factory is msgspec.NODEFAULT


def _shown(value: Any) -> str:
    """A wrong value as a message shows it."""
    if value is None:
        return "nothing"
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    return f"'{as_text(str(value))}'"


def _with_text_keys(value: Any, key: str) -> dict[str, Any]:
    """`value`, which must be a mapping or null, with each of its keys as text."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise SchemaError(key, f"expected a mapping, not {_shown(value)}")
    return {_text(name, key): item for name, item in value.items()}


def _text(value: Any, key: str) -> str:
    if value is None or isinstance(value, dict | list | tuple):
        raise SchemaError(key, f"expected text, not {_shown(value)}")
    if isinstance(value, bool):
        return str(value).lower()
    return as_text(str(value))


def _boolean(value: Any, key: str) -> bool:
    boolean = as_boolean(as_text(str(value)))
    if boolean is None:
        raise SchemaError(key, f"expected true or false, not {_shown(value)}")
    return boolean


def _choice(value: Any, node: types.LiteralType, key: str) -> Any:
    choices = {str(choice).lower(): choice for choice in node.values}
    text = _text(value, key).lower()
    if text not in choices:
        raise SchemaError(key, f"{_shown(value)} is not allowed.{suggestion(text, choices)}")
    return choices[text]


def _size(value: Any, key: str) -> int:
    try:
        return parse_size(_text(value, key))
    except ValueError as error:
        raise SchemaError(key, str(error)) from None


def _number(value: Any, node: types.IntType | types.FloatType, key: str) -> int | float:
    number: Any = value
    if isinstance(value, str):
        number = as_number(as_text(value).strip())
    wants_integer = isinstance(node, types.IntType)
    is_finite = type(number) in (int, float) and math.isfinite(number)
    if not is_finite or (wants_integer and number != int(number)):
        expected = "a whole number" if wants_integer else "a number"
        raise SchemaError(key, f"expected {expected}, not {_shown(value)}")
    for name, holds, words in _LIMITS:
        limit = getattr(node, name)
        if limit is not None and not holds(number, limit):
            raise SchemaError(key, f"it must be {words} {limit}, not {number}")
    if wants_integer:
        return int(number)
    return float(number)


def _target(value: Any, key: str) -> dict[str, Any]:
    """A `_target_` with its arguments, in which `_target_` comes first."""
    spec: dict[str, Any] = _arguments(infer_types(_with_text_keys(value, key)), key)
    target = spec.get("_target_")
    if target is None:
        typo = nearest("_target_", spec)
        hint = f" Is '{typo}' meant to be that?" if typo else ""
        raise SchemaError(key, f"it needs _target_, the dotted name of a class or function.{hint}")
    if not isinstance(target, str) or not re.fullmatch(r"\w+([.:]\w+)+", target):
        raise _bad_target_error(target, key)
    return {"_target_": target} | spec


def _axis(text: str) -> int | str:
    if is_size_expression(text) and not names_in(text):
        # One that has no value is reported with the other expressions.
        with suppress(ValueError):
            return size_of(text, {})
    return text


def _step(value: Any, key: str) -> str | dict[str, Any]:
    """One step of `prepare`."""
    if not isinstance(value, dict):
        return _method_name(value, key)
    if "_target_" in value and METHOD not in value:
        return _target(value, key)
    if "_target_" in value or METHOD not in value:
        raise SchemaError(
            key,
            "expected a method's name, {_method_: NAME, ...} for a method with arguments, "
            "or {_target_: module.function, ...} for a function that takes the model",
        )
    arguments: dict[str, Any] = _arguments(infer_types(_with_text_keys(value, key)), key)
    return arguments | {METHOD: _method_name(value[METHOD], child_key(key, METHOD))}


def _method_name(value: Any, key: str) -> str:
    name = _text(value, key)
    if not re.fullmatch(r"\w+(\.\w+)*", name):
        raise SchemaError(
            key,
            f"expected a method's name like fuse or decoder.fuse, not '{name}'. "
            "To pass arguments, write {_method_: NAME, argument: value}.",
        )
    return name


def _bad_target_error(target: Any, key: str) -> SchemaError:
    return SchemaError(f"{key}._target_", f"expected a dotted name like models.Net, not {_shown(target)}")


def _arguments(value: Any, key: str) -> Any:
    """A target's arguments, checked, with each `_kwargs_` merged into the arguments beside it.

    Merging them this early keeps a value that is shadowed from causing a rebuild.
    """
    if isinstance(value, list):
        return [_arguments(item, f"{key}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_checkpoint_" in value:
        return _checkpoint_reference(value, key)
    if not isinstance(value.get("_target_", ""), str):
        raise _bad_target_error(value["_target_"], key)
    written = {name: item for name, item in value.items() if name != "_kwargs_"}
    kwargs = value.get("_kwargs_")
    if not isinstance(kwargs, dict | None):
        raise SchemaError(f"{key}._kwargs_", f"expected a mapping of arguments, not {_shown(kwargs)}")
    if not kwargs:
        value = written
    elif "_checkpoint_" not in kwargs:
        supplied = {name: item for name, item in kwargs.items() if name not in written}
        return _arguments(written | supplied, key)
    # A `_kwargs_` that refers to the checkpoint stays, since only the build reads the checkpoint.
    return {name: _arguments(item, child_key(key, name)) for name, item in value.items()}


def _checkpoint_reference(value: dict[str, Any], key: str) -> dict[str, str]:
    if not key.startswith(("model.", "prepare[")):
        raise SchemaError(key, "_checkpoint_ can stand only among the arguments of `model` and `prepare`")
    if len(value) > 1:
        raise SchemaError(
            key, "_checkpoint_ stands alone. To add keys, write them beside `_kwargs_: {_checkpoint_: ...}`."
        )
    place = _text(value["_checkpoint_"], f"{key}._checkpoint_")
    return {"_checkpoint_": place.strip("/") or "."}

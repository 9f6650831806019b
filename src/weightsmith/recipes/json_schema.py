"""JSON Schemas for editors, from the same types that validate a build.

They describe one file, not a composed recipe: a preset may give any key, so none is required, and any
value may be an interpolation.
"""

from typing import Any, cast

import msgspec
from msgspec import inspect as types

from weightsmith.formats.registry import BUILT_IN, format_class
from weightsmith.recipes.recipe import RecipeKeys
from weightsmith.schema.conform import DTYPE_ALIASES, describe
from weightsmith.schema.model import Images, Input
from weightsmith.schema.settings import Settings

Schema = dict[str, Any]

_DIALECT = "http://json-schema.org/draft-07/schema#"
_DEFERRED = {"$ref": "#/definitions/deferred"}
_DEFAULTS = {"description": "Hydra's defaults list: presets and shared files to compose.", "type": "array"}
_TARGET = {"type": "object", "properties": {"_target_": {"type": "string", "description": "A dotted name."}}}
_TEXT = {"type": ["string", "number", "boolean"]}


def recipe_schema() -> Schema:
    by_format = {name: _schema(describe(format_class(name).options_type))["properties"] for name in BUILT_IN}
    keys: Schema = {}
    for properties in by_format.values():
        for key, schema in properties.items():
            keys[key] = schema if keys.get(key, schema) == schema else {"description": schema["description"]}
    keys["format"] = {
        "description": "What to write.",
        "anyOf": [{"enum": list(BUILT_IN)}, {"type": "string"}],
    }
    rules = [
        {"if": _has_format({"const": name}), "then": {"propertyNames": {"enum": list(properties)}}}
        for name, properties in by_format.items()
    ]
    # Without a format, the keys are added to a preset's. Another package's format may have any keys.
    rules.append({"if": _has_format({}), "else": {"propertyNames": {"enum": list(keys)}}})
    schema = _document("Weightsmith recipe", RecipeKeys)
    artifact = {"type": ["object", "null"], "properties": keys, "allOf": rules}
    schema["properties"]["artifacts"] = {
        "description": "What to build, by name.",
        "type": "object",
        "additionalProperties": artifact,
    }
    return schema


def settings_schema() -> Schema:
    return _document("Weightsmith settings", Settings)


def _has_format(schema: Schema) -> Schema:
    return {"required": ["format"], "properties": {"format": schema}}


def _document(title: str, kind: type) -> Schema:
    deferred = {"type": ["string", "null"], "pattern": r"\$\{|^\?\?\?$"}
    schema: Schema = {"$schema": _DIALECT, "title": title, "definitions": {"deferred": deferred}} | _schema(
        describe(kind)
    )
    schema["properties"]["defaults"] = _DEFAULTS
    if kind is RecipeKeys:
        schema["definitions"]["input"] = _struct(cast(types.StructType, describe(Input)))
    return schema


def _schema(node: types.Type) -> Schema:
    match node:
        case types.Metadata():
            return _with_kind(node)
        case types.StructType():
            # Inputs nest, so they are described once.
            return {"$ref": "#/definitions/input"} if node.cls is Input else _struct(node)
        case types.UnionType():
            members = [_schema(member) for member in node.types if not isinstance(member, types.NoneType)]
            return members[0] if len(members) == 1 else {"anyOf": members}
        case types.DictType():
            return {"type": "object", "additionalProperties": _or_deferred(_schema(node.value_type))}
        case types.VarTupleType() | types.ListType():
            item = _schema(node.item_type)
            return {"anyOf": [{"type": "array", "items": _or_deferred(item)}, item]}
        case types.IntType() | types.FloatType():
            limits = {
                "minimum": node.ge,
                "maximum": node.le,
                "exclusiveMinimum": node.gt,
                "exclusiveMaximum": node.lt,
            }
            kind = "integer" if isinstance(node, types.IntType) else "number"
            return {"type": kind} | {name: limit for name, limit in limits.items() if limit is not None}
        case types.BoolType():
            return {"type": "boolean"}
        case types.StrType():
            return _TEXT
        case types.LiteralType():
            return {"enum": list(node.values)}
    return {}


def _struct(node: types.StructType) -> Schema:
    properties = {field.encode_name: _field(field) for field in node.fields}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _with_kind(node: types.Metadata) -> Schema:
    schema = _schema(node.type)
    match (node.extra or {}).get("kind"):
        case "size":
            return {"type": ["string", "integer"]}
        case "target":
            return _TARGET
        case "data":
            return {
                "anyOf": [{"type": "string"}, _schema(describe(Images)), _TARGET | {"required": ["_target_"]}]
            }
        case "dtype":
            return {
                "enum": schema["enum"]
                + [alias for alias, name in DTYPE_ALIASES.items() if name in schema["enum"]]
            }
    return schema


def _field(field: types.Field) -> Schema:
    notes = dict(field.type.extra_json_schema or {}) if isinstance(field.type, types.Metadata) else {}
    if isinstance(field.default, bool | int | float | str):
        notes["default"] = msgspec.to_builtins(field.default)
    return notes | _or_deferred(_schema(field.type))


def _or_deferred(schema: Schema) -> Schema:
    return {"anyOf": [*schema.get("anyOf", [schema]), _DEFERRED]} if schema else {}

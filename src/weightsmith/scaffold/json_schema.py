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
from weightsmith.schema.model import Audio, Images, Input
from weightsmith.schema.settings import Settings

Schema = dict[str, Any]

_DIALECT = "http://json-schema.org/draft-07/schema#"
# A value that composition supplies later: an interpolation, `???` or null.
_DEFERRED_DEFINITION = {"type": ["string", "null"], "pattern": r"\$\{|^\?\?\?$"}
_DEFERRED = {"$ref": "#/definitions/deferred"}
_DEFAULTS = {"description": "Hydra's defaults list: presets and shared files to compose.", "type": "array"}
_TARGET = {"type": "object", "properties": {"_target_": {"type": "string", "description": "A dotted name."}}}
_TEXT = {"type": ["string", "number", "boolean"]}


def recipe_schema() -> Schema:
    """The schema of a file in recipes/."""
    schema = _document("Weightsmith recipe", RecipeKeys)
    schema["definitions"]["input"] = _struct(cast(types.StructType, describe(Input)))
    schema["properties"]["artifacts"] = {
        "description": "What to build, by name.",
        "type": "object",
        "additionalProperties": _artifact_schema(),
    }
    return schema


def settings_schema() -> Schema:
    """The schema of conf/config.yaml."""
    return _document("Weightsmith settings", Settings)


def _document(title: str, struct: type) -> Schema:
    schema: Schema = {"$schema": _DIALECT, "title": title, "definitions": {"deferred": _DEFERRED_DEFINITION}}
    schema |= _schema(describe(struct))
    schema["properties"]["defaults"] = _DEFAULTS
    return schema


def _artifact_schema() -> Schema:
    """The keys of all built-in formats, with rules that limit an artifact to those of its own format."""
    by_format = {name: _schema(describe(format_class(name).options_type))["properties"] for name in BUILT_IN}
    keys: Schema = {}
    for properties in by_format.values():
        for key, schema in properties.items():
            if key in keys and keys[key] != schema:
                # Formats disagree about the key's type, so any value is allowed.
                keys[key] = {"description": schema["description"]}
            else:
                keys[key] = schema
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
    return {"type": ["object", "null"], "properties": keys, "allOf": rules}


def _has_format(schema: Schema) -> Schema:
    return {"required": ["format"], "properties": {"format": schema}}


def _schema(node: types.Type) -> Schema:
    match node:
        case types.Metadata():
            return _annotated(node)
        case types.StructType() if node.cls is Input:
            # Inputs nest, so they are described once.
            return {"$ref": "#/definitions/input"}
        case types.StructType():
            return _struct(node)
        case types.UnionType():
            members = [_schema(member) for member in node.types if not isinstance(member, types.NoneType)]
            if len(members) == 1:
                return members[0]
            return {"anyOf": members}
        case types.DictType():
            return {"type": "object", "additionalProperties": _or_deferred(_schema(node.value_type))}
        case types.VarTupleType() | types.ListType():
            item = _schema(node.item_type)
            return {"anyOf": [{"type": "array", "items": _or_deferred(item)}, item]}
        case types.IntType():
            return {"type": "integer"} | _limits(node)
        case types.FloatType():
            return {"type": "number"} | _limits(node)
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


def _limits(node: types.IntType | types.FloatType) -> Schema:
    limits = {
        "minimum": node.ge,
        "maximum": node.le,
        "exclusiveMinimum": node.gt,
        "exclusiveMaximum": node.lt,
    }
    return {name: limit for name, limit in limits.items() if limit is not None}


def _annotated(node: types.Metadata) -> Schema:
    """The schema of an `Annotated` type, with the other spellings that its kind of value allows."""
    schema = _schema(node.type)
    match (node.extra or {}).get("kind"):
        case "size":
            return {"type": ["string", "integer"]}
        case "target":
            return _TARGET
        case "data":
            return {
                "anyOf": [
                    {"type": "string"},
                    _schema(describe(Images)),
                    _schema(describe(Audio)),
                    _TARGET | {"required": ["_target_"]},
                ]
            }
        case "dtype":
            aliases = [alias for alias, name in DTYPE_ALIASES.items() if name in schema["enum"]]
            return {"enum": schema["enum"] + aliases}
    return schema


def _field(field: types.Field) -> Schema:
    """The schema of a key, after its description and its default."""
    annotations: Schema = {}
    if isinstance(field.type, types.Metadata):
        annotations |= field.type.extra_json_schema or {}
    if isinstance(field.default, bool | int | float | str):
        annotations["default"] = msgspec.to_builtins(field.default)
    return annotations | _or_deferred(_schema(field.type))


def _or_deferred(schema: Schema) -> Schema:
    if not schema:
        # The empty schema allows everything already.
        return {}
    return {"anyOf": [*schema.get("anyOf", [schema]), _DEFERRED]}

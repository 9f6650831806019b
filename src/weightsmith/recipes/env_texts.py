"""Finding the text in a recipe that comes from environment variables, so that it is never published.

A *template* is a string with `${...}` in it, as it was written.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from inspect import get_annotations
from typing import Any

import msgspec
from msgspec import inspect as types

from weightsmith.recipes.plain_data import strings_in
from weightsmith.schema.base import child_key
from weightsmith.schema.conform import describe
from weightsmith.schema.job import EnvText
from weightsmith.schema.scalars import as_text
from weightsmith.storage.secrets import SHORTEST_WORD, is_key, placeholder

# These keys name code and files wherever they stand, and a build's records need their values.
_NAMING_KEYS = re.compile(r"(^|\.)_(target|method)_$|^kind(\.name|\.files\[\d+\])?$")


def find_env_texts(
    resolved: Any,
    templates: Mapping[str, str],
    variables: Collection[str],
    inherited: Iterable[EnvText],
    custom_templates: Collection[str] = (),
) -> list[EnvText]:
    """The texts in resolved data that hold a variable's value, or a part of one that was decoded.

    `templates` has the templates by their keys, `variables` the names of the variables that they read, and
    `inherited` the texts that they could read from the settings or from `foreach`. `custom_templates` are
    those that call a resolver of the user's.
    """
    read = [_variable_text(name) for name in variables if os.environ.get(name)]
    # A shell puts a variable's value into an override without our seeing its name.
    credentials = [_variable_text(name) for name in sorted(os.environ) if is_key(name, os.environ[name])]
    readable = [*read, *inherited]
    if custom_templates:
        for key, text in strings_in(resolved):
            template = _template_of(key, templates)
            if template in custom_templates:
                readable += _derived_texts(readable, as_text(text), template)

    decodes = any("oc.decode" in template for template in templates.values())
    env_texts = []
    for key, text in strings_in(resolved):
        text = as_text(text)
        template = _template_of(key, templates)
        sources = [credential for credential in credentials if credential.text in text]
        if template:
            sources += [source for source in readable if _may_be_in(source, text, template)]
        if sources:
            env_texts.append(_with_placeholders(text, sources))
        elif text and template and decodes:
            env_texts += _decoded_parts(read, text)
    return env_texts


def only_free(texts: Collection[EnvText], *structs: msgspec.Struct) -> tuple[EnvText, ...]:
    """Those of `texts` that occur in the structs, and only under keys that take free text.

    A path, a name or one of a few choices is no secret, and manifests and reports need it.
    """
    if not texts:
        return ()
    free: set[str] = set()
    needed: set[str] = set()
    for struct in structs:
        data = msgspec.to_builtins(struct)
        free_keys = set(_free_text_keys(data, describe(type(struct)), "", is_shared_key=False))
        for key, text in strings_in(data):
            if key in free_keys and not _NAMING_KEYS.search(key):
                free.add(text)
            else:
                needed.add(text)
    free -= needed
    distinct = {env_text.text: env_text for env_text in texts if env_text.text in free}
    return tuple(distinct.values())


def unfit_for_names(texts: Iterable[EnvText], free: Collection[EnvText]) -> list[EnvText]:
    """Those of the texts in `foreach` that must not become part of a member's name.

    They are the credentials, and each whole value that a member uses as `free` text. The items of a decoded
    list, such as architectures, are there to name the members.
    """
    used_whole: set[str] = set()
    for env_text in free:
        used_whole.update(name for name, value in env_text.values.items() if value == os.environ.get(name))
    return [
        env_text
        for env_text in texts
        if any(name in used_whole or is_key(name, value) for name, value in env_text.values.items())
    ]


def _variable_text(name: str) -> EnvText:
    """A variable's whole value. Its placeholder is left empty, since making one is slow on purpose."""
    return EnvText(os.environ[name], "", {name: os.environ[name]})


def _part_of_variable(name: str, text: str) -> EnvText:
    return EnvText(text, placeholder(name, text, is_part=True), {name: text})


def _decoded_parts(variables: list[EnvText], text: str) -> list[EnvText]:
    """`text` as a part of the first variable that holds it, such as one item of a list; or nothing."""
    for variable in variables:
        if text in variable.text:
            (name,) = variable.values
            return [_part_of_variable(name, text)]
    return []


def _derived_texts(sources: list[EnvText], text: str, template: str) -> list[EnvText]:
    """A resolver's result, if it may be a variable's value in another form, such as base64; or nothing."""
    if not text or any(_may_be_in(source, text, template) for source in sources):
        return []
    names = [name for source in sources for name in source.values]
    for name in names:
        if name in template:
            return [_part_of_variable(name, text)]
    # An argument that is itself an interpolation may lead to any of the variables.
    if names and template.count("${") > 1:
        return [_part_of_variable(names[0], text)]
    return []


def _template_of(key: str, templates: Mapping[str, str]) -> str:
    """The template that gave the value at `key`, or a mapping or list around it. Empty if there is none."""
    if key in templates:
        return templates[key]
    for separator in re.finditer(r"[.\[]", key):
        parent = key[: separator.start()]
        if parent in templates:
            return templates[parent]
    return ""


def _may_be_in(source: EnvText, text: str, template: str) -> bool:
    """Whether `text` holds the source. A short one, often there by chance, counts only if it is named."""
    is_distinct = len(source.text) >= SHORTEST_WORD or any(name in template for name in source.values)
    return source.text == text or (is_distinct and source.text in text)


def _with_placeholders(text: str, sources: list[EnvText]) -> EnvText:
    """`text`, to be shown with a placeholder for each of the sources in it."""
    placeholders = {}
    values: dict[str, str] = {}
    for source in sources:
        name, value = next(iter(source.values.items()))
        placeholders[source.text] = source.shown or placeholder(name, value)
        values |= source.values
    longest_first = "|".join(map(re.escape, sorted(placeholders, key=len, reverse=True)))
    return EnvText(text, re.sub(longest_first, lambda match: placeholders[match[0]], text), values)


def _free_text_keys(value: Any, node: types.Type, key: str, is_shared_key: bool) -> Iterator[str]:
    """The keys in `value`, whose type is `node`, that take any text.

    `is_shared_key` is set among the keys that all recipes share, where a plain string names something.
    """
    match node:
        case types.Metadata(extra=extra):
            kind = (extra or {}).get("kind")
            is_target = isinstance(value, dict) and "_target_" in value
            names_files = kind == "path" or (kind == "data" and not is_target)
            if not names_files:
                yield from _free_text_keys(value, node.type, key, is_shared_key)
        case types.AnyType():
            yield from (inner for inner, _ in strings_in(value, key))
        case types.StrType() if not is_shared_key:
            yield key
        case types.UnionType():
            for member in node.types:
                yield from _free_text_keys(value, member, key, is_shared_key)
        case types.StructType() if isinstance(value, dict):
            for field in node.fields:
                name = field.encode_name
                is_shared = _is_declared_in_schema(node.cls, field.name)
                yield from _free_text_keys(value.get(name), field.type, child_key(key, name), is_shared)
        case types.DictType() if isinstance(value, dict):
            for name, item in value.items():
                yield from _free_text_keys(item, node.value_type, f"{key}.{name}", is_shared_key)
        case types.VarTupleType() | types.ListType() if isinstance(value, list | tuple):
            for index, item in enumerate(value):
                yield from _free_text_keys(item, node.item_type, f"{key}[{index}]", is_shared_key)


def _is_declared_in_schema(struct: type, field: str) -> bool:
    """Whether the field comes from the schema package, and not from a format's or a kind's own options."""
    owner = next(base for base in struct.__mro__ if field in get_annotations(base))
    return owner.__module__.startswith("weightsmith.schema.")

"""Finding the text in a recipe that comes from environment variables, so that it is never published."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from inspect import get_annotations
from typing import Any

import msgspec
from msgspec import inspect as types

from weightsmith.recipes.plain_data import strings_in
from weightsmith.schema.conform import describe
from weightsmith.schema.job import EnvText
from weightsmith.schema.scalars import as_text
from weightsmith.storage.secrets import SHORTEST_WORD, is_key, placeholder

# These are names of code and files wherever they stand, and a build's records need them.
_NAMES = re.compile(r"(^|\.)_target_$|^kind(\.name|\.files\[\d+\])?$")


def find_env_texts(
    resolved: Any,
    templates: Mapping[str, str],
    names: Collection[str],
    inherited: Iterable[EnvText],
    computed: Collection[str] = (),
) -> list[EnvText]:
    """The texts in resolved data that hold a variable's value, or a part of one that was decoded.

    `templates` has the interpolations by their keys, `names` the variables that they read, and `inherited`
    the texts that they could read from the settings or from `foreach`. `computed` are the interpolations that
    call a resolver of the user's.
    """
    read = [_whole(name) for name in names if os.environ.get(name)]
    # A shell puts a variable's value into an override without our seeing its name.
    keys = [_whole(name) for name in sorted(os.environ) if is_key(name, os.environ[name])]
    inherited, decodes = list(inherited), any("oc.decode" in each for each in templates.values())
    for key, text in strings_in(resolved) if computed else ():
        if (template := _template_of(key, templates)) in computed:
            inherited += _made_from([*read, *inherited], as_text(text), template)
    found = []
    for key, text in strings_in(resolved):
        text, template = as_text(text), _template_of(key, templates)
        sources = [each for each in keys if each.text in text]
        if template:
            sources += [each for each in (*read, *inherited) if _may_be_in(each, text, template)]
        if sources:
            found.append(_with_placeholders(text, sources))
        elif text and template and decodes and (whole := next((e for e in read if text in e.text), None)):
            (name,) = whole.values
            found.append(EnvText(text, placeholder(name, text, is_part=True), {name: text}))
    return found


def only_free(texts: Collection[EnvText], *parts: msgspec.Struct) -> tuple[EnvText, ...]:
    """Those that stand in these validated keys, and only where any text could.

    A path, a name or one of a few choices is no secret, and manifests and reports need it.
    """
    if not texts:
        return ()
    free: set[str] = set()
    fixed: set[str] = set()
    for part in parts:
        data = msgspec.to_builtins(part)
        keys = set(_free_keys(data, describe(type(part)), "", is_structure=False))
        for key, text in strings_in(data):
            (free if key in keys and not _NAMES.search(key) else fixed).add(text)
    return tuple({each.text: each for each in texts if each.text in free - fixed}.values())


def unfit_for_names(texts: Iterable[EnvText], free: Collection[EnvText]) -> list[EnvText]:
    """Of the texts in `foreach`: the credentials, and each whole value that a member uses as free text.

    The items of a decoded list, such as architectures, are there to name the members.
    """
    used = {name for each in free for name, value in each.values.items() if value == os.environ.get(name)}
    return [
        each
        for each in texts
        if any(name in used or is_key(name, value) for name, value in each.values.items())
    ]


def _whole(name: str) -> EnvText:
    """Its placeholder is left empty, since making one is slow on purpose."""
    return EnvText(os.environ[name], "", {name: os.environ[name]})


def _made_from(sources: list[EnvText], text: str, template: str) -> list[EnvText]:
    """A resolver's result, if it may be a variable's value in another form, such as base64."""
    if not text or any(_may_be_in(each, text, template) for each in sources):
        return []
    names = [name for each in sources for name in each.values]
    # An argument that is itself an interpolation may lead to any of the variables.
    given = [name for name in names if name in template] or (names if template.count("${") > 1 else [])
    return [EnvText(text, placeholder(name, text, is_part=True), {name: text}) for name in given[:1]]


def _template_of(key: str, templates: Mapping[str, str]) -> str:
    """The interpolation that gave the value at a key, or the mapping or list that holds it."""
    ends = [len(key), *(found.start() for found in re.finditer(r"[.\[]", key))]
    return next((templates[key[:end]] for end in ends if key[:end] in templates), "")


def _may_be_in(source: EnvText, text: str, template: str) -> bool:
    """A short value is often inside other text by chance."""
    is_distinct = len(source.text) >= SHORTEST_WORD or any(name in template for name in source.values)
    return source.text == text or (is_distinct and source.text in text)


def _with_placeholders(text: str, sources: list[EnvText]) -> EnvText:
    shown = {each.text: each.shown or placeholder(*next(iter(each.values.items()))) for each in sources}
    pattern = "|".join(map(re.escape, sorted(shown, key=len, reverse=True)))
    values = {name: value for each in sources for name, value in each.values.items()}
    return EnvText(text, re.sub(pattern, lambda found: shown[found[0]], text), values)


def _free_keys(value: Any, node: types.Type, key: str, is_structure: bool) -> Iterator[str]:
    """`is_structure` is set among the keys that all recipes share, where plain text names something."""
    match node:
        case types.Metadata(extra=extra):
            kind = (extra or {}).get("kind")
            if kind != "path" and (kind != "data" or (isinstance(value, dict) and "_target_" in value)):
                yield from _free_keys(value, node.type, key, is_structure)
        case types.AnyType():
            yield from (inner for inner, _ in strings_in(value, key))
        case types.StrType() if not is_structure:
            yield key
        case types.UnionType():
            for member in node.types:
                yield from _free_keys(value, member, key, is_structure)
        case types.StructType() if isinstance(value, dict):
            for field in node.fields:
                owner = next(each for each in node.cls.__mro__ if field.name in get_annotations(each))
                inner = f"{key}.{field.encode_name}" if key else field.encode_name
                is_shared = owner.__module__.startswith("weightsmith.schema.")
                yield from _free_keys(value.get(field.encode_name), field.type, inner, is_shared)
        case types.DictType() if isinstance(value, dict):
            for name, item in value.items():
                yield from _free_keys(item, node.value_type, f"{key}.{name}", is_structure)
        case types.VarTupleType() | types.ListType() if isinstance(value, list | tuple):
            for index, item in enumerate(value):
                yield from _free_keys(item, node.item_type, f"{key}[{index}]", is_structure)

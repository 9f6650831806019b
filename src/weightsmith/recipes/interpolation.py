"""Resolving `${...}` through OmegaConf, and noting what it reads."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.schema.conform import SchemaError

_SETTING = re.compile(r"(?<![\w-])(?:project|release)(?:\.[\w-]+)*")
_RESOLVER = re.compile(r"\$\{\s*([\w.${}-]+)\s*:\s*['\"]?(\w+(?=['\"]?\s*[,}]))?")
_PURE_RESOLVERS = frozenset({"oc.select", "oc.decode", "oc.create", "oc.dict.keys", "oc.dict.values"})


def resolve(data: dict[Any, Any], context: Mapping[str, Any], files: ConfigFiles) -> dict[Any, Any]:
    """`data` without interpolations. They may also read the top-level keys of `context`."""
    texts = dict(strings_in(data))
    for key, text in texts.items():
        if text == "???":
            raise SchemaError(key, "it is ???, so a file or an override must give it a value")
    templates = {key: text for key, text in texts.items() if "${" in text}
    if not templates:
        return data

    from omegaconf import OmegaConf
    from omegaconf.errors import GrammarParseError, OmegaConfBaseException

    for text in templates.values():
        for setting in _SETTING.findall(text) if context else ():
            files.surroundings.observe(f"setting:{setting}", files.reads)
        for resolver, argument in _RESOLVER.findall(text):
            if resolver == "oc.env" and argument:
                files.surroundings.observe(f"env:{argument}", files.reads)
            elif resolver not in _PURE_RESOLVERS:
                files.reads.volatile = True
    try:
        whole = OmegaConf.to_container(OmegaConf.create({**_escaped(context), **data}), resolve=True)
    except GrammarParseError as error:
        key = str(error.full_key or "")
        raise SchemaError(
            key, f"'{templates.get(key, '${')}' is no valid interpolation. Is a }} missing?"
        ) from None
    except RecursionError:
        raise SchemaError("", "its interpolations form a cycle") from None
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2].strip('"')
        if "ecursi" in problem or "parent node" in problem:
            problem = "its interpolation forms a cycle"
        raise SchemaError(str(error.full_key or ""), problem) from None
    assert isinstance(whole, dict)
    return {key: whole[key] for key in data}


def strings_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from strings_in(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from strings_in(item, f"{key}[{index}]")


def literal(text: str) -> str:
    """What resolves to `text` itself. Backslashes are special only before `${`."""
    return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", text)


def _escaped(value: Any) -> Any:
    """The context is resolved already: a `${` in a file's name is text."""
    if isinstance(value, Mapping):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return literal(value) if isinstance(value, str) else value

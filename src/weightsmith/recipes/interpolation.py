"""Resolving `${...}` through OmegaConf, and noting what it reads."""

import json
import re
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.recipes.data_files import file_value
from weightsmith.recipes.env_texts import find_env_texts
from weightsmith.recipes.plain_data import strings_in
from weightsmith.schema.conform import SchemaError
from weightsmith.schema.scalars import as_text

_SETTING = re.compile(r"(?<![\w-])(?:project|release)(?:\.[\w-]+)*")
_RESOLVER = re.compile(r"\$\{\s*([\w.${}-]+)\s*:\s*['\"]?(\w+(?=['\"]?\s*[,}]))?")
_PURE_RESOLVERS = frozenset({"oc.select", "oc.decode", "oc.create", "oc.dict.keys", "oc.dict.values"})
_UNQUOTED_FILE = re.compile(r"""(?<!\\)((?:\\\\)*\$\{\s*file\s*:)((?:[^${}'"]|\$\{[\w.-]+\})*)\}""")

# OmegaConf's resolvers are global, so ours learns here which composition is asking.
_reading: ContextVar[ConfigFiles] = ContextVar("reading")


def resolve(data: dict[Any, Any], context: Mapping[str, Any], files: ConfigFiles) -> dict[Any, Any]:
    """`data` without interpolations. They may also read the top-level keys of `context`."""
    texts = dict(strings_in(data))
    for key, text in texts.items():
        if text == "???":
            raise SchemaError(key, "it is ???, so a file or an override must give it a value")
    templates = {key: text for key, text in texts.items() if "${" in text}
    if not templates:
        files.env_texts += find_env_texts(data, {}, (), ())
        return data

    from omegaconf import OmegaConf
    from omegaconf.errors import GrammarParseError, OmegaConfBaseException

    reads_files = any(map(reads_file, templates.values())) and _provide_file_resolver()
    settings = ""
    computed: set[str] = set()
    for text in templates.values():
        for setting in _SETTING.findall(text) if context else ():
            settings += files.surroundings.observe(f"setting:{setting}", files.reads) or ""
        for resolver, argument in _RESOLVER.findall(text):
            if resolver in _PURE_RESOLVERS or (resolver == "file" and reads_files):
                continue
            # A resolver of the user's may take a variable's name too.
            if argument:
                files.surroundings.observe(f"env:{argument}", files.reads)
            elif resolver == "oc.env":
                _note_computed_names()
            files.reads.volatile |= resolver != "oc.env" or not argument
            if resolver != "oc.env":
                computed.add(text)
    _reading.set(files)
    try:
        config = OmegaConf.create({**escaped(context), **(_with_quoted_files(data) if reads_files else data)})
        whole = OmegaConf.to_container(config, resolve=True)
    except GrammarParseError as error:
        key = str(error.full_key or "")
        raise SchemaError(
            key, f"'{templates.get(key, '${')}' is no valid interpolation. Is a }} missing?"
        ) from None
    except RecursionError:
        raise SchemaError("", "its interpolations form a cycle") from None
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2].strip('"')
        if "_FileError raised" in str(error):
            problem = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]
        elif "ecursi" in problem or "parent node" in problem:
            problem = "its interpolation forms a cycle"
        raise SchemaError(str(error.full_key or ""), problem) from None
    assert isinstance(whole, dict)
    resolved = {key: whole[key] for key in data}
    names = [key.removeprefix("env:") for key in files.reads.seen if key.startswith("env:")]
    inherited = [
        each for each in files.surroundings.env_texts if json.dumps(each.text)[1:-1] in as_text(settings)
    ]
    inherited += files.env_texts if "each" in context else []
    files.env_texts += find_env_texts(resolved, templates, names, inherited, computed)
    return resolved


def reads_file(value: Any) -> bool:
    return isinstance(value, str) and re.search(r"\$\{\s*file\s*:", value) is not None


class _FileError(Exception):
    """OmegaConf passes on only an exception's name and text."""


@cache
def _provide_file_resolver() -> bool:
    """Whether `file` is ours. One that the project's dodo.py has registered under that name stays."""
    from omegaconf import OmegaConf

    if OmegaConf.has_resolver("file"):
        return False
    OmegaConf.register_new_resolver("file", _file)
    return True


@cache
def _note_computed_names() -> None:
    """Only the resolver itself learns the name in `${oc.env:${each.size}_TOKEN}`."""
    from omegaconf import OmegaConf
    from omegaconf.resolvers.oc import env

    def noting(name: str, *default: Any) -> str | None:
        if files := _reading.get(None):
            files.surroundings.observe(f"env:{name}", files.reads)
        return env(name, *default)

    OmegaConf.register_new_resolver("oc.env", noting, replace=True)


def _file(*arguments: Any) -> Any:
    from omegaconf import OmegaConf

    try:
        if len(arguments) not in (1, 2) or not arguments[0]:
            raise WeightsmithError("write ${file:PATH} or ${file:PATH,a.b}, with quotes around a comma")
        value = file_value(_reading.get(), *(as_text(str(argument)) for argument in arguments))
    except WeightsmithError as error:
        raise _FileError(str(error)) from None
    # As a node, other interpolations can reach into it.
    return OmegaConf.create(escaped(value)) if isinstance(value, dict | list) else value


def _with_quoted_files(value: Any) -> Any:
    """Unquoted, the grammar refuses `données/` and `layers[0]`, and takes the key `1.10` for a number."""
    if isinstance(value, dict):
        return {key: _with_quoted_files(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_quoted_files(item) for item in value]

    def quoted(found: re.Match[str]) -> str:
        return found[1] + ",".join(f"'{part.strip()}'" for part in found[2].split(",")) + "}"

    return _UNQUOTED_FILE.sub(quoted, value) if isinstance(value, str) else value


def literal(text: str) -> str:
    """What resolves to `text` itself. Backslashes are special only before `${`."""
    return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", text)


def escaped(value: Any) -> Any:
    """Data that is resolved already, in which a `${` is text."""
    if isinstance(value, Mapping):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    return literal(value) if isinstance(value, str) else value

"""Resolving `${...}` in a recipe or in the settings, and recording what the result depends on."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from weightsmith.checkpoints.references import escaped
from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.recipes.env_texts import find_env_texts
from weightsmith.recipes.plain_data import strings_in
from weightsmith.schema.conform import SchemaError
from weightsmith.schema.job import EnvText
from weightsmith.schema.scalars import as_text

_SETTING = re.compile(r"(?<![\w-])(?:project|release)(?:\.[\w-]+)*")
# Captures a resolver's name, and its first argument if that is a plain word.
_RESOLVER_CALL = re.compile(r"\$\{\s*([\w.${}-]+)\s*:\s*['\"]?(\w+(?=['\"]?\s*[,}]))?")
# The resolvers whose results depend only on the config.
_PURE_RESOLVERS = frozenset({"oc.select", "oc.decode", "oc.create", "oc.dict.keys", "oc.dict.values"})
# Captures the start of a `${file:...}` that has no quotes, and its arguments.
_UNQUOTED_FILE = re.compile(r"""(?<!\\)((?:\\\\)*\$\{\s*file\s*:)((?:[^${}'"]|\$\{[\w.-]+\})*)\}""")


def resolve(data: dict[Any, Any], context: Mapping[str, Any], files: ConfigFiles) -> dict[Any, Any]:
    """`data` with its interpolations resolved. They may also read the top-level keys of `context`.

    What they read is recorded in `files.reads`, and text from environment variables in `files.env_texts`.
    """
    templates = _templates_in(data)
    if not templates:
        files.env_texts += find_env_texts(data, {}, (), ())
        return data

    from weightsmith.recipes.resolvers import interpolate, register_resolver

    called = {name for template in templates.values() for name, _ in _RESOLVER_CALL.findall(template)}
    ours = {name for name in called & {"file", "calc"} if register_resolver(name)}
    settings_read = _record_settings(templates.values(), files) if context else ""
    custom_templates = _record_resolver_calls(templates.values(), files, ours)
    if "file" in ours:
        data = _with_quoted_file_arguments(data)
    with_context = interpolate({**escaped(dict(context)), **data}, templates, files)
    resolved = {key: with_context[key] for key in data}

    variables = [key.removeprefix("env:") for key in files.reads.seen if key.startswith("env:")]
    inherited = _env_texts_in_settings(settings_read, files)
    if "each" in context:
        # The texts so far are those of `foreach`, which a member reads as ${each.KEY}.
        inherited += files.env_texts
    files.env_texts += find_env_texts(resolved, templates, variables, inherited, custom_templates)
    return resolved


def _templates_in(data: dict[Any, Any]) -> dict[str, str]:
    """The strings that hold an interpolation, by their keys. Refuses `???`, Hydra's missing value."""
    templates = {}
    for key, text in strings_in(data):
        if text == "???":
            raise SchemaError(key, "it is ???, so a file or an override must give it a value")
        if "${" in text:
            templates[key] = text
    return templates


def _record_settings(templates: Iterable[str], files: ConfigFiles) -> str:
    """Record the settings that the templates name, and return their values as JSON, joined together."""
    values = ""
    for template in templates:
        for setting in _SETTING.findall(template):
            values += files.environment.observe(f"setting:{setting}", files.reads) or ""
    return values


def _env_texts_in_settings(settings_json: str, files: ConfigFiles) -> list[EnvText]:
    """The settings' texts from environment variables that occur in the result of `_record_settings`."""
    text = as_text(settings_json)
    return [env_text for env_text in files.environment.env_texts if json.dumps(env_text.text)[1:-1] in text]


def _record_resolver_calls(templates: Iterable[str], files: ConfigFiles, ours: set[str]) -> set[str]:
    """Record the variables that resolvers read, and return the templates that call one of the user's."""
    from weightsmith.recipes.resolvers import record_computed_variable_names

    custom_templates = set()
    for template in templates:
        for resolver, argument in _RESOLVER_CALL.findall(template):
            if resolver in _PURE_RESOLVERS or resolver in ours:
                continue
            # A resolver of the user's may take a variable's name too.
            if argument:
                files.environment.observe(f"env:{argument}", files.reads)
            if resolver != "oc.env":
                custom_templates.add(template)
                files.reads.volatile = True
            elif not argument:
                record_computed_variable_names()
                files.reads.volatile = True
    return custom_templates


def _with_quoted_file_arguments(value: Any) -> Any:
    """A copy of the data with quotes around the arguments of each `${file:...}`.

    Without them, the grammar refuses `données/` and `layers[0]`, and takes the key `1.10` for a number.
    """
    if isinstance(value, dict):
        return {key: _with_quoted_file_arguments(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_quoted_file_arguments(item) for item in value]
    if isinstance(value, str):
        return _UNQUOTED_FILE.sub(_quote_arguments, value)
    return value


def _quote_arguments(match: re.Match[str]) -> str:
    start, arguments = match.groups()
    return start + ",".join(f"'{argument.strip()}'" for argument in arguments.split(",")) + "}"

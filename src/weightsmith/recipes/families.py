"""`foreach`: one recipe file that stands for a family of recipes, one for each combination of values."""

import itertools
import json
import math
import re
from collections import Counter
from typing import Any

from weightsmith.errors import suggestion
from weightsmith.recipes.catalog import plain_name
from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.recipes.saved_configs import without_unresolved
from weightsmith.schema.conform import SchemaError
from weightsmith.schema.scalars import as_text
from weightsmith.storage.secrets import Secrets

MOST_MEMBERS = 10_000

_WILDCARD = re.compile(r"(\*\*/|\*+|\?|\[[^\]]+\])")
# The regular expression for each wildcard. The others, `?` and `[...]`, match one character.
_WILDCARD_GROUPS = {"**/": "(.*/)?", "**": "(.*)", "*": "([^/]*)"}
# A URL whose query can hold no secret, such as https://host/get?id=7&raw=true.
_HARMLESS_URL = re.compile(r"\w+://[^?#@]*\?(?:\w+=(?:\d{1,5}|true|false)(?:&|$))+")


def members(family: str, foreach: Any, files: ConfigFiles, secrets: Secrets) -> dict[str, dict[str, Any]]:
    """Each member's name, with the values that it reads as `${each.KEY}`. No name holds a secret."""
    if not isinstance(foreach, dict):
        raise SchemaError("foreach", "expected a mapping, such as {size: [s, m]}")
    axes = {str(key): _axis(f"foreach.{key}", values, files, secrets) for key, values in foreach.items()}
    count = math.prod(map(len, axes.values()))
    if count > MOST_MEMBERS:
        raise SchemaError("foreach", f"it makes {count:,} recipes, and the limit is {MOST_MEMBERS:,}")
    by_name: dict[str, dict[str, Any]] = {}
    by_folded_name: dict[str, dict[str, Any]] = {}
    for combination in itertools.product(*axes.values()):
        name = "-".join([family, *(label for label, _ in combination)])
        values = {key: value for key, (_, value) in zip(axes, combination, strict=True)}
        first = by_folded_name.setdefault(name.casefold(), values)
        if first is not values:
            raise SchemaError(
                "foreach", f"both ({_describe(first)}) and ({_describe(values)}) would be named '{name}'"
            )
        by_name[name] = values
    return by_name


def _describe(values: dict[str, Any]) -> str:
    return ", ".join(as_text(str(value)) for value in values.values())


def _axis(key: str, values: Any, files: ConfigFiles, secrets: Secrets) -> list[tuple[str, Any]]:
    """The values of one key of `foreach`, each after its label: its part of the member's name."""
    if isinstance(values, dict):
        labelled = _glob_matches(key, values, files)
    else:
        if not isinstance(values, list):
            values = [values]
        labels = _public_labels([_label(value, key) for value in values], secrets)
        labelled = list(zip(labels, values, strict=True))
    if not labelled:
        raise SchemaError(key, "the list is empty")
    for label, value in labelled:
        if not plain_name(label):
            raise SchemaError(key, f"'{as_text(str(value))}' gives no letter or digit to name a recipe by")
    return [(plain_name(label), value) for label, value in labelled]


def _glob_matches(key: str, spec: dict[Any, Any], files: ConfigFiles) -> list[tuple[str, Any]]:
    """The label and the path of each file that `{glob: PATTERN}` matches."""
    for name in spec:
        if name != "glob":
            raise SchemaError(f"{key}.{name}", f"unknown key.{suggestion(str(name), ['glob'])}")
    pattern = as_text(str(without_unresolved(spec, key).get("glob"))).replace("\\", "/")
    pattern = re.sub(r"^(\./)+", "", pattern).rstrip("/")
    paths = json.loads(files.environment.observe(f"glob:{pattern}", files.reads) or "[]")
    if not paths:
        raise SchemaError(key, f"'{pattern}' matches no file")
    return [(_path_label(pattern, path), path) for path in paths]


def _label(value: Any, key: str) -> str:
    if isinstance(value, dict) and "name" in value:
        value = value["name"]
    if isinstance(value, dict | list):
        raise SchemaError(key, "each value must be a word or a number, or a mapping with a `name`")
    if isinstance(value, str):
        return as_text(without_unresolved(value, key))
    return json.dumps(value)


def _public_labels(labels: list[str], secrets: Secrets) -> list[str]:
    """The labels without their secrets. Those that only a secret told apart get their position added."""
    hidden = [_without_secrets(label, secrets) for label in labels]
    counts = Counter(plain_name(text).casefold() for text in hidden)
    public = []
    for position, (label, text) in enumerate(zip(labels, hidden, strict=True), 1):
        name = plain_name(text)
        if text == label or (name and counts[name.casefold()] == 1):
            public.append(text)
        else:
            public.append(f"{name}_{position}")
    return public


def _without_secrets(label: str, secrets: Secrets) -> str:
    if _HARMLESS_URL.fullmatch(label):
        return label
    return secrets.hide(label)


def _path_label(pattern: str, path: str) -> str:
    """What the wildcards matched, or else the file's stem: `runs/*/best.pt` and `runs/a/best.pt` give `a`."""
    match = re.fullmatch(_glob_as_regex(pattern), path)
    if match:
        matched = "-".join(group.strip("/") for group in match.groups() if group)
        if matched:
            return matched.replace("/", "-")
    return path.rpartition("/")[2].partition(".")[0]


def _glob_as_regex(pattern: str) -> str:
    """A regular expression with a group for each wildcard. A run such as `???` makes one group."""
    regex = ""
    # Splitting gives literal text and wildcards in turn.
    for index, piece in enumerate(_WILDCARD.split(pattern)):
        if index % 2 == 0:
            regex += re.escape(piece)
        else:
            regex += _WILDCARD_GROUPS.get(piece, "(.)")
    return re.sub(r"(\(\.\)){2,}", lambda run: "(" + "." * run[0].count(".") + ")", regex)

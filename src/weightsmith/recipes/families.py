"""`foreach`: one recipe file that stands for many."""

import itertools
import json
import math
import re
from collections import Counter
from typing import Any

from weightsmith.errors import suggestion
from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.recipes.names import plain_name
from weightsmith.schema.conform import SchemaError
from weightsmith.schema.scalars import as_text
from weightsmith.storage.secrets import Secrets

MOST_MEMBERS = 10_000

_WILDCARD = re.compile(r"(\*\*/|\*+|\?|\[[^\]]+\])")

# An example is https://host/get?id=7&raw=true.
_HARMLESS_URL = re.compile(r"\w+://[^?#@]*\?(?:\w+=(?:\d{1,5}|true|false)(?:&|$))+")


def members(family: str, foreach: Any, files: ConfigFiles, secrets: Secrets) -> dict[str, dict[str, Any]]:
    """Each member's name, with the values that it reads as `${each.KEY}`. No name holds a secret."""
    if not isinstance(foreach, dict):
        raise SchemaError("foreach", "expected a mapping, such as {size: [s, m]}")
    axes = {str(key): _axis(f"foreach.{key}", values, files, secrets) for key, values in foreach.items()}
    if (count := math.prod(map(len, axes.values()))) > MOST_MEMBERS:
        raise SchemaError("foreach", f"it makes {count:,} recipes, and the limit is {MOST_MEMBERS:,}")
    found: dict[str, dict[str, Any]] = {}
    by_folded: dict[str, dict[str, Any]] = {}
    for combination in itertools.product(*axes.values()):
        name = "-".join([family, *(label for label, _ in combination)])
        found[name] = {key: value for key, (_, value) in zip(axes, combination, strict=True)}
        if (other := by_folded.setdefault(name.casefold(), found[name])) is not found[name]:
            first, second = (
                ", ".join(as_text(str(v)) for v in each.values()) for each in (other, found[name])
            )
            raise SchemaError("foreach", f"both ({first}) and ({second}) would be named '{name}'")
    return found


def _axis(key: str, values: Any, files: ConfigFiles, secrets: Secrets) -> list[tuple[str, Any]]:
    """The values, each with its part of the member's name."""
    if isinstance(values, dict):
        if unknown := [str(name) for name in values if name != "glob"]:
            raise SchemaError(f"{key}.{unknown[0]}", f"unknown key.{suggestion(unknown[0], ['glob'])}")
        pattern = re.sub(r"^(\./)+", "", as_text(str(values.get("glob"))).replace("\\", "/")).rstrip("/")
        paths = json.loads(files.surroundings.observe(f"glob:{pattern}", files.reads) or "[]")
        if not paths:
            raise SchemaError(key, f"'{pattern}' matches no file")
        labelled = [(_wildcard_part(pattern, path), path) for path in paths]
    else:
        values = values if isinstance(values, list) else [values]
        labels = _public_labels([_label(value, key) for value in values], secrets)
        labelled = list(zip(labels, values, strict=True))
    if not labelled:
        raise SchemaError(key, "the list is empty")
    for label, value in labelled:
        if not plain_name(label):
            raise SchemaError(key, f"'{as_text(str(value))}' gives no letter or digit to name a recipe by")
    return [(plain_name(label), value) for label, value in labelled]


def _label(value: Any, key: str) -> str:
    if isinstance(value, dict) and "name" in value:
        value = value["name"]
    if isinstance(value, dict | list):
        raise SchemaError(key, "each value must be a word or a number, or a mapping with a `name`")
    return as_text(value) if isinstance(value, str) else json.dumps(value)


def _public_labels(labels: list[str], secrets: Secrets) -> list[str]:
    """Where only their secrets tell values apart, their positions in the list do so."""
    shown = [label if _HARMLESS_URL.fullmatch(label) else secrets.hide(label) for label in labels]
    counts = Counter(plain_name(text).casefold() for text in shown)
    return [
        text
        if text == label or (plain_name(text) and counts[plain_name(text).casefold()] == 1)
        else f"{plain_name(text)}_{position}"
        for position, (label, text) in enumerate(zip(labels, shown, strict=True), 1)
    ]


def _wildcard_part(pattern: str, path: str) -> str:
    """`runs/*/best.pt` and `runs/a/best.pt` give `a`."""
    expression = ""
    for index, piece in enumerate(_WILDCARD.split(pattern)):
        if index % 2 == 0:
            expression += re.escape(piece)
        else:
            expression += {"**/": "(.*/)?", "**": "(.*)", "*": "([^/]*)"}.get(piece, "(.)")
    match = re.fullmatch(
        re.sub(r"(\(\.\)){2,}", lambda run: f"({'.' * (len(run[0]) // 3)})", expression), path
    )
    parts = [part.strip("/") for part in match.groups() if part] if match else []
    return "-".join(parts).replace("/", "-") or path.rpartition("/")[2].partition(".")[0]

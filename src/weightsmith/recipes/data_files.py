"""`${file:PATH,a.b}`: a value in a JSON, YAML or TOML file."""

import datetime
import json
import os
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

import yaml

from weightsmith.errors import WeightsmithError, nearest, suggestion
from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.recipes.reads import MOST_DATA_BYTES
from weightsmith.schema.scalars import as_text, plain_scalar
from weightsmith.schema.source import is_url

MOST_VALUES = 200_000


@dataclass(frozen=True)
class _Tagged:
    """An object in a YAML file. It is never made, and is an error only if the recipe uses it."""

    tag: str


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> Any:
        # As in a recipe, the key that an unquoted value ends up under decides what it means.
        if kind is yaml.ScalarNode and implicit[0] and value != "<<":
            return "plain"
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


_Loader.add_constructor("plain", lambda _, node: plain_scalar(node.value))
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"])
_Loader.add_multi_constructor("", lambda _, tag, node: _Tagged(tag))

_PARSERS: dict[str, tuple[str, Callable[[bytes], Any]]] = {
    ".json": ("JSON", json.loads),
    ".yaml": ("YAML", lambda content: yaml.load(content, _Loader)),
    ".yml": ("YAML", lambda content: yaml.load(content, _Loader)),
    ".toml": ("TOML", lambda content: tomllib.loads(content.decode("utf-8-sig"))),
}


def file_value(files: ConfigFiles, path: str, key: str = "") -> Any:
    """The plain data at `key` in the file. The look is noted, also if the file is not there."""
    path = path.replace("\\", "/")
    if is_url(path):
        raise WeightsmithError("${file:...} reads a file on this machine, not a URL. Download it first.")
    if PurePosixPath(path).suffix.lower() not in _PARSERS:
        raise WeightsmithError(
            f"${{file:...}} reads {', '.join(_PARSERS)} files, and {path} is none of these"
        )
    files.surroundings.observe(f"data:{path}", files.reads)
    content = files.surroundings.data(path)
    if content is None:
        full = files.surroundings.root / os.path.expanduser(path)
        if full.is_dir():
            raise WeightsmithError(f"{path} is a folder, not a file")
        beside = sorted(file.name for file in full.parent.glob("*") if file.suffix.lower() in _PARSERS)
        match = nearest(full.name, beside)
        hint = f"Did you mean '{PurePosixPath(path).with_name(match)}'?" if match else ""
        raise WeightsmithError(
            f"{path} does not exist. {hint or 'Paths are relative to the folder of dodo.py.'}"
        )
    if len(content) > MOST_DATA_BYTES:
        raise WeightsmithError(
            f"{path} is larger than {MOST_DATA_BYTES:,} bytes, the limit for ${{file:...}}"
        )
    try:
        return _plain(_value_at(_parse(content, path), key, path), path, key, [MOST_VALUES])
    except RecursionError:
        raise WeightsmithError(f"{path} is nested too deeply, or a value in it holds itself") from None


@lru_cache(maxsize=16)
def _parse(content: bytes, path: str) -> Any:
    language, parser = _PARSERS[PurePosixPath(path).suffix.lower()]
    try:
        return parser(content)
    except (ValueError, yaml.YAMLError) as error:
        problem = str(error).splitlines()[0]
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            problem = f"{error.problem}: line {error.problem_mark.line + 1}"
        raise WeightsmithError(f"{path} is not valid {language}: {problem}") from None


def _value_at(value: Any, key: str, path: str) -> Any:
    parts = re.sub(r"\[(-?\d+)\]", r".\1", key).removeprefix(".").split(".") if key else []
    # The problem that was met deepest in the file is the one to report.
    problems: list[tuple[int, str]] = []

    def search(node: Any, depth: int) -> list[Any]:
        if depth == len(parts):
            return [node]
        where = f"'{'.'.join(parts[:depth])}' in {path}" if depth else path
        if isinstance(node, dict):
            inside = {as_text(str(name)): item for name, item in node.items()}
            # A key may hold dots of its own.
            for end in range(len(parts), depth, -1):
                if (name := ".".join(parts[depth:end])) in inside and (found := search(inside[name], end)):
                    return found
            problem = f"{where} has no key '{parts[depth]}'.{suggestion(parts[depth], list(inside)[:2000])}"
        elif isinstance(node, list):
            if re.fullmatch(r"-?\d+", parts[depth]) and -len(node) <= int(parts[depth]) < len(node):
                return search(node[int(parts[depth])], depth + 1)
            problem = f"{where} is a list of {len(node)}, and '{parts[depth]}' is no index of it"
        else:
            shown = f"a {node.tag}" if isinstance(node, _Tagged) else repr(as_text(str(node))[:60])
            shown = "empty" if node is None else shown
            problem = f"{where} is {shown}, so it has no key '{parts[depth]}'"
        problems.append((depth, problem))
        return []

    if found := search(value, 0):
        return found[0]
    raise WeightsmithError(max(problems, key=lambda problem: problem[0])[1])


def _plain(value: Any, path: str, key: str, budget: list[int]) -> Any:
    """A copy with only what a recipe can hold. `budget` counts down, as aliases can repeat a value."""
    budget[0] -= 1
    if budget[0] < 0:
        raise WeightsmithError(f"more than {MOST_VALUES:,} values of {path} are used. Name a part of it.")
    if isinstance(value, dict):
        names = (
            name
            if type(name) is int
            else as_text(name if isinstance(name, str) else json.dumps(name, default=str))
            for name in value
        )
        return {
            name: _plain(item, path, f"{key}.{name}" if key else str(name), budget)
            for name, item in zip(names, value.values(), strict=True)
        }
    if isinstance(value, list | tuple):
        return [_plain(item, path, f"{key}[{index}]", budget) for index, item in enumerate(value)]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        problem = "a whole number of more than 64 bits"
    elif isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        problem = "not valid Unicode"
    elif isinstance(value, str | int | float | None):
        return value
    else:
        problem = f"a {value.tag if isinstance(value, _Tagged) else type(value).__name__}, not plain data"
    raise WeightsmithError(f"'{key}' in {path} is {problem}. Name only the values that you need.")

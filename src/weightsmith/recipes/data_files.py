"""`${file:PATH,a.b}`: reading one value from a JSON, YAML or TOML file."""

import datetime
import json
import os
import re
import tomllib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from weightsmith.errors import WeightsmithError, nearest, suggestion
from weightsmith.recipes.config_files import (
    UNTYPED_TAG,
    ConfigFiles,
    UntypedLoader,
    not_utf8_error,
    tab_hint,
    yaml_text,
)
from weightsmith.schema.base import child_key
from weightsmith.schema.scalars import as_text, plain_scalar
from weightsmith.schema.source import is_url
from weightsmith.tracking.facts import MOST_DATA_BYTES

MOST_VALUES = 200_000

_LANGUAGES = {".json": "JSON", ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}


@dataclass(frozen=True)
class _Tagged:
    """Stands for an object in a YAML file. It is never constructed, and is an error only if it is used."""

    tag: str


class _DataLoader(UntypedLoader):
    """Reads other programs' YAML files, which may hold tuples and tagged objects."""

    typed_scalars = ("<<",)


def _construct_tuple(loader: _DataLoader, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


_DataLoader.add_constructor(UNTYPED_TAG, lambda _, node: plain_scalar(node.value))
_DataLoader.add_constructor("tag:yaml.org,2002:python/tuple", _construct_tuple)
_DataLoader.add_multi_constructor("", lambda _, tag, node: _Tagged(tag))


def file_value(files: ConfigFiles, path: str, key: str = "") -> Any:
    """The plain data at `key` in the file. The read is recorded in `files`, even if the file is missing."""
    path = path.replace("\\", "/")
    if is_url(path):
        raise WeightsmithError("${file:...} reads a file on this machine, not a URL. Download it first.")
    if PurePosixPath(path).suffix.lower() not in _LANGUAGES:
        raise WeightsmithError(
            f"${{file:...}} reads {', '.join(_LANGUAGES)} files, and {path} is none of these"
        )
    files.environment.observe(f"data:{path}", files.reads)
    content = files.environment.data(path)
    if content is None:
        raise _missing_file_error(files.environment.root, path)
    if len(content) > MOST_DATA_BYTES:
        raise WeightsmithError(
            f"{path} is larger than {MOST_DATA_BYTES:,} bytes, the limit for ${{file:...}}"
        )
    try:
        value = _value_at(_parse(content, path), key, path)
        return _PlainCopier(path).copy(value, key)
    except RecursionError:
        raise WeightsmithError(f"{path} is nested too deeply, or a value in it holds itself") from None


def _missing_file_error(root: Path, path: str) -> WeightsmithError:
    full = root / os.path.expanduser(path)
    if full.is_dir():
        return WeightsmithError(f"{path} is a folder, not a file")
    neighbours = sorted(file.name for file in full.parent.glob("*") if file.suffix.lower() in _LANGUAGES)
    hint = "Paths are relative to the folder of dodo.py."
    if match := nearest(full.name, neighbours):
        hint = f"Did you mean '{PurePosixPath(path).with_name(match)}'?"
    return WeightsmithError(f"{path} does not exist. {hint}")


@lru_cache(maxsize=16)
def _parse(content: bytes, path: str) -> Any:
    language = _LANGUAGES[PurePosixPath(path).suffix.lower()]
    try:
        if language == "JSON":
            return json.loads(content)
        if language == "TOML":
            return tomllib.loads(content.decode("utf-8-sig"))
        return _parse_yaml(yaml_text(content, path), path)
    except UnicodeDecodeError as error:
        raise not_utf8_error(path, error.object, error.start) from None
    except (ValueError, yaml.YAMLError) as error:
        raise WeightsmithError(f"{path} is not valid {language}: {str(error).splitlines()[0]}") from None


def _parse_yaml(text: str, path: str) -> Any:
    try:
        return yaml.load(text, _DataLoader)
    except yaml.MarkedYAMLError as error:
        if error.problem_mark is None:
            raise
        line = error.problem_mark.line + 1
        raise WeightsmithError(
            f"{path} is not valid YAML: {error.problem}: line {line}.{tab_hint(error, text)}"
        ) from None


class _NotFoundError(WeightsmithError):
    """The search for a key ended after `depth` of its parts."""

    def __init__(self, message: str, depth: int) -> None:
        super().__init__(message)
        self.depth = depth


def _value_at(data: Any, key: str, path: str) -> Any:
    """The value at a key such as `a.b[0]` or `a.b.0`. The empty key gives all the data."""
    if not key:
        return data
    parts = re.sub(r"\[(-?\d+)\]", r".\1", key).removeprefix(".").split(".")
    return _search(data, parts, 0, path)


def _search(node: Any, parts: list[str], depth: int, path: str) -> Any:
    """The value at `parts[depth:]` in `node`, which the parts before `depth` have led to."""
    if depth == len(parts):
        return node
    part = parts[depth]
    where = f"'{'.'.join(parts[:depth])}' in {path}" if depth else path
    if isinstance(node, list):
        if re.fullmatch(r"-?\d+", part) and -len(node) <= int(part) < len(node):
            return _search(node[int(part)], parts, depth + 1, path)
        raise _NotFoundError(f"{where} is a list of {len(node)}, and '{part}' is no index of it", depth)
    if not isinstance(node, dict):
        raise _NotFoundError(f"{where} is {_describe_scalar(node)}, so it has no key '{part}'", depth)

    items = {as_text(str(name)): item for name, item in node.items()}
    failures = []
    # A key in the file may hold dots of its own, so try the longest first.
    for end in range(len(parts), depth, -1):
        name = ".".join(parts[depth:end])
        if name in items:
            try:
                return _search(items[name], parts, end, path)
            except _NotFoundError as error:
                failures.append(error)
    if failures:
        # The search that went deepest is the one that the user meant.
        raise max(failures, key=lambda error: error.depth)
    raise _NotFoundError(f"{where} has no key '{part}'.{suggestion(part, list(items)[:2000])}", depth)


def _describe_scalar(value: Any) -> str:
    if value is None:
        return "empty"
    if isinstance(value, _Tagged):
        return f"a {value.tag}"
    return repr(as_text(str(value))[:60])


class _PlainCopier:
    """Copies a file's data, and refuses what a recipe can't hold.

    It counts the values, because YAML's aliases can make a small file expand to very many.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._count = 0

    def copy(self, value: Any, key: str) -> Any:
        self._count += 1
        if self._count > MOST_VALUES:
            raise WeightsmithError(
                f"more than {MOST_VALUES:,} values of {self._path} are used. Name a part of it."
            )
        if isinstance(value, dict):
            items = ((_plain_key(name), item) for name, item in value.items())
            return {name: self.copy(item, child_key(key, name)) for name, item in items}
        if isinstance(value, list | tuple):
            return [self.copy(item, f"{key}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if problem := _scalar_problem(value):
            raise WeightsmithError(
                f"'{key}' in {self._path} is {problem}. Name only the values that you need."
            )
        return value


def _plain_key(name: Any) -> int | str:
    if type(name) is int:
        return name
    if not isinstance(name, str):
        name = json.dumps(name, default=str)
    return as_text(name)


def _scalar_problem(value: Any) -> str | None:
    """Why a recipe can't hold this value, or None if it can."""
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return "a whole number of more than 64 bits"
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        return "not valid Unicode"
    if isinstance(value, str | int | float | None):
        return None
    kind = value.tag if isinstance(value, _Tagged) else type(value).__name__
    return f"a {kind}, not plain data"

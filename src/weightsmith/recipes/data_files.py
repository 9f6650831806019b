"""`${file:PATH,a.b}`: reading one value from a JSON, YAML or TOML file, with its references resolved."""

import datetime
import json
import os
import re
import tomllib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import yaml

from weightsmith.checkpoints.references import ConfigNode, Unresolved, is_dumped_config
from weightsmith.errors import WeightsmithError, nearest, suggestion
from weightsmith.recipes.config_files import (
    UNTYPED_TAG,
    ConfigFiles,
    UntypedLoader,
    not_utf8_error,
    tab_hint,
    yaml_text,
)
from weightsmith.recipes.saved_configs import marked
from weightsmith.schema.base import child_key
from weightsmith.schema.scalars import as_text, infer_types, plain_scalar
from weightsmith.schema.source import is_url
from weightsmith.tracking.facts import MOST_DATA_BYTES

MOST_VALUES = 200_000

_LANGUAGES = {".json": "JSON", ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}


@dataclass(frozen=True)
class _Tagged:
    """Stands for an object in a YAML file. It is never constructed, and is an error only if it is used."""

    tag: str

    def __str__(self) -> str:
        return f"a {self.tag}"


class _DataLoader(UntypedLoader):
    """Reads other programs' YAML files, which may hold tuples and tagged objects."""

    typed_scalars = ("<<",)


def _construct_tuple(loader: _DataLoader, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


def _construct_path(loader: _DataLoader, _: str, node: Any) -> Any:
    """OmegaConf saves a path as a call with its parts."""
    parts = [as_text(str(part)) for part in loader.construct_sequence(node)]
    if "Windows" in node.tag:
        return str(PureWindowsPath(*parts))
    return str(PurePosixPath(*parts))


_DataLoader.add_constructor(UNTYPED_TAG, lambda _, node: plain_scalar(node.value))
_DataLoader.add_constructor("tag:yaml.org,2002:python/tuple", _construct_tuple)
_DataLoader.add_multi_constructor("tag:yaml.org,2002:python/object/apply:pathlib.", _construct_path)
_DataLoader.add_multi_constructor("", lambda _, tag, node: _Tagged(tag))


class _YamlNode(ConfigNode):
    """A value in a YAML file. That is how OmegaConf saves a config, so `${...}` is always a reference."""

    def make_child(self, item: Any, name: Any) -> ConfigNode:
        return super().make_child(item, _plain_key(name))

    def scalar(self) -> Any:
        if isinstance(self.value, _Tagged):
            raise Unresolved(self, "which is not plain data")
        return infer_types(self.value)


class _DataNode(_YamlNode):
    """A value in a JSON or TOML file, where `${...}` is text unless the file is a dump of a Hydra config."""

    def has_references(self) -> bool:
        root = self.lineage()[-1]
        assert isinstance(root, _DataNode)
        return root.is_dump

    @cached_property
    def is_dump(self) -> bool:
        return is_dumped_config(self.value)


def file_value(files: ConfigFiles, path: str, key: str = "") -> Any:
    """The plain data at `key` in the file. The read is recorded in `files`, even if the file is missing.

    Inside a mapping or a list, what can't be resolved is only marked, since the recipe may still replace it.
    """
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
    node_type = _YamlNode if _language_of(path) == "YAML" else _DataNode
    try:
        node = _node_at(node_type(_parse(content, path)), key, path)
        return _inherited_conversion(node, _PlainCopier(path).copy(node.target(), key))
    except Unresolved as error:
        raise WeightsmithError(f"in {path}, {error}. Write the value in the recipe instead.") from None
    except RecursionError:
        raise WeightsmithError(f"{path} is nested too deeply, or a value in it holds itself") from None


def _language_of(path: str) -> str:
    return _LANGUAGES[PurePosixPath(path).suffix.lower()]


def _inherited_conversion(node: ConfigNode, value: Any) -> Any:
    """The node's value. If that is a target, it keeps the `_convert_` that Hydra would hand down to it."""
    if isinstance(value, dict) and "_target_" in value and "_convert_" not in value:
        for ancestor in node.lineage():
            if mode := ancestor.children.get("_convert_"):
                return value | {"_convert_": mode.target().scalar()}
    return value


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
    language = _language_of(path)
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


def _node_at(root: ConfigNode, key: str, path: str) -> ConfigNode:
    """The node at a key such as `a.b[0]` or `a.b.0`. The empty key gives all the data."""
    if not key:
        return root
    parts = re.sub(r"\[(-?\d+)\]", r".\1", key).removeprefix(".").split(".")
    return _search(root, parts, 0, path)


def _search(node: ConfigNode, parts: list[str], depth: int, path: str) -> ConfigNode:
    """The node at `parts[depth:]` in `node`, which the parts before `depth` have led to."""
    if depth == len(parts):
        return node
    node = node.target()
    part = parts[depth]
    where = f"'{'.'.join(parts[:depth])}' in {path}" if depth else path
    if isinstance(node.value, list):
        length = len(node.value)
        if re.fullmatch(r"-?\d+", part) and -length <= int(part) < length:
            index = int(part) % length
            return _search(node.make_child(node.value[index], index), parts, depth + 1, path)
        raise _NotFoundError(f"{where} is a list of {length}, and '{part}' is no index of it", depth)
    if not isinstance(node.value, dict):
        raise _NotFoundError(f"{where} is {_describe_scalar(node.value)}, so it has no key '{part}'", depth)

    items = {str(child.name): child for child in node.children.values()}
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
        return str(value)
    return repr(as_text(str(value))[:60])


class _PlainCopier:
    """Copies a file's data, and refuses what a recipe can't hold.

    It counts the values, because YAML's aliases can make a small file expand to very many.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._count = 0

    def copy(self, node: ConfigNode, key: str, holders: tuple[ConfigNode, ...] = ()) -> Any:
        """The node's value. `holders` are the nodes whose copies it goes into."""
        self._count += 1
        if self._count > MOST_VALUES:
            raise WeightsmithError(
                f"more than {MOST_VALUES:,} values of {self._path} are used. Name a part of it."
            )
        try:
            target = node.target()
            if target in holders:
                raise Unresolved(node, "which leads back to itself")
        except Unresolved as error:
            return marked(error, self._path)
        value = target.value
        holders = (*holders, target)
        children = target.children.values()
        if isinstance(value, dict):
            return {child.name: self.copy(child, child_key(key, child.name), holders) for child in children}
        if isinstance(value, list | tuple):
            return [self.copy(child, f"{key}[{child.name}]", holders) for child in children]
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

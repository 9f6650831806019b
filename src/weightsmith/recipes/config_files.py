"""Finding the YAML files of recipes, settings and presets, and reading them into plain data.

PyYAML turns the bytes into text and parses it. We build the data from its nodes, so that unquoted values keep
their spelling (see schema/scalars.py) and every mistake can name its line.

PyYAML doesn't document `Reader.buffer` and `Resolver.resolve`. They are used only here, and
tests/recipes/test_library_names.py names them.
"""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import Reader, ReaderError

from weightsmith.errors import WeightsmithError
from weightsmith.recipes.catalog import YAML_SUFFIXES
from weightsmith.recipes.reads import ConfigEnvironment, Reads
from weightsmith.schema.job import EnvText
from weightsmith.schema.scalars import plain_scalar
from weightsmith.tracking.facts import MOST_CONFIG_BYTES

MOST_LEVELS = 50
PRESETS_FOLDER = (Path(__file__).parent / "presets").as_posix()
# The tag that `UntypedLoader` gives to unquoted scalars.
UNTYPED_TAG = "plain"

_STANDARD_TAG_PREFIX = "tag:yaml.org,2002:"
_ALLOWED_TAGS = (UNTYPED_TAG, "str", "seq", "map", "int", "float", "bool")
# The lines that may stand before a file's data: empty ones, comments, directives and `---`.
_HEADER_LINE = re.compile(r"[ \t]*(?:#.*|---[ \t]*(?:#.*)?|%.*)?")
_PACKAGE_COMMENT = re.compile(r"#[ \t]*@package[ \t]+(\S+)")


@dataclass(frozen=True)
class YamlFile:
    """One file of a composition."""

    # What messages call the file.
    name: str
    data: dict[Any, Any]
    # From a `# @package` header.
    package: str | None
    is_built_in: bool = False


class ConfigFiles:
    """Finds configs by Hydra's names (`artifacts/half`), in `folders` and then among the built-in presets.

    Every file and folder that it looks for is recorded in `reads`, whether it exists or not.
    """

    def __init__(self, environment: ConfigEnvironment, reads: Reads, folders: Sequence[str]) -> None:
        self.environment = environment
        self.reads = reads
        self.folders = folders
        # The texts from environment variables that interpolation has produced so far.
        self.env_texts: list[EnvText] = []
        self._search_path = (*folders, PRESETS_FOLDER)

    def load(self, config: str) -> YamlFile | None:
        """The config's first file on the search path, or None. The caller may change its data."""
        for suffix in YAML_SUFFIXES:
            config = config.removesuffix(suffix)
        for folder in self._search_path:
            paths = [f"{folder}/{config}{suffix}" for suffix in YAML_SUFFIXES]
            existing = [path for path in paths if self.environment.observe(f"config:{path}", self.reads)]
            if not existing:
                continue
            if len(existing) > 1:
                raise WeightsmithError(f"{existing[0]} and {existing[1]} have the same name. Remove one.")
            is_built_in = folder == PRESETS_FOLDER
            name = f"the built-in {config}" if is_built_in else existing[0]
            file = _read_once(self.environment.content(existing[0]) or b"", name)
            data = _with_artifact_name(config, copy.deepcopy(file.data))
            return YamlFile(name, data, file.package, is_built_in)
        return None

    def is_group(self, group: str) -> bool:
        """Whether the search path has a folder of this name, which Hydra calls a config group."""
        keys = (f"exists:{folder}/{group}" for folder in self._search_path)
        return any(self.environment.observe(key, self.reads) == "folder" for key in keys)

    def options(self, group: str) -> list[str]:
        """The names of the configs in a group, for messages."""
        folders = (self.environment.root / folder / group for folder in self._search_path)
        return sorted(
            {file.stem for folder in folders for file in folder.glob("*") if file.suffix in YAML_SUFFIXES}
        )


class UntypedLoader(yaml.SafeLoader):
    """Leaves unquoted scalars without a type. The key that one belongs to decides its type later."""

    # The unquoted scalars that keep YAML's own meaning.
    typed_scalars: tuple[str, ...] = ()

    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> Any:
        """PyYAML asks this for the tag of a node that has none written."""
        if kind is yaml.ScalarNode and implicit[0] and value not in self.typed_scalars:
            return UNTYPED_TAG
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


def read_yaml(content: bytes, name: str) -> YamlFile:
    """Read a recipe, settings or a preset. Errors start with `name`."""
    if len(content) > MOST_CONFIG_BYTES:
        raise WeightsmithError(
            f"{name} is larger than {MOST_CONFIG_BYTES:,} bytes, the limit for a YAML file"
        )
    text = yaml_text(content, name)
    document = _parse(text, name)
    data = _DataBuilder(name).value(document, ()) if document else None
    if not isinstance(data, dict | None):
        raise WeightsmithError(
            f"{name} must be a mapping of `key: value` lines, with a space after each colon"
        )
    return YamlFile(name, data or {}, _package_header(text))


_read_once = cache(read_yaml)


def yaml_text(content: bytes, name: str) -> str:
    """The text of a YAML file, as PyYAML decodes it: UTF-8, or UTF-16 with a byte order mark."""
    try:
        text: str = Reader(content).buffer
    except ReaderError as error:
        # PyYAML reports a character that YAML forbids as an error of the encoding "unicode".
        if error.encoding != "unicode":
            raise not_utf8_error(name, content, error.position) from None
        line = _line_at(content, content.find(chr(error.character).encode()))
        raise WeightsmithError(
            f"{name}, line {line}: not a text file in UTF-8, as it holds the control character "
            f"U+{error.character:04X}. Save it as UTF-8, without that character."
        ) from None
    # The reader keeps the byte order mark, and marks the end with a NUL.
    return text.removeprefix("\ufeff").removesuffix("\0")


def not_utf8_error(name: str, content: bytes, offset: int) -> WeightsmithError:
    """The error for a file whose byte at `offset` can't be decoded."""
    line = _line_at(content, offset)
    return WeightsmithError(f"{name}, line {line}: the file is not UTF-8. Save it as UTF-8.")


def tab_hint(error: yaml.MarkedYAMLError, text: str) -> str:
    """The remedy if the parser stopped at a tab, which is hard to see in an editor. Otherwise empty."""
    if error.problem_mark and text.startswith("\t", error.problem_mark.index):
        return " Replace the file's tabs with spaces."
    return ""


def _line_at(content: bytes, offset: int) -> int:
    return content.count(b"\n", 0, offset) + 1


def _parse(text: str, name: str) -> yaml.Node | None:
    """The root node of the file's one document, or None if the file is empty."""
    try:
        documents = [node for node in yaml.compose_all(text, UntypedLoader) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        where = name
        line = ""
        if error.problem_mark:
            where = f"{name}, line {error.problem_mark.line + 1}"
            # At the end of the file, the mark is past the last line.
            line = [*text.splitlines(), ""][error.problem_mark.line]
        hint = tab_hint(error, text) or _syntax_hint(error, text, line)
        raise WeightsmithError(f"{where}: not valid YAML: {error.problem}.{hint}") from None
    except RecursionError:
        raise WeightsmithError(f"{name} is nested more than {MOST_LEVELS} levels deep") from None
    if not documents:
        return None
    if len(documents) > 1:
        raise WeightsmithError(f"{name} holds {len(documents)} YAML documents: remove the --- between them")
    document: yaml.Node = documents[0]
    return document


def _syntax_hint(error: yaml.MarkedYAMLError, text: str, line: str) -> str:
    """The remedy for a common cause of a syntax error in `line`, or nothing."""
    if "\u00a0" in text:
        return " The file holds no-break spaces, as text copied from a web page does: retype them."
    if "alias" in f"{error.context} {error.problem}" and "*" in line:
        return " Put a glob that starts with * in quotes."
    if line.lstrip().startswith("```"):
        return " Remove the lines with ```, which belong to Markdown."
    if "${" in line:
        return " Inside [ ] or { }, put a value with ${...} in quotes."
    return ""


def _package_header(text: str) -> str | None:
    """The name in Hydra's `# @package NAME` comment, if one stands before the data."""
    for line in text.splitlines():
        if not _HEADER_LINE.fullmatch(line):
            break
        if match := _PACKAGE_COMMENT.search(line):
            return match[1]
    return None


class _DataBuilder:
    """Builds plain data from the parser's nodes, and expands aliases."""

    def __init__(self, name: str) -> None:
        self._name = name

    def value(self, node: yaml.Node, ancestors: tuple[yaml.Node, ...]) -> Any:
        if node in ancestors:
            raise self._error(node, "an alias refers to the value that holds it, which makes a cycle")
        if len(ancestors) > MOST_LEVELS:
            raise self._error(node, f"nested more than {MOST_LEVELS} levels deep")
        if node.tag.removeprefix(_STANDARD_TAG_PREFIX) not in _ALLOWED_TAGS:
            raise self._error(node, f"the tag {node.tag} is not supported")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*ancestors, node)) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, (*ancestors, node))
        text = self._text(node)
        if node.tag == f"{_STANDARD_TAG_PREFIX}str":
            return text
        return plain_scalar(text)

    def _mapping(self, node: yaml.MappingNode, ancestors: tuple[yaml.Node, ...]) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}
        written: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            key = self._key(key_node)
            value = self.value(value_node, ancestors)
            if key == "<<" and key_node.tag == UNTYPED_TAG:
                inherited |= self._merge_bases(key_node, value)
                continue
            if key in written:
                raise self._error(key_node, f"the key '{key}' appears twice")
            if key == "artifacts":
                value = _with_empty_mappings(value_node, value)
            written[key] = value
        return inherited | written

    def _key(self, node: yaml.Node) -> str | int:
        """A key is text, unless it is an unquoted whole number."""
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, "a key must be text. Put a value like {input} in quotes.")
        text = self._text(node)
        if node.tag == UNTYPED_TAG:
            number = plain_scalar(text)
            if type(number) is int:
                return number
        return text

    def _merge_bases(self, key_node: yaml.Node, value: Any) -> dict[Any, Any]:
        """The keys that YAML's `<<` brings in from one mapping or a list of them. The first one wins."""
        bases = value if isinstance(value, list) else [value]
        inherited: dict[Any, Any] = {}
        for base in reversed(bases):
            if not isinstance(base, dict):
                raise self._error(key_node, "<< merges mappings only")
            inherited |= base
        return inherited

    def _text(self, node: yaml.Node) -> str:
        text: str = node.value
        if node.tag != UNTYPED_TAG:
            return text
        if re.search("^\u00a0|\u00a0$|:\u00a0", text):
            raise self._error(node, "a no-break space, as in text copied from a web page. Retype it.")
        if re.fullmatch("[“‘„].*[”’“]", text):
            raise self._error(node, f"{text} has typographic quotes. Use straight ones.")
        return text

    def _error(self, node: yaml.Node, problem: str) -> WeightsmithError:
        return WeightsmithError(f"{self._name}, line {node.start_mark.line + 1}: {problem}")


def _with_empty_mappings(node: yaml.Node, artifacts: Any) -> Any:
    """The value of `artifacts`, with {} where nothing is written after a colon.

    A written null removes an artifact. Commenting out an artifact's last key must not do the same.
    """
    if node.value == "":
        return {}
    if not isinstance(node, yaml.MappingNode):
        return artifacts
    empty = {key_node.value for key_node, value_node in node.value if value_node.value == ""}
    filled: dict[Any, Any] = {name: {} for name in artifacts if str(name) in empty}
    return artifacts | filled


def _with_artifact_name(config: str, data: dict[str, object]) -> dict[str, object]:
    """If a preset holds an artifact's keys without the artifact's name, name the artifact after the file."""
    if config.startswith("artifacts/") and isinstance(data.get("format"), str):
        return {config.rpartition("/")[2]: data}
    return data

"""Reading YAML as people save it, into plain data, within limits."""

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from weightsmith.errors import WeightsmithError
from weightsmith.schema.scalars import plain_scalar

MOST_BYTES = 1_000_000
MOST_LEVELS = 50

_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class YamlFile:
    # As messages name it.
    name: str
    data: dict[Any, Any]
    # From a `# @package` header.
    package: str | None


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> Any:
        # What an unquoted value means is decided later, by the key that it belongs to.
        if kind is yaml.ScalarNode and implicit[0]:
            return "plain"
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


def read_yaml(content: bytes, name: str) -> YamlFile:
    if len(content) > MOST_BYTES:
        raise WeightsmithError(f"{name} is larger than {MOST_BYTES:,} bytes, the limit for a YAML file")
    # Bytes of another encoding do no harm in a comment. In a value, _Builder refuses them.
    text = content.decode(json.detect_encoding(content), errors="replace")
    text = re.sub(r"\r+\n?", "\n", text.strip("\ufeff\x1a\0"))
    try:
        document = _parse(text, name)
    except yaml.reader.ReaderError as error:
        raise WeightsmithError(f"{name} is not a text file: {error.reason}") from None
    except RecursionError:
        raise WeightsmithError(f"{name} is nested more than {MOST_LEVELS} levels deep") from None
    data = _Builder(name).value(document, ()) if document else None
    if not isinstance(data, dict | None):
        raise WeightsmithError(
            f"{name} must be a mapping of `key: value` lines, with a space after each colon"
        )
    header = re.match(r"(?:[ \t]*(?:#.*|---[ \t]*(?:#.*)?|%.*)?\n)*", text + "\n")
    package = re.search(r"#[ \t]*@package[ \t]+(\S+)", header[0] if header else "")
    return YamlFile(name, data or {}, package[1] if package else None)


def _parse(text: str, name: str) -> yaml.Node | None:
    try:
        documents = [node for node in yaml.compose_all(text, _Loader) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        if "\t" in text and (spaced := _without_tabs(text, name)) != text:
            return _parse(spaced, name)
        mark = error.problem_mark
        line = text.split("\n")[mark.line] if mark else ""
        hint = ""
        if "\u00a0" in text:
            hint = " The file holds no-break spaces, as text copied from a web page does: retype them."
        elif "alias" in f"{error.context} {error.problem}" and "*" in line:
            hint = " Put a glob that starts with * in quotes."
        elif line.lstrip().startswith("```"):
            hint = " Remove the lines with ```, which belong to Markdown."
        elif "${" in line:
            hint = " Inside [ ] or { }, put a value with ${...} in quotes."
        where = f"{name}, line {mark.line + 1}" if mark else name
        raise WeightsmithError(f"{where}: not valid YAML: {error.problem}.{hint}") from None
    if len(documents) > 1:
        raise WeightsmithError(f"{name} holds {len(documents)} YAML documents: remove the --- between them")
    return documents[0] if documents else None


def _without_tabs(text: str, name: str) -> str:
    """YAML forbids tabs as indentation. Where they are the only indentation, their meaning is plain."""
    indents = list(re.finditer(r"^[ \t]+(?=[^\s#])", text, re.MULTILINE))
    tabbed = [indent for indent in indents if "\t" in indent[0]]
    if tabbed and any(" " in indent[0] for indent in indents):
        line = text.count("\n", 0, tabbed[0].start()) + 1
        raise WeightsmithError(f"{name}, line {line}: the indentation mixes tabs and spaces. Use spaces.")
    text = re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)
    return re.sub(r"(?<=[:,-]) *\t[ \t]*|[ \t]*\t[ \t]*(?=#|$)", " ", text, flags=re.MULTILINE)


def _with_empty_mappings(node: yaml.Node, value: Any) -> Any:
    """Commenting out an artifact's last key must not remove it, as a written null does."""
    if not isinstance(node, yaml.MappingNode):
        return {} if node.value == "" else value
    empty = {key.value for key, item in node.value if item.value == ""}
    return {name: {} if str(name) in empty else item for name, item in value.items()}


class _Builder:
    """Plain data from the parser's nodes, with aliases expanded."""

    def __init__(self, name: str) -> None:
        self._name = name

    def value(self, node: yaml.Node, ancestors: tuple[yaml.Node, ...]) -> Any:
        if node in ancestors:
            raise self._error(node, "an alias refers to the value that holds it, which makes a cycle")
        if len(ancestors) > MOST_LEVELS:
            raise self._error(node, f"nested more than {MOST_LEVELS} levels deep")
        if node.tag != "plain" and node.tag.removeprefix(_TAG) not in (
            "str",
            "seq",
            "map",
            "int",
            "float",
            "bool",
        ):
            raise self._error(node, f"the tag {node.tag} is not supported")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*ancestors, node)) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, (*ancestors, node))
        text = self._text(node)
        return text if node.tag == f"{_TAG}str" else plain_scalar(text)

    def _mapping(self, node: yaml.MappingNode, ancestors: tuple[yaml.Node, ...]) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(key_node, "a key must be text. Put a value like {input} in quotes.")
            key, value = self._text(key_node), self.value(value_node, ancestors)
            if key_node.tag == "plain" and key == "<<":
                for base in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise self._error(key_node, "<< merges mappings only")
                    inherited |= base
                continue
            number = plain_scalar(key) if key_node.tag == "plain" else None
            name = number if type(number) is int else key
            if name in own:
                raise self._error(key_node, f"the key '{key}' appears twice")
            own[name] = _with_empty_mappings(value_node, value) if key == "artifacts" else value
        return inherited | own

    def _text(self, node: yaml.Node) -> str:
        text: str = node.value
        if "\ufffd" in text:
            raise self._error(node, "the file is not UTF-8. Save it as UTF-8.")
        if node.tag == "plain" and re.search("^\u00a0|\u00a0$|:\u00a0", text):
            raise self._error(node, "a no-break space, as in text copied from a web page. Retype it.")
        if node.tag == "plain" and re.fullmatch("[“‘„].*[”’“]", text):
            raise self._error(node, f"{text} has typographic quotes. Use straight ones.")
        return text

    def _error(self, node: yaml.Node, problem: str) -> WeightsmithError:
        return WeightsmithError(f"{self._name}, line {node.start_mark.line + 1}: {problem}")

"""Reads the settings that a checkpoint stores beside its weights, such as hyperparameters.

They may be in dicts, Namespaces, omegaconf's nodes, other objects' attributes or safetensors' metadata.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.plain import to_plain
from weightsmith.checkpoints.tree import Inert, children, is_module, is_tensor, leading_key
from weightsmith.errors import WeightsmithError, suggestion

_INTERPOLATION = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_MOST_INTERPOLATIONS = 10_000
# How many interpolations in a row may lead to a container.
_LONGEST_CHAIN = 20


def top_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    """The top-level entries. The metadata of a safetensors file is among them, and also under `metadata`."""
    metadata = {key: _parse_metadata(text) for key, text in checkpoint.metadata.items()}
    entries: dict[str, Any] = {}
    if metadata:
        entries = {"metadata": metadata, "__metadata__": metadata, **metadata}
    entries.update(inside(checkpoint.tree))
    return entries


def entry(checkpoint: Checkpoint, place: str) -> Any:
    """What is at a place, as it is in the tree. `/` separates the levels, and `.` is the top level."""
    node: Any = top_entries(checkpoint)
    if place == ".":
        return node
    keys: list[str] = []
    parts = place.split("/")
    while parts:
        entries = inside(node)
        step = leading_key(entries, parts)
        if step is None:
            raise _no_such_entry(checkpoint, "/".join(keys), parts[0], node)
        key, parts = step
        keys.append(key)
        node = entries[key]
    return node


def inside(node: Any) -> Mapping[str, Any]:
    """The entries of a dict, a list, a Namespace or an omegaconf node, or the attributes of any object."""
    if is_module(node):
        return {**node.attributes, **children(node)}
    return children(_content(node))


def is_mapping(node: Any) -> bool:
    """Whether the node holds named settings: a dict, or an object other than a module."""
    node = _content(node)
    if isinstance(node, Inert):
        return not is_module(node) and (node.items is not None or bool(node.attributes))
    return isinstance(node, dict)


def plain_entry(node: Any) -> Any:
    """As `to_plain`, but with omegaconf's interpolations followed, as the training code saw them."""
    # This comes first since it holds the entry to the limits on size and depth.
    plain = to_plain(node)
    try:
        return _Interpolator().resolve(node, plain)
    except RecursionError:
        raise WeightsmithError("its interpolations form a cycle") from None


class _Interpolator:
    """Follows omegaconf's interpolations, and counts them, since a few can expand to billions."""

    def __init__(self) -> None:
        self._count = 0

    def resolve(self, node: Any, plain: Any) -> Any:
        """`plain`, which is `to_plain(node)`, with each interpolation replaced by its value."""
        if isinstance(plain, str) and _is_omegaconf(node) and "${" in plain:
            return self._resolve_text(node, plain)
        if not isinstance(plain, dict | list | tuple):
            return plain
        nodes = list(inside(node).values())
        if len(nodes) != len(plain):
            return plain
        if isinstance(plain, dict):
            return {key: self.resolve(child, plain[key]) for key, child in zip(plain, nodes, strict=True)}
        return type(plain)(self.resolve(child, item) for child, item in zip(nodes, plain, strict=True))

    def _resolve_text(self, node: Inert, text: str) -> Any:
        self._count += 1
        if self._count > _MOST_INTERPOLATIONS:
            raise WeightsmithError(f"it expands to more than {_MOST_INTERPOLATIONS:,} interpolations")
        if "${" in _INTERPOLATION.sub("", text):
            raise WeightsmithError(f"it holds {text}, which only the training code can work out")
        # An interpolation that is the whole text keeps the type of what it names.
        if match := _INTERPOLATION.fullmatch(text):
            return self._follow(node, match)
        return _INTERPOLATION.sub(lambda match: str(self._follow(node, match)), text)

    def _follow(self, node: Inert, match: re.Match[str]) -> Any:
        target = _target_of(node, match)
        return self.resolve(target, to_plain(target))


def _target_of(node: Inert, interpolation: re.Match[str]) -> Any:
    """What `${a.b}` names from the config's root, or `${..a}` from a level above the node."""
    dots, path = interpolation.groups()
    lineage = _lineage(node)
    target = lineage[-1]
    if 0 < len(dots) < len(lineage):
        target = lineage[len(dots)]
    for key in re.findall(r"[\w-]+", path):
        entries = inside(target)
        if key not in entries:
            raise WeightsmithError(f"it holds {interpolation[0]}, and what that names was not saved")
        target = entries[key]
    return target


def _lineage(node: Inert) -> list[Any]:
    """An omegaconf node, its parent and so on, up to the config's root."""
    lineage: list[Any] = [node]
    while True:
        parent = lineage[-1].attributes.get("_parent")
        if not _is_omegaconf(parent) or parent in lineage:
            return lineage
        lineage.append(parent)


def _is_omegaconf(node: Any) -> bool:
    return isinstance(node, Inert) and node.kind.startswith("omegaconf.")


def _content(node: Any) -> Any:
    """What an omegaconf node wraps or points to. Any other node is its own content."""
    seen = []
    while _is_omegaconf(node) and node not in seen:
        seen.append(node)
        content = node.attributes.get("_content", node.attributes.get("_val"))
        may_follow = isinstance(content, str) and len(seen) < _LONGEST_CHAIN
        if may_follow and (match := _INTERPOLATION.fullmatch(content)):
            content = _target_of(node, match)
        node = content
    return node


def _parse_metadata(text: str) -> Any:
    """The value that a text stands for. A number counts if it prints the same: `4`, but not `1.10`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return _PYTHON_WORDS.get(text, text)
    if isinstance(value, dict | list | str) or json.dumps(value) == text:
        return value
    return text


def _no_such_entry(checkpoint: Checkpoint, parent: str, key: str, node: Any) -> WeightsmithError:
    entries = inside(node)
    names = [name for name, value in entries.items() if not is_tensor(value) and name != "__metadata__"]
    if names:
        hint = suggestion(key, map(_printable, names[:2000]))
    elif entries:
        hint = " There are only tensors."
    else:
        hint = f" That is {to_plain(node)!r:.60}."
    where = f"under '{parent}'" if parent else "at its top level"
    return WeightsmithError(f"{checkpoint.path.name} has no '{key}' {where}.{hint}")


def _printable(name: str) -> str:
    if name.isprintable():
        return name
    return repr(name)

"""Reads the settings that a checkpoint stores beside its weights, such as hyperparameters.

They may be in dicts, Namespaces, omegaconf's nodes, other objects' attributes or safetensors' metadata.
"""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.plain import PickledNode, is_omegaconf, to_plain
from weightsmith.checkpoints.references import ConfigNode, Unresolved, is_dumped_config
from weightsmith.checkpoints.tree import Inert, children, is_module, is_tensor, leading_key
from weightsmith.errors import WeightsmithError, suggestion

_PYTHON_WORDS = {"True": True, "False": False, "None": None}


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
        return {name: with_references(value) for name, value in node.items()}
    keys: list[str] = []
    parts = place.split("/")
    while parts:
        entries = inside(node)
        step = leading_key(entries, parts)
        if step is None:
            raise _no_such_entry(checkpoint, "/".join(keys), parts[0], node)
        key, parts = step
        node = entries[key] if keys else with_references(entries[key])
        keys.append(key)
    return node


def with_references(node: Any) -> Any:
    """A top-level entry, whose references are followed from here on if it is a Hydra config as plain data."""
    if is_dumped_config(node):
        return PickledNode(node)
    return node


def inside(node: Any) -> Mapping[str, Any]:
    """The entries of a dict, a list, a Namespace or an omegaconf node, or the attributes of any object."""
    node = _content(node)
    if is_module(node):
        return {**node.attributes, **children(node)}
    return children(node)


def is_mapping(node: Any) -> bool:
    """Whether the node holds named settings: a dict, or an object other than a module."""
    node = _content(node)
    if isinstance(node, Inert):
        return not is_module(node) and (node.items is not None or bool(node.attributes))
    return isinstance(node, dict)


def plain_entry(node: Any) -> Any:
    """As `to_plain`, for a value that is to be used, so that omegaconf's `???` is refused too."""
    return to_plain(node, _refuse)


def _refuse(error: Unresolved) -> NoReturn:
    raise error


def _content(node: Any) -> Any:
    """What a config's node holds or points to. Any other node is its own content."""
    if is_omegaconf(node):
        node = PickledNode.in_its_config(node)
    if not isinstance(node, ConfigNode):
        return node
    target = node.target()
    if isinstance(target.value, dict):
        return target.children
    if isinstance(target.value, list | tuple):
        return list(target.children.values())
    return target.value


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

"""Ways through a checkpoint's tree, whatever mix of dicts, lists and inert objects it is."""

from collections.abc import Iterator, Mapping
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.inert import Inert, Unreadable
from weightsmith.checkpoints.limits import PastLimit
from weightsmith.tensors.tensor import Tensor

BRANCHES = (dict, list, tuple, Inert)
_TENSORS = (Tensor, Unreadable)


def is_tensor(value: Any) -> bool:
    return isinstance(value, _TENSORS)


def is_module(node: Any) -> bool:
    """Whether this is a whole pickled torch.nn.Module."""
    return isinstance(node, Inert) and all(
        isinstance(node.attributes.get(name), dict) for name in ("_parameters", "_buffers", "_modules")
    )


def children(node: Any) -> Mapping[str, Any]:
    """What is directly inside, under the names that a place calls it by."""
    if is_module(node):
        own = node.attributes
        node = {**own["_parameters"], **own["_buffers"], **own["_modules"]}
    elif isinstance(node, Inert):
        node = node.items or node.elements or node.attributes or node.state or node.arguments
    if isinstance(node, list | tuple):
        return {str(index): item for index, item in enumerate(node)}
    if not isinstance(node, dict):
        return {}
    if set(map(type, node)) <= {str}:
        return node
    named: dict[str, Any] = {}
    for index, (key, value) in enumerate(node.items()):
        name = str(key) if isinstance(key, str | int | float | None) else f"#{index}"
        named[f"{name}#{index}" if name in named else name] = value
    return named


def joined(prefix: str, separator: str, name: str) -> str:
    if len(prefix) + len(name) > limits.NAME_LENGTH:
        raise PastLimit(limits.NAME_LENGTH, "characters in a name")
    return f"{prefix}{separator}{name}" if prefix else name


def tensors_in(node: Any, seen: set[int] | None = None) -> Iterator[Tensor | Unreadable]:
    """Each tensor at or anywhere under `node`, once. What is in `seen` is passed over, and it grows."""
    seen = set() if seen is None else seen
    todo = [node]
    while todo:
        node = todo.pop()
        if not isinstance(node, (Tensor, *BRANCHES)) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, _TENSORS):
            yield node
        elif isinstance(node, Inert):
            todo += (node.arguments, node.state, node.elements, node.items)
        else:
            todo += reversed(node.values() if isinstance(node, dict) else node)


def holds_tensors(node: Any, seen: set[int] | None = None) -> bool:
    return any(True for _ in tensors_in(node, seen))

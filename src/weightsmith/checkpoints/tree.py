"""A checkpoint's tree: the stand-ins for what its pickle names, and ways to walk through it.

A tree is any mix of dicts, lists, tuples, lazy tensors and inert objects. It may have cycles.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.limits import PastLimit
from weightsmith.tensors.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant, by its dotted name."""

    name: str


class Inert:
    """Stands in for a pickled object of the class `kind`, and holds what that class would have been given."""

    __slots__ = ("arguments", "elements", "items", "kind", "state")

    def __init__(self, kind: str, arguments: tuple[Any, ...] = ()) -> None:
        self.kind = kind
        self.arguments = arguments
        self.state: Any = None
        # The contents of a subclass of dict, and of list or set.
        self.items: dict[Any, Any] | None = None
        self.elements: list[Any] | None = None

    @property
    def attributes(self) -> dict[Any, Any]:
        """What would have been the object's `__dict__`."""
        if isinstance(self.state, dict):
            return self.state
        return {}

    def __repr__(self) -> str:
        return f"<{self.kind}>"


class Unreadable(Inert):
    """A tensor whose values can't be read. It is an error only among the weights that are asked for."""

    __slots__ = ("reason",)

    def __init__(self, reason: str) -> None:
        super().__init__("torch.Tensor")
        # Follows the tensor's name in a message, and ends with the remedy.
        self.reason = reason


class Quantized(Unreadable):
    """One of torch.ao's tensors. `plain` has the values that it stands for, if those are asked for."""

    __slots__ = ("plain",)

    def __init__(self, plain: Tensor) -> None:
        super().__init__(
            "is quantized by torch.ao. Set source.fold: [scales] to get the values that it stands for, "
            "or use the checkpoint from before quantizing."
        )
        self.plain = plain


class AttributedDict(dict[Any, Any]):
    """An OrderedDict. A state dict keeps `_metadata` among its attributes."""

    __slots__ = ("state",)
    state: Any

    @property
    def attributes(self) -> dict[Any, Any]:
        """What would have been the OrderedDict's `__dict__`."""
        # The slot is unset unless the pickle had a state. An __init__ would slow down making each dict.
        state = getattr(self, "state", None)
        if isinstance(state, dict):
            return state
        return {}


# The types of the nodes that can have children.
BRANCHES = (dict, list, tuple, Inert)
_TENSORS = (Tensor, Unreadable)


def is_tensor(value: Any) -> bool:
    """Whether this is a tensor, readable or not."""
    return isinstance(value, _TENSORS)


def is_module(node: Any) -> bool:
    """Whether this is a whole pickled torch.nn.Module."""
    return isinstance(node, Inert) and all(
        isinstance(node.attributes.get(name), dict) for name in ("_parameters", "_buffers", "_modules")
    )


def children(node: Any) -> Mapping[str, Any]:
    """The entries directly inside a node, under the keys that a place calls them by."""
    if is_module(node):
        attributes = node.attributes
        node = {**attributes["_parameters"], **attributes["_buffers"], **attributes["_modules"]}
    elif isinstance(node, Inert):
        node = node.items or node.elements or node.attributes or node.state or node.arguments
    if isinstance(node, list | tuple):
        return {str(index): item for index, item in enumerate(node)}
    if not isinstance(node, dict):
        return {}
    if set(map(type, node)) <= {str}:
        return node
    return _with_text_keys(node)


def leading_key(entries: Mapping[str, Any], parts: list[str]) -> tuple[str, list[str]] | None:
    """The longest key of `entries` that a place's parts start with, and the parts after it.

    A key may have slashes of its own, and so take up several parts.
    """
    for count in range(len(parts), 0, -1):
        key = "/".join(parts[:count])
        if key in entries:
            return key, parts[count:]
    return None


def joined(prefix: str, separator: str, name: str) -> str:
    """Extend a dotted name or a place by one level, within the limit on names."""
    if len(prefix) + len(name) > limits.NAME_LENGTH:
        raise PastLimit(limits.NAME_LENGTH, "characters in a name")
    if not prefix:
        return name
    return f"{prefix}{separator}{name}"


def tensors_in(node: Any, seen: set[int] | None = None) -> Iterator[Tensor | Unreadable]:
    """Each tensor at or anywhere under `node`, once. `seen` has the ids of nodes to skip, and is added to."""
    if seen is None:
        seen = set()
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
        elif isinstance(node, dict):
            todo += reversed(node.values())
        else:
            todo += reversed(node)


def holds_tensors(node: Any, seen: set[int] | None = None) -> bool:
    """Whether `tensors_in` would find any."""
    return any(True for _ in tensors_in(node, seen))


def _with_text_keys(entries: dict[Any, Any]) -> dict[str, Any]:
    """A key that has no plain text, or whose text is taken, gets its position: `#3`."""
    named: dict[str, Any] = {}
    for index, (key, value) in enumerate(entries.items()):
        name = str(key) if isinstance(key, str | int | float | None) else f"#{index}"
        if name in named:
            name += f"#{index}"
        named[name] = value
    return named

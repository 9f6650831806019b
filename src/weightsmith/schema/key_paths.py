"""The dotted keys that a struct has at any depth, for finding the place of a key that lacks its path."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from msgspec import inspect as types


class KeyPath(NamedTuple):
    """One key, such as `check.tolerance`."""

    keys: tuple[str, ...]
    # It is true or false.
    is_flag: bool = False
    # The keys below it are the user's own names, or indexes.
    is_open: bool = False

    def under(self, *keys: str) -> "KeyPath":
        """The same key, inside `keys`."""
        return self._replace(keys=(*keys, *self.keys))


@cache
def key_paths(kind: type) -> tuple[KeyPath, ...]:
    """Every key of a struct and of the structs in it, the shortest first."""
    return tuple(sorted(_paths_in(types.type_info(kind)), key=lambda path: len(path.keys)))


def completions(typed: Sequence[str], paths: Iterable[KeyPath]) -> list[tuple[str, ...]]:
    """The paths that `typed` gives if the keys that it leaves out are put back."""
    return list(dict.fromkeys(path.keys for path in paths if _abbreviates(typed, path.keys)))


def open_completions(typed: Sequence[str], paths: Iterable[KeyPath]) -> list[tuple[str, ...]]:
    """As `completions`, where `typed` ends in names of the user's: `dims.batch` gives `net.dims.batch`."""
    open_paths = [path for path in paths if path.is_open]
    for length in range(len(typed) - 1, 0, -1):
        if found := completions(typed[:length], open_paths):
            return [(*keys, *typed[length:]) for keys in found]
    return []


def _abbreviates(typed: Sequence[str], keys: tuple[str, ...]) -> bool:
    remaining = iter(keys[:-1])
    return typed[-1] == keys[-1] and all(key in remaining for key in typed[:-1])


def _paths_in(node: types.Type) -> Iterator[KeyPath]:
    for struct in _members(node):
        if not isinstance(struct, types.StructType):
            continue
        for field in struct.fields:
            members = list(_members(field.type))
            is_flag = all(isinstance(member, types.BoolType) for member in members)
            is_open = any(isinstance(member, types.DictType | types.CollectionType) for member in members)
            yield KeyPath((field.encode_name,), is_flag, is_open)
            for path in _paths_in(field.type):
                yield path.under(field.encode_name)


def _members(node: types.Type) -> Iterator[types.Type]:
    """The types that a value may have, other than null."""
    if isinstance(node, types.Metadata):
        yield from _members(node.type)
    elif isinstance(node, types.UnionType):
        for member in node.types:
            yield from _members(member)
    elif not isinstance(node, types.NoneType):
        yield node

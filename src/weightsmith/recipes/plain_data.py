"""Helpers for the plain data of a recipe: nested mappings, lists and scalars."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from weightsmith.schema.base import child_key


def merged(base: Any, over: Any) -> Any:
    """`over` merged into `base` as OmegaConf does it: mappings merge, and anything else replaces."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merged(base.get(key), value) for key, value in over.items()}


def nested(keys: list[str], value: Any) -> Any:
    """`value` under a path of keys."""
    for key in reversed(keys):
        value = {key: value}
    return value


def strings_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The key, such as `a.b[0]`, and the text of each string in `value`."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from strings_in(item, child_key(key, name))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from strings_in(item, f"{key}[{index}]")


def split_first_key(names: Iterable[Any], path: Sequence[str]) -> tuple[Any, list[str]]:
    """The longest of `names` that `path` starts with, or else its first part, and the rest of `path`.

    One key may span several parts, because a key may hold dots: an input can be named preact.conv1.
    """
    by_text = {str(name): name for name in names}
    for length in range(len(path), 0, -1):
        text = ".".join(path[:length])
        if text in by_text:
            return by_text[text], list(path[length:])
    return path[0], list(path[1:])


def reads_file(value: Any) -> bool:
    """Whether `value` is text with a `${file:...}` in it."""
    return isinstance(value, str) and re.search(r"\$\{\s*file\s*:", value) is not None

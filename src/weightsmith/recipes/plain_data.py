"""Plain data: mappings, lists and scalars."""

from collections.abc import Iterator
from typing import Any


def merged(base: Any, over: Any) -> Any:
    """As OmegaConf merges: mappings merge, and anything else replaces."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merged(base.get(key), value) for key, value in over.items()}


def nested(keys: list[str], value: Any) -> Any:
    """`value` under a path of keys."""
    for key in reversed(keys):
        value = {key: value}
    return value


def strings_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text, with its key such as `a.b[0]`."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from strings_in(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from strings_in(item, f"{key}[{index}]")

"""Merging plain data as OmegaConf does: mappings merge, and anything else replaces."""

from typing import Any


def merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merged(base.get(key), value) for key, value in over.items()}


def nested(keys: list[str], value: Any) -> Any:
    """`value` under a path of keys."""
    for key in reversed(keys):
        value = {key: value}
    return value

"""Overrides of one value inside a `${file:...}`, `_kwargs_` or `_checkpoint_`, which keep the rest of it."""

from collections.abc import Sequence
from typing import Any

from weightsmith.recipes.interpolation import escaped, reads_file
from weightsmith.recipes.overrides import Override


def open_path(data: Any, override: Override, keys: Sequence[str], resolved: Any = None) -> bool:
    """Write out, in `data`, what lies on the override's way, taking it from the `resolved` data.

    Without that, returns True if it is needed.
    """
    # A mapping is merged into the value that it overrides, so that value must be opened too.
    merges = override.raw.startswith("{") and "_checkpoint_" not in override.raw
    node, rest = data, list(keys)
    while rest and isinstance(node, dict | list):
        key, rest = _step(node, rest)
        goes_inside = bool(rest) or merges
        if isinstance(node, dict) and key not in node:
            spread = node.get("_kwargs_")
            if not spread or not (goes_inside or override.prefix == "~"):
                return False
            if _is_reference(spread):
                if goes_inside:
                    node[key] = {"_checkpoint_": f"{spread['_checkpoint_']}/{key}"}
            elif resolved is None:
                return True
            elif isinstance(resolved["_kwargs_"], dict):
                node.pop("_kwargs_")
                resolved = resolved["_kwargs_"] | resolved
                node |= {n: escaped(item) for n, item in resolved.items() if n not in (*node, "_kwargs_")}
        if not goes_inside or key not in (node if isinstance(node, dict) else range(len(node))):
            return False
        if reads_file(node[key]):
            if resolved is None:
                return True
            node[key] = escaped(resolved[key])
        if _is_reference(node[key]) and rest[:1] != ["_checkpoint_"]:
            node[key] = {"_kwargs_": node[key]}
            resolved = None
        node, resolved = node[key], None if resolved is None else resolved[key]
    return False


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and "_checkpoint_" in value


def _step(node: dict[Any, Any] | list[Any], keys: list[str]) -> tuple[Any, list[str]]:
    by_text = {str(key): key for key in (node if isinstance(node, dict) else range(len(node)))}
    lengths = (n for n in range(len(keys), 0, -1) if ".".join(keys[:n]) in by_text)
    length = next(lengths, 0)
    return (by_text[".".join(keys[:length])], keys[length:]) if length else (keys[0], keys[1:])

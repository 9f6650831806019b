"""Overriding one value inside a `${file:...}`, `_kwargs_` or `_checkpoint_`, while keeping the others.

Each of these stands for a whole mapping, which an override would replace. So it is first expanded into the
recipe's data, and the override then changes one key of the expansion.
"""

from collections.abc import Collection, Sequence
from typing import Any

from weightsmith.checkpoints.references import escaped
from weightsmith.recipes.overrides import Override
from weightsmith.recipes.plain_data import reads_file, split_first_key


def expand_path(data: Any, override: Override, keys: Sequence[str], resolved: Any = None) -> bool:
    """Expand, in `data`, each such mapping on the way to `keys`. `resolved` is `data` after interpolation.

    Returns False if `resolved` is needed and was not given. The caller then tries again with it.
    """
    # A mapping is merged into the value that it overrides, so that value must be expanded too.
    merges = override.raw.startswith("{") and "_checkpoint_" not in override.raw
    node = data
    rest = list(keys)
    while rest and isinstance(node, dict | list):
        key, rest = split_first_key(_keys_of(node), rest)
        goes_inside = bool(rest) or merges

        if isinstance(node, dict) and key not in node:
            # The key may be one of the arguments that `_kwargs_` supplies.
            kwargs = node.get("_kwargs_")
            if not kwargs or not (goes_inside or override.prefix == "~"):
                return True
            if _is_checkpoint_reference(kwargs):
                if goes_inside:
                    node[key] = {"_checkpoint_": f"{kwargs['_checkpoint_']}/{key}"}
            elif resolved is None:
                return False
            elif isinstance(resolved["_kwargs_"], dict):
                resolved = resolved["_kwargs_"] | resolved
                _expand_kwargs(node, resolved)

        if not goes_inside or key not in _keys_of(node):
            return True
        if reads_file(node[key]):
            if resolved is None:
                return False
            node[key] = escaped(resolved[key])
        if _is_checkpoint_reference(node[key]) and rest[:1] != ["_checkpoint_"]:
            node[key] = {"_kwargs_": node[key]}
            resolved = None
        node = node[key]
        if resolved is not None:
            resolved = resolved[key]
    return True


def _expand_kwargs(node: dict[Any, Any], arguments: dict[Any, Any]) -> None:
    """Replace `_kwargs_` in `node` with those of the resolved `arguments` that `node` lacks."""
    for name, value in arguments.items():
        if name not in node:
            node[name] = escaped(value)
    del node["_kwargs_"]


def _keys_of(node: dict[Any, Any] | list[Any]) -> Collection[Any]:
    if isinstance(node, list):
        return range(len(node))
    return node.keys()


def _is_checkpoint_reference(value: Any) -> bool:
    return isinstance(value, dict) and "_checkpoint_" in value

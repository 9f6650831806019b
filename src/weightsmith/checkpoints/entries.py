"""The settings that a checkpoint stores beside its weights, whichever objects hold them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.inert import Inert
from weightsmith.checkpoints.plain import to_plain
from weightsmith.checkpoints.tree import children, is_module, is_tensor
from weightsmith.errors import WeightsmithError, suggestion

_INTERPOLATION = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def top_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    """The top level. The metadata of a safetensors file is there too, and also under `metadata`."""
    metadata = {key: _decoded(text) for key, text in checkpoint.metadata.items()}
    holders = {"metadata": metadata, "__metadata__": metadata} if metadata else {}
    return holders | metadata | dict(inside(checkpoint.tree))


def entry(checkpoint: Checkpoint, place: str) -> Any:
    """What is at a place, as it is in the tree. `/` separates the levels."""
    node: Any = top_entries(checkpoint)
    parts, depth = [] if place == "." else place.split("/"), 0
    while depth < len(parts):
        found = inside(node)
        # A key may have slashes of its own.
        end = next((n for n in range(len(parts), depth, -1) if "/".join(parts[depth:n]) in found), None)
        if end is None:
            raise _no_such_entry(checkpoint, "/".join(parts[:depth]), parts[depth], node)
        node, depth = found["/".join(parts[depth:end])], end
    return node


def inside(node: Any) -> Mapping[str, Any]:
    """The entries of a dict, a list, a Namespace or an omegaconf node, or the attributes of any object."""
    if is_module(node):
        return {**node.attributes, **children(node)}
    return children(_content(node))


def is_mapping(node: Any) -> bool:
    node = _content(node)
    if isinstance(node, Inert):
        return not is_module(node) and (node.items is not None or bool(node.attributes))
    return isinstance(node, dict)


def plain_entry(node: Any) -> Any:
    """As `to_plain`, but with omegaconf's interpolations followed, as the training code saw them."""
    # This comes first since it holds the entry to the limits on size and depth.
    plain = to_plain(node)
    try:
        return _interpolated(node, plain, [10_000])
    except RecursionError:
        raise WeightsmithError("its interpolations form a cycle") from None


def _interpolated(node: Any, plain: Any, budget: list[int]) -> Any:
    if isinstance(plain, str) and _is_omegaconf(node) and "${" in plain:
        budget[0] -= 1
        if budget[0] < 0:
            raise WeightsmithError("it expands to more than 10,000 interpolations")

        def followed(match: re.Match[str]) -> Any:
            target = _referent(node, match)
            return _interpolated(target, to_plain(target), budget)

        if "${" in _INTERPOLATION.sub("", plain):
            raise WeightsmithError(f"it holds {plain}, which only the training code can work out")
        if match := _INTERPOLATION.fullmatch(plain):
            return followed(match)
        return _INTERPOLATION.sub(lambda match: str(followed(match)), plain)
    if not isinstance(plain, dict | list | tuple) or len(nodes := list(inside(node).values())) != len(plain):
        return plain
    if isinstance(plain, dict):
        return {key: _interpolated(n, plain[key], budget) for key, n in zip(plain, nodes, strict=True)}
    return type(plain)(_interpolated(n, item, budget) for n, item in zip(nodes, plain, strict=True))


def _referent(node: Inert, match: re.Match[str]) -> Any:
    """What `${a.b}` names from the config's root, or `${..a}` from a level above the node."""
    lineage: list[Any] = [node]
    while _is_omegaconf(parent := lineage[-1].attributes.get("_parent")) and parent not in lineage:
        lineage.append(parent)
    found = lineage[min(len(match[1]) or len(lineage), len(lineage) - 1)]
    for key in re.findall(r"[\w-]+", match[2]):
        if key not in inside(found):
            raise WeightsmithError(f"it holds {match[0]}, and what that names was not saved")
        found = inside(found)[key]
    return found


def _is_omegaconf(node: Any) -> bool:
    return isinstance(node, Inert) and node.kind.startswith("omegaconf.")


def _content(node: Any) -> Any:
    seen = []
    while _is_omegaconf(node) and node not in seen:
        seen.append(node)
        content = node.attributes.get("_content", node.attributes.get("_val"))
        match = _INTERPOLATION.fullmatch(content) if isinstance(content, str) else None
        node = _referent(node, match) if match and len(seen) < 20 else content
    return node


def _decoded(text: str) -> Any:
    """Metadata is text. JSON is read, and so is a value that prints the same: `4`, but not `1.10`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return _PYTHON_WORDS.get(text, text)
    return value if isinstance(value, dict | list | str) or json.dumps(value) == text else text


def _no_such_entry(checkpoint: Checkpoint, parent: str, key: str, node: Any) -> WeightsmithError:
    found = inside(node)
    names = [name for name, value in found.items() if not is_tensor(value) and name != "__metadata__"]
    if names:
        hint = suggestion(key, [name if name.isprintable() else repr(name) for name in names[:2000]])
    elif found:
        hint = " There are only tensors."
    else:
        hint = f" That is {to_plain(node)!r:.60}."
    where = f"under '{parent}'" if parent else "at its top level"
    return WeightsmithError(f"{checkpoint.path.name} has no '{key}' {where}.{hint}")

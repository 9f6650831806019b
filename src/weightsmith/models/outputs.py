"""Whatever a model returns, as named tensors."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.inputs import Tensors
from weightsmith.schema.model import Outputs

_ABSENT = object()


class NamedOutputs(tuple[torch.Tensor, ...]):
    """What a metric's callable returns for several outputs: `out[0]`, `out["logits"]` or `out.logits`."""

    _by_name: Tensors

    def __new__(cls, outputs: Tensors) -> "NamedOutputs":
        instance = super().__new__(cls, outputs.values())
        instance._by_name = outputs
        return instance

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._by_name[key]
        return super().__getitem__(key)

    def __getattr__(self, name: str) -> torch.Tensor:
        if name.startswith("_") or name not in self._by_name:
            raise AttributeError(f"there is no output '{name}'")
        return self._by_name[name]


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested tuples, lists, dicts and dataclasses, with their dotted paths."""
    return ((name, leaf) for name, leaf in _leaves(value, path) if isinstance(leaf, torch.Tensor))


def name_outputs(value: Any, outputs: Outputs | Sequence[str]) -> Tensors:
    """The tensors of a model's result, under the recipe's names and in its order.

    `at` picks from the result, and so do names that the result has as keys. Other names go by position.
    """
    if isinstance(outputs, dict) and _uses_at(outputs):
        return {name: _pick(value, name, spec.at) for name, spec in outputs.items()}
    by_path = dict(flatten(value))
    if not by_path:
        raise WeightsmithError(
            f"the model returned a {type(value).__name__} without any tensor. "
            "If it holds some, pick them with `outputs: {NAME: {at: ATTRIBUTE}}`."
        )
    names = list(outputs)
    if not names:
        return {_default_name(path): tensor for path, tensor in by_path.items()}
    if all(name in by_path for name in names):
        return {name: by_path[name] for name in names}
    if len(names) != len(by_path):
        raise WeightsmithError(
            f"outputs names {len(names)} ({listing(names)}), but the model returns {len(by_path)} "
            f"({listing(map(_default_name, by_path), 12)}). Name them all, choose among a dict's by key, "
            f"or pick them with `at`, as in {{{names[0]}: {{at: 0}}}}."
        )
    refuse_swapped_names("outputs", names, list(by_path), "a key of the model's result")
    return dict(zip(names, by_path.values(), strict=True))


def refuse_swapped_names(key: str, names: Sequence[str], original: Sequence[str], what: str) -> None:
    """Raise if `names`, which go by position, would give one tensor's original name to another.

    For the message, `key` is where the recipe has the names, and `what` says what an original name is.
    """
    for name, replaced in zip(names, original, strict=False):
        if name in original and name != replaced:
            raise WeightsmithError(
                f"{key}: '{name}' is {what}, but stands at the position of '{replaced}'. "
                f"Follow their order: {listing(original, 12)}."
            )


def non_tensor_outputs(value: Any, outputs: Outputs) -> list[str]:
    """Describe what the result holds besides tensors, unless the recipe has chosen among its parts."""
    leaves = dict(_leaves(value, ""))
    if isinstance(outputs, dict) and _uses_at(outputs):
        return []
    if outputs and all(name in leaves for name in outputs):
        return []
    return [
        f"'{path.replace('.', '/')}' (a {type(leaf).__name__})"
        for path, leaf in leaves.items()
        if leaf is not None and not isinstance(leaf, torch.Tensor)
    ]


def _uses_at(outputs: Mapping[str, Any]) -> bool:
    return any(spec.at is not None for spec in outputs.values())


def _default_name(path: str) -> str:
    if not path:
        return "output"
    if path[0].isdigit():
        return f"output_{path}"
    return path


def _items(value: Any) -> dict[str, Any] | None:
    """A container's items by key, field or index, or None if `value` is no container."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return {str(index): item for index, item in enumerate(value)}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    items = _items(value)
    if items is None:
        yield path, value
        return
    prefix = f"{path}." if path else ""
    for key, item in items.items():
        yield from _leaves(item, prefix + key)


def _pick(value: Any, name: str, at: str | None) -> torch.Tensor:
    """The tensor at the path `at`. An output without `at` has its name as the path."""
    if at is None:
        path = name
        key = f"outputs.{name}"
    else:
        path = at
        key = f"outputs.{name}.at"
    steps = [step for step in path.split("/") if step]
    reached = "the result"
    for count, step in enumerate(steps, 1):
        child = _child(value, step)
        if child is _ABSENT:
            raise WeightsmithError(f"{key}: there is no '{step}' in {reached}, which is {_describe(value)}")
        value = child
        reached = f"'{'/'.join(steps[:count])}'"
    if not isinstance(value, torch.Tensor):
        raise WeightsmithError(f"{key}: an output must be a tensor, and {reached} is {_describe(value)}")
    return value


def _child(value: Any, step: str) -> Any:
    """The item with this key or position, or else the attribute of this name, or else `_ABSENT`."""
    items = _items(value) or {}
    if step in items:
        return items[step]
    if step.removeprefix("-").isdecimal() and -len(items) <= int(step) < len(items):
        return list(items.values())[int(step)]
    if isinstance(value, torch.Tensor):
        return _ABSENT
    attribute = getattr(value, step, _ABSENT)
    if callable(attribute):
        return _ABSENT
    return attribute


def _describe(value: Any) -> str:
    """A value's type, and the types of what it holds: `a dict of logits (a tensor [2, 3])`."""
    if isinstance(value, torch.Tensor):
        return _describe_type(value)
    items = _items(value)
    if items is None:
        attributes = getattr(value, "__dict__", {})
        items = {key: item for key, item in attributes.items() if not key.startswith("_")}
    if not items:
        return _describe_type(value)
    parts = (f"{key} ({_describe_type(item)})" for key, item in items.items())
    return f"{_describe_type(value)} of {listing(parts, 12)}"


def _describe_type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor {list(value.shape)}"
    if value is None:
        return "None"
    return f"a {type(value).__name__}"

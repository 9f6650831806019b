"""Whatever a model returns, as named tensors."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.inputs import Tensors
from weightsmith.schema.model import Outputs


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested tuples, lists, dicts and dataclasses, with their dotted paths."""
    return ((name, leaf) for name, leaf in _leaves(value, path) if isinstance(leaf, torch.Tensor))


def name_outputs(value: Any, outputs: Outputs | Sequence[str]) -> Tensors:
    """`at` picks from the result, and so do names that it has as keys. Other names go by position."""
    if isinstance(outputs, dict) and _picks(outputs):
        return {name: _pick(value, name, spec.at) for name, spec in outputs.items()}
    found, names = dict(flatten(value)), list(outputs)
    if not found:
        raise WeightsmithError(
            f"the model returned a {type(value).__name__} without any tensor. "
            "If it holds some, pick them with `outputs: {NAME: {at: ATTRIBUTE}}`."
        )
    if not names:
        return {_default_name(path): tensor for path, tensor in found.items()}
    if all(name in found for name in names):
        return {name: found[name] for name in names}
    if len(names) != len(found):
        raise WeightsmithError(
            f"outputs names {len(names)} ({listing(names)}), but the model returns {len(found)} "
            f"({listing(map(_default_name, found), 12)}). Name them all, choose among a dict's by key, "
            f"or pick them with `at`, as in {{{names[0]}: {{at: 0}}}}."
        )
    refuse_crosswise("outputs", names, list(found), "a key of the model's result")
    return dict(zip(names, found.values(), strict=True))


def refuse_crosswise(key: str, names: Sequence[str], own: Sequence[str], what: str) -> None:
    """New names go by position, so one tensor's own name must not land on another."""
    for name, other in zip(names, own, strict=False):
        if name in own and name != other:
            raise WeightsmithError(
                f"{key}: '{name}' is {what}, but stands at the position of '{other}'. "
                f"Follow their order: {listing(own, 12)}."
            )


def left_out(value: Any, outputs: Outputs) -> list[str]:
    """What the result holds besides tensors, unless the recipe has chosen among its parts."""
    leaves = dict(_leaves(value, ""))
    if (isinstance(outputs, dict) and _picks(outputs)) or (outputs and all(n in leaves for n in outputs)):
        return []
    return [
        f"'{path.replace('.', '/')}' (a {type(leaf).__name__})"
        for path, leaf in leaves.items()
        if leaf is not None and not isinstance(leaf, torch.Tensor)
    ]


def _picks(outputs: Mapping[str, Any]) -> bool:
    return any(spec.at is not None for spec in outputs.values())


def _items(value: Any) -> dict[str, Any] | None:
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
    if (items := _items(value)) is None:
        yield path, value
    for key, item in (items or {}).items():
        yield from _leaves(item, f"{path}.{key}" if path else key)


def _pick(value: Any, name: str, at: str | None) -> torch.Tensor:
    steps, reached = (name if at is None else at).strip("/").split("/"), "the result"
    key = f"outputs.{name}" if at is None else f"outputs.{name}.at"
    for index, step in enumerate(filter(None, steps)):
        items = _items(value) or {}
        if step in items:
            value = items[step]
        elif step.removeprefix("-").isdecimal() and -len(items) <= int(step) < len(items):
            value = list(items.values())[int(step)]
        elif not isinstance(value, torch.Tensor) and not callable(getattr(value, step, len)):
            value = getattr(value, step)
        else:
            raise WeightsmithError(f"{key}: there is no '{step}' in {reached}, which is {_describe(value)}")
        reached = f"'{'/'.join(steps[: index + 1])}'"
    if not isinstance(value, torch.Tensor):
        raise WeightsmithError(f"{key}: an output must be a tensor, and {reached} is {_describe(value)}")
    return value


def _describe(value: Any, depth: int = 1) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor {list(value.shape)}"
    items = _items(value)
    if items is None:
        items = {key: item for key, item in getattr(value, "__dict__", {}).items() if key[0] != "_"}
    kind = "None" if value is None else f"a {type(value).__name__}"
    if not items or not depth:
        return kind
    return f"{kind} of {listing((f'{key} ({_describe(item, 0)})' for key, item in items.items()), 12)}"


def _default_name(path: str) -> str:
    return "output" if not path else f"output_{path}" if path[0].isdigit() else path


class NamedOutputs(tuple[torch.Tensor, ...]):
    """What a metric's callable returns for several outputs: `out[0]`, `out["logits"]` or `out.logits`."""

    _by_name: Tensors

    def __new__(cls, outputs: Tensors) -> "NamedOutputs":
        made = super().__new__(cls, outputs.values())
        made._by_name = outputs
        return made

    def __getitem__(self, key: Any) -> Any:
        return self._by_name[key] if isinstance(key, str) else super().__getitem__(key)

    def __getattr__(self, name: str) -> torch.Tensor:
        if name.startswith("_") or name not in self._by_name:
            raise AttributeError(f"there is no output '{name}'")
        return self._by_name[name]

"""Whatever a model returns, as named tensors."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.inputs import Tensors


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested tuples, lists, dicts and dataclasses, with their dotted paths."""
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        items = zip(value._fields, value, strict=True)
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    for key, item in items:
        yield from flatten(item, f"{path}.{key}" if path else str(key))


def name_outputs(value: Any, names: Sequence[str]) -> Tensors:
    """Names that the result has as keys select from it; other names go by position."""
    found = dict(flatten(value))
    if not found:
        raise WeightsmithError(f"the model returned a {type(value).__name__} without any tensor")
    if not names:
        return {_default_name(path): tensor for path, tensor in found.items()}
    if all(name in found for name in names):
        return {name: found[name] for name in names}
    if len(names) != len(found):
        raise WeightsmithError(
            f"outputs names {len(names)} ({listing(names)}), but the model returns {len(found)} "
            f"({listing(map(_default_name, found), 12)}). Name them all, or choose among a dict's by key."
        )
    paths = list(found)
    if misplaced := [name for index, name in enumerate(names) if name in found and paths[index] != name]:
        raise WeightsmithError(
            f"outputs: '{misplaced[0]}' is a key of the model's result, but stands at another's position. "
            f"Use only its keys, or follow their order: {listing(paths, 12)}."
        )
    return dict(zip(names, found.values(), strict=True))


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

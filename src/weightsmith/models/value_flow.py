"""Following values through torch's functions, from the tensors that go in to those that come out.

An analysis extends `CallWatcher` to see each call, and keeps what it knows about each tensor in `Labels`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")

# These turn a tensor's values into Python's or NumPy's, where they can't be followed.
TO_PYTHON = frozenset({"__array__", "__bool__", "__float__", "__int__", "item", "numpy", "tolist"})
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


@dataclass(frozen=True, slots=True)
class TorchCall:
    """A call of a torch function or a tensor's method, which has not run yet."""

    # The function's name, or the attribute's for a read such as `tensor.shape`.
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        """Make the call, and return its result."""
        return self.function(*self.args, **self.kwargs)

    def tensors(self) -> list[torch.Tensor]:
        """The tensors among its arguments, in order."""
        return tensors_in([self.args, self.kwargs])


class CallWatcher(TorchFunctionMode):
    """While it is entered, each call of a torch function goes to `handle`. Calls made in there don't."""

    def handle(self, call: TorchCall) -> Any:
        """Run the call, and return its result."""
        raise NotImplementedError

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        return self.handle(TorchCall(function_name(function), function, args, kwargs or {}))


def function_name(function: Any) -> str:
    """The name that one of torch's functions shares with its method. For a property, the property's."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    return name


class Labels(Generic[T]):
    """What an analysis knows about each tensor. It keeps no tensor alive."""

    def __init__(self, default: T, by_storage: bool = False) -> None:
        """With `by_storage`, views and `.data` share a label, so that a write through one is followed."""
        self._default = default
        self._by_storage = by_storage
        self._labels: Any = {} if by_storage else WeakIdKeyDictionary()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return self._key(tensor) in self._labels

    def __getitem__(self, tensor: torch.Tensor) -> T:
        label: T = self._labels.get(self._key(tensor), self._default)
        return label

    def __setitem__(self, tensor: torch.Tensor, label: T) -> None:
        self._labels[self._key(tensor)] = label

    def _key(self, tensor: torch.Tensor) -> object:
        if not self._by_storage:
            return tensor
        # A streamed tensor has no storage, and says itself what it shares with its views.
        return getattr(tensor, "storage_key", None) or StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def leaves(value: Any) -> Iterator[Any]:
    """The values in nested lists, tuples, dicts and slices."""
    if isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    elif isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors among the `leaves` of a value, in order."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def writes_in_place(name: str) -> bool:
    """Whether the function of this name changes its first argument, as `add_` and `+=` do."""
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def takes_only_the_shape(name: str) -> bool:
    """Whether the function takes a tensor only for its shape, type or device, as `zeros_like` does."""
    return name.startswith("new_") or name.endswith("_like")

"""Undoes what a forward pass stores on a model, such as a cached grid or a running state."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class SavedState:
    """A model's buffers and other tensors as they were loaded. A call may write into them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        attributes = (value for module in model.modules() for value in vars(module).values())
        self._tensors = [
            (tensor, tensor.detach().clone())
            for tensor in (*model.buffers(), *attributes)
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
        ]

    def watch(self) -> Callable[[], bool]:
        """Gives a function that says whether `restoring` would have anything to undo since now."""
        # The objects are held, so that no new one can take the place of one in memory.
        before = self._contents()

        def has_changed() -> bool:
            after = self._contents()
            is_same = len(before) == len(after) and all(map(operator.is_, before, after))
            return not (is_same and all(same_values(*pair) for pair in self._tensors))

        return has_changed

    def _contents(self) -> list[object]:
        found: list[object] = []
        for module in self._model.modules():
            for held in (vars(module), *(container for container, _ in _containers(module))):
                found += [held, *held, *(held.values() if isinstance(held, dict) else ())]
        return found

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Otherwise an export would hold whatever the last call left, for whichever artifact that was."""
        saved = [(m, type(m), dict(vars(m)), _containers(m)) for m in self._model.modules()]
        try:
            yield
        finally:
            for module, kind, attributes, containers in saved:
                # A lazy module turns into an ordinary one at its first call, for good.
                if type(module) is not kind:
                    continue
                vars(module).clear()
                vars(module).update(attributes)
                for container, contents in containers:
                    container.clear()
                    if isinstance(container, list):
                        container.extend(contents)
                    else:
                        container.update(contents)
            for tensor, loaded in self._tensors:
                if not same_values(tensor, loaded):
                    tensor.data = loaded.clone()


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    # A buffer may hold NaN for "not set yet", and NaN equals nothing.
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _containers(module: torch.nn.Module) -> list[tuple[Any, Any]]:
    # Exact types leave out the hooks' OrderedDicts, and the user's own classes.
    return [(value, value.copy()) for value in vars(module).values() if type(value) in (list, dict)]

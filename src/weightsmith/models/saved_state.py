"""Undoes what a forward pass stores on a model, such as a cached grid or a running state."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from weightsmith.models.streaming.tensor import StreamedTensor
from weightsmith.models.torch_internals import change_count, forward_hook_tables


class SavedState:
    """A model's buffers and other tensors as they were loaded. A call may write into them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        attributes = [value for module in model.modules() for value in vars(module).values()]
        self._streamed = [
            each for each in (*model.buffers(), *attributes) if isinstance(each, StreamedTensor)
        ]
        # Each tensor, with a copy of its values.
        self._tensors = [
            (tensor, tensor.detach().clone())
            for tensor in (*model.buffers(), *attributes)
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
        ]

    def watch(self) -> Callable[[], bool]:
        """Return a function that says whether `restoring` would have anything to undo since this call."""
        # The objects themselves are held, not their ids, which new objects could reuse.
        before = self._held_objects()
        counts = list(map(change_count, self._streamed))

        def has_changed() -> bool:
            after = self._held_objects()
            if len(before) != len(after) or not all(map(operator.is_, before, after)):
                return True
            if counts != list(map(change_count, self._streamed)):
                return True
            return not all(same_values(tensor, loaded) for tensor, loaded in self._tensors)

        return has_changed

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Put the modules' attributes and the saved tensors back at the end of the block.

        Otherwise an export would hold whatever the last call left, for whichever artifact that was.
        """
        snapshots = [_ModuleSnapshot(module) for module in self._model.modules()]
        undoers = [tensor.saved() for tensor in self._streamed]
        try:
            yield
        finally:
            for undo in undoers:
                undo()
            for snapshot in snapshots:
                snapshot.restore()
            for tensor, loaded in self._tensors:
                if not same_values(tensor, loaded):
                    tensor.data = loaded.clone()

    def _held_objects(self) -> list[object]:
        """Each module's attributes, with the keys and items of the lists and dicts among them."""
        objects: list[object] = []
        for module in self._model.modules():
            for container in (vars(module), *_containers(module)):
                objects.append(container)
                objects.extend(container)
                if isinstance(container, dict):
                    objects.extend(container.values())
        return objects


class _ModuleSnapshot:
    """One module's attributes, the contents of its lists and dicts, and which hooks it has."""

    __slots__ = ("_attributes", "_contents", "_hooks", "_module", "_type")

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._type = type(module)
        self._attributes = dict(vars(module))
        self._contents = [(container, container.copy()) for container in _containers(module)]
        self._hooks = [(table, set(table)) for table in forward_hook_tables(module)]

    def restore(self) -> None:
        # A lazy module turns into an ordinary one at its first call, for good.
        if type(self._module) is not self._type:
            return
        vars(self._module).clear()
        vars(self._module).update(self._attributes)
        for container, contents in self._contents:
            container.clear()
            if isinstance(container, list):
                container.extend(contents)
            else:
                container.update(contents)
        # A call that adds hooks notes that in an attribute. Without the note, the next adds them again.
        for table, before in self._hooks:
            for key in table.keys() - before:
                del table[key]


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have the same dtype, shape and elements. NaN counts as equal to NaN."""
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    if torch.equal(first, second):
        return True
    # A buffer may hold NaN for "not set yet".
    both_nan = first.isnan() & second.isnan()
    return bool(((first == second) | both_nan).all())


def _containers(module: torch.nn.Module) -> list[Any]:
    # Exact types leave out the hooks' OrderedDicts, and the user's own classes.
    return [value for value in vars(module).values() if type(value) in (list, dict)]

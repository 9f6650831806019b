"""Undoes what a forward pass stores on a model, such as a cached grid or position table."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def restoring_attributes(model: torch.nn.Module) -> Iterator[None]:
    """Otherwise an export would hold whatever the last call left, for whichever artifact that was."""
    saved = [(module, type(module), dict(vars(module)), _containers(module)) for module in model.modules()]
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


def _containers(module: torch.nn.Module) -> list[tuple[Any, Any]]:
    # Exact types leave out the hooks' OrderedDicts, and the user's own classes.
    return [(value, value.copy()) for value in vars(module).values() if type(value) in (list, dict)]

"""Knows which of a model's modules is running, for messages."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def running_module(
    model: torch.nn.Module, on_change: Callable[[str], None] = lambda place: None
) -> Iterator[Callable[[], str]]:
    """Gives a function that names the innermost module. `on_change` hears of each one that is left."""
    stack = [f"the model ({type(model).__name__})"]
    names = {each: f"module '{name}' ({type(each).__name__})" for name, each in model.named_modules() if name}

    def enter(module: torch.nn.Module, arguments: Any) -> None:
        on_change(stack[-1])
        stack.append(names[module])

    def leave(module: torch.nn.Module, arguments: Any, result: Any) -> None:
        on_change(stack.pop())

    with ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
        yield lambda: stack[-1]
        on_change(stack[-1])

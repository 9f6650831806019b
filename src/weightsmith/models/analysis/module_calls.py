"""Following which of a model's modules is running. Only this file hooks module calls to observe them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """One call of a module that has not returned yet."""

    # The module's dotted name. It is empty for the model itself.
    name: str
    module: torch.nn.Module
    # The call that this one is inside. None for the model itself.
    caller: "ModuleCall | None" = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        class_name = type(self.module).__name__
        return f"module '{self.name}' ({class_name})" if self.name else f"the model ({class_name})"


@dataclass
class CallStack:
    """Where the model is now. Outside every submodule, `innermost` is the model itself."""

    innermost: ModuleCall


@contextmanager
def following_modules(
    model: torch.nn.Module,
    on_enter: Callable[[ModuleCall], None] = lambda call: None,
    on_leave: Callable[[ModuleCall, Any], None] = lambda call, result: None,
) -> Iterator[CallStack]:
    """Follow the calls of the model's submodules for the length of a block.

    `on_enter` runs before a module's own hooks. `on_leave` runs after them with the result, or with None if
    the call has raised an error. TorchScript modules take no hooks, and count as their caller's code.
    """
    stack = CallStack(ModuleCall("", model))

    def enter(name: str, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        stack.innermost = ModuleCall(name, module, stack.innermost, args, kwargs)
        on_enter(stack.innermost)

    def leave(module: torch.nn.Module, args: Any, result: Any) -> None:
        call = stack.innermost
        # torch also calls this if a global hook has failed before `enter` could run.
        if call.module is module and call.caller is not None:
            stack.innermost = call.caller
            on_leave(call, result)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                before = partial(enter, name)
                hooks.enter_context(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield stack

"""Saying which of the model's modules use an operator that a runtime lacks."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.graph import Graph
from weightsmith.toolchains.toolchain import UnsupportedOperatorsError


@contextmanager
def naming_operators(format_name: str, graph: Graph) -> Iterator[None]:
    try:
        yield
    except UnsupportedOperatorsError as error:
        users = _users(graph)
        lines = (
            f"{name}, used by {listing(found, 3)}" if (found := users.get(_plain(name))) else name
            for name in dict.fromkeys(error.args)
        )
        raise WeightsmithError(
            f"{format_name} doesn't support {'; '.join(lines)}. "
            "Compute that with other operators, or leave it out of the graph with `call` or `outputs`."
        ) from None


def _plain(operator: str) -> str:
    """Tools write `aten::sort`, `aten.sort.default`, `torch.sort` or `nn.MaxPool2d`."""
    name = re.sub(r"^(\w+::|((torch|ops|aten|nn|functional|F|Tensor)\.)+)", "", operator).partition(".")[0]
    return re.sub(r"_copy$|_", "", name).lower()


def _users(graph: Graph) -> dict[str, dict[str, None]]:
    """The modules that call each operator. Tools name torch's functions, or the kernels behind those."""
    users: dict[str, dict[str, None]] = defaultdict(dict)
    running = [f"the model's own code ({type(graph.module.model).__name__})"]

    def note(_: Any, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        users[_plain(getattr(function, "__name__", ""))][running[-1]] = None
        return function(*args, **(kwargs or {}))

    def enter(module: torch.nn.Module, _: Any) -> None:
        running.append(f"'{names[module]}' ({type(module).__name__})")
        users[_plain(type(module).__name__)][running[-1]] = None

    def leave(*_: Any) -> None:
        running.pop()

    modules = graph.module.model.named_modules()
    names = {
        module: name for name, module in modules if name and not isinstance(module, torch.jit.ScriptModule)
    }
    # One torch mode would hide calls from the other, so the model is run once under each.
    for base, hook in ((TorchFunctionMode, "__torch_function__"), (TorchDispatchMode, "__torch_dispatch__")):
        with ExitStack() as stack:
            for module in names:
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave))
            with type("Noting", (base,), {hook: note})():
                graph.module(*(tensor.clone() for tensor in graph.example))
    return users

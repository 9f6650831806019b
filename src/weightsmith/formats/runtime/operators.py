"""Saying which of the model's modules use an operator that a runtime lacks."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.analysis.module_calls import ModuleCall, following_modules
from weightsmith.models.graph import Graph
from weightsmith.models.torch_internals import DispatchMode
from weightsmith.toolchains.toolchain import UnsupportedOperatorsError

_NAMESPACE = re.compile(r"^(\w+::|((torch|ops|aten|nn|functional|F|Tensor)\.)+)")


@contextmanager
def explaining_unsupported_operators(format_name: str, graph: Graph) -> Iterator[None]:
    """Turn an UnsupportedOperatorsError into a message that names the modules which use each operator."""
    try:
        yield
    except UnsupportedOperatorsError as error:
        users = _users_by_operator(graph)
        descriptions = []
        for operator in dict.fromkeys(error.args):
            modules = users.get(_normalized(operator))
            if modules:
                descriptions.append(f"{operator}, used by {listing(modules, 3)}")
            else:
                descriptions.append(operator)
        raise WeightsmithError(
            f"{format_name} doesn't support {'; '.join(descriptions)}. "
            "Compute that with other operators, or leave it out of the graph with `call` or `outputs`."
        ) from None


class _FunctionListener(TorchFunctionMode):
    """Reports the name of each torch function that is called."""

    def __init__(self, report: Callable[[str], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._report(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


class _KernelListener(DispatchMode):
    """Reports the name of each ATen operator that runs."""

    def __init__(self, report: Callable[[str], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._report(func.__name__)
        return func(*args, **(kwargs or {}))


def _users_by_operator(graph: Graph) -> dict[str, dict[str, None]]:
    """The modules that use each operator, in order. Tools name a module's class, a function or a kernel."""
    users: dict[str, dict[str, None]] = defaultdict(dict)

    def record(operator: str) -> None:
        users[_normalized(operator)][_describe(stack.innermost)] = None

    def record_class(call: ModuleCall) -> None:
        record(type(call.module).__name__)

    with following_modules(graph.module.model, on_enter=record_class) as stack:
        # One torch mode would hide calls from the other, so the model is run once under each.
        for listener in (_FunctionListener(record), _KernelListener(record)):
            with listener:
                graph.module(*(tensor.clone() for tensor in graph.example))
    return users


def _describe(call: ModuleCall) -> str:
    class_name = type(call.module).__name__
    if call.name:
        return f"'{call.name}' ({class_name})"
    return f"the model's own code ({class_name})"


def _normalized(operator: str) -> str:
    """One spelling for names such as `aten::sort`, `aten.sort.default`, `torch.sort` and `nn.MaxPool2d`."""
    name = _NAMESPACE.sub("", operator).partition(".")[0]
    return name.removesuffix("_copy").replace("_", "").lower()

"""Wording an export's failure: the step, the library's cause, and the model's module where it is known."""

import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.models.analysis.module_calls import ModuleCall, following_modules
from weightsmith.models.graph import Graph
from weightsmith.models.targets import user_frames
from weightsmith.models.torch_internals import DispatchMode
from weightsmith.models.value_flow import CallWatcher, TorchCall
from weightsmith.toolchains.toolchain import ToolCrashError, ToolError, UnsupportedOperatorsError
from weightsmith.toolchains.wording import as_sentence, gist

_NAMESPACE = re.compile(r"^(\w+::|((torch|ops|aten|nn|functional|F|Tensor)\.)+)")
# torch's own name for `torch.fft.rfft` is `fft_rfft`.
_SUBMODULE = re.compile(r"^(fft|linalg|special)\.(?=\w)")
# A trace's name for a module of the user's model, which tools put into the names of their nodes.
_TRACED_MODULE = re.compile(r"__module\.model\b\.?([\w.]*)")


class ExportError(CheckError):
    """A graph can't be captured or converted. Whoever knows the artifact's options adds the remedy."""

    def __init__(self, cause: str, frames: str = "", lacks_operator: bool = False) -> None:
        """`frames` are lines of the user's code. With `lacks_operator`, no option can help."""
        super().__init__(cause + frames)
        self.cause = cause
        self.frames = frames
        self.lacks_operator = lacks_operator


def brief(error: BaseException) -> str:
    """An error's root cause in a line, and the user's frames. Exporters' own messages run to pages."""
    return _cause(error) + user_frames(_root(error))


@contextmanager
def explaining(failure: str, graph: Graph) -> Iterator[None]:
    """Turn an error in the block into an ExportError. `failure` says what could not be done."""
    try:
        yield
    except UnsupportedOperatorsError:
        raise
    except ToolCrashError as error:
        raise ExportError(f"{failure}: {as_sentence(str(error))}") from error
    except (WeightsmithError, OSError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        modules = _failing_modules(error, graph)
        where = f", at {' or '.join(modules)}" if modules else ""
        cause = f"{failure}{where}: {as_sentence(_cause(error))}"
        # The model's code doesn't run in a toolchain, so the frames of that error would be a plugin's.
        frames = "" if isinstance(error, ToolError) else user_frames(_root(error))
        raise ExportError(cause, frames) from error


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
        # An operator that the model doesn't call was put in by the exporter, perhaps for a dynamic size.
        is_called = any(_normalized(operator) in users for operator in error.args)
        cause = f"{format_name} doesn't support {'; '.join(descriptions)}."
        raise ExportError(cause, lacks_operator=is_called) from None


def _root(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _cause(error: BaseException) -> str:
    error = _root(error)
    if isinstance(error, ToolError):
        return str(error)
    name = type(error).__name__
    return f"{name}: {gist(str(error)).removeprefix(f'{name}: ')}".removesuffix(": ")


def _failing_modules(error: BaseException, graph: Graph) -> list[str]:
    """The module that was running, or those that may have made the node which a tool was working on."""
    model = graph.module.model
    if isinstance(error, ToolError):
        if error.node is None:
            return traced_modules(error.full_message, model)
        operator, path = error.node
        # In a captured graph, the user's model is the submodule `model`. A second capture loses the paths.
        _, is_in_model, name = path.partition("model")
        if is_in_model:
            return _described([name.lstrip(".")], model)
        users = modules_using(graph, operator)
        return users if len(users) <= 3 else [f"one of the {len(users)} modules that use {operator}"]
    by_id = {id(module): name for name, module in model.named_modules()}
    frames = [frame for frame, _ in traceback.walk_tb(_root(error).__traceback__)]
    owners = [id(frame.f_locals.get("self")) for frame in frames]
    return _described([by_id[owner] for owner in owners if owner in by_id][-1:], model)


def modules_making(graph: Graph, is_wanted: Callable[[torch.Tensor], bool]) -> list[str]:
    """Words for each module in which one of torch's functions returns such a tensor."""
    return _modules_where(graph, lambda _, result: isinstance(result, torch.Tensor) and is_wanted(result))


def modules_calling(graph: Graph, is_wanted: Callable[[TorchCall], bool]) -> list[str]:
    """Words for each module that makes such a call of one of torch's functions."""
    return _modules_where(graph, lambda call, _: is_wanted(call))


def _modules_where(graph: Graph, is_wanted: Callable[[TorchCall, Any], bool]) -> list[str]:
    """Run the example. `is_wanted` gets each call of one of torch's functions, and its result."""
    found: dict[str, None] = {}

    class Listener(CallWatcher):
        def handle(self, call: TorchCall) -> Any:
            result = call.run()
            if is_wanted(call, result):
                found[_describe(stack.innermost)] = None
            return result

    with following_modules(graph.module.model) as stack, Listener():
        graph.module(*(tensor.clone() for tensor in graph.example))
    return list(found)


def modules_using(graph: Graph, operator: str) -> list[str]:
    """Words for each module that uses the operator, however a tool spells it."""
    return list(_users_by_operator(graph).get(_normalized(operator), ()))


def traced_modules(text: str, model: torch.nn.Module) -> list[str]:
    """Words for each of the model's modules that the text calls by its name in a trace."""
    return _described(_TRACED_MODULE.findall(text), model)


def _described(names: Iterable[str], model: torch.nn.Module) -> list[str]:
    modules = dict(model.named_modules())
    return [_describe(ModuleCall(name, modules[name])) for name in dict.fromkeys(names) if name in modules]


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
    name = _SUBMODULE.sub(r"\1_", _NAMESPACE.sub("", operator)).partition(".")[0]
    return name.removesuffix("_copy").replace("_", "").lower()

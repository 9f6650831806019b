"""Seeing a script make, change and run modules, through Python's hook for debuggers."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from weightsmith.models.torch_internals import map_leaves, without_modes
from weightsmith.models.value_flow import tensors_in
from weightsmith.record.events import Call, Recording, Run, Site, parameter_names
from weightsmith.record.snapshots import Snapshot, is_module, snapshot
from weightsmith.tracking.hooks.origins import is_user_code

MOST_RUNS = 64
MOST_RUN_BYTES = 200_000_000
# A function that keeps being called with the same module is only looked at this often.
_MOST_SNAPSHOTS = 4
_MODULE_CALL = torch.nn.Module.__call__.__code__
# Of the methods that every module has, only these can change what it computes.
_CHANGING_METHODS = {"load_state_dict", "apply", "to", "type", "half", "bfloat16", "float", "double"}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SIMPLIFIERS = {("onnxsim", "simplify"), ("onnxslim", "slim")}

Finish = Callable[[Any], None]


class Watcher:
    """Fills a recording with the calls and the runs of the thread that enters `watching`."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        # The first error in our own code. It must not become the script's.
        self.failure: Exception | None = None
        # Above 0 inside a module's constructor or `forward`, where the recipe's code will do the same.
        self.depth = 0
        # The module whose method, such as `generate`, is running.
        self._receiver: torch.nn.Module | None = None
        self._looks: Counter[tuple[CodeType, int]] = Counter()
        self._runs: Counter[tuple[int, str]] = Counter()
        self._run_bytes = 0

    @contextmanager
    def watching(self, is_on: bool = True) -> Iterator[None]:
        """Turn the hook on, or off, for the block."""
        before = sys.gettrace()
        sys.settrace(self._on_call if is_on else None)
        self.depth += not is_on
        try:
            yield
        finally:
            self.depth -= not is_on
            sys.settrace(before)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if self.depth or code.co_flags & _RESUMABLE or code.co_name.startswith("<"):
            return None
        caller = _caller(frame)
        is_from_user = caller is not None and is_user_code(caller.f_code.co_filename)
        is_forward = code is _MODULE_CALL or code.co_name == "forward"
        if not (is_from_user or is_forward or code.co_name == "__init__" or is_user_code(code.co_filename)):
            return None
        finish = None
        with self.guarded():
            finish = self._begin(frame, is_from_user, is_forward)
        if finish is None:
            return None

        def on_event(frame: FrameType, event: str, result: Any) -> Any:
            if event == "return":
                with self.guarded():
                    finish(result)
            return on_event

        frame.f_trace_lines = False
        return on_event

    def _begin(self, frame: FrameType, is_from_user: bool, is_forward: bool) -> Finish | None:
        """Note the start of a call. Returns what to do with its result, if that is of interest."""
        code = frame.f_code
        if _is_wrapper(code):
            return None
        if (frame.f_globals.get("__name__", "").partition(".")[0], code.co_name) in _SIMPLIFIERS:
            self.recording.has_simplified = True
        arguments = _arguments(frame)
        first = next(iter(arguments.values()), None)
        call = Call(code, frame.f_globals, arguments, is_from_user, self.recording.now())
        if is_forward and is_module(first) and (self._receiver is None or self._receiver is first):
            return self._begin_run(call, frame, first, "")
        if self._receiver is not None:
            return None
        if call.is_constructor:
            return self._begin_constructor(call, frame, first)
        if is_module(first) and "." in code.co_qualname:
            is_everyones = frame.f_globals.get("__name__", "").startswith("torch.nn.modules")
            if code.co_name.startswith("__") or (is_everyones and code.co_name not in _CHANGING_METHODS):
                return None
            if not is_everyones and code.co_name != "load_state_dict" and tensors_in(_given(call)):
                return self._begin_run(call, frame, first, code.co_name)
        if not self._look_at_arguments(call):
            return None
        return lambda result: self._end(call, frame, result)

    def _begin_constructor(self, call: Call, frame: FrameType, new: Any) -> Finish | None:
        is_optimizer = issubclass(type(new), torch.optim.Optimizer)
        if not (is_optimizer or is_module(new)):
            return None
        del call.arguments[next(iter(call.arguments))]
        self._look_at_arguments(call)
        self.depth += 1

        def finish(_: Any) -> None:
            self.depth -= 1
            # A constructor that fails early leaves no usable module.
            if is_optimizer or hasattr(new, "training"):
                self._end(call, frame, new)

        return finish

    def _begin_run(self, call: Call, frame: FrameType, module: torch.nn.Module, method: str) -> Finish:
        runs = self.recording.runs
        has_weights = next(module.parameters(), None) is not None or isinstance(
            module, torch.jit.ScriptModule
        )
        run = None
        if has_weights:
            self._look_at_arguments(call)
            self._runs[id(module), method] += 1
            has_room = self._runs[id(module), method] <= MOST_RUNS and self._run_bytes < MOST_RUN_BYTES
            if has_room or call.before:
                args, kwargs = self.copied(_as_passed(call))
                state = call.before.get(id(module))
                run = Run(module, method, args, kwargs, call.start, Site.of(frame.f_back), state)
        outer, earlier_runs = self._receiver, len(runs)
        if method:
            self._receiver = module
        else:
            self.depth += 1

        def finish(result: Any) -> None:
            if method:
                self._receiver = outer
            else:
                self.depth -= 1
            call.is_use = not method or bool(tensors_in(result)) or len(runs) > earlier_runs
            if call.before:
                self._end(call, frame, None)
            # Where a method such as `generate` calls the model itself, those calls are the graph.
            if run and call.is_use and result is not None and len(runs) == earlier_runs:
                run.result = self.copied(result)
                runs.append(run)

        return finish

    def _look_at_arguments(self, call: Call) -> bool:
        """Take snapshots of the modules among the arguments. Returns False if they have had their share."""
        modules = [value for value in _given(call) if is_module(value)]
        for module in modules:
            self._looks[call.code, id(module)] += 1
        if any(self._looks[call.code, id(module)] > _MOST_SNAPSHOTS for module in modules):
            return False
        call.before = {id(module): snapshot(module) for module in modules}
        return True

    def _end(self, call: Call, frame: FrameType, result: Any) -> None:
        if not (call.before or call.is_constructor or is_module(result)):
            return
        modules = [state.module for state in call.before.values()]
        if is_module(result) or call.is_constructor:
            call.result = result
        if is_module(result) and id(result) not in call.before:
            modules.append(result)
        call.after = {id(module): snapshot(module) for module in modules}
        call.site = Site.of(frame.f_back)
        call.end = self.recording.now()
        self.recording.calls.append(call)

    @contextmanager
    def using(self, module: torch.nn.Module) -> Iterator[Snapshot]:
        """Note that the block exports the module, and yield what that holds at the start."""
        frame = sys._getframe()
        call = Call(frame.f_code, {}, {}, False, self.recording.now(), is_use=True)
        call.before = {id(module): snapshot(module)}
        yield call.before[id(module)]
        self._end(call, frame, None)

    def copied(self, value: Any) -> Any:
        """The value with copies of its tensors, since a model may write to its inputs."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            self._run_bytes += tensor.numel() * tensor.element_size()
            return tensor.detach().clone()

        with without_modes(), torch.inference_mode(False):
            return map_leaves(torch.Tensor, copy, value)


def _is_wrapper(code: CodeType) -> bool:
    """Whether it is a library's decorator, such as `no_grad`, between a call and its function."""
    return "<locals>" in code.co_qualname and not is_user_code(code.co_filename)


def _caller(frame: FrameType) -> FrameType | None:
    caller = frame.f_back
    while caller and _is_wrapper(caller.f_code):
        caller = caller.f_back
    return caller


def _arguments(frame: FrameType) -> dict[str, Any]:
    """By parameter. Dicts are copied, since a function often pops what it is given."""
    names, star, double_star = parameter_names(frame.f_code)
    variables = frame.f_locals
    arguments = {name: variables[name] for name in (*names, star, double_star) if name in variables and name}
    return {name: dict(value) if type(value) is dict else value for name, value in arguments.items()}


def _given(call: Call) -> list[Any]:
    """All of a call's arguments, with `*args` and `**kwargs` spread."""
    names, star, double_star = parameter_names(call.code)
    values = [call.arguments[name] for name in names if name in call.arguments]
    return [*values, *call.arguments.get(star or "", ()), *call.arguments.get(double_star or "", {}).values()]


def _as_passed(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A method's arguments without `self`, by position and by keyword."""
    names, star, double_star = parameter_names(call.code)
    count = call.code.co_argcount
    args = (*(call.arguments[name] for name in names[1:count]), *call.arguments.get(star or "", ()))
    return args, {name: call.arguments[name] for name in names[count:]} | call.arguments.get(
        double_star or "", {}
    )

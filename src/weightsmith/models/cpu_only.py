"""Running code that was written for a GPU as if each `cuda` in it said `cpu`, on a machine without a GPU.

A torch function mode rewrites the devices in calls. What a mode can't see, such as `torch.cuda.is_available`
and `torch.cuda.FloatTensor`, is replaced for the length of the block, and TorchScript's graphs are edited as
they are compiled. The machine's own GPU is hidden too, so the code takes the same branches everywhere.
"""

import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from itertools import islice
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, Self
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from weightsmith.models.source_code import computes_device, insists_on
from weightsmith.models.targets import UserCodeError, user_frames
from weightsmith.models.torch_internals import (
    AUTOCAST_SWITCH,
    GPU_STARTER,
    MATH_ATTENTION_SWITCH,
    is_tracing,
    map_leaves,
    parse_to,
    watching_scripts,
    without_modes,
)
from weightsmith.models.value_flow import tensors_in, writes_in_place
from weightsmith.tracking.hooks.origins import is_user_code

_GPUS = ("cuda", "mps", "xpu")
# The functions that take a device by position.
_TAKE_A_DEVICE = (torch.device, torch.Tensor.to, parse_to)
# Those that ask for a GPU in other ways.
_WITHOUT_A_DEVICE = (torch.Tensor.cuda, torch.Tensor.type, torch.Tensor.pin_memory)
# By name, since torch.compile cannot hash every function.
_NAMING_A_GPU = frozenset(function.__name__ for function in (*_TAKE_A_DEVICE, *_WITHOUT_A_DEVICE))
_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
# Extensions fail with any type of error, so only the words tell. They add a hint, and decide nothing.
_ABOUT_A_GPU = re.compile(r"cuda|nvcc|nvidia|\bgpus?\b|triton|from the 'CPU' backend", re.IGNORECASE)
_NEEDS_A_GPU = (
    "This code seems to need a real GPU, as a CUDA extension does. Models are made and exported on the CPU, "
    "where `.cuda()` does nothing and torch.cuda.is_available() is false. Give it a path in plain torch, and "
    "choose that with one of the model's arguments or with `prepare`."
)


class _Block:
    """An open `cpu_only` or `on_device`."""

    # How many calls all blocks have changed.
    changes = 0

    def __init__(self, device: str) -> None:
        # What stands for a GPU in it.
        self.device = device


# The open blocks of all threads, the innermost last.
_blocks: list[_Block] = []
_lock = threading.Lock()
# Puts torch's attributes back when the last block ends.
_replaced = ExitStack()
_this_thread = threading.local()


@contextmanager
def cpu_only() -> Iterator[None]:
    """In the block there is no GPU, and what asks for one gets the CPU. Blocks may be nested.

    Devices in calls are rewritten only in the thread that enters it.
    """
    try:
        with _opened("cpu"):
            yield
    except UserCodeError as error:
        if _NEEDS_A_GPU in str(error) or not _is_about_a_gpu(error.__cause__):
            raise
        raise UserCodeError(f"{error}\n  {_NEEDS_A_GPU}") from error.__cause__


@contextmanager
def on_device(device: str) -> Iterator[None]:
    """Around a call of a model that was made under `cpu_only`, and then moved to `device`.

    What asks for a GPU gets that device. Tensors that were left on the CPU follow when they are needed.
    """
    with cpu_only() if device == "cpu" else _opened(device):
        yield


@contextmanager
def fusing_attention() -> Iterator[None]:
    """Let attention take its fused path in a block, as it does for the model's owner.

    torch avoids that path if anything overrides its functions, as the mode that rewrites devices does.
    """

    def has_subclass(values: Iterable[Any]) -> bool:
        return any(type(each) not in (torch.Tensor, torch.nn.Parameter) for each in tensors_in(list(values)))

    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(True)
    try:
        with mock.patch.object(torch.overrides, "has_torch_function", has_subclass):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


def needs_rewriting(call: Callable[[], object]) -> bool:
    """Make a call that opens a block, and return whether that has changed anything for it."""
    before = _Block.changes
    call()
    return _Block.changes != before


@contextmanager
def _opened(device: str) -> Iterator[None]:
    block = _Block(device)
    with _lock:
        if not _blocks:
            _replace_attributes()
        _blocks.append(block)
    try:
        with ExitStack() as stack:
            if not getattr(_this_thread, "has_mode", False):
                stack.enter_context(_RewritingDevices())
                _this_thread.has_mode = True
                stack.callback(setattr, _this_thread, "has_mode", False)
            yield
    finally:
        with _lock:
            _blocks.remove(block)
            if not _blocks:
                _replaced.close()


def _hides_gpus() -> bool:
    return bool(_blocks) and _blocks[-1].device == "cpu"


def _is_about_a_gpu(error: BaseException | None) -> bool:
    if error is None:
        return False
    text = str(error)
    # `assert x.is_cuda` and `rank % torch.cuda.device_count()` have only their lines to go by.
    if not text or isinstance(error, AssertionError | ZeroDivisionError):
        text += user_frames(error).rpartition("\n")[2]
    return _ABOUT_A_GPU.search(text) is not None


# Devices in calls.


class _RewritingDevices(TorchFunctionMode):
    """Puts the innermost block's device wherever a call names a GPU."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        device = _blocks[-1].device
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _NAMING_A_GPU or "device" in kwargs or "pin_memory" in kwargs:
            function, args, kwargs = _rewritten(function, args, kwargs, device)
        if device != "cpu":
            return _call_on_one_device(function, args, kwargs, device)
        if not torch.compiler.is_dynamo_compiling() and is_tracing():
            return _call_as_if_from(sys._getframe(1), partial(function, *args, **kwargs))
        return function(*args, **kwargs)


def _rewritten(function: Any, args: Any, kwargs: dict[str, Any], device: str) -> tuple[Any, Any, Any]:
    """The call, with `device` for each GPU, and without pinned memory."""
    by_position = args[:2] if function in _TAKE_A_DEVICE else ()
    names_gpu = any(map(_is_gpu, [*by_position, kwargs.get("device"), kwargs.get("type")]))
    if not (names_gpu or kwargs.get("pin_memory") or function in _WITHOUT_A_DEVICE):
        return function, args, kwargs
    _Block.changes += 1
    kwargs = dict(kwargs)
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if _is_gpu(kwargs.get("device")):
        kwargs["device"] = torch.device(device)
    if function is torch.Tensor.pin_memory or (function is torch.Tensor.cuda and device == "cpu"):
        # Not `to("cpu")`, which a trace would hold, and so tie the file to the CPU.
        return _itself, args[:1], {}
    if function is torch.Tensor.cuda:
        return torch.Tensor.to, (args[0], device), {}
    if function is torch.Tensor.type:
        kwargs = {name: _cpu_type(value) for name, value in kwargs.items()}
        return function, tuple(map(_cpu_type, args)), kwargs
    if function is torch.device and _is_gpu(args[0] if args else kwargs.get("type")):
        return function, (device,), {}
    if function in _TAKE_A_DEVICE:
        place = int(function is torch.Tensor.to)
        if len(args) > place and _is_gpu(args[place]):
            args = (*args[:place], torch.device(device), *args[place + 1 :])
    return function, args, kwargs


def _is_gpu(device: object) -> bool:
    """Whether an argument names a GPU, as a bare index does too."""
    if isinstance(device, torch.device):
        return device.type in _GPUS
    if isinstance(device, str):
        return device.partition(":")[0] in _GPUS
    return type(device) is int


def _cpu_type(value: Any) -> Any:
    """A type such as torch.cuda.FloatTensor, or its name, as the CPU's. Anything else stays."""
    if isinstance(value, str):
        return value.replace("torch.cuda.", "torch.")
    if isinstance(value, type) and value.__module__ == "torch.cuda":
        return getattr(torch, value.__name__)
    return value


def _itself(value: Any) -> Any:
    return value


def _call_on_one_device(function: Any, args: Any, kwargs: Any, device: str) -> Any:
    """Make the call. If it refuses tensors on two devices, move them: some calls want just that mix."""
    try:
        return function(*args, **kwargs)
    except RuntimeError:
        tensors = tensors_in([args, kwargs])
        if len({tensor.is_cpu for tensor in tensors}) < 2:
            raise
    _Block.changes += 1
    target = torch.device(device)
    if isinstance(kwargs.get("out"), torch.Tensor):
        target = kwargs["out"].device
    elif writes_in_place(getattr(function, "__name__", "")):
        target = tensors[0].device
    args, kwargs = map_leaves(torch.Tensor, lambda tensor: tensor.to(target), (args, kwargs))
    return function(*args, **kwargs)


def _call_as_if_from(caller: FrameType, call: Callable[[], Any]) -> Any:
    """Make the call below two frames that have the files, lines and variables of the caller and its caller.

    The tracers name their values after the variables in those, and the names end up in files. Their warnings
    are put down to the innermost frame, and are filtered by its module.
    """
    frames = list(islice((frame for frame, _ in traceback.walk_stack(caller)), 4))
    if caller.f_code is handle_torch_function.__code__:
        # The function is written in Python, and is about to get its own frame again.
        del frames[:2]
    for frame in frames[:2]:
        code = _calling_code(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno)
        call = partial(eval, code, frame.f_globals, {**frame.f_locals, "_traced_call": call})
    return call()


@cache
def _calling_code(file: str, name: str, line: int | None) -> CodeType:
    return compile("_traced_call()", file, "eval").replace(co_name=name, co_firstlineno=line or 1)


# What a mode doesn't see.


class _Idle:
    """A stream, an event or a device's context. The CPU has finished its work when a call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def record(self, *args: Any, **kwargs: Any) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_Idle") -> float:
        return 1000 * (end._time - self._time)

    def query(self) -> bool:
        return True

    def synchronize(self, *args: Any, **kwargs: Any) -> None:
        pass

    wait = wait_stream = wait_event = synchronize


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _is_available(original: Any) -> bool:
    """No, except to the user's code where that would only end it: the CPU will do for what follows."""
    # In between is the function that `_switching` makes.
    caller = sys._getframe(2)
    file = caller.f_code.co_filename
    return is_user_code(file) and insists_on("is_available", file, caller.f_lineno)


def _refuse_gpu(original: Any) -> None:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        raise UserCodeError(f"CUDA was started in a way that has no counterpart on the CPU. {_NEEDS_A_GPU}")


def _replacements() -> Iterator[tuple[Any, tuple[str, ...], Callable[..., Any]]]:
    """The owner and the names of functions and classes, and what is called instead while GPUs are hidden.

    That gets the original before the arguments.
    """
    cuda = torch.cuda
    for backend in (cuda, torch.mps, torch.xpu, torch.accelerator):
        yield backend, ("is_available",), _is_available
        yield backend, ("device_count",), _answering(0)
        yield backend, ("synchronize",), _answering(None)
    yield torch.backends.mps, ("is_available",), _answering(False)
    yield torch.mps, ("empty_cache",), _answering(None)
    yield torch.accelerator, ("current_accelerator",), _answering(None)
    yield cuda, ("is_bf16_supported",), _answering(False)
    yield cuda, ("init", "set_device", "empty_cache", "ipc_collect", "set_stream"), _answering(None)
    yield cuda, ("reset_peak_memory_stats", "reset_max_memory_allocated"), _answering(None)
    yield cuda, ("set_per_process_memory_fraction",), _answering(None)
    yield cuda, ("current_device", "memory_allocated", "max_memory_allocated"), _answering(0)
    yield cuda, ("memory_reserved", "max_memory_reserved"), _answering(0)
    yield cuda, ("mem_get_info",), _answering((0, 0))
    yield cuda, ("get_device_name",), _answering("cpu")
    yield cuda, ("get_device_capability",), _answering((0, 0))
    properties = SimpleNamespace(name="cpu", major=0, minor=0, total_memory=0, multi_processor_count=0)
    yield cuda, ("get_device_properties",), _answering(properties)
    yield cuda, ("device", "Event", "Stream", "stream", "current_stream", "default_stream"), _Idle
    yield cuda, ("get_rng_state",), lambda _, device=None: torch.get_rng_state()
    yield cuda, ("set_rng_state",), lambda _, new_state, device=None: torch.set_rng_state(new_state)
    yield cuda, (GPU_STARTER,), _refuse_gpu
    yield cuda.nvtx, ("range_push", "range_pop", "mark"), _answering(None)
    for storage in (torch.UntypedStorage, torch.TypedStorage):
        yield storage, ("cuda",), lambda _, storage, *args, **kwargs: storage
    yield torch, ("Generator",), _cpu_generator
    yield torch, ("set_default_tensor_type",), lambda original, t: original(_cpu_type(t))
    yield torch.jit, ("load",), _load_script
    yield torch, ("get_device_module",), _get_device_module
    # Code that chooses among a GPU's backends for attention may leave the CPU none.
    owner, name = MATH_ATTENTION_SWITCH
    yield owner, (name,), lambda original, enabled: original(True)


def _cpu_generator(generator: Any, device: Any = "cpu") -> Any:
    return generator("cpu" if _is_gpu(device) else device)


def _load_script(load: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return load(f, map_location or "cpu", *args, **kwargs)


def _get_device_module(original: Any, device: Any = None) -> Any:
    # It caches its answer, and would go on giving torch.cpu for "cuda" after the block.
    with without_modes():
        return original(device or "cpu")


@cache
def _autocast_constructor(original: Any) -> Any:
    """Autocast for whichever device is at hand has no effect, like CUDA's, unless it names a dtype.

    It lands on the CPU only since the GPU is hidden, and would compute in bfloat16 there.
    """

    @wraps(original)
    def construct(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "cpu" and dtype is None and enabled:
            caller = sys._getframe(1)
            if computes_device(caller.f_code.co_filename, caller.f_lineno):
                _Block.changes += 1
                enabled = torch.is_autocast_enabled("cpu")
        original(self, device_type, dtype, enabled, *args, **kwargs)

    return construct


def _rewrite_script(graph: Any) -> None:
    """Put the CPU for each GPU in compiled code, unless that asks where a tensor is, and so suits both."""
    if graph.findAllNodes("prim::is_cuda") or graph.findAllNodes("prim::type"):
        return
    for node in graph.findAllNodes("aten::cuda"):
        node.output().replaceAllUsesWith(node.input())
        node.destroy()
    for node in graph.findAllNodes("prim::Constant"):
        if node.output().type().kind() == "DeviceObjType" and _is_gpu(node.s("value")):
            node.s_("value", "cpu")


def _restore_storage(storage: Any, location: str) -> Any:
    """For `torch.load`: a storage that is meant for a GPU stays on the CPU. None leaves it to torch."""
    return storage if _hides_gpus() and _is_gpu(location) else None


@cache
def _set_up() -> list[tuple[Any, str, Callable[..., Any]]]:
    """Hook into `torch.load` for good, and return `_replacements` with one name in each."""
    # torch's own handlers have the priorities from 10 on.
    torch.serialization.register_package(9, lambda storage: None, _restore_storage)
    return [(owner, name, replacement) for owner, names, replacement in _replacements() for name in names]


def _replace_attributes() -> None:
    for owner, name, replacement in _set_up():
        _replace(owner, name, _switching(getattr(owner, name), replacement))
    for name in _TENSOR_TYPES:
        _replace(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    _replaced.enter_context(watching_scripts(_rewrite_script))
    # This turns autocast off on a real GPU too, so that a check there computes what was exported.
    _replace(torch.cuda.amp.common, AUTOCAST_SWITCH, lambda: True)
    _replace(torch.autocast, "__init__", _autocast_constructor(torch.autocast.__init__))


def _replace(owner: Any, name: str, value: Any) -> None:
    original = getattr(owner, name)

    def restore() -> None:
        # What the code in the block has put there itself stays.
        if getattr(owner, name) is value:
            setattr(owner, name, original)

    setattr(owner, name, value)
    _replaced.callback(restore)


@cache
def _switching(original: Any, replacement: Callable[..., Any]) -> Any:
    """Acts as `replacement` while GPUs are hidden, and else as `original`: an import may keep it for good."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not _hides_gpus():
            return original(*args, **kwargs)
        _Block.changes += 1
        return replacement(original, *args, **kwargs)

    if not isinstance(original, type):
        return wraps(original)(call)

    class Switching(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is stand_in else super().__instancecheck__(instance)

    stand_in = Switching(original.__name__, (original,), {"__module__": original.__module__})
    return stand_in

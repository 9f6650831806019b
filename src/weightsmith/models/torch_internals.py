"""The private names of torch that running and watching a model needs, for which it has no public way.

They are looked up when this module is imported, so a torch that lacks one fails every build with a model,
and can't switch a check off in silence. tests/models/test_torch_internals.py tries each.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from weightsmith.errors import WeightsmithError


def unsupported_torch(problem: str) -> WeightsmithError:
    """The error for a torch whose internals are not as we know them."""
    return WeightsmithError(
        f"Weightsmith can't work with torch {torch.__version__}: {problem}. Install a version of torch that "
        "the README lists as tested, or a newer Weightsmith."
    )


def private_name(location: str) -> Any:
    """The object at `module:attribute`. Raises WeightsmithError if this torch doesn't have it."""
    try:
        return pkgutil.resolve_name(location)
    except (ImportError, AttributeError):
        raise unsupported_torch(f"it has no {location.replace(':', '.')}") from None


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = private_name("torch.utils._python_dispatch:TorchDispatchMode")
_get_trace_graph = private_name("torch.jit:_get_trace_graph")
_tree_map_only = private_name("torch.utils._pytree:tree_map_only")
_make_wrapper_subclass = private_name("torch:Tensor._make_wrapper_subclass")
_DisableTorchFunction = private_name("torch:_C.DisableTorchFunction")
_DisableTorchFunctionSubclass = private_name("torch:_C.DisableTorchFunctionSubclass")
_has_kernel_for = private_name("torch:_C._dispatch_has_kernel_for_dispatch_key")
_get_emit_hooks = private_name("torch:_C._jit_get_emit_hooks")
_set_emit_hooks = private_name("torch:_C._jit_set_emit_hooks")
ParametrizedWeightNorm = private_name("torch.nn.utils.parametrizations:_WeightNorm")
ParametrizedSpectralNorm = private_name("torch.nn.utils.parametrizations:_SpectralNorm")
# Whether torch.jit is tracing. The public function also asks whether it is scripting, and is slower.
is_tracing = private_name("torch:_C._is_tracing")
# What `Module.to` reads its arguments with.
parse_to = private_name("torch:_C._nn._parse_to")
# The function of torch.cuda that torch calls before it first uses a GPU.
GPU_STARTER = "_lazy_init"
private_name(f"torch.cuda:{GPU_STARTER}")
# The function of torch.cuda.amp.common that turns autocast off for CUDA.
AUTOCAST_SWITCH = "amp_definitely_not_available"
private_name(f"torch.cuda.amp.common:{AUTOCAST_SWITCH}")
# The owner and name of the function that allows or forbids attention's backend in plain torch.
MATH_ATTENTION_SWITCH = (private_name("torch:_C"), "_set_sdp_use_math")
private_name("torch:_C._set_sdp_use_math")
private_name("torch:ops.aten.add.Tensor._op_dk")
private_name("torch:Tensor._version")
private_name("torch:Tensor._base")
private_name("torch:ops.aten.add.Tensor._schema")


class DispatchMode(TorchDispatchMode):
    """A mode that sees each of torch's kernels, through `__torch_dispatch__`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:
        # Only so that subclasses have types: torch's has none.
        super().__init_subclass__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first call imports torch's compiler, which takes seconds. This only saves time, so a
        # torch that doesn't ask, such as 2.9, is fine.
        return False


def trace_without_compiling(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """Trace a call as the ONNX exporter does. `torch.jit.trace` would also compile each module's class."""
    _get_trace_graph(module, inputs)


@contextmanager
def watching_scripts(on_graph: Callable[[Any], None]) -> Iterator[None]:
    """`on_graph` gets the graph of each function and method that TorchScript compiles in the block."""

    def on_module(module: Any) -> None:
        for name in module._method_names():
            on_graph(module._get_method(name).graph)

    before = _get_emit_hooks()
    _set_emit_hooks(on_module, lambda function: on_graph(function.graph))
    try:
        yield
    finally:
        _set_emit_hooks(*before)


def map_leaves(kind: type, function: Any, value: Any) -> Any:
    """`value` with `function` applied to each `kind` in it, in any container that torch knows."""
    return _tree_map_only(kind, function, value)


def wrapper_tensor(subclass: type, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a subclass of Tensor that has the layout of `like`, and no values."""
    return _make_wrapper_subclass(
        subclass, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def without_overrides() -> AbstractContextManager[None]:
    """In the block, torch doesn't call the `__torch_function__` of a subclass of Tensor."""
    context: AbstractContextManager[None] = _DisableTorchFunctionSubclass()
    return context


def without_modes() -> AbstractContextManager[None]:
    """In the block, neither a mode nor a subclass sees torch's functions. Its kernels are still seen."""
    context: AbstractContextManager[None] = _DisableTorchFunction()
    return context


def decomposed(kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a kernel that torch defines by other kernels, or else NotImplemented."""
    if not _has_kernel_for(kernel.name(), "CompositeImplicitAutograd"):
        return NotImplemented
    return kernel._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def uncompiled(callee: Any) -> Any:
    """The module inside what `torch.compile` returned. Anything else is returned as it is."""
    # Importing torch's compiler takes seconds, so its names are looked up only if the user's code has it.
    if "torch._dynamo" not in sys.modules:
        return callee
    if not isinstance(callee, private_name("torch._dynamo:OptimizedModule")):
        return callee
    try:
        return callee._orig_mod
    except AttributeError:
        raise unsupported_torch("a compiled module has no _orig_mod") from None


def weight_hooks(module: torch.nn.Module) -> dict[str, Any]:
    """The hooks of weight norm, spectral norm and pruning, by the weight that each sets before a call."""
    hooks: dict[str, Any] = {}
    for hook in pre_hooks(module):
        if isinstance(hook, WeightNorm | SpectralNorm):
            hooks[hook.name] = hook
        elif isinstance(hook, BasePruningMethod):
            hooks[hook._tensor_name] = hook
    return hooks


def script_methods(module: torch.jit.ScriptModule) -> list[str]:
    """The names of a TorchScript module's own methods."""
    return list(module._c._method_names())


def forward_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """Where the module keeps the hooks that run before and after its call."""
    return module._forward_pre_hooks, module._forward_hooks


def pre_hooks(module: torch.nn.Module) -> list[Any]:
    """The functions that run before the module's `forward`."""
    return list(module._forward_pre_hooks.values())


def change_count(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of, if it is a view."""
    return tensor._base


def schema_of(kernel: Any) -> Any:
    """The declaration of a kernel that a `DispatchMode` sees: its arguments' names and defaults."""
    return kernel._schema

"""The private names of torch.jit that Weightsmith uses, because torch has no public way.

A name that has gone raises an error. tests/formats/runtimes/test_internals.py names each one.
"""

from collections.abc import Iterator
from typing import Any

import torch

# The attribute from which a recurrent layer reads its weights: a list of its parameters.
RECURRENT_WEIGHTS = "_flat_weights"


def prepared_for_scripting(module: torch.nn.Module) -> torch.nn.Module:
    """The module after the `__prepare_scriptable__` hooks, which `torch.jit.script` also runs first."""
    prepared: torch.nn.Module = torch.jit._script.call_prepare_scriptable_func(module)  # type: ignore[no-untyped-call]
    return prepared


def compile_methods(module: torch.nn.Module, *methods: str) -> Any:
    """Script a module with only these methods. `torch.jit.script` would always compile `forward`."""
    compiler: Any = torch.jit._recursive

    def stubs_of(submodule: torch.nn.Module) -> Any:
        if submodule is not module or methods == ("forward",):
            return compiler.infer_methods_to_compile(submodule)
        return [compiler.make_stub_from_method(submodule, name) for name in methods]

    return compiler.create_script_module(module, stubs_of, share_types=False)


def native_module(module: torch.jit.ScriptModule) -> Any:
    """The C++ object behind a TorchScript module, which holds its attributes."""
    return module._c


def is_native_module(value: Any) -> bool:
    """Whether an attribute of a native module is a submodule."""
    return isinstance(value, torch._C.ScriptModule)


def tensor_attributes(module: Any) -> Iterator[tuple[Any, str, Any]]:
    """The weights of a native module and of all its submodules, each as its owner, name and value."""
    bindings: Any = torch._C
    for name, value in (*bindings.ParameterDict(module).items(), *bindings.BufferDict(module).items()):
        if value is not None:
            yield module, name, value
    if module.hasattr(RECURRENT_WEIGHTS):
        yield module, RECURRENT_WEIGHTS, module.getattr(RECURRENT_WEIGHTS)
    for _, child in bindings.ModuleDict(module).items():
        yield from tensor_attributes(child)


def archive_writer(file: Any) -> Any:
    """torch's own zip writer. It aligns each member, so that tensors can be mapped into memory."""
    return torch._C.PyTorchFileWriter(file)

"""The private names of torch.export that Weightsmith uses, because torch has no public way.

A name that has gone raises an error. tests/formats/runtimes/test_internals.py names each one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch.export import ExportedProgram

from weightsmith.models.torch_internals import private_name


def guards_of(program: ExportedProgram) -> list[str]:
    """The conditions on input sizes that the loaded program enforces, as Python source.

    It is the program's own list, so changing it changes the program.
    """
    return program._guards_code


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether the tensor is one of the exporter's stand-ins, which have a shape and no elements."""
    return torch._subclasses.fake_tensor.is_fake(tensor)


@contextmanager
def with_decomposition(operator: Any, decomposition: Callable[..., Any]) -> Iterator[None]:
    """Have the exporter call `decomposition` for a recurrent operator, for the length of the block."""
    if torch.__version__ < "2.13" and find_spec("torch.export._patches") is None:
        # Older releases, such as 2.9, lack it. They fix the sequence length, and such an export is refused.
        yield
        return
    register = private_name("torch.export._patches:_register_rnn_while_loop_decomposition")
    # torch caches each operator's kernel. A stale entry would keep an earlier export's decomposition in
    # force here, or this one in a later export.
    operator._dispatch_cache.clear()
    try:
        with register(operator, decomposition):
            yield
    finally:
        operator._dispatch_cache.clear()


def call_native_kernel(operator: Any, *arguments: Any) -> Any:
    """Run a composite operator's C++ kernel, whatever decomposition is registered for it."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments)

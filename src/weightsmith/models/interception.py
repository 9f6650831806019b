"""Watching and replacing the calls of one module's methods, as a pipeline makes them of its components."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import torch

from weightsmith.models.torch_internals import map_leaves

# Gets the method that it replaces, and then that one's arguments.
Interceptor = Callable[..., Any]


class RecordedCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@contextmanager
def intercepting(module: torch.nn.Module, method: str, interceptor: Interceptor) -> Iterator[None]:
    """For a block, the calls of one module's method go to `interceptor`."""
    own = vars(module)
    earlier = own.get(method)
    intercept(module, method, interceptor)
    try:
        yield
    finally:
        del own[method]
        if earlier is not None:
            own[method] = earlier


def intercept(module: torch.nn.Module, method: str, interceptor: Interceptor) -> None:
    """As `intercepting`, for good. The method keeps its signature, which a caller may look at."""
    original = getattr(module, method)
    vars(module)[method] = wraps(original)(partial(interceptor, original))


def recorder(calls: list[RecordedCall]) -> Interceptor:
    """An interceptor that adds each call to `calls`."""

    def record(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # The caller may go on to change its tensors in place.
        given_args, given_kwargs = map_leaves(torch.Tensor, torch.Tensor.clone, (args, kwargs))
        result = method(*args, **kwargs)
        calls.append(RecordedCall(given_args, given_kwargs, result))
        return result

    return record


def in_type_of(module: torch.nn.Module, arguments: Any) -> Any:
    """A call's arguments with their activations in the module's type. A time step keeps its own."""
    dtype = next(module.parameters()).dtype

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() and tensor.dim() > 1:
            return tensor.to(dtype)
        return tensor

    return map_leaves(torch.Tensor, cast, arguments)

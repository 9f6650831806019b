"""Between our lazy tensors and torch's."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import ArrayTensor, Tensor
from weightsmith.tensors.weights import Weights


def to_torch(tensor: Tensor) -> torch.Tensor:
    dtype = getattr(torch, tensor.dtype.name)
    return (
        torch.from_numpy(tensor.array()).view(dtype)
        if tensor.size
        else torch.empty(tensor.shape, dtype=dtype)
    )


def from_torch(tensor: torch.Tensor) -> Tensor:
    """A view of the tensor's memory: it changes if the tensor does."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise WeightsmithError(f"tensors of dtype {name} are not supported")
    dtype = DTYPES[name]
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    return ArrayTensor(dense.view(getattr(torch, dtype.storage.name)).numpy(), dtype)


def to_state_dict(weights: Weights) -> "OrderedDict[str, Any]":
    loaded = {tensor: to_torch(tensor) for tensor in weights.names_by_tensor()}
    state: OrderedDict[str, Any] = OrderedDict((name, loaded[tensor]) for name, tensor in weights.items())
    state.update(_convert_nested(weights.extras, Tensor, to_torch))
    if weights.metadata:
        state._metadata = OrderedDict(weights.metadata)  # type: ignore[attr-defined]
    return state


def tie_key(tensor: torch.Tensor) -> Hashable | None:
    """Tensors with the same key are one tensor. An empty or sparse one has no key."""
    can_tie = tensor.numel() and tensor.layout == torch.strided
    return (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if can_tie else None


def from_state_dict(state: Mapping[str, Any]) -> Weights:
    tensors: dict[str, Tensor] = {}
    by_view: dict[object, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            view = tie_key(value) or name
            if view not in by_view:
                by_view[view] = from_torch(value)
            tensors[name] = by_view[view]
    extras = {name: value for name, value in state.items() if name not in tensors}
    return Weights(
        tensors, getattr(state, "_metadata", None), _convert_nested(extras, torch.Tensor, from_torch)
    )


def _convert_nested(data: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(data, kind):
        return convert(data)
    if isinstance(data, Mapping):
        return {key: _convert_nested(value, kind, convert) for key, value in data.items()}
    if isinstance(data, list | tuple):
        items = [_convert_nested(item, kind, convert) for item in data]
        return items if isinstance(data, list) else tuple(items)
    return data

"""Converting between our lazy tensors and torch's, and between `Weights` and state dicts.

A state dict's `_metadata` has the modules' versions. It is part of torch's file format, and a plain dict has
none, so it is optional here.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.streaming.tensor import is_deferring, streamed
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import ArrayTensor, Tensor
from weightsmith.tensors.weights import Weights


def to_torch(tensor: Tensor) -> torch.Tensor:
    """Read a tensor into one of torch's. While a streamed model is made, it is left on disk."""
    if is_deferring():
        return streamed(tensor)
    dtype = getattr(torch, tensor.dtype.name)
    if not tensor.size:
        return torch.empty(tensor.shape, dtype=dtype)
    return torch.from_numpy(tensor.array()).view(dtype)


def from_torch(tensor: torch.Tensor) -> Tensor:
    """One of our tensors that shares this one's memory, so it changes if this one does."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise WeightsmithError(f"tensors of dtype {name} are not supported")
    dtype = DTYPES[name]
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    return ArrayTensor(dense.view(getattr(torch, dtype.storage.name)).numpy(), dtype)


def to_state_dict(weights: Weights) -> "OrderedDict[str, Any]":
    """Read the weights into a state dict, with their ties, extras and `_metadata`."""
    loaded = {tensor: to_torch(tensor) for tensor in weights.names_by_tensor()}
    state: OrderedDict[str, Any] = OrderedDict((name, loaded[tensor]) for name, tensor in weights.items())
    state.update(_convert_nested(weights.extras, Tensor, to_torch))
    if weights.metadata:
        state._metadata = OrderedDict(weights.metadata)  # type: ignore[attr-defined]
    return state


def tie_key(tensor: torch.Tensor) -> Hashable | None:
    """A key that tied tensors share: the same view of the same memory. An empty or sparse one has none."""
    if not tensor.numel() or tensor.layout != torch.strided:
        return None
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def from_state_dict(state: Mapping[str, Any]) -> Weights:
    """`Weights` that share the state dict's memory, with its ties, extras and `_metadata`."""
    tensors: dict[str, Tensor] = {}
    by_view: dict[object, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            view = tie_key(value) or name
            if view not in by_view:
                by_view[view] = from_torch(value)
            tensors[name] = by_view[view]
    extras = {name: value for name, value in state.items() if name not in tensors}
    metadata = getattr(state, "_metadata", None)
    return Weights(tensors, metadata, _convert_nested(extras, torch.Tensor, from_torch))


def _convert_nested(data: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """A copy of nested containers, with `convert` applied to each `kind` in them."""
    if isinstance(data, kind):
        return convert(data)
    if isinstance(data, Mapping):
        return {key: _convert_nested(value, kind, convert) for key, value in data.items()}
    if isinstance(data, list):
        return [_convert_nested(item, kind, convert) for item in data]
    if isinstance(data, tuple):
        return tuple(_convert_nested(item, kind, convert) for item in data)
    return data

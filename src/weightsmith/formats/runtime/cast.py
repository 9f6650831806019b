"""`dtype` for a runtime that runs torch's own operators: a copy of the graph that computes in that type."""

import copy
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from weightsmith.formats.base import Details
from weightsmith.models.graph import Graph
from weightsmith.models.targets import user_code
from weightsmith.models.torch_interop import from_state_dict, to_torch
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.transforms.cast import cast

# The functions that refuse floats of two types. The others promote by themselves.
_WANTS_ONE_TYPE = re.compile(
    r"(bi)?linear|conv(_transpose)?\dd|(__r?)?matmul(__)?|(b?add)?b?mm|mv|dot|einsum|tensordot|prelu|lerp|cdist"
    r"|(batch|layer|group|instance|rms)_norm|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?|grid_sample|embedding_bag"
    r"|scaled_dot_product_attention|multi_head_attention_forward|index_(put|add|copy)|(masked_)?scatter(_add)?"
)


def cast_graph(graph: Graph, options: ArtifactOptions, threads: int | None) -> tuple[Graph, Details]:
    """The inputs and outputs keep their types, so a caller needn't know how the file computes."""
    dtype: torch.dtype = getattr(torch, options.dtype or "")
    model = _sharing_copy(graph.module.model)
    state = {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    }
    # What `drop` leaves out is all NaN by now, and is nothing to report.
    real = {name: tensor for name, tensor in state.items() if not tensor.isnan().all()}
    weights, report = cast(from_state_dict(real), options, threads)
    made = {tensor: to_torch(tensor) for tensor in weights.names_by_tensor()}
    for name, tensor in state.items():
        tensor.data = made[weights[name]] if name in real else tensor.data.to(dtype)
    for module in model.modules():
        if isinstance(module, torch.nn.RNNBase):
            module.register_forward_pre_hook(_in_own_type)
    kept = [name for name, tensor in state.items() if tensor.dtype != dtype]
    original, output_types = graph.module, [getattr(torch, port.dtype) for port in graph.outputs]

    def call(model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        # An exporter puts stand-ins in the weights' places, so they are looked up for each call.
        current: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
        current |= dict(model.named_buffers(remove_duplicate=False))
        with _OneType(dtype, {id(current[name]) for name in kept if name in current}):
            outputs = original.call(model, [_as(dtype, tensor) for tensor in inputs])
        return tuple(map(_as, output_types, outputs))

    return dataclasses.replace(graph, module=type(original)(model, call)), {"cast": report.details()}


class _OneType(TorchFunctionMode):
    """A model makes float32 tensors of its own, and `keep_dtype` leaves some weights so. Where they meet
    the others, an operation with a kept weight runs in float32, and any other in the new type."""

    def __init__(self, dtype: torch.dtype, kept: Collection[int]) -> None:
        super().__init__()
        self._dtype, self._kept = dtype, kept

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if _WANTS_ONE_TYPE.fullmatch(getattr(func, "__name__", "")):
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
            if len({each.dtype for each in tensors if each.is_floating_point()}) > 1:
                dtype = torch.float32 if any(id(each) in self._kept for each in tensors) else self._dtype
                args, kwargs = tree_map_only(torch.Tensor, lambda each: _as(dtype, each), (args, kwargs))
        return func(*args, **(kwargs or {}))


def _in_own_type(module: torch.nn.Module, args: Any) -> Any:
    """A recurrent layer tests its input's type before it calls any function."""
    dtype = module.get_parameter("weight_ih_l0").dtype
    return tree_map_only(torch.Tensor, lambda each: _as(dtype, each), args)


def _as(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != dtype else tensor


def _sharing_copy(model: torch.nn.Module) -> torch.nn.Module:
    """Other artifacts use the model too. The copy has tensors of its own, over the same memory."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo: dict[int, Any] = {
        id(tensor): tensor.detach()
        for tensor in (*model.buffers(), *attributes)
        if isinstance(tensor, torch.Tensor)
    }
    memo |= {id(each): torch.nn.Parameter(each.data, each.requires_grad) for each in model.parameters()}
    with user_code("copying the model to cast it"):
        return copy.deepcopy(model, memo)

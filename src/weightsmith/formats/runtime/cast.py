"""`dtype` for a runtime that runs torch's own operators: a copy of the graph that computes in that type."""

import copy
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from weightsmith.formats.base import Details
from weightsmith.models.graph import Graph
from weightsmith.models.targets import user_code
from weightsmith.models.torch_internals import map_leaves
from weightsmith.models.torch_interop import from_state_dict, to_torch
from weightsmith.models.value_flow import tensors_in
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.transforms.cast import CastReport, cast

# The functions that refuse floats of two dtypes. The others promote their arguments by themselves.
_NEEDS_ONE_DTYPE = re.compile(
    r"(bi)?linear|conv(_transpose)?\dd|(__r?)?matmul(__)?|(b?add)?b?mm|mv|dot|einsum|tensordot|prelu|lerp|cdist"
    r"|(batch|layer|group|instance|rms)_norm|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?|grid_sample|embedding_bag"
    r"|scaled_dot_product_attention|multi_head_attention_forward|index_(put|add|copy)|(masked_)?scatter(_add)?"
)


def cast_graph(graph: Graph, options: ArtifactOptions, threads: int | None) -> tuple[Graph, Details]:
    """A copy of the graph that computes in `options.dtype`, and details for the manifest.

    The inputs and outputs keep their dtypes, so a caller needn't know how the file computes.
    """
    dtype: torch.dtype = getattr(torch, options.dtype or "")
    original = graph.module
    cast_model = _copy_sharing_memory(original.model)
    report, kept_names = _cast_weights(cast_model, dtype, options, threads)
    for module in cast_model.modules():
        if isinstance(module, torch.nn.RNNBase):
            module.register_forward_pre_hook(_cast_recurrent_inputs)
    output_dtypes = [getattr(torch, port.dtype) for port in graph.outputs]

    def call(model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        # An exporter puts stand-ins in the weights' places, so they are looked up for each call.
        current: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
        current |= dict(model.named_buffers(remove_duplicate=False))
        kept_ids = {id(current[name]) for name in kept_names if name in current}
        with _UnifyDtypes(dtype, kept_ids):
            outputs = original.call(model, [_cast_float(dtype, tensor) for tensor in inputs])
        return tuple(map(_cast_float, output_dtypes, outputs))

    return dataclasses.replace(graph, module=type(original)(cast_model, call)), {"cast": report.details()}


class _UnifyDtypes(TorchFunctionMode):
    """Casts the arguments of a function that can't mix floats of two dtypes.

    A model makes float32 tensors of its own, and `keep_dtype` leaves some weights in float32. An operation
    with such a kept weight runs in float32, and any other in the new dtype.
    """

    def __init__(self, dtype: torch.dtype, kept_ids: Collection[int]) -> None:
        super().__init__()
        self._dtype = dtype
        self._kept_ids = kept_ids

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if _NEEDS_ONE_DTYPE.fullmatch(getattr(func, "__name__", "")):
            args, kwargs = self._unified((args, kwargs))
        return func(*args, **(kwargs or {}))

    def _unified(self, arguments: Any) -> Any:
        tensors = tensors_in(arguments)
        if len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) <= 1:
            return arguments
        if any(id(tensor) in self._kept_ids for tensor in tensors):
            return _cast_floats_in(arguments, torch.float32)
        return _cast_floats_in(arguments, self._dtype)


def _cast_weights(
    model: torch.nn.Module, dtype: torch.dtype, options: ArtifactOptions, threads: int | None
) -> tuple[CastReport, list[str]]:
    """Cast the model's float tensors in place. Returns the report, and the names that keep their dtype."""
    floats = {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    }
    # Tensors that `drop` leaves out have been set to NaN, and don't belong in the report.
    present = {name: tensor for name, tensor in floats.items() if not tensor.isnan().all()}
    weights, report = cast(from_state_dict(present), options, threads)
    as_torch = {tensor: to_torch(tensor) for tensor in weights.names_by_tensor()}
    for name, tensor in floats.items():
        if name in present:
            tensor.data = _laid_out_like(tensor, as_torch[weights[name]])
        else:
            tensor.data = tensor.data.to(dtype)
    return report, [name for name, tensor in floats.items() if tensor.dtype != dtype]


def _laid_out_like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A convolution's result has the layout of its weight, and the model's `view` may rely on that."""
    if original.stride() == values.stride():
        return values
    return torch.empty_like(original, dtype=values.dtype).copy_(values)


def _cast_recurrent_inputs(module: torch.nn.Module, args: Any) -> Any:
    """A recurrent layer tests its input's dtype before it calls any function that `_UnifyDtypes` sees."""
    return _cast_floats_in(args, module.get_parameter("weight_ih_l0").dtype)


def _cast_floats_in(arguments: Any, dtype: torch.dtype) -> Any:
    return map_leaves(torch.Tensor, partial(_cast_float, dtype), arguments)


def _cast_float(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() and tensor.dtype != dtype:
        return tensor.to(dtype)
    return tensor


def _copy_sharing_memory(model: torch.nn.Module) -> torch.nn.Module:
    """A copy with tensors of its own over the same memory. Other artifacts still use the original."""
    copies: dict[int, Any] = {}
    attributes = [value for module in model.modules() for value in vars(module).values()]
    for value in (*model.buffers(), *attributes):
        if isinstance(value, torch.Tensor):
            copies[id(value)] = value.detach()
    for parameter in model.parameters():
        copies[id(parameter)] = torch.nn.Parameter(parameter.data, parameter.requires_grad)
    with user_code("copying the model to cast it"):
        return copy.deepcopy(model, memo=copies)

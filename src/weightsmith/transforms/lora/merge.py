"""Adding a LoRA adapter to the weights, in peft's order and precision, so that the bits are peft's too."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from weightsmith.findings import Finding
from weightsmith.schema.source import Source
from weightsmith.storage.urls import public_url
from weightsmith.tensors.digests import tensor_digest
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import CHUNK, Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.arithmetic import (
    BlockFunction,
    blockwise,
    for_block,
    read_values,
    with_dtype,
    with_norms,
    working_dtype,
)
from weightsmith.transforms.cast_kernels import round_to, to_working
from weightsmith.transforms.lora.adapter import AdaptedLayer, LoraAdapter
from weightsmith.transforms.lora.targets import Targets, is_head
from weightsmith.transforms.source_model import SourceModel


@dataclass(frozen=True)
class Merge:
    """A base with its adapters merged in."""

    weights: Weights
    rounded: Weights | None
    findings: list[Finding]


def merge_adapters(base: Weights, source: Source, locate: Callable[[str], Path], model: SourceModel) -> Merge:
    """Merge each of the source's adapters into the result of those before it."""
    weights = base
    for item in source.adapters():
        weights = merge_adapter(weights, LoraAdapter(locate(item.path), public_url(item.path), item.scale))
    return Merge(weights, None, untied_head_findings(base, weights))


def merge_adapter(base: Weights, adapter: LoraAdapter) -> Weights:
    """The base with the adapter merged in. Names and shapes are checked at once, and values are lazy."""
    # Tensors already stream on several threads, and BLAS's own would only spin between the small products.
    threadpool_limits(1, user_api="blas")
    weights = _with_saved_tensors(base, adapter)
    targets = Targets(weights, adapter)
    names_by_tensor = weights.names_by_tensor()
    tensors = dict(weights)
    for module, layer in adapter.layers.items():
        name = targets.weight_of(module)
        weight = _require_unquantized(weights, name, adapter)
        if tied_names := [other for other in names_by_tensor[weight] if other != name]:
            raise targets.tie_refusal(name, repr(tied_names[0]))
        if name in targets.tied_embeddings:
            raise targets.tie_refusal(name, "its output layer")
        transposed = targets.is_transposed(name, layer)
        for part in (layer.magnitude, layer.bias):
            if part is not None and part.size != layer.up.shape[0]:
                raise adapter.refusal(f"its magnitude or bias for {module!r} is {part!r}, which doesn't fit")
        tensors[name] = _merged_weight(weights, name, layer, transposed)
        if layer.bias is not None:
            bias_name = name.removesuffix("weight") + "bias"
            if bias_name not in weights or weights[bias_name].shape != layer.bias.shape:
                raise targets.missing_error(bias_name)
            bias = _require_unquantized(weights, bias_name, adapter)
            tensors[bias_name] = _merged_bias(bias, layer.bias, layer.scaling)
    return weights.with_tensors(tensors)


def untied_head_findings(base: Weights, merged: Weights) -> list[Finding]:
    """A finding for each output layer that adapters brought, where the base ties it to the embeddings."""
    return [
        Finding(
            "untied-head",
            f"The adapter brings a {name!r} of its own, which the base doesn't store. "
            "If the model's configuration has tie_word_embeddings, set that to false.",
        )
        for name in merged
        if name not in base and is_head(name)
    ]


def _with_saved_tensors(base: Weights, adapter: LoraAdapter) -> Weights:
    """The base with the whole tensors that the adapter replaces or adds, such as a classifier."""
    targets = Targets(base, adapter)
    names_by_tensor = base.names_by_tensor()
    dtype_counts = Counter(tensor.dtype for tensor in base.values() if _is_unquantized_float(tensor))
    saved = {targets.base_name(key): tensor for key, tensor in adapter.saved.items()}
    tensors = dict(base)
    for key, tensor in adapter.saved.items():
        name = targets.base_name(key)
        is_module = adapter.is_saved_module(key)
        if name in base:
            old = base[name]
            if not _can_replace(old, tensor):
                raise adapter.refusal(f"its {name!r} is {tensor!r}, and the base's is {old!r}")
            if is_module and name in targets.tied_embeddings and not any(map(is_head, saved)):
                raise targets.tie_refusal(name, "its output layer")
            if _is_unquantized_float(old):
                tensor = with_dtype(tensor, old.dtype)
            if is_module:
                # A saved module is a copy, and so no longer tied.
                tensors[name] = tensor
            else:
                # Other tensors are loaded in place, which changes them under all their names.
                tensors |= dict.fromkeys(names_by_tensor[old], tensor)
        elif is_module:
            if dtype_counts and tensor.dtype.is_floating:
                usual_dtype, _ = dtype_counts.most_common(1)[0]
                tensor = with_dtype(tensor, usual_dtype)
            tensors[name] = tensor
        elif not any(_is_same(tensor, saved[other]) for other in saved if other in base):
            # Otherwise it is the second name of a tied tensor, which the base's file leaves out too.
            raise targets.missing_error(name)
    return base.with_tensors(tensors)


def _can_replace(old: Tensor, new: Tensor) -> bool:
    """Whether they differ at most in precision and in the first axis: the number of tokens or classes."""
    same_axes = len(old.shape) == len(new.shape) and old.shape[1:] == new.shape[1:]
    return same_axes and old.dtype.kind == new.dtype.kind


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and tensor_digest(first) == tensor_digest(second)


def _is_unquantized_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating and tensor.dtype.itemsize > 1


def _require_unquantized(weights: Weights, name: str, adapter: LoraAdapter) -> Tensor:
    if not _is_unquantized_float(weights[name]):
        raise adapter.refusal(
            f"the base's {name!r} is quantized to {weights[name].dtype}. Use the base from before "
            "quantizing, or set source.fold: [scales]."
        )
    return weights[name]


def _merged_weight(weights: Weights, name: str, layer: AdaptedLayer, transposed: bool) -> Tensor:
    weight = weights[name]
    if layer.magnitude is not None:
        # DoRA scales each output of the unrounded sum to its own norm.
        total = _WeightPlusProduct(weight, layer, transposed, working_dtype(weight.dtype), rounds_first=False)
        output_axis = 1 if transposed else 0
        return with_norms(total, layer.magnitude, output_axis, weight.dtype)
    # For embeddings and MultiheadAttention, peft rounds the product before it adds it.
    module = name.removesuffix("out_proj.weight").removesuffix("in_proj_weight")
    rounds_first = layer.is_embedding or f"{module}in_proj_weight" in weights
    return _WeightPlusProduct(weight, layer, transposed, weight.dtype, rounds_first)


def _merged_bias(bias: Tensor, lora_bias: Tensor, scaling: float) -> Tensor:
    def prepare() -> BlockFunction:
        shift = read_values(lora_bias)
        return lambda box, block: block + for_block(shift, box) * scaling

    return blockwise(bias, bias.dtype, prepare)


class _WeightPlusProduct(Tensor):
    """The weight plus the layer's `scaling × up @ down`, of which only one chunk's rows exist at a time."""

    __slots__ = ("_layer", "_rounds_first", "_transposed", "_weight")

    def __init__(
        self, weight: Tensor, layer: AdaptedLayer, transposed: bool, dtype: DType, rounds_first: bool
    ) -> None:
        super().__init__(dtype, weight.shape)
        self._weight = weight
        self._layer = layer
        self._transposed = transposed
        self._rounds_first = rounds_first

    def chunks(self) -> Iterator[Array]:
        left = self._as_matrix(self._layer.up)
        right = self._as_matrix(self._layer.down)
        if self._transposed:
            left, right = np.ascontiguousarray(right.T), np.ascontiguousarray(left.T)
        width = right.shape[1]
        for number, chunk in enumerate(self._weight.chunks()):
            # The chunk starts `skipped` elements into `row`, and reaches into `count` rows.
            row, skipped = divmod(number * CHUNK, width)
            count = math.ceil((skipped + chunk.size) / width)
            # BLAS multiplies a single row with another routine, which rounds differently. So take two.
            if count == 1 and row:
                row -= 1
                skipped += width
                count = 2
            with np.errstate(all="ignore"):
                total = (left[row : row + count] @ right).reshape(-1)[skipped : skipped + chunk.size]
                total *= self._layer.scaling
                if self._rounds_first:
                    total = to_working(round_to(total, self.dtype), self.dtype).copy()
                total += to_working(chunk, self._weight.dtype)
            yield round_to(total, self.dtype)

    def _as_matrix(self, factor: Tensor) -> Array:
        matrix = read_values(factor).reshape(factor.shape[0], -1)
        return matrix.astype(working_dtype(self.dtype).storage, copy=False)

"""The arithmetic, in peft's order and precision, so that the bits are peft's too."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

from weightsmith.tensors.digests import tensor_digest
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import CHUNK, Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.arithmetic import blockwise, converted, spread, whole, with_norms, working_dtype
from weightsmith.transforms.cast_kernels import numbers, rounded
from weightsmith.transforms.lora.adapter import Layer, LoraAdapter
from weightsmith.transforms.lora.targets import Targets, is_head


def merge_adapter(base: Weights, adapter: LoraAdapter) -> Weights:
    # Tensors already stream on several threads, and BLAS's own would only spin between the small products.
    threadpool_limits(1, user_api="blas")
    in_base = Targets(base, adapter)
    weights = _with_saved_tensors(base, adapter, in_base)
    targets, tensors, ties = Targets(weights, adapter), dict(weights), weights.names_by_tensor()
    for module, layer in adapter.layers.items():
        name = targets.weight_of(module)
        weight = _plain(weights, name, adapter)
        if others := [other for other in ties[weight] if other != name]:
            raise targets.tie_refusal(name, repr(others[0]))
        if name in targets.tied_embeddings:
            raise targets.tie_refusal(name, "its output layer")
        transposed = targets.is_transposed(name, layer)
        for part in (layer.magnitude, layer.bias):
            if part is not None and part.size != layer.up.shape[0]:
                raise adapter.refusal(f"its magnitude or bias for {module!r} is {part!r}, which doesn't fit")
        if layer.magnitude is None:
            # peft rounds the product first for these two kinds of layer.
            attention = name.removesuffix("out_proj.weight").removesuffix("in_proj_weight") + "in_proj_weight"
            rounds_first = layer.is_embedding or attention in weights
            tensors[name] = _Sum(weight, layer, transposed, weight.dtype, rounds_first)
        else:
            total = _Sum(weight, layer, transposed, working_dtype(weight.dtype), rounds_first=False)
            tensors[name] = with_norms(total, layer.magnitude, int(transposed), weight.dtype)
        if layer.bias is not None:
            bias = name.removesuffix("weight") + "bias"
            if bias not in weights or weights[bias].shape != layer.bias.shape:
                raise targets.missing(bias)
            tensors[bias] = _shifted(_plain(weights, bias, adapter), layer.bias, layer.scaling)
    return weights.with_tensors(tensors)


def untied_head_notes(base: Weights, merged: Weights) -> list[str]:
    return [
        f"The adapter brings a {name!r} of its own, which the base doesn't store. "
        "If the model's configuration has tie_word_embeddings, set that to false."
        for name in merged
        if name not in base and is_head(name)
    ]


def _with_saved_tensors(base: Weights, adapter: LoraAdapter, targets: Targets) -> Weights:
    tensors, ties = dict(base), base.names_by_tensor()
    floating = Counter(tensor.dtype for tensor in base.values() if _is_plain(tensor))
    saved = {targets.name(key): tensor for key, tensor in adapter.saved.items()}
    for key, tensor in adapter.saved.items():
        name, is_module = targets.name(key), adapter.is_saved_module(key)
        if name in base:
            old = base[name]
            # Only the number of tokens or classes can have changed.
            if (old.shape[1:], len(old.shape), old.dtype.kind) != (
                tensor.shape[1:],
                len(tensor.shape),
                tensor.dtype.kind,
            ):
                raise adapter.refusal(f"its {name!r} is {tensor!r}, and the base's is {old!r}")
            if is_module and name in targets.tied_embeddings and not any(map(is_head, saved)):
                raise targets.tie_refusal(name, "its output layer")
            # A saved module is a copy, and so no longer tied. Other tensors are loaded in place.
            new = converted(tensor, old.dtype) if _is_plain(old) else tensor
            tensors |= dict.fromkeys([name] if is_module else ties[old], new)
        elif is_module:
            fits = floating and tensor.dtype.is_floating
            tensors[name] = converted(tensor, floating.most_common(1)[0][0]) if fits else tensor
        elif not any(_is_same(tensor, saved[other]) for other in saved if other in base):
            # Otherwise it is the second name of a tied tensor, which the base's file leaves out too.
            raise targets.missing(name)
    return base.with_tensors(tensors)


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and tensor_digest(first) == tensor_digest(second)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating and tensor.dtype.itemsize > 1


def _plain(weights: Weights, name: str, adapter: LoraAdapter) -> Tensor:
    if not _is_plain(weights[name]):
        raise adapter.refusal(
            f"the base's {name!r} is quantized to {weights[name].dtype}. Use the base from before "
            "quantizing, or set source.fold: [scales]."
        )
    return weights[name]


def _shifted(bias: Tensor, shift: Tensor, scaling: float) -> Tensor:
    return blockwise(bias, bias.dtype, lambda: lambda box, block: block + spread(whole(shift), box) * scaling)


class _Sum(Tensor):
    """The weight plus the layer's product, of which only the rows for one chunk exist at a time."""

    __slots__ = ("_layer", "_rounds_first", "_transposed", "_weight")

    def __init__(
        self, weight: Tensor, layer: Layer, transposed: bool, dtype: DType, rounds_first: bool
    ) -> None:
        super().__init__(dtype, weight.shape)
        self._weight, self._layer, self._transposed, self._rounds_first = (
            weight,
            layer,
            transposed,
            rounds_first,
        )

    def chunks(self) -> Iterator[Array]:
        work = working_dtype(self.dtype).storage
        factors = (self._layer.up, self._layer.down)
        left, right = (whole(each).reshape(each.shape[0], -1).astype(work, copy=False) for each in factors)
        if self._transposed:
            left, right = np.ascontiguousarray(right.T), np.ascontiguousarray(left.T)
        width = right.shape[1]
        for number, chunk in enumerate(self._weight.chunks()):
            row, skipped = divmod(number * CHUNK, width)
            count = -(-(skipped + chunk.size) // width)
            # BLAS multiplies a single row with another routine, which rounds differently.
            if count == 1 and row:
                row, skipped, count = row - 1, skipped + width, 2
            with np.errstate(all="ignore"):
                total = (left[row : row + count] @ right).reshape(-1)[skipped : skipped + chunk.size]
                total *= self._layer.scaling
                if self._rounds_first:
                    total = numbers(rounded(total, self.dtype), self.dtype).copy()
                total += numbers(chunk, self._weight.dtype)
            yield rounded(total, self.dtype)

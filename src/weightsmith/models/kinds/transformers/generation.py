"""One step of generation as a call with plain tensors, where the library's own takes a cache object."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from weightsmith.errors import CheckError

DECODE, ENCODE, DECODE_WITH_ENCODER = "<decoder>", "<encoder>", "<seq2seq decoder>"
caches: Any = cache_utils
# For each layer, its `key` and `value`; in seq2seq, those of its `decoder` and of its `encoder`.
Past = list[dict[str, Any]]


def callee(module: torch.nn.Module, call: str) -> Callable[..., Any] | None:
    functions: dict[str, Any] = {DECODE: decode, ENCODE: encode, DECODE_WITH_ENCODER: decode_with_encoder}
    return partial(functions[call], module) if call in functions else None


def decode(
    model: Any,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    past_key_values: Any = None,
) -> dict[str, Any]:
    """Without `past_key_values` nothing is kept. An empty list starts a cache."""
    given = {"attention_mask": attention_mask, "position_ids": position_ids}
    arguments = {name: tensor for name, tensor in given.items() if tensor is not None}
    if past_key_values is None:
        return {"logits": model(input_ids=input_ids, use_cache=False, **arguments).logits}
    cache = _filled(past_key_values)
    logits = model(input_ids=input_ids, **arguments, **_cache_arguments(model, cache)).logits
    return {"logits": logits, "present": _layers(cache)}


def encode(model: Any, **inputs: torch.Tensor) -> dict[str, Any]:
    return {"last_hidden_state": model.get_encoder()(**inputs)[0]}


def decode_with_encoder(
    model: Any,
    input_ids: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    encoder_attention_mask: torch.Tensor | None = None,
    past_key_values: Any = None,
    use_cache_branch: torch.Tensor | None = None,
) -> dict[str, Any]:
    """With `use_cache_branch` false, the past is a placeholder of any length.

    The usual way to serve both cases is an If with a copy of the decoder in each branch. Here the flag
    only sets where tensors are cut, so there is one copy, which quantizers can reach too.
    """
    own_past = [layer["decoder"] for layer in past_key_values or ()]
    cross_past = [layer["encoder"] for layer in past_key_values or ()]
    if use_cache_branch is None:
        cache = caches.EncoderDecoderCache(_filled(own_past), _filled(cross_past))
    elif torch.compiler.is_exporting():
        raise CheckError("torch.export can't follow a merged decoder: set `merged: false` under kind")
    else:
        flag, length = use_cache_branch.long()[0], encoder_hidden_states.shape[1]
        own_past = [_cut(layer, flag * layer["key"].shape[2]) for layer in own_past]
        cache = caches.EncoderDecoderCache(_filled(own_past), caches.DynamicCache())
        cache.cross_attention_cache.layers = [
            _CrossLayer(_cut(layer, flag * length), (1 - flag) * length) for layer in cross_past
        ]
        # With a cache, one position is projected in vain: layers can't take an empty tensor.
        encoder_hidden_states = encoder_hidden_states[:, : (1 - flag) * length + flag]
    arguments = {} if encoder_attention_mask is None else {"attention_mask": encoder_attention_mask}
    logits = model(
        encoder_outputs=BaseModelOutput(last_hidden_state=encoder_hidden_states),
        decoder_input_ids=input_ids,
        **arguments,
        **_cache_arguments(model, cache),
    ).logits
    layers = zip(_layers(cache.self_attention_cache), _layers(cache.cross_attention_cache), strict=True)
    return {"logits": logits, "present": [{"decoder": own, "encoder": cross} for own, cross in layers]}


def has_plain_cache(model: Any) -> bool:
    """Whether all that it keeps between steps is keys and values. A recurrent layer keeps other state."""
    plain = (caches.DynamicLayer, caches.DynamicSlidingWindowLayer)
    layers = caches.DynamicCache(config=model.config).layers
    return not getattr(model, "_is_stateful", False) and all(type(layer) in plain for layer in layers)


class _CrossLayer(cache_utils.DynamicLayer):
    """The cached keys and values of the encoder's states, or the new ones: one of the two is empty."""

    def __init__(self, past: dict[str, Any], new_length: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._past, self._new_length = past, new_length

    def update(self, key_states: Any, value_states: Any, *arguments: Any, **options: Any) -> Any:
        new = _cut({"key": key_states, "value": value_states}, self._new_length)
        self.keys, self.values = (torch.cat([self._past[name], new[name]], dim=2) for name in new)
        return self.keys, self.values


def _cut(layer: dict[str, Any], length: torch.Tensor) -> dict[str, Any]:
    return {name: tensor[:, :, :length] for name, tensor in layer.items()}


def _filled(past: Past) -> Any:
    # Without the configuration each layer keeps all positions, and a sliding window is left to the mask.
    cache = caches.DynamicCache()
    for layer in past:
        cache.layers.append(kept := caches.DynamicLayer())
        kept.lazy_initialization(layer["key"], layer["value"])
        kept.keys, kept.values = layer["key"], layer["value"]
    return cache


def _layers(cache: Any) -> Past:
    return [{"key": layer.keys, "value": layer.values} for layer in cache.layers]


def _cache_arguments(model: Any, cache: Any) -> dict[str, Any]:
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}

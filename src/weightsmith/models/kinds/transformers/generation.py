"""One step of generation as a call with plain tensors, where the library's own takes a cache object."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from weightsmith.errors import CheckError

# What a graph's `call` is for each of the functions below.
DECODE = "<decoder>"
ENCODE = "<encoder>"
DECODE_WITH_ENCODER = "<seq2seq decoder>"
# The same module without its types, which are incomplete.
caches: Any = cache_utils
# For each layer, its `key` and `value`; in seq2seq, those of its `decoder` and of its `encoder`.
Past = list[dict[str, Any]]


def callee(module: torch.nn.Module, call: str) -> Callable[..., Any] | None:
    """The function that `call` stands for, bound to the model, or None if it is none of these."""
    functions: dict[str, Any] = {DECODE: decode, ENCODE: encode, DECODE_WITH_ENCODER: decode_with_encoder}
    if call not in functions:
        return None
    return partial(functions[call], module)


def decode(
    model: Any,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    past_key_values: Any = None,
) -> dict[str, Any]:
    """One step of a decoder: its `logits`, and its cache as `present`.

    Without `past_key_values` there is no cache. An empty list starts one.
    """
    given = {"attention_mask": attention_mask, "position_ids": position_ids}
    arguments = {name: tensor for name, tensor in given.items() if tensor is not None}
    if past_key_values is None:
        return {"logits": model(input_ids=input_ids, use_cache=False, **arguments).logits}
    cache = _to_cache(past_key_values)
    logits = model(input_ids=input_ids, **arguments, **cache_arguments(model, cache)).logits
    return {"logits": logits, "present": _from_cache(cache)}


def encode(model: Any, **inputs: torch.Tensor) -> dict[str, Any]:
    """Run the encoder of a seq2seq model."""
    return {"last_hidden_state": model.get_encoder()(**inputs)[0]}


def decode_with_encoder(
    model: Any,
    input_ids: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    encoder_attention_mask: torch.Tensor | None = None,
    past_key_values: Any = None,
    use_cache_branch: torch.Tensor | None = None,
) -> dict[str, Any]:
    """One step of a seq2seq model's decoder: its `logits`, and its cache as `present`.

    A merged decoder also takes `use_cache_branch`. When that is false, the past is a placeholder of any
    length. The usual way to serve both cases is an If with a copy of the decoder in each branch. Here the
    flag only sets where tensors are cut, so there is one copy, which quantizers can reach too.
    """
    self_past = [layer["decoder"] for layer in past_key_values or ()]
    cross_past = [layer["encoder"] for layer in past_key_values or ()]
    if use_cache_branch is None:
        cache = caches.EncoderDecoderCache(_to_cache(self_past), _to_cache(cross_past))
    elif torch.compiler.is_exporting():
        raise CheckError("torch.export can't follow a merged decoder: set `merged: false` under kind")
    else:
        flag = use_cache_branch.long()[0]
        length = encoder_hidden_states.shape[1]
        self_past = [_truncate(layer, flag * layer["key"].shape[2]) for layer in self_past]
        cache = caches.EncoderDecoderCache(_to_cache(self_past), caches.DynamicCache())
        cache.cross_attention_cache.layers = [
            _CrossLayer(_truncate(layer, flag * length), (1 - flag) * length) for layer in cross_past
        ]
        # With a cache, one position is projected in vain: layers can't take an empty tensor.
        encoder_hidden_states = encoder_hidden_states[:, : (1 - flag) * length + flag]
    arguments = {}
    if encoder_attention_mask is not None:
        arguments["attention_mask"] = encoder_attention_mask
    logits = model(
        encoder_outputs=_encoder_outputs(encoder_hidden_states, encoder_attention_mask),
        decoder_input_ids=input_ids,
        **arguments,
        **cache_arguments(model, cache),
    ).logits
    layers = zip(
        _from_cache(cache.self_attention_cache), _from_cache(cache.cross_attention_cache), strict=True
    )
    return {"logits": logits, "present": [{"decoder": own, "encoder": cross} for own, cross in layers]}


def declares_other_state(model: Any) -> bool:
    """Whether a text model's configuration has layers whose cache is not one of keys and values."""
    config = model.config.get_text_config(decoder=True)
    if model.main_input_name != "input_ids" or not hasattr(config, "num_hidden_layers"):
        return False
    plain_layers = (caches.DynamicLayer, caches.DynamicSlidingWindowLayer)
    return any(type(layer) not in plain_layers for layer in caches.DynamicCache(config=model.config).layers)


def plain_cache(model: Any, inputs: Mapping[str, torch.Tensor]) -> Past | None:
    """A decoder's keys and values after a first step, or None if it keeps other state between its steps."""
    if declares_other_state(model):
        return None
    try:
        present: Past = decode(model, **inputs, past_key_values=[])["present"]
    except (AttributeError, IndexError, TypeError, ValueError):
        # It wants a cache of its own class.
        return None
    # Not every recurrent layer is declared in the configuration, but none of them fills the cache.
    if not present or any(layer["key"] is None for layer in present):
        return None
    return present


class _CrossLayer(cache_utils.DynamicLayer):
    """The cached keys and values of the encoder's states, or the new ones: one of the two is empty."""

    def __init__(self, past: dict[str, Any], new_length: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._past = past
        self._new_length = new_length

    def update(self, key_states: Any, value_states: Any, *arguments: Any, **options: Any) -> Any:
        new = _truncate({"key": key_states, "value": value_states}, self._new_length)
        self.keys = torch.cat([self._past["key"], new["key"]], dim=2)
        self.values = torch.cat([self._past["value"], new["value"]], dim=2)
        return self.keys, self.values


def _encoder_outputs(states: Any, mask: torch.Tensor | None) -> Any:
    outputs: Any = BaseModelOutput(last_hidden_state=states)
    # Some decoders take the mask from here, and a mixture of experts reads the logits for its training loss.
    outputs.attention_mask = mask
    outputs.router_logits = None
    return outputs


def _truncate(layer: dict[str, Any], length: torch.Tensor) -> dict[str, Any]:
    return {name: tensor[:, :, :length] for name, tensor in layer.items()}


def _to_cache(past: Past) -> Any:
    # Without the configuration each layer keeps all positions, and a sliding window is left to the mask.
    cache = caches.DynamicCache()
    for tensors in past:
        layer = caches.DynamicLayer()
        layer.lazy_initialization(tensors["key"], tensors["value"])
        layer.keys = tensors["key"]
        layer.values = tensors["value"]
        cache.layers.append(layer)
    return cache


def _from_cache(cache: Any) -> Past:
    return [{"key": layer.keys, "value": layer.values} for layer in cache.layers]


def cache_arguments(model: Any, cache: Any) -> dict[str, Any]:
    """The arguments that give a model this cache, under the name that its version takes."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}

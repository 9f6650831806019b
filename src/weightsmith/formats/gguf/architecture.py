"""From a model's config.json to the hyperparameters that llama.cpp reads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from gguf import Keys

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.gguf.rope import (
    Rope,
    read_gemma3_ropes,
    read_rope,
    rotated_size,
    scaling_metadata,
    scaling_tensors,
)

_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_PHI3 = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
_QWEN3_MOE = _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
# For each model_type: llama.cpp's architecture, and what transformers assumes where config.json is silent.
_FAMILIES: dict[str, tuple[str, Mapping[str, Any]]] = {
    "gemma2": ("gemma2", _GEMMA2),
    "gemma3": ("gemma3", _GEMMA3),
    "gemma3_text": ("gemma3", _GEMMA3),
    "llama": ("llama", {"max_position_embeddings": 2048}),
    "mistral": ("llama", _MISTRAL | {"sliding_window": 4096}),
    "mixtral": ("llama", _MIXTRAL),
    "phi3": ("phi3", _PHI3),
    "qwen2": ("qwen2", _QWEN),
    "qwen3": ("qwen3", _QWEN | {"head_dim": 128}),
    "qwen3_moe": ("qwen3moe", _QWEN3_MOE),
}
_GEMMAS = ("gemma2", "gemma3")
# llama.cpp takes a Gemma with this many layers for the 27B model, which scales its attention in another way.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_SLIDING = "sliding_attention"


class _Config(msgspec.Struct):
    """The keys of config.json that are read."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    attention_bias: bool = False
    # Gemma's.
    hidden_activation: str | None = "gelu_pytorch_tanh"
    query_pre_attn_scalar: float = 256
    sliding_window_pattern: int = 6
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = None
    # Those of a mixture of experts. transformers has two names for their number.
    num_experts: int = 0
    num_local_experts: int | None = None
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // max(self.num_attention_heads, 1)

    @property
    def experts(self) -> int:
        if self.model_type not in ("mixtral", "qwen3_moe"):
            return 0
        return self.num_local_experts or self.num_experts


@dataclass(frozen=True)
class Architecture:
    """A model as llama.cpp describes it."""

    # llama.cpp's name for it, such as `llama`.
    name: str
    # transformers' name for it, such as `mixtral`.
    model_type: str
    layers: int
    head_size: int
    vocabulary: int
    # The length up to which llama.cpp computes what the source does.
    context: int
    # How many experts each layer has. 0 for a dense model.
    experts: int
    # Whether the output head shares the embeddings.
    is_tied: bool
    # The hyperparameters, under GGUF's keys.
    metadata: dict[str, Any]
    # The rope scaling's tensors, by name.
    rope_tensors: dict[str, list[float]]

    @property
    def is_gemma(self) -> bool:
        return self.name in _GEMMAS

    @property
    def has_vision(self) -> bool:
        """Whether the source also has a vision model, which the file leaves out."""
        return self.model_type == "gemma3"

    @property
    def has_longrope(self) -> bool:
        """Whether llama.cpp's results depend on the context size that it is started with."""
        return "rope_factors_long.weight" in self.rope_tensors


def text_config(config_json: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's settings. A Gemma 3 with vision keeps most of them in text_config."""
    nested = config_json.get("text_config")
    if config_json.get("model_type") != "gemma3" or not isinstance(nested, dict):
        return dict(config_json)
    outer = ("model_type", "tie_word_embeddings", "quantization_config", "eos_token_id")
    # The outer model has the head, and doesn't cap its logits.
    head = {"tie_word_embeddings": True, "final_logit_softcapping": None}
    return nested | head | {key: config_json[key] for key in outer if config_json.get(key) is not None}


def architecture_of(config_json: Mapping[str, Any]) -> Architecture:
    """Read a config.json. Raises WeightsmithError for a model that llama.cpp would compute differently."""
    family = str(config_json.get("model_type"))
    if family not in _FAMILIES:
        raise WeightsmithError(
            f"format gguf doesn't know the architecture '{family}'. It writes {', '.join(_FAMILIES)}. "
            "For another, run llama.cpp's converter through `format: command`."
        )
    if config_json.get("quantization_config"):
        raise WeightsmithError(
            "the model's weights are quantized. Add `source.fold: [scales]` to get their plain values."
        )
    name, defaults = _FAMILIES[family]
    settings = {**defaults, **text_config(config_json)}
    try:
        config = msgspec.convert(settings, _Config, strict=False)
        if name == "gemma3":
            rope, sliding_rope = read_gemma3_ropes(settings)
        else:
            rope = sliding_rope = read_rope(settings)
    except msgspec.ValidationError as error:
        raise WeightsmithError(f"the model's config.json: {error}") from None
    _refuse_other_layers(config, name)

    context = _context(config, rope)
    rotated = rotated_size(rope, name, config.head_size)
    keys: dict[str, Any] = {
        Keys.General.ARCHITECTURE: name,
        Keys.LLM.VOCAB_SIZE: config.vocab_size,
        Keys.LLM.CONTEXT_LENGTH: context,
        Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        Keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        Keys.Attention.HEAD_COUNT: config.num_attention_heads,
        Keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads or config.num_attention_heads,
        Keys.Attention.KEY_LENGTH: config.head_size,
        Keys.Attention.VALUE_LENGTH: config.head_size,
        Keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        Keys.Rope.DIMENSION_COUNT: rotated,
        Keys.Rope.FREQ_BASE: rope.rope_theta,
    } | scaling_metadata(rope, name, config.max_position_embeddings)
    if config.experts:
        keys |= _expert_keys(config)
    if name in _GEMMAS:
        gain = keys.get(Keys.Rope.SCALING_ATTN_FACTOR, 1.0)
        keys |= _gemma_window_keys(config, name, sliding_rope, gain)
        keys |= _gemma_scale_keys(config, name, gain)
    return Architecture(
        name=name,
        model_type=family,
        layers=config.num_hidden_layers,
        head_size=config.head_size,
        vocabulary=config.vocab_size,
        context=context,
        experts=config.experts,
        is_tied=config.tie_word_embeddings,
        metadata={key.format(arch=name): value for key, value in keys.items()},
        rope_tensors=scaling_tensors(rope, rotated),
    )


def _refuse_other_layers(config: _Config, name: str) -> None:
    """Raise for a setting that llama.cpp's code for the architecture has no way to follow."""
    family = config.model_type
    if name in _GEMMAS:
        if config.hidden_activation != "gelu_pytorch_tanh":
            raise WeightsmithError(
                f"hidden_activation is '{config.hidden_activation}', and llama.cpp runs {family} with "
                "gelu_pytorch_tanh"
            )
        if config.use_bidirectional_attention:
            raise WeightsmithError(f"use_bidirectional_attention is set, and llama.cpp's {name} is causal")
    elif config.hidden_act not in ("silu", "swish"):
        raise WeightsmithError(f"hidden_act is '{config.hidden_act}', and llama.cpp runs {family} with silu")
    if config.attention_bias and name in (*_GEMMAS, "qwen3", "qwen3moe"):
        raise WeightsmithError(f"attention_bias is set, and llama.cpp's {name} has no bias for o_proj")
    if name == "phi3" and config.head_size * config.num_attention_heads != config.hidden_size:
        raise WeightsmithError(
            "llama.cpp runs phi3 only with a head_dim of hidden_size / num_attention_heads"
        )


def _context(config: _Config, rope: Rope) -> int:
    """The context length for the file, which is llama.cpp's default context size."""
    lengths = [config.max_position_embeddings]
    if config.sliding_window and _has_ignored_window(config):
        lengths.append(config.sliding_window)
    if rope.rope_type == "longrope":
        # With a larger context llama.cpp takes the long factors for every text, and transformers only for
        # a long one.
        lengths.append(rope.original_max_position_embeddings)
    return min(lengths)


def _has_ignored_window(config: _Config) -> bool:
    """Whether the model has a sliding window, and llama.cpp runs it without."""
    if config.model_type == "qwen3_moe":
        return config.use_sliding_window
    if config.model_type.startswith("qwen") and config.use_sliding_window:
        if config.layer_types:
            return _SLIDING in config.layer_types
        return config.max_window_layers < config.num_hidden_layers
    return config.model_type in ("mistral", "mixtral", "phi3")


def _expert_keys(config: _Config) -> dict[str, Any]:
    keys = {Keys.LLM.EXPERT_COUNT: config.experts, Keys.LLM.EXPERT_USED_COUNT: config.num_experts_per_tok}
    if config.model_type == "mixtral":
        return keys
    dense = [
        str(layer)
        for layer in range(config.num_hidden_layers)
        if layer in (config.mlp_only_layers or ()) or (layer + 1) % max(config.decoder_sparse_step, 1)
    ]
    if dense:
        raise WeightsmithError(
            f"mlp_only_layers or decoder_sparse_step leaves layer {listing(dense)} without experts, and "
            "llama.cpp's qwen3moe needs them in every layer"
        )
    if not config.norm_topk_prob and config.num_experts_per_tok < config.experts:
        raise WeightsmithError(
            "norm_topk_prob is false, and llama.cpp's qwen3moe always normalizes the chosen experts' weights"
        )
    return keys | {Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: config.moe_intermediate_size}


def _gemma_window_keys(config: _Config, name: str, sliding_rope: Rope, gain: float) -> dict[str, Any]:
    """Which layers have a sliding window. `gain` is what llama.cpp multiplies every rotation by."""
    period = _window_period(config, name)
    if period == 1 or not config.sliding_window:
        if name == "gemma2":
            # llama.cpp's Gemma 2 always has a window.
            return {Keys.Attention.SLIDING_WINDOW: config.max_position_embeddings}
        return {}
    if not 0 < period <= config.num_hidden_layers:
        raise WeightsmithError(f"every layer has a sliding window, and llama.cpp's {name} needs one without")
    keys: dict[str, Any] = {
        Keys.Attention.SLIDING_WINDOW: config.sliding_window,
        Keys.Attention.SLIDING_WINDOW_PATTERN: period,
    }
    if name == "gemma3":
        if sliding_rope.rope_type != "default" or sliding_rope.partial_rotary_factor != 1 or gain != 1:
            raise WeightsmithError(
                "llama.cpp runs gemma3's sliding_attention layers only with the default rope, and can't "
                "give the other layers an attention factor of their own"
            )
        keys[Keys.Rope.FREQ_BASE_SWA] = sliding_rope.rope_theta
    return keys


def _window_period(config: _Config, name: str) -> int:
    """The n for which every n-th layer has full attention, and the others a sliding window."""
    if not config.layer_types:
        return 2 if name == "gemma2" else config.sliding_window_pattern
    is_sliding = [kind == _SLIDING for kind in config.layer_types]
    for period in range(1, len(is_sliding) + 2):
        if is_sliding == [(layer + 1) % period != 0 for layer in range(len(is_sliding))]:
            return period
    raise WeightsmithError(
        f"llama.cpp's {name} has full attention in every n-th layer, and layer_types follows no such pattern"
    )


def _gemma_scale_keys(config: _Config, name: str, gain: float) -> dict[str, Any]:
    """The scale of the attention, and the soft caps. `gain` is the rope scaling's own attention factor."""
    keys: dict[str, Any] = {}
    assumed = config.head_size
    if config.num_hidden_layers == _GEMMA_27B_LAYERS[name]:
        assumed = config.hidden_size // config.num_attention_heads
    if config.query_pre_attn_scalar != assumed:
        # llama.cpp has no key for this scalar. The rotation's factor multiplies both queries and keys.
        correction = math.sqrt(assumed / config.query_pre_attn_scalar)
        keys[Keys.Rope.SCALING_ATTN_FACTOR] = gain * math.sqrt(correction)
    if name == "gemma2":
        if not (config.attn_logit_softcapping and config.final_logit_softcapping):
            raise WeightsmithError(
                "attn_logit_softcapping or final_logit_softcapping is off, and llama.cpp's gemma2 always "
                "applies both"
            )
        keys[Keys.LLM.ATTN_LOGIT_SOFTCAPPING] = config.attn_logit_softcapping
    if config.final_logit_softcapping:
        keys[Keys.LLM.FINAL_LOGIT_SOFTCAPPING] = config.final_logit_softcapping
    return keys

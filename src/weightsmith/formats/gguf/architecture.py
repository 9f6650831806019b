"""From a model's config.json to the hyperparameters that llama.cpp reads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from gguf import Keys

from weightsmith.errors import WeightsmithError, listing

_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
# For each model_type: llama.cpp's architecture, and what transformers assumes where config.json is silent.
_FAMILIES: dict[str, tuple[str, dict[str, int]]] = {
    "llama": ("llama", {"max_position_embeddings": 2048}),
    "mistral": (
        "llama",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("qwen2", _QWEN),
    "qwen3": ("qwen3", _QWEN | {"head_dim": 128}),
}


class _Rope(msgspec.Struct):
    """The settings of the rotary position embedding, under transformers' names."""

    rope_theta: float
    original_max_position_embeddings: int
    rope_type: str | None = None
    type: str = "default"
    partial_rotary_factor: float = 1.0
    factor: float | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True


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


@dataclass(frozen=True)
class Architecture:
    """A model as llama.cpp describes it."""

    # llama.cpp's name for it, such as `llama`.
    name: str
    layers: int
    head_size: int
    vocabulary: int
    context: int
    # Whether the output head shares the embeddings.
    is_tied: bool
    # The hyperparameters, under GGUF's keys.
    metadata: dict[str, Any]
    # What each rotary frequency is divided by, for a scaling that GGUF stores as a tensor.
    rope_divisors: list[float] | None


def architecture_of(config_json: Mapping[str, Any]) -> Architecture:
    """Read a config.json. Raises WeightsmithError for a model that llama.cpp would compute differently."""
    family = str(config_json.get("model_type"))
    if family not in _FAMILIES:
        raise WeightsmithError(
            f"format gguf doesn't know the architecture '{family}'. It writes {listing(_FAMILIES)}. "
            "For another, run llama.cpp's converter through `format: command`."
        )
    if config_json.get("quantization_config"):
        raise WeightsmithError(
            "the model's weights are quantized. Add `source.fold: [scales]` to get their plain values."
        )
    name, defaults = _FAMILIES[family]
    try:
        config = msgspec.convert(defaults | dict(config_json), _Config, strict=False)
        rope = _rope_of(config_json, config.max_position_embeddings)
    except msgspec.ValidationError as error:
        raise WeightsmithError(f"the model's config.json: {error}") from None
    if config.hidden_act not in ("silu", "swish"):
        raise WeightsmithError(f"hidden_act is '{config.hidden_act}', and llama.cpp runs {family} with silu")
    head_size = config.head_dim or config.hidden_size // max(config.num_attention_heads, 1)
    context = _context(config)
    keys = {
        Keys.General.ARCHITECTURE: name,
        Keys.LLM.VOCAB_SIZE: config.vocab_size,
        Keys.LLM.CONTEXT_LENGTH: context,
        Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        Keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        Keys.Attention.HEAD_COUNT: config.num_attention_heads,
        Keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads or config.num_attention_heads,
        Keys.Attention.KEY_LENGTH: head_size,
        Keys.Attention.VALUE_LENGTH: head_size,
        Keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        Keys.Rope.DIMENSION_COUNT: head_size,
        Keys.Rope.FREQ_BASE: rope.rope_theta,
    } | _scaling(rope, name, config.max_position_embeddings)
    rope_divisors = None
    if rope.rope_type == "llama3":
        rope_divisors = _llama3_divisors(rope, head_size)
    return Architecture(
        name=name,
        layers=config.num_hidden_layers,
        head_size=head_size,
        vocabulary=config.vocab_size,
        context=context,
        is_tied=config.tie_word_embeddings,
        metadata={key.format(arch=name): value for key, value in keys.items()},
        rope_divisors=rope_divisors,
    )


def _context(config: _Config) -> int:
    """The context length for the file.

    llama.cpp has no sliding window for these models, so it equals the source only within the window.
    """
    if config.sliding_window and _has_sliding_window(config):
        return min(config.max_position_embeddings, config.sliding_window)
    return config.max_position_embeddings


def _has_sliding_window(config: _Config) -> bool:
    if config.model_type.startswith("qwen") and config.use_sliding_window:
        if config.layer_types:
            return "sliding_attention" in config.layer_types
        return config.max_window_layers < config.num_hidden_layers
    return config.model_type == "mistral"


def _rope_of(config: Mapping[str, Any], longest: int) -> _Rope:
    """transformers 5 writes rope_parameters. Earlier versions write rope_scaling, and keys at the top."""
    nested = msgspec.convert(
        config.get("rope_scaling") or config.get("rope_parameters") or {}, dict[str, Any]
    )
    top_level = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    merged = {"rope_theta": 10000.0, "original_max_position_embeddings": longest}
    for settings in (top_level, nested):
        merged |= {key: value for key, value in settings.items() if value is not None}
    rope = msgspec.convert(merged, _Rope, strict=False)
    rope.rope_type = rope.rope_type or rope.type
    return rope


def _scaling(rope: _Rope, architecture: str, longest: int) -> dict[str, Any]:
    """The metadata for the rope scaling. llama3's has none: see `_llama3_divisors`."""
    kind = rope.rope_type
    if rope.partial_rotary_factor != 1:
        raise WeightsmithError("format gguf can't write a partial_rotary_factor other than 1")
    # Dynamic scaling only starts beyond the context length that the file declares.
    if kind in ("default", "dynamic") or (kind, architecture) == ("llama3", "llama"):
        return {}
    if kind == "linear" and rope.factor:
        return {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: rope.factor}
    if kind != "yarn":
        raise WeightsmithError(
            f"format gguf can't write the rope scaling '{kind}' for {architecture}. It knows linear (with a "
            "factor), dynamic and yarn, and llama3 for Llama and Mistral."
        )
    return _yarn_scaling(rope, longest)


def _yarn_scaling(rope: _Rope, longest: int) -> dict[str, Any]:
    if (rope.beta_fast, rope.beta_slow, rope.truncate) != (32, 1, True):
        raise WeightsmithError("llama.cpp runs yarn only with beta_fast 32, beta_slow 1 and truncate")
    factor = rope.factor or longest / rope.original_max_position_embeddings

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.attention_factor:
        wanted_gain = rope.attention_factor
    elif rope.mscale and rope.mscale_all_dim:
        wanted_gain = gain(rope.mscale) / gain(rope.mscale_all_dim)
    else:
        wanted_gain = gain(1)
    metadata: dict[str, Any] = {
        Keys.Rope.SCALING_TYPE: "yarn",
        Keys.Rope.SCALING_FACTOR: factor,
        Keys.Rope.SCALING_ORIG_CTX_LEN: rope.original_max_position_embeddings,
    }
    # llama.cpp applies the usual gain itself, and multiplies it by this key.
    extra_gain = wanted_gain / gain(1)
    if extra_gain != 1:
        metadata[Keys.Rope.SCALING_ATTN_FACTOR] = extra_gain
    return metadata


def _llama3_divisors(rope: _Rope, head_size: int) -> list[float]:
    """A frequency that makes few turns in the original context is slowed by the factor."""
    factor = rope.factor
    few = rope.low_freq_factor
    many = rope.high_freq_factor
    if not (factor and few and many):
        raise WeightsmithError("the rope scaling llama3 needs factor, low_freq_factor and high_freq_factor")
    divisors = []
    for index in range(0, head_size, 2):
        turns = rope.original_max_position_embeddings / math.tau / rope.rope_theta ** (index / head_size)
        if turns <= few:
            unscaled_share = 0.0
        elif turns >= many:
            unscaled_share = 1.0
        else:
            unscaled_share = (turns - few) / (many - few)
        divisors.append(1 / (unscaled_share + (1 - unscaled_share) / factor))
    return divisors

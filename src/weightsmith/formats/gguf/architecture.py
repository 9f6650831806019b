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
    name: str
    layers: int
    head_size: int
    vocabulary: int
    context: int
    is_tied: bool
    metadata: dict[str, Any]
    # What each rotary frequency is divided by, where that is a tensor and no key.
    rope_divisors: list[float] | None


def architecture_of(written: Mapping[str, Any]) -> Architecture:
    if (family := str(written.get("model_type"))) not in _FAMILIES:
        raise WeightsmithError(
            f"format gguf doesn't know the architecture '{family}'. It writes {listing(_FAMILIES)}. "
            "For another, run llama.cpp's converter through `format: command`."
        )
    if written.get("quantization_config"):
        raise WeightsmithError(
            "the model's weights are quantized. Add `source.fold: [scales]` to get their plain values."
        )
    name, defaults = _FAMILIES[family]
    try:
        config = msgspec.convert(defaults | dict(written), _Config, strict=False)
        rope = _rope_of(written, config.max_position_embeddings)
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
    return Architecture(
        name=name,
        layers=config.num_hidden_layers,
        head_size=head_size,
        vocabulary=config.vocab_size,
        context=context,
        is_tied=config.tie_word_embeddings,
        metadata={key.format(arch=name): value for key, value in keys.items()},
        rope_divisors=_llama3_divisors(rope, head_size) if rope.rope_type == "llama3" else None,
    )


def _context(config: _Config) -> int:
    """llama.cpp has no sliding window for these models, so it equals the source only within the window."""
    slides = config.model_type == "mistral"
    if config.model_type.startswith("qwen") and config.use_sliding_window:
        types = config.layer_types
        slides = (
            "sliding_attention" in types if types else config.max_window_layers < config.num_hidden_layers
        )
    longest = config.max_position_embeddings
    return min(longest, config.sliding_window or longest) if slides else longest


def _rope_of(config: Mapping[str, Any], longest: int) -> _Rope:
    """transformers 5 has rope_parameters. Before it, there were rope_scaling and keys at the top."""
    given = msgspec.convert(config.get("rope_scaling") or config.get("rope_parameters") or {}, dict[str, Any])
    outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    merged = {"rope_theta": 10000.0, "original_max_position_embeddings": longest}
    for each in (outer, given):
        merged |= {key: value for key, value in each.items() if value is not None}
    rope = msgspec.convert(merged, _Rope, strict=False)
    rope.rope_type = rope.rope_type or rope.type
    return rope


def _scaling(rope: _Rope, architecture: str, longest: int) -> dict[str, Any]:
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
    if (rope.beta_fast, rope.beta_slow, rope.truncate) != (32, 1, True):
        raise WeightsmithError("llama.cpp runs yarn only with beta_fast 32, beta_slow 1 and truncate")
    factor = rope.factor or longest / rope.original_max_position_embeddings

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    wanted = gain(rope.mscale) / gain(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else gain(1)
    # llama.cpp applies the usual gain itself, and multiplies it by this key.
    extra = (rope.attention_factor or wanted) / gain(1)
    return {
        Keys.Rope.SCALING_TYPE: kind,
        Keys.Rope.SCALING_FACTOR: factor,
        Keys.Rope.SCALING_ORIG_CTX_LEN: rope.original_max_position_embeddings,
    } | ({Keys.Rope.SCALING_ATTN_FACTOR: extra} if extra != 1 else {})


def _llama3_divisors(rope: _Rope, head_size: int) -> list[float]:
    """A frequency that makes few turns in the original context is slowed by the factor."""
    factor, few, many = rope.factor, rope.low_freq_factor, rope.high_freq_factor
    if not (factor and few and many):
        raise WeightsmithError("the rope scaling llama3 needs factor, low_freq_factor and high_freq_factor")
    divisors = []
    for index in range(0, head_size, 2):
        turns = rope.original_max_position_embeddings / math.tau / rope.rope_theta ** (index / head_size)
        kept = 0.0 if turns <= few else 1.0 if turns >= many else (turns - few) / (many - few)
        divisors.append(1 / (kept + (1 - kept) / factor))
    return divisors

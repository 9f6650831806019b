"""The rotary position embedding: from transformers' settings to llama.cpp's metadata and tensors."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from gguf import Keys

from weightsmith.errors import WeightsmithError

# llama.cpp rounds each context size up to a multiple of this.
_CONTEXT_STEP = 256


class Rope(msgspec.Struct):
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
    short_factor: list[float] | None = None
    long_factor: list[float] | None = None


def read_rope(config: Mapping[str, Any]) -> Rope:
    """transformers 5 writes rope_parameters. Earlier versions write rope_scaling, and keys at the top."""
    nested = _as_dict(config.get("rope_scaling") or config.get("rope_parameters"))
    top_level = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = _merged(config, top_level, nested)
    if config["model_type"] == "phi3":
        # Phi-3 has older names for longrope, and keeps its original length at the top.
        if rope.rope_type in ("su", "yarn"):
            rope.rope_type = "longrope"
        length = config["original_max_position_embeddings"]
        rope.original_max_position_embeddings = msgspec.convert(length, int)
    return rope


def read_gemma3_ropes(config: Mapping[str, Any]) -> tuple[Rope, Rope]:
    """The settings of Gemma 3's layers with full attention, and of those with a sliding window."""
    by_layer = _as_dict(config.get("rope_parameters"))
    full = _as_dict(by_layer.get("full_attention")) | _as_dict(config.get("rope_scaling"))
    sliding = _as_dict(by_layer.get("sliding_attention"))
    return (
        _merged(config, {"rope_theta": config["rope_theta"]}, full),
        _merged(config, {"rope_theta": config["rope_local_base_freq"]}, sliding),
    )


def rotated_size(rope: Rope, architecture: str, head_size: int) -> int:
    """How many of a head's elements are rotated."""
    if rope.partial_rotary_factor != 1 and architecture != "phi3":
        raise WeightsmithError(
            f"llama.cpp can't run {architecture} with a partial_rotary_factor other than 1"
        )
    return int(head_size * rope.partial_rotary_factor)


def scaling_metadata(rope: Rope, architecture: str, longest: int) -> dict[str, Any]:
    """The metadata for the rope scaling. llama3's has none: see `scaling_tensors`."""
    kind = rope.rope_type
    # Dynamic scaling only starts beyond the context length that the file declares.
    if kind in ("default", "dynamic") or (kind, architecture) == ("llama3", "llama"):
        return {}
    if kind == "linear" and rope.factor:
        return {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: rope.factor}
    if (kind, architecture) == ("longrope", "phi3"):
        return _longrope_scaling(rope, longest)
    if kind != "yarn":
        raise WeightsmithError(
            f"format gguf can't write the rope scaling '{kind}' for {architecture}. It knows linear (with a "
            "factor), dynamic and yarn, llama3 for Llama, Mistral and Mixtral, and longrope for Phi-3."
        )
    return _yarn_scaling(rope, longest)


def scaling_tensors(rope: Rope, size: int) -> dict[str, list[float]]:
    """What each of `size / 2` frequencies is divided by, for the scalings that GGUF stores as tensors."""
    if rope.rope_type == "llama3":
        return {"rope_freqs.weight": _llama3_divisors(rope, size)}
    if rope.rope_type != "longrope":
        return {}
    short = rope.short_factor or []
    long = rope.long_factor or []
    if not len(short) == len(long) == size // 2:
        raise WeightsmithError(
            f"the rope scaling longrope needs {size // 2} of short_factor and of long_factor"
        )
    return {"rope_factors_long.weight": long, "rope_factors_short.weight": short}


def _as_dict(settings: Any) -> dict[str, Any]:
    return msgspec.convert(settings or {}, dict[str, Any])


def _merged(config: Mapping[str, Any], *layers: Mapping[str, Any]) -> Rope:
    """The settings of each of `layers` over those before it."""
    merged = {"rope_theta": 10000.0, "original_max_position_embeddings": config["max_position_embeddings"]}
    for settings in layers:
        merged |= {key: value for key, value in settings.items() if value is not None}
    rope = msgspec.convert(merged, Rope, strict=False)
    rope.rope_type = rope.rope_type or rope.type
    return rope


def _longrope_scaling(rope: Rope, longest: int) -> dict[str, Any]:
    original = rope.original_max_position_embeddings
    factor = rope.factor or longest / original
    gain = rope.attention_factor or math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    # llama.cpp takes the long factors if its rounded context size is over this length.
    rounded = original + -original % _CONTEXT_STEP
    return {Keys.Rope.SCALING_ORIG_CTX_LEN: rounded, Keys.Rope.SCALING_ATTN_FACTOR: gain}


def _yarn_scaling(rope: Rope, longest: int) -> dict[str, Any]:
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


def _llama3_divisors(rope: Rope, head_size: int) -> list[float]:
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
